"""Fit a model to measured data."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from leafwise._batch import is_axis
from leafwise._text import brief
from leafwise.optimize._coordinates._embedding import Template
from leafwise.optimize._curves._misfit import Misfit, weights_of
from leafwise.optimize._curves._missing import filled, omit_dependents
from leafwise.optimize._curves._observations import (
    Observations,
    as_arrays,
    check_pairing,
    observed,
)
from leafwise.optimize._least_squares import fit_residuals
from leafwise.optimize._modes import solver_modes, unjitted
from leafwise.optimize._result import FitResult
from leafwise.optimize._tracing._call import Arguments


@dataclasses.dataclass(frozen=True)
class Curve:
    """What `plot.fit` draws."""

    predict: Callable[[Any, Any], list[Any]]
    x: Any
    data: Observations

    @classmethod
    def of(cls, predict: Any, x: Any, data: Observations) -> "Curve":
        """Copy the data, since the caller may fill the same arrays with the next ones."""
        template = Template(x)
        own = {n: a.copy() for n, a in enumerate(template.leaves) if type(a) is np.ndarray}
        data.values = [each.copy() for each in data.values]
        return cls(predict, template.tree(own, own.values()), data)


@solver_modes()
def curve_fit(
    model: Callable[[Any, Any], Any],
    params: Any,
    x: Any,
    y: Any,
    sigma: Any = None,
    *,
    absolute_sigma: bool = False,
    nan_policy: Literal["raise", "omit"] = "raise",
    **options: Any,
) -> FitResult:
    """Fit `model(params, x)` to the measurements `y`.

    ```python
    import jax.numpy as jnp
    from leafwise.optimize import curve_fit

    def decay(p, t):
        return p["height"] * jnp.exp(-t / p["tau"])

    t, counts = [0, 1, 2, 3, 4], [101, 59, 38, 22, 14]
    fit = curve_fit(decay, {"height": 90.0, "tau": 1.0}, t, counts, sigma=2.0)
    assert fit.success and abs(fit.params["tau"] - 2) < fit.stderr["tau"]
    ```

    Lists, pandas objects and masked arrays work. A point that is masked, or whose `sigma` is
    infinite, counts neither in the fit nor in the degrees of freedom.

    Args:
        model: A function that JAX can trace, whose result is like `y`.
        params: The start: any pytree.
        x: Any pytree. A DataFrame arrives as a dict of its columns.
        y: An array, or a pytree of arrays for several data sets at once.
        sigma: The errors of `y`: a number, one per point, or a covariance matrix. For a
            pytree, it may be a tree of those. A quantity is converted to the unit of `y`.
            Complex errors hold those of the real and the imaginary part.
        absolute_sigma: Whether `sigma` holds the true errors. By default it only weighs the
            points, and the errors are scaled to the scatter of the residuals, as in SciPy.
        nan_policy: `"omit"` leaves out the points at which `x`, `y` or `sigma` is NaN.
        **options: Those of [`least_squares`][leafwise.optimize.least_squares]. Here `in_axes`
            has three entries, for `params`, `x` and `y`, and `sigma` goes with `y`.
    """
    if nan_policy not in ("raise", "omit"):
        raise ValueError(f'nan_policy is {nan_policy!r}. Give "raise" or "omit".')
    if not callable(model):
        raise TypeError(f"Expected a model first, then the parameters; got {brief(model)}.")
    in_axes = options.pop("in_axes", None)
    axes = (in_axes,) * 3 if in_axes is None or is_axis(in_axes) else in_axes
    if not isinstance(axes, (tuple, list)) or len(axes) != 3:
        raise ValueError(
            f"in_axes is {in_axes!r}. Give three entries, for params, x and y, "
            "such as (None, None, 0)."
        )
    _check_signature(model)
    model, has_aux = unjitted(model), options.get("has_aux", False)
    check_pairing(x, y, sigma)
    data = observed(y, sigma, axes[2], nan_policy == "omit")
    misfit = Misfit(data, has_aux)
    x, alternatives = filled(as_arrays(x, "x"), axes[1], nan_policy == "omit")

    def omits_more(params: Any, axis: Any, tie: Any) -> bool:
        return bool(alternatives) and omit_dependents(
            data, misfit, model, params, [x, *alternatives], (axis, axes[1]), tie
        )

    def fit() -> FitResult:
        weights, points = weights_of(data)
        if not np.any(points):
            raise ValueError(
                "No point is left to fit: each is masked, NaN or has an infinite sigma."
            )
        if in_axes is not None:
            y_axes = _alone([0 if is_mapped else None for is_mapped in data.is_mapped])
            options["in_axes"] = axes[0], None, axes[1], y_axes, misfit.axes(weights)
        arguments = Arguments(model, x, _alone(data.values), weights)
        return fit_residuals(
            misfit, params, arguments, points, absolute_sigma=absolute_sigma, **options
        )

    omits_more(params, axes[0], options.get("tie"))
    result = fit()
    # The start can hide that a point depends on x, as a step of height 0 does.
    while omits_more(result.params, None if in_axes is None else 0, None):
        result = fit()
    for lane, refusal in data.refusals.items():
        if not result.success[lane]:
            result.message[lane] = refusal
    if in_axes is None:
        result._held("").curve = Curve.of(functools.partial(misfit.predict, model), x, data)
    return result


def _check_signature(model: Any) -> None:
    """Tell a model that is written for SciPy, as `f(x, a, b)`."""
    code = getattr(model, "__code__", None)
    if (
        type(model) is types.FunctionType
        and code
        and code.co_argcount - len(model.__defaults__ or ()) > 2
    ):
        raise TypeError(
            f"The model takes {', '.join(code.co_varnames[: code.co_argcount])}, but it is called "
            "as model(params, x), with all parameters in one tree. For a function f(x, a, b), "
            "pass `lambda p, x: f(x, **p)` and a dict of starts."
        )


def _alone(leaves: list[Any]) -> Any:
    """Unwrap a single leaf, so that messages call it `y`, and not `y[0]`."""
    return leaves[0] if len(leaves) == 1 else leaves
