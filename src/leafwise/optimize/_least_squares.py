"""`scipy.optimize.least_squares` on a tree, with standard errors."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from leafwise._batch import is_axis
from leafwise.optimize import _objective
from leafwise.optimize._coordinates import Coordinates, Template
from leafwise.optimize._curves import Curve
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._objective import Call
from leafwise.optimize._result import FitResult, result_of
from leafwise.optimize._solvers import SquaresSearch, solve, solve_batch

T = TypeVar("T")


@solver_modes()
def least_squares(
    residuals: Callable[..., Any],
    params: T,
    args: Any = (),
    method: str | None = None,
    *,
    jac: Literal["2-point", "3-point"] | None = None,
    bounds: Any = None,
    callback: Callable[..., Any] | None = None,
    free: Any = None,
    has_aux: bool = False,
    x64: bool | None = None,
    progress: bool = False,
    tie: Callable[[T], T] | None = None,
    absolute_sigma: bool = False,
    in_axes: Any = None,
    **options: Any,
) -> FitResult[T]:
    """Minimize the sum of squares of `residuals(params, *args)`, which may be any pytree.

    ```python
    import numpy as np
    from leafwise.optimize import least_squares

    x, y = np.array([0.0, 1.0, 2.0]), np.array([1.1, 2.8, 5.1])
    fit = least_squares(lambda p, x, y: p["a"] * x + p["b"] - y, {"a": 1.0, "b": 0.0}, (x, y))
    assert abs(fit.params["a"] - 2) < fit.stderr["a"] < 0.2
    ```

    The result also has `cov`, `stderr`, `corr`, `chi2` and `dof`. The error of a parameter
    that the data do not determine is infinite.

    Args:
        residuals: A function that JAX can trace, unless `jac` is given.
        params: The start: any pytree.
        args: More arguments for `residuals`.
        method: `"trf"`, `"dogbox"` or `"lm"`. The default is MINPACK's Levenberg-Marquardt
            method where that applies, and else or after it `"trf"`.
        jac: Take finite differences. The function then gets NumPy doubles, and nothing is
            traced or compiled. A step at which it raises a `ValueError` or an
            `ArithmeticError` is shortened. The steps adapt to narrow features and to noise,
            unless `diff_step` sets them, relative to the parameters, or `jac_sparsity` is given.
        bounds: As for [`minimize`][leafwise.optimize.minimize], like the next six.
        callback: Its `intermediate_result` also has `cost`.
        free: Which parts to optimize.
        has_aux: Whether the function returns `(residuals, aux)`.
        x64: `True` insists on doubles, and `False` follows JAX's mode. The default is
            double precision wherever that suits the function.
        progress: Show a bar.
        tie: Computes some leaves from the others.
        absolute_sigma: Whether the residuals are already divided by their true errors. By
            default, the errors take the scatter of the residuals as the noise.
        in_axes: Do many independent fits. It has one entry for `params` and one for each of
            `args`, as for `jax.vmap`. Every field of the result then has a leading axis.
        **options: SciPy's: `loss`, `f_scale`, `jac_sparsity`, `ftol`, `max_nfev` and so on.

    Raises:
        ValueError: As `minimize` does, and if two pairs in `bounds` could also be SciPy's
            `(lows, highs)`.
    """
    if jac not in (None, *_objective.ORDERS):
        raise ValueError(
            f'jac is {jac!r}. Leave it out for exact derivatives, or give "2-point" or "3-point".'
        )
    args = args if type(args) is tuple else (args,)
    # `curve_fit` comes here too. Its arguments have names, and its `x` should be floats.
    curve = residuals if isinstance(residuals, Curve) else None
    names, floats = (Curve.NAMES, 1) if curve else (None, None)
    mapped, count = dict[int, Any](), 0
    if in_axes is not None:
        if callback is not None:
            raise TypeError(
                "With in_axes=, the fits run in compiled code, which has no callback. "
                "Use progress=True."
            )
        (params, *args), mapped, count = _lanes(params, args, in_axes, names)
    coordinates = Coordinates(params, free, bounds, tie, x64, traces=jac is None)
    coordinates.check_pairs(bounds)
    call = Call(residuals, coordinates, tuple(args), False, has_aux, names, floats, mapped)
    search = SquaresSearch.of(_objective.function_of(call, jac), method, options)
    solution = (
        solve_batch(search, count, progress) if count else solve(search, callback, progress)
    )
    return result_of(solution, absolute_sigma=absolute_sigma, jac=jac, curve=curve)


def axes_for(in_axes: Any, names: list[str]) -> Any:
    """Give an entry of `in_axes` for each of the arguments that have these `names`."""
    axes = [in_axes] * len(names) if in_axes is None or is_axis(in_axes) else in_axes
    if not isinstance(axes, (tuple, list)) or len(axes) != len(names):
        raise ValueError(
            f"in_axes is {in_axes!r}. Give a tuple of {len(names)} entries, for "
            f"{', '.join(names)}. Each is an axis, or None for what all fits share."
        )
    return axes


def _lanes(params: Any, args: Any, in_axes: Any, names: Any) -> tuple[Any, Any, int]:
    """Give the trees of the first fit, the mapped leaves by position, and the number of fits."""
    given = Template(args)
    _objective.check_rows(given.leaves, functools.partial(given.name, "args"))
    names = ["params", *(names or (f"args[{n}]" for n in range(len(args))))]
    trees = [params, *_objective.without_tables(args)]
    return _objective.split_lanes(trees, axes_for(in_axes, names), names)
