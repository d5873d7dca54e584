"""The first test of the verdict. It takes leading axes, so it serves a batch too."""

from typing import Any

import numpy as np

from leafwise.optimize._verdict._flats import weak_entries
from leafwise.optimize._verdict._landscape import MAX_DENSE, Point, resolution
from leafwise.optimize._verdict._quadratic import Quadratic

MAX_TOLERANCE = 5e-4
"""However loose the user's tolerance, a loss that can fall by this share is no minimum."""


def rounding_gain(point: Point, eps: float) -> Any:
    """Give the change of the loss that comes from rounding the entries alone."""
    if point.curvature is None:
        return 0.0
    return np.sum(np.abs(point.curvature) * (resolution(eps) * point.x) ** 2, axis=-1)


def is_settled(point: Point, model: Quadratic, eps: float, allowed: Any) -> Any:
    """Tell whether Newton's step gains at most rounding, and what is `allowed`."""
    step, gain = np.abs(model.step()), model.gain()
    is_short = np.all(step <= np.sqrt(eps) * point.scale, axis=-1)
    return (
        (gain <= point.noise + allowed)
        | (is_short & (gain <= rounding_gain(point, eps)))
        | np.all(step <= resolution(eps) * np.abs(point.x), axis=-1)
    )


def is_plain(point: Point, model: Quadratic, start: np.ndarray, eps: float) -> Any:
    """Tell whether the model of Gauss and Newton leaves nothing to look into.

    That model can't see a saddle, but a solver stays on one only where symmetry holds it:
    along a flat direction, or in an entry that never left its `start`.
    """
    suspects = weak_entries(point, point.loss) | (point.movable & (point.x == start))
    needed = point.movable.sum(axis=-1)
    if point.x.shape[-1] > MAX_DENSE:  # A sparse model has only a few directions.
        needed = np.minimum(needed, model.slopes.shape[-1])
    is_zero = point.loss <= rounding_gain(point, eps)
    return is_zero | ((model.rank() >= needed) & ~suspects.any(axis=-1))
