"""Many independent least-squares fits: in compiled code first, and by SciPy where that fails."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy.optimize import OptimizeResult

from leafwise._core.leaves import is_array, is_enum, is_inexact
from leafwise.optimize import _verdict
from leafwise.optimize._objective import Squares, Values, Vectorized
from leafwise.optimize._solution import Solution
from leafwise.optimize._solvers._marquardt import Marquardt
from leafwise.optimize._solvers._search import Search, failure, for_verdict
from leafwise.optimize._solvers._single import broken_bounds
from leafwise.optimize._solvers._squares import SquaresSearch, fields_at
from leafwise.optimize._solvers._watch import progress_bar

_MAX_STORED_JACOBIANS = 1 << 23
# Every lane of a chunk waits for the slowest, so a hard one is left to SciPy.
_MAX_EVALUATIONS = 60


def solve_batch(search: SquaresSearch, count: int, progress: bool) -> Solution:
    """Fit every lane. A lane that can't be fitted fails, with its reason in `message`."""
    objective, function = search.objective, search.objective.function
    coordinates, mapped = function.coordinates, function.call.mapped
    batch, starts = Vectorized(function, count), coordinates.starts(mapped, count)
    if not mapped.keys() & coordinates.free.spans.keys():  # A shared start must be valid.
        starts[:] = coordinates.checked_start(coordinates.start)
    fields = OptimizeResult()
    with progress_bar(progress, unit=" fits", total=count) as advance:
        for lanes in batch.chunks:
            found = _together(search, batch, lanes, starts[lanes])
            advance(int(found["success"].sum()))
            for n in np.flatnonzero(~found["success"]):
                alone = _alone(search, int(lanes[n]), starts[lanes[n]])
                for key, column in found.items():
                    column[n] = alone.get(key, np.nan)
                advance(1)
            found |= fields_at(objective, found["x"], found["fun"], found["jac"])
            if starts.size * function.size > _MAX_STORED_JACOBIANS:
                del found["jac"]
            for key, column in found.items():
                if key not in fields:
                    fields[key] = np.zeros((count, *column.shape[1:]), column.dtype)
                fields[key][lanes] = column
    return _solution(objective, batch, fields)


def _together(search: Search, batch: Vectorized, lanes: Any, starts: Any) -> dict[str, Any]:
    """Run the compiled loop on a chunk. A success is an end that the verdict confirms."""
    objective, robust = search.objective, search.objective.robust
    low, high = bounds = np.array([objective.low, objective.high])
    modes = () if callable(robust.loss) or objective.is_sparse else batch.modes
    is_bounded = bool(np.isfinite(bounds).any())
    loops = [Marquardt(mode, robust.loss, is_bounded) for mode in modes]
    limits = [robust.scale, min(search.options.get("max_nfev") or np.inf, _MAX_EVALUATIONS)]
    success = np.all((low <= starts) & (starts <= high), axis=1)
    if arrays := batch.first(loops, lanes, starts, bounds, limits):
        x, fun, columns, unit, counts = map(np.array, arrays)
        jac = columns.mT
        for bound in bounds if objective.eps > 1e-10 else ():  # The loop has rounded them.
            x = np.where(x == bound.astype(np.float32), bound, x)
        squares = for_verdict(objective)._replace(
            residuals=lambda at: fun if at is x else batch.values(lanes, at),
            jacobian=lambda _: jac,
        )
        success &= _verdict.confirm_batch(squares, x, low, high)
    else:
        fun, counts = np.zeros((len(lanes), objective.function.size)), np.zeros(len(lanes))
        x, unit, jac = starts.copy(), starts.copy(), fun[..., None] * starts[:, None]
        success[:] = False
    found = {"x": x, "fun": fun, "jac": jac, "unit": unit, "success": success}
    found |= {"nfev": counts.astype(int), "njev": counts.astype(int)}
    found["message"] = np.full(len(lanes), "The loss rises in every direction.", object)
    return found | {"status": np.full(len(lanes), search.converged)}


def _alone(search: Search, lane: int, start: np.ndarray) -> dict[str, Any]:
    """Fit one lane as a single fit would."""
    objective = search.objective.lane(lane)
    try:
        start = objective.function.coordinates.checked_start(start)
        objective.function.check_start(start, needs_slope=search.needs_slope)
    except (ValueError, ArithmeticError, jax.errors.JaxRuntimeError) as error:
        return failure(str(error)) | {"nfev": 1, "njev": 0}
    own = SquaresSearch(objective, search.method, search.options)
    jacobian = objective.jacobian((found := own.solve(start)).x)
    jacobian = jacobian.toarray() if objective.is_sparse else jacobian
    return {"njev": 0, **found, "jac": jacobian, "unit": own.unit}


def _solution(objective: Squares, batch: Vectorized, fields: Any) -> Solution:
    """Complete the fields, which have the lanes on their first axis."""
    function, coordinates, x = objective.function, objective.function.coordinates, fields.x
    values, slopes, scale = x, None, np.fmax(np.abs(x), fields.pop("unit"))
    if mapping := Values(function).function:
        mapped = Vectorized(mapping, len(x))
        values, slopes = mapped.joined(mapped.derivatives, x)
        is_outside = coordinates.outside(values).any(axis=1)
        for lane in np.flatnonzero(fields.success & is_outside):
            for key, value in broken_bounds(coordinates, values[lane]).items():
                fields[key][lane] = value
    if function.call.has_aux:
        fields.aux = batch.aux(x)

    def linearizations() -> Iterator[Any]:
        for lanes in batch.chunks:
            # Under a robust loss, `jac` is weighted.
            if "jac" in fields and objective.robust.loss == "linear":
                yield fields.fun[lanes], fields.jac[lanes]
            else:
                yield batch.derivatives(lanes, x[lanes])

    def repeated(array: Any) -> Any:
        xp = jax.numpy if isinstance(array, jax.Array) else np
        return xp.broadcast_to(array, (len(x), *np.shape(array)))

    given = function.call.mapped
    others = {
        index: given[index] if index in given else jax.tree.map(repeated, leaf)
        for index, leaf in enumerate(coordinates.template.leaves)
        if index not in coordinates.varying.spans
        and (is_array(leaf) or is_inexact(leaf) or is_enum(leaf))
    }
    rest = values, lambda: slopes, scale, linearizations, others
    return Solution(fields, objective, mapping, *rest)
