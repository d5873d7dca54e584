"""The result of a fit."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise._text import pretty
from leafwise.optimize import _errors
from leafwise.optimize._curves import as_arrays
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._solution import Solution

T = TypeVar("T")
_Scheme = Literal["2-point", "3-point"]

# Beyond this many parameters, names and errors are computed when they are read.
_MAX_EAGER = 500
_NO_ERRORS = (
    "This fit has no errors. With minimize, pass errordef=0.5 if the loss is a negative "
    "log-likelihood, or errordef=1 if it is a χ². Or use curve_fit or least_squares."
)
_NOT_LIVE = (
    "A stored result does not hold the function and the data of its fit, which this needs. "
    "Fit again, starting from its `params`."
)
_NO_NDATA = "It needs the number of data points. With minimize, pass errordef= and ndata=."
_ERRORS = "cov", "stderr", "corr"
_MISSING = dict.fromkeys((*_ERRORS, "aic"), _NO_ERRORS) | {"bic": _NO_NDATA}


class FitResult(OptimizeResult, Generic[T]):  # type: ignore[misc]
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
            `ndata * log(2 * cost / ndata)`, as in lmfit: `2 * cost` is `chi2`, or the robust
            loss in its place. For `minimize`, it is `fun / errordef`.
        bic: The Bayesian criterion `D + log(ndata) * k`. `minimize` must be given `ndata`.
    """

    params: T
    stderr: T
    x: np.ndarray
    names: list[str]
    cov: np.ndarray
    corr: np.ndarray
    # These are no fields. They hold the user's functions, so a pickle has `_spread` instead.
    _solution: Any = None
    _noise: Any = None
    _curve: Any = None

    def summary(self) -> str:
        """Give a table of values and errors, with the goodness of fit and strong correlations."""
        return _errors.report(self, self._spread)

    def propagate(
        self, function: Callable[..., Any], *args: Any, jac: _Scheme | None = None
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
            raise TypeError(f"Expected a function of the parameters; got {function!r}.")
        self._check_errors(needs_solution=False)
        given = self._spread, self.params, function, jac or self._spread.jac
        try:
            return _errors.propagate(*given, args)
        except (TypeError, ValueError, AttributeError):
            # The model may be given its x as curve_fit was, with lists for arrays.
            if not any(type(node) in (list, tuple, range, dict) for node in args):
                raise
        return _errors.propagate(*given, tuple(map(as_arrays, args)))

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
        finite, and when it is infinite since the loss never rises that far.

        Raises:
            ValueError: If the fit failed, or the search meets a better minimum. In a batch,
                the ends of such a fit are NaN instead.
        """
        self._check_errors(needs_solution=True)
        return _errors.intervals(self._solution, self._spread, self.params, selector, level)

    @functools.cached_property
    def _spread(self) -> Any:
        if (solution := self._solution) is None:
            return None
        space, x = solution.coordinates, solution.fields.x
        entries = space.varying.indices, space.varying_names, space.sources, solution.values
        edges = tuple(space.at_edge(x)) if x.ndim == 1 else ()
        notes: dict[str, Any] = {
            "is_tied": space.is_tied,
            "is_held": space.is_held,
            "edges": edges,
        }
        return _errors.Spread(*entries, **(notes | self._noise))

    def _check_errors(self, *, needs_solution: bool) -> None:
        if not ("cov" in self or (self._spread and self._spread.covariance)):
            raise ValueError(_NO_ERRORS)
        if not (self._solution if needs_solution else self._spread):
            raise ValueError(_NOT_LIVE)

    def _computed(self, key: str) -> Any:
        if (solution := self._solution) and key == "names":
            return solution.coordinates.names
        covariance = key in _ERRORS and self._spread and self._spread.covariance
        if key == "corr" and ("cov" in self or covariance):
            errors = np.sqrt(self["cov"].diagonal(0, -2, -1))
            return self["cov"] / errors[..., None] / errors[..., None, :]
        if key == "cov" and covariance:
            return covariance().matrix()
        if key == "stderr" and solution and covariance:
            return solution.coordinates.error_tree(self._spread.errors(), solution.others)
        if key == "jac" and solution and "cost" in self:  # A large batch keeps none.
            robust = solution.objective.robust
            return np.vstack([robust.linearized(*a)[2] for a in solution.linearizations()])
        raise KeyError(key)

    @solver_modes()
    def __missing__(self, key: str) -> Any:
        """Compute a large field when it is first read."""
        return self.setdefault(key, self._computed(key))

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            hint = f": {_MISSING[name]}" if name in _MISSING else ""
            raise AttributeError(name + hint) from None

    def __getstate__(self) -> dict[str, Any]:
        for key in ("names", "stderr"):  # Only the live fit can compute these.
            getattr(self, key, None)
        return {"spread": self._spread.as_plain()} if self._spread else {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state:
            self.__dict__["_spread"] = _errors.Spread.from_plain(state["spread"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The older protocols copy the fields before they ask for the state.
        return super().__reduce_ex__(max(protocol, 2))

    def __copy__(self) -> Self:
        other = type(self)(self)
        other.__dict__.update(self.__dict__)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = self.__copy__()
        other.update(copy.deepcopy(dict(self), memo))
        return other

    def __repr__(self) -> str:
        # SciPy's printer would take the trees apart, and fails on JAX arrays.
        trees = {k: pretty(v) for k, v in self.items() if k in ("params", "stderr", "aux")}
        shown = {k: v for k, v in self.items() if k not in ("names", "bounds", "fixed")}
        return repr(OptimizeResult(shown | trees))

    def _repr_html_(self) -> str | None:
        is_long = self.x.shape[-1] > 200
        return None if is_long else _errors.report(self, self._spread)._repr_html_()


def result_of(
    solution: Solution,
    errordef: float | None = None,
    ndata: Any = None,
    *,
    absolute_sigma: bool = False,
    jac: str | None = None,
    curve: Any = None,
) -> FitResult[Any]:
    """Add the tree, the goodness of fit and the errors to what the solver found."""
    space, objective = solution.coordinates, solution.objective
    result: FitResult[Any] = FitResult(
        solution.fields, params=space.tree(solution.values, solution.others)
    )
    result.update(bounds=(space.low, space.high), fixed=space.fixed(solution.others))
    noise: dict[str, Any] = {}
    if "cost" in result:
        points = curve and curve.data.sigma != np.inf
        noise, fields = _errors.from_residuals(solution, points, absolute_sigma)
        ndata = fields["ndata"]
        # The floor is lmfit's, for data without noise.
        deviance = ndata * np.log(np.maximum(np.divide(2 * result.cost, ndata), 1e-250))
        result.update(fields | _criteria(deviance, objective, ndata))
    elif errordef is not None:
        late = functools.partial(_errors.from_curvature, solution, errordef)
        noise = {"covariance": functools.cache(late), "errordef": errordef}
        result.update(_criteria(result.fun / errordef, objective, ndata))
        if errordef == 1:
            result.chi2 = result.fun
    if noise:
        noise.update(
            slopes=solution.slopes(), jac=jac, is_double=objective.function.is_double
        )
    vars(result).update(_solution=solution, _noise=noise, _curve=curve)
    if result.x.shape[-1] <= _MAX_EAGER:
        for key in ("names", *(_ERRORS if noise else ())):
            result[key] = result._computed(key)
    return result


def _criteria(deviance: Any, objective: Any, ndata: Any) -> dict[str, Any]:
    """Give `aic` and `bic`. `deviance` is -2 times the log-likelihood."""
    count = np.count_nonzero(objective.low < objective.high)
    count -= sum(np.count_nonzero(each.low == each.high) for each in objective.constraints)
    fields = {"aic": deviance + 2 * count}
    if ndata is not None:
        fields |= {"bic": deviance + np.log(ndata) * count, "ndata": ndata}
    return fields
