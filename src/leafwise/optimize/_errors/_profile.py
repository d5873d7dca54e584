"""Confidence intervals by profiling: move one parameter, and fit the others again."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import scipy.special

from leafwise.optimize._solvers._solve import Budgets, Effort, Solver, solve
from leafwise.optimize._solvers._squares_solver import squares_solver
from leafwise.optimize._solvers._watch import Watch
from leafwise.optimize._verdict._judge import Judge
from leafwise.optimize._verdict._landscape import Landscape
from leafwise.optimize._verdict._squares import Squares

_MAX_POINTS = 60
_PRECISION = 1e-5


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
        tail = (1 + level) / 2
        sigmas = (
            scipy.special.ndtri(tail)
            if self.dof is None
            else scipy.special.stdtrit(self.dof, tail)
        )
        center, best = self.x[entry], self.landscape.loss(self.x)
        if not np.isfinite(self.errordef):
            return sign * np.inf, "was not found: no data are left over to tell the noise"
        if not self.errordef or not error:
            return center, ""
        bound = (self.landscape.high if sign > 0 else self.landscape.low)[entry]
        room, is_known = abs(bound - center), np.isfinite(error)
        # The profile is followed in sigmas, against which the distance is nearly straight.
        inner, outer, x = (0.0, 0.0), None, self.x
        distance = min(
            sigmas * error if is_known else 0.1 * self.scale[entry],
            10 * self.scale[entry] + 10 * error * is_known,
            room,
        )
        for count in range(_MAX_POINTS):
            loss, there = self._least(
                x, entry, bound if distance == room else center + sign * distance
            )
            rise = (loss - best) / self.errordef
            if rise < -1e-3 and best - loss > 1e3 * self.landscape.eps * abs(best):
                return np.nan, (
                    f"is NaN, since there is a better minimum at {there[entry]:.6g}, where the "
                    f"loss is {loss:.6g} for {best:.6g}. Fit again from there"
                )
            height = np.sqrt(max(rise, 0))
            if abs(height - sigmas) <= _PRECISION * sigmas:
                return center + sign * distance, ""
            if height > sigmas:
                outer = distance, height
            elif distance == room:
                return bound, "is its bound: the data would allow more"
            else:
                inner, x = (distance, height), there
            if outer is None:
                growth = sigmas / height if height else np.inf
                distance = min(
                    distance * min(growth ** (1 + count), 8 if height > 0.5 else 4), room
                )
                if distance > 1e9 * (
                    self.scale[entry] + error * is_known if is_known else self.scale[entry]
                ):
                    break
            elif outer[0] - inner[0] <= _PRECISION * outer[0]:
                if np.isfinite(outer[1]):
                    return center + sign * distance, ""
                return center + sign * inner[
                    0
                ], "is where the function or its fit ends, short of the level"
            else:
                share = (sigmas - inner[1]) / (outer[1] - inner[1])
                share = 0.5 if not np.isfinite(outer[1]) or count % 4 == 3 else share
                distance = inner[0] + share * (outer[0] - inner[0])
        return sign * np.inf, "was not found: the loss does not rise that far"

    def _least(
        self, near: np.ndarray, entry: int, value: float
    ) -> tuple[float, np.ndarray]:
        """Give the least loss with `entry` at `value`, and where that is."""
        landscape = self.landscape.holding(entry, value)
        starts = [near]
        if near[entry] != self.x[entry]:  # The other entries probably go on as they began.
            starts.append(
                self.x
                + (near - self.x) * (value - self.x[entry]) / (near[entry] - self.x[entry])
            )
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
