"""`scipy.optimize.least_squares` on a tree, with standard errors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise._batch import is_axis
from leafwise.optimize._batch import fit_batch
from leafwise.optimize._coordinates._bounds import check_reading
from leafwise.optimize._coordinates._space import Coordinates
from leafwise.optimize._errors._covariance import errors_of
from leafwise.optimize._errors._profile import profile_of
from leafwise.optimize._finish import finished
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._result import FitResult
from leafwise.optimize._solvers._proposals import first_try
from leafwise.optimize._solvers._squares_solver import (
    Settings,
    fields_at,
    fit_squares,
)
from leafwise.optimize._solvers._task import Task
from leafwise.optimize._solvers._watch import Watch, watching
from leafwise.optimize._tracing._call import Arguments
from leafwise.optimize._tracing._data import without_tables
from leafwise.optimize._tracing._lanes import Lanes
from leafwise.optimize._verdict._judge import Verdict
from leafwise.optimize._verdict._squares import Squares


@solver_modes()
def least_squares(
    residuals: Callable[..., Any],
    params: Any,
    args: Any = (),
    method: str = "trf",
    *,
    bounds: Any = None,
    callback: Callable[..., Any] | None = None,
    free: Any = None,
    has_aux: bool = False,
    x64: bool | None = None,
    progress: bool = False,
    tie: Callable[[Any], Any] | None = None,
    absolute_sigma: bool = False,
    in_axes: Any = None,
    **options: Any,
) -> FitResult:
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
        residuals: A function that JAX can trace.
        params: The start: any pytree.
        args: More arguments for `residuals`.
        method: `"trf"`, `"dogbox"` or `"lm"`.
        bounds: As for [`minimize`][leafwise.optimize.minimize], like the next six.
        callback: Its `intermediate_result` also has `cost`.
        free: Which parts to optimize.
        has_aux: Whether the function returns `(residuals, aux)`.
        x64: The precision.
        progress: Show a bar.
        tie: Computes some leaves from the others.
        absolute_sigma: Whether the residuals are already divided by their true errors. By
            default, the errors take the scatter of the residuals as the noise.
        in_axes: Do many independent fits. It has one entry for `params` and one for each of
            `args`, as for `jax.vmap`. Every field of the result then has a leading axis.
        **options: SciPy's: `loss`, `f_scale`, `jac_sparsity`, `ftol`, `max_nfev` and so on.
    """
    return fit_residuals(
        residuals,
        params,
        args if type(args) is tuple else (args,),
        None,
        method,
        bounds=bounds,
        callback=callback,
        free=free,
        has_aux=has_aux,
        x64=x64,
        progress=progress,
        tie=tie,
        absolute_sigma=absolute_sigma,
        in_axes=in_axes,
        **options,
    )


def fit_residuals(
    residuals: Callable[..., Any],
    params: Any,
    args: tuple[Any, ...],
    points: Any,
    /,
    method: str = "trf",
    *,
    bounds: Any = None,
    callback: Callable[..., Any] | None = None,
    free: Any = None,
    has_aux: bool = False,
    x64: bool | None = None,
    progress: bool = False,
    tie: Callable[[Any], Any] | None = None,
    absolute_sigma: bool = False,
    in_axes: Any = None,
    **options: Any,
) -> FitResult:
    """Do the fit. `points` counts the residuals that are data, if not all are."""
    lanes = None
    if in_axes is not None:
        if callback is not None:
            raise TypeError(
                "With in_axes=, the fits run in compiled code, which has no callback. "
                "Use progress=True."
            )
        lanes = _lanes(params, args, in_axes)
        params, *rest = lanes.first
        args = Arguments(*rest) if isinstance(args, Arguments) else tuple(rest)
    space, settings = (
        Coordinates(params, free, bounds, tie, x64),
        Settings(method, options, absolute_sigma),
    )
    check_reading(bounds, space.start, space.low, space.high)
    settings.check(space)
    start = space.start if lanes else space.checked_start(space.start)
    task = Task(residuals, space, args, scalar=False, has_aux=has_aux)
    landscape = settings.landscape(task)
    points = task.objective.size if points is None else points
    if lanes:
        return fit_batch(task, landscape, lanes, settings, points, progress)

    is_unwatched = callback is None and not progress
    proposal = (
        first_try(landscape, start) if settings.is_ordinary and is_unwatched else None
    )
    if proposal and proposal.passes and not task.checked_ties(Verdict(proposal.x)).reason:
        found, scale = OptimizeResult(proposal.fields(), x=proposal.x), proposal.scale
        value, jacobian = proposal.residuals, proposal.jacobian
    else:
        watch = Watch(callback, task.tree, functools.partial(_progress, landscape))
        with watching(task.objective, watch, "least_squares", progress):
            task.check_start(start, needs_slope=landscape.sparsity is None)
            other = proposal.x if proposal else None
            found, scale = fit_squares(task, landscape, start, settings, watch, other)
        jacobian, value = landscape.jacobian(found.x), landscape.residuals(found.x)
    found.update(fields_at(found.x, value, jacobian, landscape))
    covariance, dof, variance = errors_of(
        found.jac, found.cost, points, landscape.eps, absolute_sigma
    )
    found.dof = int(dof)
    profile = profile_of(
        landscape, found.x, scale, variance, None if absolute_sigma else found.dof
    )
    return finished(
        found, task, start, landscape, lambda: covariance, profile, absolute=absolute_sigma
    )


def _progress(landscape: Squares, x: np.ndarray) -> dict[str, Any]:
    return {"fun": landscape.residuals(x).copy(), "cost": landscape.loss(x)}


def _lanes(params: Any, args: tuple[Any, ...], in_axes: Any) -> Lanes:
    names = (
        args._fields
        if isinstance(args, Arguments)
        else [f"args[{n}]" for n in range(len(args))]
    )
    axes = [in_axes] * (1 + len(args)) if is_axis(in_axes) else in_axes
    if not isinstance(axes, (tuple, list)) or len(axes) != 1 + len(args):
        raise ValueError(
            f"in_axes is {in_axes!r}. Give a tuple of {1 + len(args)} entries: one for params, "
            "and one for each of args. Each is an axis, or None for what all fits share."
        )
    return Lanes([params, *map(without_tables, args)], axes, ["params", *names])
