"""Ask Marquardt's method for solutions, and hold them to the first test of the verdict."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from leafwise.optimize._solvers._marquardt import Marquardt
from leafwise.optimize._solvers._solve import CONVERGED
from leafwise.optimize._tracing._objective import UNSUPPORTED
from leafwise.optimize._verdict._quadratic import from_jacobian, inverse
from leafwise.optimize._verdict._settled import MAX_TOLERANCE, is_plain, is_settled
from leafwise.optimize._verdict._squares import Squares, point_of_squares

_MAX_EVALUATIONS = 60
# A fit with a larger Jacobian gains little from the loop, and could not be interrupted in it.
_MAX_ENTRIES = 1 << 20


class Proposal(NamedTuple):
    """Where the loop ended. For a batch, each field has a leading axis."""

    x: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray
    scale: np.ndarray
    evaluations: np.ndarray
    passes: np.ndarray

    def fields(self) -> dict[str, Any]:
        """Give SciPy's fields for a success."""
        counts = self.evaluations if self.evaluations.ndim else int(self.evaluations)
        return {
            "success": True,
            "status": 2,
            "message": CONVERGED,
            "nfev": counts,
            "njev": counts,
        }


def loop_for(
    landscape: Squares, mode: str, budget: int | None
) -> tuple[Marquardt, list[Any]]:
    """Give the loop, and its last two arguments."""
    dtype, bounds = landscape.objective.call.buffer.dtype, [landscape.low, landscape.high]
    limits = [landscape.robust.scale, min(budget or np.inf, _MAX_EVALUATIONS)]
    loop = Marquardt(mode, landscape.robust.loss, bool(np.isfinite(bounds).any()))
    return loop, [np.array(bounds, dtype), np.array(limits, dtype)]


def judged(
    landscape: Squares, starts: np.ndarray, arrays: Sequence[Any], tolerance: float
) -> Proposal:
    """Read the results of the loop, and tell which are solutions."""
    x, residuals, jacobian, unit = (np.array(each, float) for each in arrays[:4])
    bounds, eps = (landscape.low, landscape.high), landscape.eps
    if (dtype := landscape.objective.call.buffer.dtype) != x.dtype:
        for bound in bounds:  # The loop had them rounded.
            x = np.where(x == bound.astype(dtype), bound, x)
    valid = np.isfinite(
        jacobian.sum(axis=(-2, -1)) + residuals.sum(axis=-1) + x.sum(axis=-1)
    )
    valid &= np.all((landscape.low <= starts) & (starts <= landscape.high), axis=-1)
    if not valid.all():
        x[~valid], residuals[~valid], jacobian[~valid] = np.nan_to_num(starts[~valid]), 0, 0
    linearized = landscape.robust.linearized(residuals, jacobian)
    point = point_of_squares(x, np.fmax(np.abs(x), unit), linearized, bounds, eps)
    units = point.movable * inverse(np.sqrt(point.curvature))
    model = from_jacobian(linearized[2], linearized[1], units, eps)
    allowed = min(tolerance, MAX_TOLERANCE) * point.loss
    passes = (
        valid & is_settled(point, model, eps, allowed) & is_plain(point, model, starts, eps)
    )
    return Proposal(x, residuals, jacobian, point.scale, np.array(arrays[4], int), passes)


def first_try(landscape: Squares, start: np.ndarray) -> Proposal | None:
    """Run the loop on a single fit, if its function is small and plain enough."""
    objective, survey = landscape.objective, landscape.objective.survey
    is_small = landscape.is_dense and objective.size * start.size <= _MAX_ENTRIES
    if not is_small or survey.hides_rules or survey.holds_objects or survey.loops:
        return None
    loop, arguments = loop_for(landscape, objective.modes[0], None)
    try:
        arrays = objective.run(loop, start.astype(objective.call.buffer.dtype), *arguments)
    except UNSUPPORTED:
        return None
    return judged(landscape, start, arrays, 0.0)
