"""Look for a clearly better point than the one at which a solver stopped.

SciPy's first steps and its tests assume parameters of size one. Far from that, it may stop
early and call it success. The fit then starts again from the point found here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
from scipy.optimize import OptimizeResult

from leafwise.optimize._objective import Objective
from leafwise.optimize._verdict import is_minimum, mark_failed, resolution, scale

Solve = Callable[[np.ndarray], OptimizeResult]

_RESTARTS = 4
_CLEAR_GAIN = 1e-3
_COUNTERS = ("nfev", "njev", "nhev", "nit")


def with_restarts(
    solve: Solve, better: Callable[[OptimizeResult], np.ndarray | None], x0: np.ndarray
) -> OptimizeResult:
    """Solve, and again from each point that `better` finds."""
    found = solve(x0)
    for _ in range(_RESTARTS):
        if (start := better(found)) is None:
            return found
        earlier, found = found, solve(start)
        found.update(
            {n: found[n] + earlier[n] for n in _COUNTERS if found.get(n) and earlier.get(n)}
        )
    if better(found) is not None:
        mark_failed(
            found,
            "The solver keeps stopping where the loss still falls. Rescale the problem.",
        )
    return found


def scaled_descent(objective: Objective, x: np.ndarray) -> np.ndarray | None:
    """Descend for a while with each parameter in units of its own size."""
    space = objective.space
    if not objective.value_and_grad(x)[0] <= objective.value_and_grad(space.x0)[0]:
        x = space.x0
    elif is_minimum(objective, objective.gradient, x):
        return None
    unit = scale(objective, x)
    loss, gradient = objective.value_and_grad(x)
    size = np.abs(gradient * unit).max()
    if not 0 < size < np.inf:
        return None

    def scaled(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = objective.value_and_grad(z * unit)
        return value / size, slope * unit / size

    bounds = scipy.optimize.Bounds(space.low / unit, space.high / unit)
    options = {"ftol": 0, "gtol": objective.eps, "maxiter": 100}
    with np.errstate(all="ignore"):
        z = scipy.optimize.minimize(
            scaled, x / unit, method="L-BFGS-B", jac=True, bounds=bounds, options=options
        ).x
    point = np.clip(z * unit, space.low, space.high)
    return (
        point
        if _is_clear_gain(objective, x, loss, point, objective.value_and_grad(point)[0])
        else None
    )


def gauss_newton(
    objective: Objective, found: OptimizeResult, cost_at: Callable[[np.ndarray], float]
) -> np.ndarray | None:
    """Try the step that the linear model asks for, free of any trust region."""
    space, jacobian = objective.space, found.jac
    if not (found.cost > 0 and np.isfinite(jacobian).all()):
        return None
    norms = np.linalg.norm(jacobian, axis=0)
    gap = np.where(found.grad > 0, found.x - space.low, space.high - found.x)
    movable = (norms > 0) & (gap > resolution(objective, found.x))
    # First without the parameters that barely matter, which the full step sends far away.
    for moved in (movable & (norms > 1e-3 * norms.max()), movable):
        columns, pull = jacobian[:, moved] / norms[moved], found.grad[moved] / norms[moved]
        step = np.zeros_like(found.x)
        step[moved] = (
            -np.linalg.lstsq(columns.T @ columns, pull, objective.eps)[0] / norms[moved]
        )
        for fraction in 0.25 ** np.arange(8):
            if -fraction * found.grad @ step < _CLEAR_GAIN * found.cost:
                break
            point = np.clip(found.x + fraction * step, space.low, space.high)
            if _is_clear_gain(objective, found.x, found.cost, point, cost_at(point)):
                return point
    return None


def _is_clear_gain(
    objective: Objective, x: np.ndarray, loss: float, point: np.ndarray, lower: Any
) -> bool:
    moved = np.any(np.abs(point - x) > resolution(objective, x) / 8)
    return bool(moved and np.isfinite(lower) and loss - lower > _CLEAR_GAIN * abs(loss))
