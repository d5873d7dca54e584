"""Fit a model to measured data."""

import types
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np

from leafwise._text import brief
from leafwise.optimize import _curves
from leafwise.optimize._least_squares import axes_for, least_squares
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._result import FitResult

T = TypeVar("T")


@solver_modes()
def curve_fit(
    model: Callable[[Any, Any], Any],
    params: T,
    x: Any,
    y: Any,
    sigma: Any = None,
    *,
    absolute_sigma: bool = False,
    nan_policy: Literal["raise", "omit"] = "raise",
    **options: Any,
) -> FitResult[T]:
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

    Lists, pandas objects and the masked arrays of NumPy and astropy work. A point that is
    masked, or whose `sigma` is infinite, counts neither in the fit nor in `dof`, and its entry
    in `fun` is 0. A missing value of `x` leaves out every point whose prediction depends on it.
    Pass masked data as arguments: if the model closes over an astropy array, JAX drops its
    mask and its unit.

    With units, the model returns plain numbers in the unit of `y`, and `sigma` is converted to
    that unit.

    With `in_axes`, `sigma` may be shared or given for each fit. A fit with NaN in its own data,
    an error of zero or a start outside the bounds fails alone, and raises nothing. One whose
    derivative is NaN at some point is fitted by SciPy, which takes much longer. So keep a
    parameter out of a base that may be zero: write `t**0.5 / tau**0.5` for `(t / tau) ** 0.5`.

    Args:
        model: A function whose result is like `y`. JAX traces it, unless you pass
            `jac="2-point"` or `"3-point"`. It then gets NumPy leaves, and nothing is compiled.
        params: The start: any pytree.
        x: Any pytree. A DataFrame arrives as a dict of its columns, which `x.time` also reads.
            Integers arrive as floats, so that no power overflows, unless the model needs
            integers, as for an index.
        y: An array, or a pytree of arrays for several data sets at once.
        sigma: The errors of `y`: a number, one per point, or a covariance matrix. For a
            pytree, it may be a tree of those. For complex `y`, a real error holds for both
            parts, and `0.1 + 2j` gives each part its own.
        absolute_sigma: Whether `sigma` holds the true errors. By default it only weighs the
            points, and the errors are scaled to the scatter of the residuals, as in SciPy.
        nan_policy: `"omit"` leaves out the points at which `x`, `y` or `sigma` is NaN.
        **options: Those of [`least_squares`][leafwise.optimize.least_squares]. Here `in_axes`
            has three entries, for `params`, `x` and `y`, and `sigma` goes with `y`.

    Raises:
        ValueError: If pandas objects have the same labels in different orders, since rows pair
            by position. If `sigma` can't be converted to the unit of `y`, or data sets measure
            one thing in different units. If there are as many fits as points, and `sigma` can
            be read in two ways.
        TypeError: If `x` or `params` holds a `Quantity`, whose unit the model would not get.
    """
    if nan_policy not in ("raise", "omit"):
        raise ValueError(f'nan_policy is {nan_policy!r}. Give "raise" or "omit".')
    _check_model(model)
    in_axes = options.pop("in_axes", None)
    axes = axes_for(in_axes, ["params", "x", "y"])
    _curves.check_pairing(x, y, sigma)
    data = _curves.Data(y, sigma, axes[2], nan_policy == "omit")
    versions = _curves.filled(_curves.as_arrays(x, "x"), axes[1], nan_policy == "omit")
    has_aux, is_traced = options.get("has_aux", False), options.get("jac") is None
    curve = _curves.Curve(model, versions[0], data, has_aux, is_traced)

    def fit() -> FitResult[T]:
        weights, matrices = data.weights()
        factors: Any = None if np.all(weights == 1) else weights
        if in_axes is not None:
            lanes: list[Any] = [
                0 if np.ndim(each) > 1 else None for each in (data.y, factors)
            ]
            lanes.append(
                [None if each is None or each.ndim < 3 else 0 for each in matrices]
            )
            options["in_axes"] = axes[0], None, axes[1], *lanes
        args = model, curve.x, data.y, factors, matrices
        return least_squares(curve, params, args, absolute_sigma=absolute_sigma, **options)

    _curves.omit_dependents(curve, params, versions, axes[:2])
    result, end_axes = fit(), (None if in_axes is None else 0, axes[1])
    # The start can hide that a point depends on x, as a step of height 0 does.
    while _curves.omit_dependents(curve, result.params, versions, end_axes):
        result = fit()
    for lane, refusal in data.refusals.items():
        result.message[lane] = refusal
    return result


def _check_model(model: Any) -> None:
    """Refuse swapped arguments, and a model that is written for SciPy, as `f(x, a, b)`."""
    if not callable(model):
        raise TypeError(f"Expected a model first, then the parameters; got {brief(model)}.")
    if type(model) is types.FunctionType:
        names = model.__code__.co_varnames[: model.__code__.co_argcount]
        if len(names) - len(model.__defaults__ or ()) > 2:
            raise TypeError(
                f"The model takes {', '.join(names)}, but it is called as model(params, x), "
                "with all parameters in one tree. For a function f(x, a, b), pass "
                "`lambda p, x: f(x, **p)` and a dict of starts."
            )
