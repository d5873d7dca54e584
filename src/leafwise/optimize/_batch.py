"""Many independent least-squares fits: in compiled code first, and by SciPy where that fails."""

import copy
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy.optimize import OptimizeResult

from leafwise._core.leaves import is_array, is_enum, is_inexact
from leafwise.optimize._errors._covariance import Dense, errors_of
from leafwise.optimize._errors._profile import Profile, profile_of
from leafwise.optimize._finish import assembled, check_precision, term_sizes
from leafwise.optimize._result import FitResult, Live
from leafwise.optimize._solvers._proposals import judged, loop_for
from leafwise.optimize._solvers._solve import OVERRULED, loosest
from leafwise.optimize._solvers._squares_solver import (
    Settings,
    fields_at,
    fit_squares,
)
from leafwise.optimize._solvers._task import Task
from leafwise.optimize._solvers._watch import Watch, progress_bar
from leafwise.optimize._tracing._lanes import (
    Lanes,
    derivatives,
    in_chunks,
    one_lane,
    over_lanes,
    pick,
)
from leafwise.optimize._tracing._objective import UNSUPPORTED
from leafwise.optimize._verdict._squares import Squares

_MAX_STORED_JACOBIANS = 1 << 23


def fit_batch(
    task: Task,
    landscape: Squares,
    lanes: Lanes,
    settings: Settings,
    points: Any,
    progress: bool,
) -> FitResult:
    """Fit every lane. A lane that can't be fitted fails, with its reason in `message`."""
    batch = _Batch(task, landscape, lanes, settings, points)
    with progress_bar(
        progress, desc="least_squares", unit=" fits", total=lanes.count
    ) as bar:
        for count in batch.run():
            if bar is not None:
                bar.update(count)
    return batch.result()


class _Batch:
    def __init__(
        self, task: Task, landscape: Squares, lanes: Lanes, settings: Settings, points: Any
    ) -> None:
        self._task, self._landscape, self._lanes, self._settings = (
            task,
            landscape,
            lanes,
            settings,
        )
        space, count = task.coordinates, lanes.count
        self._points = np.broadcast_to(points, count)
        self._inputs = lanes.inputs(task.objective, task.widens)
        self._tie_inputs = {}
        if task.ties:
            self._tie_inputs = {
                n: self._inputs[n]
                for n in range(len(task.ties.call.inputs))
                if n in self._inputs
            }
        leaves = zip(space.free.indices, space.free.shapes, strict=True)
        starts = [
            np.broadcast_to(
                lanes.mapped[0].get(i, space.template.leaves[i]), (count, *shape)
            )
            for i, shape in leaves
        ]
        self._starts = space.free.vector(starts, (count,))
        if not lanes.mapped[0].keys() & space.free.spans.keys():
            self._starts[:] = space.checked_start(space.start)
        self._keeps_jacobians = (
            self._starts.size * task.objective.size <= _MAX_STORED_JACOBIANS
        )
        self._fields: dict[str, np.ndarray] = {}

    def run(self) -> Iterator[int]:
        """Fit the lanes, and yield how many more are done."""
        landscape, count = self._landscape, self._lanes.count
        passed, ends = np.zeros(count, bool), self._starts.copy()
        if not (callable(landscape.robust.loss) or landscape.sparsity):
            for lanes, arrays in self._chunks():
                proposal = judged(
                    landscape, self._starts[lanes], arrays, loosest(self._settings.options)
                )
                self._store(lanes, *proposal[:4], proposal.fields())
                passed[lanes] = (
                    proposal.passes
                    & (self._points[lanes] > 0)
                    & self._ties_hold(lanes, proposal.x)
                )
                ends[lanes] = proposal.x
                yield int(passed[lanes].sum())
        for lane in np.flatnonzero(~passed).tolist():
            self._fit_alone(lane, ends[lane] if self._settings.is_ordinary else None)
            yield 1

    def _chunks(self) -> Iterator[Any]:
        """Run the compiled loop, in the first mode that the function supports."""
        objective, budget = self._task.objective, self._settings.options.get("max_nfev")
        for mode in objective.modes:
            loop, arguments = loop_for(self._landscape, mode, budget)
            try:
                yield from in_chunks(
                    objective, loop, loop, self._inputs, self._starts, *arguments
                )
            except (*UNSUPPORTED, jax.errors.JaxRuntimeError):
                # What is left, as after a callback that raised in some lane, goes to SciPy.
                if not self._fields:
                    continue
            return

    def _ties_hold(self, lanes: np.ndarray, x: np.ndarray) -> Any:
        if self._task.ties is None:
            return True
        with jax.enable_x64(self._task.objective.x64):
            inputs = pick(self._tie_inputs, lanes)
        values = over_lanes(self._task.ties, "value", inputs, x)[0]
        return ~self._task.coordinates.outside(values).any(axis=1)

    def _lane(self, lane: int) -> tuple[Task, Squares]:
        task, landscape = copy.copy(self._task), self._landscape
        task.objective = one_lane(task.objective, self._inputs, lane)
        task.objectives, task.objective.trouble = [task.objective], None
        task.ties = task.ties and one_lane(task.ties, self._tie_inputs, lane)
        return task, Squares(
            task.objective,
            landscape.low,
            landscape.high,
            landscape.robust,
            landscape.sparsity,
        )

    def _fit_alone(self, lane: int, other: np.ndarray | None) -> None:
        task, landscape = self._lane(lane)
        size, unknowns = task.objective.size, self._starts.shape[1]
        try:
            if not self._points[lane]:
                raise ValueError("No valid point is left to fit.")
            start = task.coordinates.checked_start(self._starts[lane])
            task.check_start(start, needs_slope=landscape.sparsity is None)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            x = scale = np.full(unknowns, np.nan)
            residuals, jacobian = np.full(size, np.nan), np.full((size, unknowns), np.nan)
            found = {
                "success": False,
                "status": OVERRULED,
                "message": str(error),
                "nfev": 1,
                "njev": 0,
            }
        else:
            whole, scale = fit_squares(
                task, landscape, start, self._settings, Watch(), other
            )
            x, jacobian = whole.x, landscape.jacobian(whole.x)
            residuals, jacobian = (
                landscape.residuals(x),
                jacobian.toarray() if landscape.sparsity else jacobian,
            )
            found = {
                key: whole[key] or 0
                for key in ("success", "status", "message", "nfev", "njev")
            }
            found["success"] = bool(found["success"])
        self._store(
            np.array([lane]), x[None], residuals[None], jacobian[None], scale[None], found
        )

    def _store(
        self,
        lanes: np.ndarray,
        x: Any,
        residuals: Any,
        jacobian: Any,
        scale: Any,
        found: dict[str, Any],
    ) -> None:
        landscape = self._landscape
        fields = fields_at(x, residuals, jacobian, landscape)
        covariance, dof, variance = errors_of(
            fields["jac"],
            fields["cost"],
            self._points[lanes],
            landscape.eps,
            self._settings.absolute_sigma,
        )
        fields["terms"], fields["all_matter"] = term_sizes(fields["jac"], x)
        if not self._keeps_jacobians:
            del fields["jac"]
        fields |= {
            key: np.broadcast_to(
                np.array(value, object if key == "message" else None), lanes.shape
            )
            for key, value in found.items()
        }
        fields |= {"x": x, "dof": dof, "scale": scale, "variance": variance}
        fields |= vars(covariance)
        for key, value in fields.items():
            if key not in self._fields:
                self._fields[key] = np.zeros(
                    (self._lanes.count, *value.shape[1:]), value.dtype
                )
            self._fields[key][lanes] = value

    def result(self) -> FitResult:
        """Give the result, whose fields have the lanes on their first axis."""
        task, fields, count = self._task, dict(self._fields), self._lanes.count
        space, x = task.coordinates, fields["x"]
        covariance = Dense(*map(fields.pop, ("directions", "along", "eps")))
        terms = fields.pop("terms"), fields.pop("all_matter")
        del fields["scale"], fields["variance"]
        values, slopes = (
            derivatives(task.ties, self._tie_inputs, x) if task.ties else (x, None)
        )
        held = {
            index: self._lanes.mapped[0][index]
            if index in self._lanes.mapped[0]
            else _repeated(leaf, count)
            for index, leaf in enumerate(space.template.leaves)
            if index not in space.varying.spans
            and (is_array(leaf) or is_inexact(leaf) or is_enum(leaf))
        }
        live = Live(
            space, self._profile, None if self._keeps_jacobians else self._jacobians, held
        )
        result = assembled(
            OptimizeResult(fields),
            task,
            values,
            slopes,
            lambda: covariance,
            live,
            held,
            absolute=self._settings.absolute_sigma,
        )
        if task.objective.call.has_aux:
            result.aux = task.aux(over_lanes(task.objective, "aux", self._inputs, x))
        check_precision(task, result, *terms)
        return result

    def _profile(self, lane: tuple[int, ...]) -> Profile:
        x, scale, variance, dof = (
            self._fields[key][lane] for key in ("x", "scale", "variance", "dof")
        )
        return profile_of(
            self._lane(*lane)[1],
            x,
            scale,
            variance,
            None if self._settings.absolute_sigma else dof,
        )

    def _jacobians(self) -> np.ndarray:
        arrays = derivatives(self._task.objective, self._inputs, self._fields["x"])
        return self._landscape.robust.linearized(*arrays)[2]


def _repeated(leaf: Any, count: int) -> Any:
    def repeat(array: Any) -> Any:
        xp = jax.numpy if isinstance(array, jax.Array) else np
        return xp.broadcast_to(array, (count, *np.shape(array)))

    return jax.tree.map(repeat, leaf)
