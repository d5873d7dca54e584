"""`scipy.optimize.root` on a tree."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.optimize

from leafwise.optimize import _verdict
from leafwise.optimize._objective import Objective
from leafwise.optimize._result import FitResult, fit_result
from leafwise.optimize._space import Space
from leafwise.optimize._watch import progress_bar, tree_callback

_WITH_JACOBIAN = ("hybr", "lm")
_MINPACK_STALLED = (3, 4, 5, 6, 7, 8)


def root(
    fun: Callable[..., Any],
    params: Any,
    args: Any = (),
    method: str = "hybr",
    *,
    bounds: Any = None,
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    free: Any = None,
    has_aux: bool = False,
    x64: bool = False,
    progress: bool = False,
) -> FitResult:
    """Find the parameters at which every leaf of `fun(params, *args)` is zero.

    ```python
    from leafwise.optimize import root

    fit = root(lambda p: [p["x"] ** 2 - 2, p["x"] - p["y"]], {"x": 1.0, "y": 0.0})
    assert fit.success and abs(fit.params["y"] - 2**0.5) < 1e-5
    ```

    No method of SciPy's `root` keeps to bounds, so a root outside them is a failure. The
    arguments are those of [`minimize`][leafwise.optimize.minimize]; a callback with a
    second parameter also gets the residuals as a vector.
    """
    method = method.lower()
    space = Space(params, free, bounds, x64)
    objective = Objective(fun, space, args, has_aux=has_aux, scalar=False)

    def jacobian(x: np.ndarray) -> np.ndarray:
        return objective.jacobian(x, start.size)

    with progress_bar(objective, "root", progress):
        start = objective.value(space.x0)
        if start.size < space.x0.size or (start.size > space.x0.size and method != "lm"):
            raise ValueError(
                f"There are {start.size} equations for {space.x0.size} unknowns. "
                "Choose the unknowns with free=, or use least_squares."
            )
        objective.check_start(
            start, jacobian(space.x0) if method in _WITH_JACOBIAN else None
        )
        settings = _with_defaults(method, objective, start, tol, options or {})
        found = scipy.optimize.root(
            objective.value,
            space.x0.copy(),
            method=method,
            jac=jacobian if method in _WITH_JACOBIAN else None,
            tol=tol,
            callback=tree_callback(callback, space, lambda x: {"fun": objective.value(x)}),
            options=settings,
        )
    _review(found, objective, method, tol is None and not options)
    return fit_result(found, objective)


def _with_defaults(
    method: str,
    objective: Objective,
    start: np.ndarray,
    tol: float | None,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    settings = dict(options)
    size = min(float(np.abs(start).max()), 1.0) or 1.0
    if tol is None and not any(key.endswith("tol") for key in options):
        if method in _WITH_JACOBIAN:
            settings["xtol"] = objective.eps ** (2 / 3)
        else:  # SciPy's is absolute, and would accept any start of a small function.
            settings["fatol"] = objective.eps ** (2 / 3) * size
    if method == "krylov":  # Its finite differences assume double precision.
        settings["jac_options"] = {
            "rdiff": np.sqrt(objective.eps),
            **options.get("jac_options", {}),
        }
    return settings


def _review(
    found: scipy.optimize.OptimizeResult, objective: Objective, method: str, defaults: bool
) -> None:
    x, space = np.atleast_1d(found.x), objective.space
    if found.success and _verdict.is_unmoved(objective, x) and not _is_root(objective, x):
        _verdict.mark_stuck(found, objective)
    elif method in _WITH_JACOBIAN and defaults and np.isfinite(x).all():
        square = np.size(found.fun) == x.size
        if (
            not found.success
            and found.status in _MINPACK_STALLED
            and _is_root(objective, x)
        ):
            found.update(
                success=True,
                status=1,
                message="Converged to the precision of the function.",
            )
        elif found.success and square and not _is_root(objective, x):
            _verdict.mark_failed(found, "The residuals are not zero. Start elsewhere.")
    outside = np.abs(np.clip(x, space.low, space.high) - x) > _verdict.resolution(
        objective, x
    )
    if found.success and outside.any():
        _verdict.mark_failed(
            found,
            f"The root has {space.first_name(outside)} outside its bounds. Start "
            "elsewhere, or use least_squares, which keeps to them.",
        )


def _is_root(objective: Objective, x: np.ndarray) -> bool:
    """Tell whether each residual is below its own change over one `resolution`."""
    value, step = objective.value(x), _verdict.resolution(objective, x)
    # Uneven directions, so that no residual is blind to all of them. No Jacobian is
    # formed, since some methods are chosen for problems too large for one.
    directions = np.random.default_rng(0).standard_normal((4, x.size))
    with np.errstate(invalid="ignore"):
        changes = [np.abs(objective.value(x + step * each) - value) for each in directions]
    return bool(np.all(np.abs(value) <= np.fmax.reduce(changes)) or not value.any())
