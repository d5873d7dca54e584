"""A second opinion on whether a solver has converged, which allows for rounding.

SciPy's tests assume double precision. With coarser numbers, or a loss whose changes
drown in its size, it may report success at the start, or failure at the minimum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.optimize

from leafwise.optimize._constraints import active_normals
from leafwise.optimize._objective import Objective

Gradient = Callable[[np.ndarray], np.ndarray]

OVERRULED = -1
"""The status of a fit that SciPy wrongly called a success."""


def scale(objective: Objective, x: np.ndarray) -> np.ndarray:
    """Give each entry's size, here or at the start, or 1 where it has none."""
    size = np.maximum(np.abs(x), np.abs(objective.space.x0))
    # An interior method moves a start of 0 off its bound by 1e-10.
    size[(objective.space.x0 == 0) & (size <= 2e-10)] = 0
    return np.where(size > 0, size, 1.0)


def resolution(objective: Objective, x: np.ndarray) -> np.ndarray:
    """Give the step per entry that surely changes a smooth loss near its minimum."""
    return min(8 * np.sqrt(objective.eps), 0.1) * scale(objective, x)


def is_minimum(
    objective: Objective, gradient: Gradient, x: np.ndarray, constraints: Sequence[Any] = ()
) -> bool:
    """Tell whether the slope turns uphill within one `resolution` of `x`.

    Slopes stay accurate where rounding has made the loss itself flat.
    """
    space, step = objective.space, resolution(objective, x)
    slope = gradient(x) * step
    blocked = np.where(slope > 0, x - space.low, space.high - x) <= step
    normals = active_normals(list(constraints), x, step)
    if normals is None:
        return False
    if slope.any():
        whole, slope = np.linalg.norm(slope), np.where(blocked, 0.0, slope)
        if not np.isfinite(whole):
            return False
        if len(normals):
            normals = np.where(blocked, 0.0, normals * step)
            slope = slope - normals.T @ scipy.optimize.nnls(normals.T, slope)[0]
            if np.linalg.norm(slope) <= 1e-2 * whole:
                return True
        if not slope.any():
            return True
        downhill = -step * slope / np.abs(slope).max()
    else:  # A minimum, a saddle, or a plateau on which the slope has underflowed.
        downhill = np.where(blocked, -step, step)
    return bool(gradient(np.clip(x + downhill, space.low, space.high)) @ downhill > 0)


def is_unmoved(objective: Objective, x: np.ndarray) -> bool:
    """Tell whether `x` is the start, for all that the loss can resolve."""
    return bool(np.all(np.abs(x - objective.space.x0) <= resolution(objective, x) / 8))


def mark_stuck(found: scipy.optimize.OptimizeResult, objective: Objective) -> None:
    """Turn a success at the start into a failure that says what to do."""
    wider = ", pass x64=True" if objective.eps > np.finfo(float).eps else ""
    mark_failed(
        found,
        "The solver did not leave the start, which is no solution: the function is flat "
        f"there, or its changes are lost to rounding. Start elsewhere{wider}, or rescale.",
    )


def mark_failed(found: scipy.optimize.OptimizeResult, reason: str) -> None:
    """Overrule SciPy's report of success."""
    found.update(
        success=False,
        status=OVERRULED,
        message=f"{reason} (SciPy said: {found.get('message')})",
    )
