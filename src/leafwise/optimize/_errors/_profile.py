"""One end of a confidence interval, by the profile likelihood, as MINOS finds it."""

from typing import NamedTuple

import numpy as np
import scipy.special

from leafwise.optimize._errors._residuals import Noise
from leafwise.optimize._solution import Solution

_MAX_POINTS = 120
_PRECISION = 1e-5
_AT_BOUND = "is its bound: the data would allow more"


class _Point(NamedTuple):
    """A point of a profile. `sigmas`, the root of the loss's rise, grows about linearly."""

    distance: float
    sigmas: float
    x: np.ndarray


class Profile:
    """One finished fit, which can be repeated with one value held."""

    def __init__(
        self, solution: Solution, lane: tuple[int, ...], noise: Noise, level: float
    ) -> None:
        self._solution, self._lane = solution, lane
        self._objective, self._x = solution.objective(lane), solution.fields.x[lane]
        self._errordef, dof = (np.asarray(each)[lane] for each in noise)
        self._best = np.asarray(solution.fields["cost" if solution.is_squares else "fun"])[
            lane
        ]
        self._rounding = max(
            1e-3 * self._errordef, 1e3 * self._objective.eps * abs(self._best)
        )
        # Student's t makes this the F-test where the noise is an estimate.
        tail = (1 + level) / 2
        self._goal = (
            scipy.special.stdtrit(dof, tail) if dof < np.inf else scipy.special.ndtri(tail)
        )
        self._is_exact = False
        if dof < np.inf:  # Data without noise leave only rounding, which has no profile.
            terms = abs(self._objective.jacobian(self._x)) @ np.abs(self._x)
            self._is_exact = self._errordef <= (10 * self._objective.eps) ** 2 * (
                terms @ terms
            )

    def check_unchanged(self) -> None:
        """Refuse a function that no longer gives the loss that was fitted."""
        loss = self._objective.value(self._x)
        if abs(loss - self._best) > self._rounding and not self._is_exact:
            raise ValueError(
                f"The loss at `params` was {self._best:.6g} in the fit, and is {loss:.6g} now, "
                "so a variable that the function reads has changed. Fit again."
            )

    def end(self, entry: int, sign: int, error: float, scale: float) -> tuple[float, str]:
        """Give one end of a value's interval, and a remark if it is no ordinary one."""
        center, goal = self._solution.values[self._lane][entry], self._goal
        if not np.isfinite(self._errordef):
            return sign * np.inf, "was not found: no data are left over to tell the noise"
        if not self._errordef or not error:
            return center, ""
        low, high = (side[entry] for side in self._solution.coordinates.varying_bounds)
        bound, other = (high, low) if sign > 0 else (low, high)
        room = abs(bound - center)
        if self._is_exact and np.isfinite(error):
            return center + sign * min(goal * error, room), ""
        if not room or (
            np.isnan(error) and room < min(abs(other - center), _PRECISION * scale)
        ):
            return bound, _AT_BOUND
        size = error if np.isfinite(error) else 0.1 * scale
        path, beyond, distance = [_Point(0.0, 0.0, self._x)], None, min(goal * size, room)
        for count in range(_MAX_POINTS):
            value, last = bound if distance == room else center + sign * distance, path[-1]
            start = self._start(path, distance, entry, value)
            loss, x = self._solution.refit(self._lane, entry, value, start)
            if self._best - loss > self._rounding:
                return np.nan, (
                    f"is NaN, since there is a better minimum at {value:.6g}, where the "
                    f"loss is {loss:.6g} for {self._best:.6g}. Fit again from there"
                )
            if loss == np.inf:  # The other entries may keep up with a shorter step.
                distance = last.distance + (distance - last.distance) / 4
                if distance - last.distance <= _PRECISION * max(distance, 1e-6 * size):
                    remark = "is where the function ends: the data would allow more"
                    return center + sign * last.distance, remark
                continue
            here = _Point(distance, np.sqrt(max(loss - self._best, 0) / self._errordef), x)
            if abs(here.sigmas - goal) <= _PRECISION * goal:
                return value, ""
            if here.sigmas > goal:
                beyond = here
            elif distance == room:
                return bound, _AT_BOUND
            else:
                path.append(here)
            if (
                beyond
                and beyond.distance - path[-1].distance <= _PRECISION * beyond.distance
            ):
                return value, ""
            distance = min(_next_distance(path, beyond, goal, count), room)
            if distance > 1e9 * (scale + size):
                break
        return sign * np.inf, "was not found: the loss does not rise that far"

    def _start(
        self, path: list[_Point], distance: float, entry: int, value: float
    ) -> np.ndarray:
        """Give the last point of the profile, or its continuation if the loss is less there."""
        objective, last = self._objective, path[-1]
        source = self._solution.coordinates.sources[entry]
        if len(path) < 2 or source < 0:
            return last.x
        share = (distance - last.distance) / (last.distance - path[-2].distance)
        starts = np.array([last.x, last.x + share * (last.x - path[-2].x)])
        starts[:, source] = value
        return min(np.clip(starts, objective.low, objective.high), key=objective.value)


def _next_distance(
    path: list[_Point], beyond: _Point | None, goal: float, count: int
) -> float:
    """Extrapolate until the end is bracketed. Then use false position, with some bisection."""
    last = path[-1]
    if beyond is None:
        growth = (goal / last.sigmas) ** (1 + count) if last.sigmas else np.inf
        # After a short step, as near the edge of the function, the next is not much longer.
        return min(last.distance * growth, 5 * last.distance - 4 * path[-2].distance)
    share = 0.5 if count % 4 == 3 else (goal - last.sigmas) / (beyond.sigmas - last.sigmas)
    return last.distance + share * (beyond.distance - last.distance)
