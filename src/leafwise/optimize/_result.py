"""The result of a fit."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np
import scipy.optimize

from leafwise._text import pretty
from leafwise.optimize._curves import Curve, as_arrays
from leafwise.optimize._errors import (
    Noise,
    Spread,
    from_curvature,
    from_residuals,
    intervals,
    propagated,
    report,
)
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._solution import Solution

T = TypeVar("T")

# Beyond this many parameters, errors are computed when they are read.
_MAX_EAGER = 500
_NO_ERRORS = (
    "This fit has no errors. With minimize, pass errordef=0.5 if the loss is a negative "
    "log-likelihood, or errordef=1 if it is a χ². Or use curve_fit or least_squares."
)
_NOT_LIVE = (
    "A stored result does not hold the function and the data of its fit, which {} needs. "
    "Fit again, starting from its `params`."
)
_NO_NDATA = "It needs the number of data points. With minimize, pass errordef= and ndata=."
_MISSING = dict.fromkeys(("cov", "stderr", "corr", "aic"), _NO_ERRORS) | {"bic": _NO_NDATA}


@dataclasses.dataclass(frozen=True)
class Live:
    """What a result holds of the user's function and data. A pickle leaves it out."""

    solution: Solution
    noise: Noise
    curve: Curve | None


class FitResult(scipy.optimize.OptimizeResult, Generic[T]):  # type: ignore[misc]
    """SciPy's `OptimizeResult`, with the solution as a tree, and its errors.

    ```python
    from leafwise.optimize import curve_fit

    fit = curve_fit(lambda p, x: p["a"] * x, {"a": 1.0}, [1, 2, 3], [2.1, 3.9, 6.2])
    assert abs(fit.params["a"] - 2) < 2 * fit.stderr["a"] and fit.dof == 2
    ```

    The error of a held number is 0. That of a parameter which the data do not determine is
    infinite. `stderr` has your class, but a property of it means nothing: use `propagate`.

    Under a robust `loss`, the errors follow Huber's formula, as in statsmodels' RLM.

    Errors ignore a bound, even one that the fit ends on. But `minimize` holds a parameter at
    the edge of its domain, and at a bound where the loss does not confirm its own curvature.
    That error is NaN, and the others are those with the parameter held. The errors of
    `minimize` need a loss with curvature: for a parameter on a kink, use `interval`.

    A result can be pickled, also if the model is a lambda. The pickle holds neither the model
    nor the data, so `interval` and `plot.fit` need a new fit.

    Attributes:
        success: Whether `x` passed the test of optimality. If not, `message` says why.
        params: The solution, as a tree like the start.
        stderr: The standard errors, as a tree like `params`.
        x: The solver's vector of doubles, in which the keys of a dict are sorted. A complex
            number takes two entries, and a leaf with a domain one per degree of freedom.
        names: A name for each entry of `x`.
        bounds: The low and the high bound of each entry of `x`.
        cov: The covariance of `x`.
        corr: The correlations of `x`.
        fixed: The numeric leaves that were not optimized, by path.
        aux: With `has_aux`, the auxiliary result at the solution.
        chi2: The sum of the squared residuals.
        ndata: The number of data points. A residual that is zero whatever the parameters, as
            under a weight of zero, is none.
        dof: `ndata`, less the number of parameters that the data determine.
        aic: Akaike's criterion `D + 2 * k`, for `k` free parameters. For least squares, `D` is
            `ndata * log(chi2 / ndata)`, as in lmfit. For `minimize`, it is `fun / errordef`.
        bic: The Bayesian criterion `D + log(ndata) * k`. `minimize` must be given `ndata`.
    """

    params: T
    stderr: T
    x: np.ndarray
    names: list[str]
    cov: np.ndarray
    corr: np.ndarray

    def summary(self) -> str:
        """Give a table of values and errors, with the goodness of fit and strong correlations."""
        return report(self, vars(self).get("_spread"))

    def propagate(
        self,
        function: Callable[..., Any],
        *args: Any,
        jac: Literal["2-point", "3-point"] | None = None,
    ) -> tuple[Any, Any]:
        """Give the value and the standard error of `function(params, *args)`.

        ```python
        import numpy as np
        from leafwise.optimize import curve_fit

        def line(p, x):
            return p["a"] * x + p["b"]

        fit = curve_fit(line, {"a": 1.0, "b": 0.0}, [0, 1, 2, 3], [1.1, 2.8, 5.1, 7.0])
        zero, error = fit.propagate(lambda p: -p["b"] / p["a"])
        curve, band = fit.propagate(line, np.linspace(0, 3, 200))
        assert abs(zero + 0.5) < error and band.shape == (200,)
        ```

        The result of `function` may be any tree. The errors are to first order, and include
        the correlations. With `jac`, or after a fit with it, `function` gets NumPy leaves and is
        differentiated by differences.
        """
        if not callable(function):
            raise TypeError(
                f"Expected a function of the parameters first; got {function!r}."
            )
        spread = self._errors()
        run = functools.partial(
            propagated, spread, self.params, function, jac or spread.jac
        )
        try:
            return run(args)
        except (TypeError, ValueError, AttributeError):
            # The model may be given its x as curve_fit was, with lists for arrays.
            if not any(type(node) in (list, tuple, range, dict) for node in args):
                raise
        return run(tuple(map(as_arrays, args)))

    def interval(self, selector: Any, level: float = 0.6827) -> tuple[Any, Any]:
        """Give the `(low, high)` ends of confidence intervals, by profiling.

        ```python
        import jax.numpy as jnp
        from leafwise.optimize import minimize

        fit = minimize(lambda p: p["rate"] - 3 * jnp.log(p["rate"]), {"rate": 1.0}, errordef=0.5)
        low, high = fit.interval(lambda p: p["rate"])
        assert (round(low, 2), round(high, 2)) == (1.58, 5.08)
        ```

        With true errors this is iminuit's MINOS, and with errors that are scaled to the scatter
        it is the F-test of lmfit's `conf_interval`. An interval that a bound cuts off covers the
        truth at least as often as `level` says.

        If `selector` picks several parts, `low` and `high` are tuples of them. Every entry of a
        selected array is profiled, unless the selector is a tree of bools that marks single
        entries, as for `free=`. The others' ends are then NaN. Both ends of a held number are
        its value.

        A warning tells when an end is a bound or the edge of the region where the function is
        finite, when it was not found and so is infinite, and when it is NaN since there is a
        better minimum.
        """
        spread, live = self._errors(), vars(self).get("_live")
        if live is None:
            raise ValueError(_NOT_LIVE.format("interval"))
        return intervals(live.solution, spread, live.noise, self.params, selector, level)

    def _attach(self, **private: Any) -> None:
        """Set attributes that are no fields. Plain assignment would add keys."""
        for name, value in private.items():
            object.__setattr__(self, name, value)

    def _errors(self) -> Spread:
        spread = vars(self).get("_spread")
        if spread is None and "cov" in self:
            raise ValueError(_NOT_LIVE.format("this"))
        if spread is None or spread.covariance is None:
            raise ValueError(_NO_ERRORS)
        return spread

    def __missing__(self, key: str) -> Any:
        """Compute a large field when it is first read."""
        spread, live = vars(self).get("_spread"), vars(self).get("_live")
        has_errors = spread and spread.covariance
        with np.errstate(all="ignore"):
            if key == "corr" and ("cov" in self or has_errors):
                errors = np.sqrt(self["cov"].diagonal(0, -2, -1))
                value = self["cov"] / errors[..., None] / errors[..., None, :]
            elif key == "cov" and has_errors:
                value = spread.covariance().matrix()
            elif key == "stderr" and live and has_errors:
                value = _error_tree(live.solution, spread.errors())
            elif key == "jac" and live and live.solution.is_squares:
                value = _jacobians(live.solution)
            else:
                raise KeyError(key)
        return self.setdefault(key, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            is_known = name in _MISSING
            raise AttributeError(
                f"{name}: {_MISSING[name]}" if is_known else name
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        spread = vars(self).get("_spread")
        return {"spread": spread.as_plain()} if spread else {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state:
            self._attach(_spread=Spread.from_plain(state["spread"]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_live" in vars(self) and self._spread.covariance:
            self["stderr"]  # Only the live fit can compute this.
        return super().__reduce_ex__(max(protocol, 2))

    def __copy__(self) -> Self:
        other = type(self)(self)
        other._attach(**vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = self.__copy__()
        other.update(copy.deepcopy(dict(self), memo))
        return other

    def __repr__(self) -> str:
        # SciPy's printer would take the trees apart, and fails on JAX arrays.
        trees = {k: pretty(v) for k, v in self.items() if k in ("params", "stderr", "aux")}
        shown = {k: v for k, v in self.items() if k not in ("names", "bounds", "fixed")}
        return repr(scipy.optimize.OptimizeResult(shown | trees))

    def _repr_html_(self) -> str | None:
        if self.x.shape[-1] > 200:
            return None
        return report(self, vars(self).get("_spread"))._repr_html_()


def result_of(
    solution: Solution,
    *,
    errordef: float | None = None,
    absolute_sigma: bool = False,
    points: Any = None,
    curve: Curve | None = None,
) -> FitResult[Any]:
    """Add the tree, the goodness of fit and the errors to what the solver found.

    `points` is the number of data points, if the caller knows it.
    """
    space, result = solution.coordinates, FitResult(solution.fields)
    objective = solution.objective((0,) * (result.x.ndim - 1))
    result.update(
        params=space.tree(solution.values, solution.others),
        names=space.names,
        bounds=(space.low, space.high),
        fixed=space.fixed(solution.others),
    )
    covariance: Any = None
    noise = Noise(errordef, np.inf)
    if solution.is_squares:
        known, noise, fields = from_residuals(solution, points, absolute_sigma)
        covariance, ndata = (lambda: known), fields["ndata"]
        # The floor is lmfit's, for data without noise.
        deviance = ndata * np.log(np.maximum(np.divide(fields["chi2"], ndata), 1e-250))
        result.update(fields | _criteria(deviance, objective, ndata))
    elif errordef is not None:
        covariance = functools.cache(functools.partial(from_curvature, solution, errordef))
        result.update(_criteria(result.fun / errordef, objective, points))
        if errordef == 1:
            result.chi2 = result.fun
    spread = Spread(
        space.varying.indices,
        space.varying_names,
        space.sources,
        solution.values,
        solution.slopes() if covariance else None,
        covariance,
        is_double=solution.is_double,
        is_absolute=absolute_sigma or not solution.is_squares,
        is_robust=solution.is_squares and objective.robust.loss != "linear",
        is_tied=space.is_tied,
        is_held=space.is_held,
        edges=tuple(space.at_edge(result.x)) if result.x.ndim == 1 else (),
        jac=solution.jac,
    )
    result._attach(_spread=spread, _live=Live(solution, noise, curve))
    if covariance and result.x.shape[-1] <= _MAX_EAGER:
        for key in ("cov", "stderr", "corr"):
            result[key]
    return result


def _criteria(deviance: Any, objective: Any, ndata: Any) -> dict[str, Any]:
    """Give `aic` and `bic`. `deviance` is -2 times the log-likelihood."""
    count = np.count_nonzero(objective.low < objective.high)
    count -= sum(np.count_nonzero(each.low == each.high) for each in objective.constraints)
    fields = {"aic": deviance + 2 * count}
    if ndata is not None:
        fields |= {"bic": deviance + np.log(ndata) * count, "ndata": ndata}
    return fields


@solver_modes()
def _error_tree(solution: Solution, errors: np.ndarray) -> Any:
    return solution.coordinates.error_tree(errors, solution.others)


@solver_modes()
def _jacobians(solution: Solution) -> np.ndarray:
    """Give the Jacobians of a batch that was too large to keep them."""
    robust = solution.objective((0,)).robust
    return np.concatenate(
        [robust.linearized(*each)[2] for each in solution.linearizations()]
    )
