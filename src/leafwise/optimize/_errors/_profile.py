"""Confidence intervals by profiling: move one parameter, and fit the others again."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

from leafwise.optimize._solvers._solve import Budgets, Effort, Solver, solve
from leafwise.optimize._solvers._squares_solver import squares_solver
from leafwise.optimize._solvers._watch import Watch
from leafwise.optimize._verdict._judge import Judge
from leafwise.optimize._verdict._landscape import Landscape
from leafwise.optimize._verdict._squares import Squares

_MAX_POINTS = 120
_PRECISION = 1e-5


class _Station(NamedTuple):
    """A point of a profile. Its distance grows about as the root of the loss's rise does."""

    distance: float
    sigmas: float
    x: np.ndarray


def _next_distance(
    path: list[_Station], beyond: _Station | None, goal: float, count: int
) -> float:
    last = path[-1]
    if beyond is None:
        growth = (goal / last.sigmas) ** (1 + count) if last.sigmas else np.inf
        # After a short step, as near the edge of the function, the next is not much longer.
        return min(
            last.distance * growth, last.distance + 4 * (last.distance - path[-2].distance)
        )
    share = 0.5 if count % 4 == 3 else (goal - last.sigmas) / (beyond.sigmas - last.sigmas)
    return last.distance + share * (beyond.distance - last.distance)


@dataclasses.dataclass(frozen=True)
class Profile:
    """A finished fit, which can be repeated with one entry held.

    Attributes:
        errordef: The rise of the loss at one standard error.
        dof: The degrees of freedom, if `errordef` was estimated from the residuals.
    """

    landscape: Landscape
    x: np.ndarray
    scale: np.ndarray
    solver: Callable[[Landscape], Solver]
    errordef: float
    dof: int | None

    def end(self, entry: int, sign: int, level: float, error: float) -> tuple[float, str]:
        """Give one end of an entry's interval, and a remark if it is no ordinary one."""
        if not np.isfinite(self.errordef):
            return sign * np.inf, "was not found: no data are left over to tell the noise"
        center, best = self.x[entry], self.landscape.loss(self.x)
        if not self.errordef or not error:
            return center, ""
        tail = (1 + level) / 2
        goal = (
            scipy.special.ndtri(tail)
            if self.dof is None
            else scipy.special.stdtrit(self.dof, tail)
        )
        bound = (self.landscape.high if sign > 0 else self.landscape.low)[entry]
        if self._is_rounding and np.isfinite(error):
            return center + sign * min(goal * error, abs(bound - center)), ""
        room, size = (
            abs(bound - center),
            error if np.isfinite(error) else 0.1 * self.scale[entry],
        )
        path, beyond, distance = [_Station(0.0, 0.0, self.x)], None, min(goal * size, room)
        for count in range(_MAX_POINTS):
            loss, x = self._least(
                path, entry, bound if distance == room else center + sign * distance
            )
            if best - loss > max(
                1e-3 * self.errordef, 1e3 * self.landscape.eps * abs(best)
            ):
                return np.nan, (
                    f"is NaN, since there is a better minimum at {x[entry]:.6g}, where the "
                    f"loss is {loss:.6g} for {best:.6g}. Fit again from there"
                )
            here = _Station(distance, np.sqrt(max(loss - best, 0) / self.errordef), x)
            if abs(here.sigmas - goal) <= _PRECISION * goal:
                return x[entry], ""
            if loss == np.inf:  # The other entries may keep up with a shorter step.
                distance = path[-1].distance + (distance - path[-1].distance) / 4
                if distance - path[-1].distance <= _PRECISION * max(distance, 1e-6 * size):
                    return path[-1].x[
                        entry
                    ], "is where the function ends: the data would allow more"
                continue
            if here.sigmas > goal:
                beyond = here
            elif distance == room:
                return bound, "is its bound: the data would allow more"
            else:
                path.append(here)
            if (
                beyond
                and beyond.distance - path[-1].distance <= _PRECISION * beyond.distance
            ):
                return x[entry], ""
            distance = min(_next_distance(path, beyond, goal, count), room)
            if distance > 1e9 * (self.scale[entry] + size):
                break
        return sign * np.inf, "was not found: the loss does not rise that far"

    @functools.cached_property
    def _is_rounding(self) -> bool:
        """Whether the estimated noise is mere rounding, so that the loss has no profile."""
        if self.dof is None:
            return False
        terms = self.landscape.point(self.x, self.scale).curvature @ self.x**2
        return bool(self.errordef <= (10 * self.landscape.eps) ** 2 * terms)

    def _least(
        self, path: list[_Station], entry: int, value: float
    ) -> tuple[float, np.ndarray]:
        """Give the least loss with `entry` at `value`, and where that is."""
        landscape, last = self.landscape.holding(entry, value), path[-1].x
        starts = [last]
        if len(path) > 1 and (trend := last - path[-2].x)[entry]:
            starts.append(last + trend * (value - last[entry]) / trend[entry])
        start = min(
            (np.clip(x, landscape.low, landscape.high) for x in starts), key=landscape.loss
        )
        if landscape.loss(start) == np.inf:
            return np.inf, start
        judge = Judge(landscape, start, self.scale, lambda _: "a parameter", is_warm=True)
        # From so near, the verdict's own Newton steps mostly do.
        verdict = judge(start)
        for _ in range(10):
            if verdict.is_step:
                verdict = judge(verdict.x)
        if verdict.reason:
            solver = self.solver(landscape)
            other = solve(solver, judge, Watch(), budgets=Budgets(), effort=Effort(2))[1]
            verdict = min(other, verdict, key=lambda each: landscape.loss(each.x))
        x = landscape.feasible(verdict.x, self.scale)
        return (np.inf, start) if x is None else (landscape.loss(x), x)


def profile_of(
    landscape: Squares, x: np.ndarray, scale: np.ndarray, variance: float, dof: int | None
) -> Profile:
    """Prepare for intervals. `dof` is given if the `variance` is an estimate."""
    robust = {"loss": landscape.robust.loss, "f_scale": landscape.robust.scale}
    solver = functools.partial(squares_solver, method="trf", options=robust, watch=Watch())
    return Profile(landscape, x, scale, solver, variance / 2, dof)
