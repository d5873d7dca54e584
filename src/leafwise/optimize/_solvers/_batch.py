"""Many independent least-squares fits: in compiled code first, and by SciPy where that fails."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from scipy.optimize import OptimizeResult

from leafwise._core.leaves import is_array, is_enum, is_inexact
from leafwise.optimize import _verdict
from leafwise.optimize._objective import Squares, Values, Vectorized
from leafwise.optimize._solution import Solution
from leafwise.optimize._solvers._marquardt import Marquardt
from leafwise.optimize._solvers._single import broken_bounds, refit
from leafwise.optimize._solvers._solve import OVERRULED, for_verdict
from leafwise.optimize._solvers._squares import fields_at, solve_residuals
from leafwise.optimize._solvers._watch import Watch, progress_bar

_MAX_STORED_JACOBIANS = 1 << 23
# Every lane of a chunk waits for the slowest, so a hard one is left to SciPy.
_MAX_EVALUATIONS = 60
_CONFIRMED = {"success": True, "status": 2, "message": "The loss rises in every direction."}


def solve_batch(
    objective: Squares,
    count: int,
    method: Any,
    options: Mapping[str, Any],
    progress: bool,
    jac: str | None,
) -> Solution:
    """Fit every lane. A lane that can't be fitted fails, with its reason in `message`."""
    batch = _Batch(objective, count, method, options)
    with progress_bar(progress, desc="least_squares", unit=" fits", total=count) as bar:
        for done in batch.run():
            if bar is not None:
                bar.update(done)
    return batch.solution(jac)


class _Batch:
    def __init__(
        self, objective: Squares, count: int, method: Any, options: Mapping[str, Any]
    ) -> None:
        self._objective, self._count, self._method, self._options = (
            objective,
            count,
            method,
            options,
        )
        function, self._coordinates = objective.function, objective.function.coordinates
        self._lanes = Vectorized(function, count)
        self._starts = self._coordinates.starts(function.call.mapped, count)
        if not function.call.mapped.keys() & self._coordinates.free.spans.keys():
            self._starts[:] = self._coordinates.checked_start(self._coordinates.start)
        self._keeps_jacobians = self._starts.size * function.size <= _MAX_STORED_JACOBIANS
        self._fields: dict[str, np.ndarray] = {}

    def run(self) -> Iterator[int]:
        """Fit the lanes, and yield how many more are done."""
        for lanes in self._lanes.chunks:
            ends, confirmed = self._fit_together(lanes)
            yield int(confirmed.sum())
            for lane, end in zip(lanes[~confirmed], ends[~confirmed], strict=True):
                self._fit_alone(lane, end)
                yield 1

    def _fit_together(self, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give where the compiled loop ends, and which of those points the verdict confirms."""
        objective, starts = self._objective, self._starts[lanes]
        bounds, robust = np.array([objective.low, objective.high]), objective.robust
        modes = () if callable(robust.loss) or objective.is_sparse else self._lanes.modes
        loops = [
            Marquardt(mode, robust.loss, bool(np.isfinite(bounds).any())) for mode in modes
        ]
        limits = [
            robust.scale,
            min(self._options.get("max_nfev") or np.inf, _MAX_EVALUATIONS),
        ]
        if not (arrays := self._lanes.first(loops, lanes, starts, bounds, limits)):
            return starts, np.zeros(len(lanes), bool)
        x, residuals, jacobian, unit, evaluations = arrays
        if objective.eps > 1e-10:  # The loop may have had the bounds rounded.
            for bound in bounds:
                x = np.where(x == bound.astype(np.float32), bound, x)
        squares = _verdict.Squares(
            lambda x: self._lanes.values(lanes, x)[0],
            lambda _: jacobian,
            objective.eps,
            for_verdict(objective).robust,
        )
        confirmed = _verdict.confirm_batch(
            squares, x, bounds=(objective.low, objective.high)
        )[1]
        confirmed &= np.all((objective.low <= starts) & (starts <= objective.high), axis=1)
        counts = evaluations.astype(int)
        self._store(
            lanes,
            x,
            residuals,
            jacobian,
            unit,
            _CONFIRMED | {"nfev": counts, "njev": counts},
        )
        return x, confirmed

    def _fit_alone(self, lane: int, end: np.ndarray) -> None:
        objective = self._objective.lane(lane)
        try:
            start = self._coordinates.checked_start(self._starts[lane])
            objective.function.check_start(start, needs_slope=not objective.is_sparse)
        except (ValueError, ArithmeticError, jax.errors.JaxRuntimeError) as error:
            x, residuals = np.nan * end, np.full(objective.function.size, np.nan)
            unit, jacobian = x, np.outer(residuals, x)
            found = {
                "success": False,
                "status": OVERRULED,
                "message": str(error),
                "nfev": 1,
            }
        else:
            other = None if self._options.get("max_nfev") else end
            found, unit = solve_residuals(
                objective, start, self._method, self._options, Watch(), other
            )
            x, jacobian = found["x"], objective.jacobian(found["x"])
            residuals = objective.residuals(x)
            jacobian = jacobian.toarray() if objective.is_sparse else jacobian
        kept = {key: found[key] for key in _CONFIRMED} | {
            k: found.get(k) or 0 for k in ("nfev", "njev")
        }
        self._store(
            np.array([lane]), x[None], residuals[None], jacobian[None], unit[None], kept
        )

    def _store(
        self,
        lanes: np.ndarray,
        x: Any,
        residuals: Any,
        jacobian: Any,
        unit: Any,
        found: dict[str, Any],
    ) -> None:
        fields = fields_at(self._objective, x, residuals, jacobian) | found
        fields |= {"x": x, "scale": np.fmax(np.abs(x), unit)}
        if not self._keeps_jacobians:
            del fields["jac"]
        for key, given in fields.items():
            value = np.asarray(given, object if key == "message" else None)
            if key not in self._fields:
                self._fields[key] = np.zeros((self._count, *value.shape[1:]), value.dtype)
            self._fields[key][lanes] = value

    def solution(self, jac: str | None) -> Solution:
        """Give the solution, whose fields have the lanes on their first axis."""
        objective, coordinates, fields = (
            self._objective,
            self._coordinates,
            OptimizeResult(self._fields),
        )
        x, scale, call = fields.x, fields.pop("scale"), objective.function.call
        values, slopes = x, None
        if mapping := Values(objective.function).function:
            mapped = Vectorized(mapping, self._count)
            values, slopes = mapped.joined(mapped.derivatives, x)
            for lane in np.flatnonzero(
                fields.success & coordinates.outside(values).any(axis=1)
            ):
                for key, value in broken_bounds(coordinates, values[lane]).items():
                    fields[key][lane] = value
        if call.has_aux:
            fields.aux = self._lanes.aux(x)

        def linearizations() -> Iterator[Any]:
            for lanes in self._lanes.chunks:
                # Under a robust loss, `jac` is weighted.
                if self._keeps_jacobians and objective.robust.loss == "linear":
                    yield fields.fun[lanes], fields.jac[lanes]
                else:
                    yield self._lanes.derivatives(lanes, x[lanes])

        def lane_of(lane: tuple[int, ...]) -> Squares:
            own = objective.lane(*lane)
            own.function.trouble = []
            return own

        def refit_lane(lane: tuple[int, ...], *held: Any) -> tuple[float, np.ndarray]:
            return refit(lane_of(lane), mapping and mapping.lane(*lane), scale[lane], *held)

        others = {
            index: call.mapped[index]
            if index in call.mapped
            else _repeated(leaf, self._count)
            for index, leaf in enumerate(coordinates.template.leaves)
            if index not in coordinates.varying.spans
            and (is_array(leaf) or is_inexact(leaf) or is_enum(leaf))
        }
        return Solution(
            fields,
            coordinates,
            values,
            lambda: slopes,
            scale,
            lane_of,
            refit_lane,
            objective.function.is_double,
            linearizations,
            others,
            jac,
        )


def _repeated(leaf: Any, count: int) -> Any:
    def repeat(array: Any) -> Any:
        xp = jax.numpy if isinstance(array, jax.Array) else np
        return xp.broadcast_to(array, (count, *np.shape(array)))

    return jax.tree.map(repeat, leaf)
