"""The result of a fit."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize

from leafwise._text import pretty
from leafwise.optimize._coordinates._space import Coordinates
from leafwise.optimize._curves._observations import as_arrays
from leafwise.optimize._errors._intervals import intervals
from leafwise.optimize._errors._propagate import Spread, propagated
from leafwise.optimize._errors._report import report
from leafwise.optimize._modes import solver_modes

_NO_ERRORS = (
    "This fit has no errors. With minimize, pass errordef=0.5 if the loss is a negative "
    "log-likelihood, or errordef=1 if it is a χ². Or use curve_fit or least_squares."
)
_NOT_LIVE = (
    "A stored result does not hold the function and the data of its fit, which {} needs. "
    "Fit again, starting from its `params`."
)
_ERRORS = ("cov", "stderr", "corr")


@dataclasses.dataclass
class Live:
    """What a result holds of the user's function. A pickle leaves it out."""

    space: Coordinates
    profile: Callable[[tuple[int, ...]], Any]
    jacobians: Callable[[], np.ndarray] | None = None
    held: dict[int, Any] = dataclasses.field(default_factory=dict)
    curve: Any = None


class FitResult(scipy.optimize.OptimizeResult):  # type: ignore[misc]
    """SciPy's `OptimizeResult`, with the solution as a tree, and its errors.

    Attributes:
        success: Whether `x` passed the test of optimality. If not, `message` says why.
        params: The solution, as a tree like the start.
        x: The free parameters, as a vector of doubles.
        names: A name for each entry of `x`.
        bounds: The low and the high bound of each entry of `x`.
        fixed: The numeric leaves that were not optimized, by path.
        aux: With `has_aux`, the auxiliary result at the solution.
        stderr: The standard errors, as a tree like `params`.
        cov: The covariance of `x`.
        corr: The correlations of `x`.
        chi2: The sum of the squared residuals.
        dof: The number of data points, less the number of parameters that they determine.
    """

    def summary(self) -> str:
        """Give a table of values and errors, with the goodness of fit and strong correlations."""
        return report(self, vars(self).get("_spread"))

    def propagate(self, function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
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
        the correlations.
        """
        spread = self._errors()
        try:
            return propagated(spread, self.params, function, args)
        except (TypeError, ValueError, AttributeError):
            # The model may be given its x as curve_fit was, with lists for arrays.
            if not any(type(node) in (list, tuple, range, dict) for node in args):
                raise
        return propagated(spread, self.params, function, tuple(map(as_arrays, args)))

    def interval(self, selector: Any, level: float = 0.6827) -> tuple[Any, Any]:
        """Give the `(low, high)` ends of confidence intervals, by profiling.

        ```python
        import jax.numpy as jnp
        from leafwise.optimize import minimize

        fit = minimize(lambda p: p["rate"] - 3 * jnp.log(p["rate"]), {"rate": 1.0}, errordef=0.5)
        low, high = fit.interval(lambda p: p["rate"])
        assert (round(low, 2), round(high, 2)) == (1.58, 5.08)
        ```

        If `selector` picks several parts, `low` and `high` are tuples of them. A warning tells
        when an end is a bound, when it was not found and so is infinite, and when it is NaN
        since there is a better minimum.
        """
        errors, live = self._errors().of_x(), self._held("interval")
        return intervals(self, live.space, live.profile, errors, selector, level)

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

    def _held(self, purpose: str) -> Live:
        if "_live" not in vars(self):
            raise ValueError(_NOT_LIVE.format(purpose))
        return vars(self)["_live"]

    def __missing__(self, key: str) -> Any:
        """Compute a large field when it is first read."""
        spread, live = vars(self).get("_spread"), vars(self).get("_live")
        if key == "corr" and ("cov" in self or (spread and spread.covariance)):
            with np.errstate(all="ignore"):
                errors = np.sqrt(np.diagonal(self["cov"], axis1=-2, axis2=-1))
                value = self["cov"] / errors[..., None] / errors[..., None, :]
        elif key == "cov" and spread and spread.covariance:
            value = spread.covariance.value.matrix()
        elif key == "stderr" and live and spread and spread.covariance:
            with solver_modes():
                value = live.space.error_tree(spread.errors(), live.held)
        elif key == "jac" and live and live.jacobians:
            with solver_modes():
                value = live.jacobians()
        else:
            raise KeyError(key)
        return self.setdefault(key, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(
                f"{name}: {_NO_ERRORS}" if name in _ERRORS else name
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

    def __copy__(self) -> "FitResult":
        other = FitResult(self)
        other._attach(**vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "FitResult":
        other = self.__copy__()
        other.update(copy.deepcopy(dict(self), memo))
        return other

    def __repr__(self) -> str:
        # SciPy's printer would take the trees apart, and fails on JAX arrays.
        trees = {k: pretty(v) for k, v in self.items() if k in ("params", "stderr", "aux")}
        shown = {k: v for k, v in self.items() if k not in ("names", "bounds", "fixed")}
        return repr(scipy.optimize.OptimizeResult(shown | trees))

    def _repr_html_(self) -> str | None:
        return (
            report(self, vars(self).get("_spread"))._repr_html_()
            if self.x.shape[-1] <= 200
            else None
        )
