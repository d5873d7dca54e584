"""One end of a confidence interval, by the profile likelihood, as MINOS finds it."""

from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from leafwise.optimize._objective import Objective, Squares, Values
from leafwise.optimize._solvers import LossSearch, SquaresSearch

_MAX_POINTS = 120
_PRECISION = 1e-5
# Penalties in units of `errordef`, for a miss as large as the step. The least penalized loss is
# on the profile whatever the miss, so a mild one serves, and is far quicker to minimize. Only
# a bound must be met to within the precision.
_MILD, _STIFF = 100, 1e6
_JUMPS = "is where the loss jumps, or the refits fail: the data may allow more"


class NotLeastError(Exception):
    """The fit is a local minimum only, so no rise above it marks an interval."""


class _Point(NamedTuple):
    """A point of a profile. `sigmas`, the root of the loss's rise, grows about linearly."""

    distance: float
    sigmas: float
    x: np.ndarray


class Profile:
    """One finished fit, which can be repeated with one value held."""

    def __init__(self, fit: Any, spread: Any, lane: tuple[int, ...], level: float) -> None:
        objective, x, self._mapping = fit.objective, fit.fields.x[lane], fit.mapping
        if lane:
            objective = objective.lane(*lane)
            objective.function.trouble = []
            self._mapping = fit.mapping and fit.mapping.lane(*lane)
        elif fit.mapping and not fit.coordinates.tie and objective.function.is_double:
            self._mapping = Values(objective.function, is_repeated=True).function
        self._objective, self._x, self._scale = objective, x, fit.scale[lane]
        self._space, self._values = fit.coordinates, fit.values[lane]
        self._errors = spread.covariance().errors(None)[lane] if fit.mapping else ()
        self._is_chi2 = isinstance(objective, Squares) and not spread.is_robust
        noise = spread.errordef, spread.dof, fit.fields.get("cost", fit.fields.fun)
        self._errordef, dof, self._best = (np.asarray(each)[lane] for each in noise)
        # Student's t makes this the F-test where the noise is an estimate.
        self._goal = scipy.special.stdtrit(dof, (1 + level) / 2)
        # Data without noise leave only rounding, which has no profile.
        terms = abs(objective.jacobian(x)) @ np.abs(x) if dof < np.inf else 0
        floor = np.sum((10 * objective.eps * terms) ** 2)
        self._is_exact = self._errordef <= floor
        self._rounding = max(self._errordef / 1e3, 1e3 * objective.eps * abs(self._best))
        self._rounding += floor * dof if floor else 0
        # The loss at `x` itself is remembered, so ask for that at a neighbouring double.
        near = np.nextafter(x, np.where(x > objective.low, objective.low, objective.high))
        if abs((now := objective.value(near)) - self._best) > self._rounding:
            raise ValueError(
                f"The loss at `params` was {self._best:.6g} in the fit, and is {now:.6g} now, "
                "so a variable that the function reads has changed. Fit again."
            )

    def end(self, entry: int, side: int, error: float, scale: float) -> tuple[float, str]:
        """Give the low (0) or high (1) end of a value, and a remark if it is no ordinary one."""
        center, goal, sign = self._values[entry], self._goal, 2 * side - 1
        bound = self._space.varying_bounds[side][entry]
        if (source := self._space.sources[entry]) < 0 and np.isfinite(error):
            error = max(error, self._reach(entry))
        if not error or (self._is_exact and np.isfinite(error)):
            return center + sign * min(goal * error, abs(bound - center)), ""
        if not np.isfinite(self._errordef):
            return bound, "is open: no data are left over to tell the noise"
        size = error if np.isfinite(error) else 0.1 * (scale or 1)
        path, beyond, distance = [_Point(0.0, 0.0, self._x)], None, goal * size
        for count in range(_MAX_POINTS):
            last, room = path[-1], sign * (bound - center)
            if room <= last.distance * (1 + _PRECISION):
                return bound, "is its bound: the data would allow more"
            value = center + sign * distance if distance < room else bound
            distance = min(distance, room)
            if source >= 0:
                loss, x = self._held(source, value, distance, path)
            else:
                pulled = _Pulled(self._objective, self._mapping, entry, value, distance)
                start, reached = pulled.nearest(last.x, self._scale)
                if sign * (value - reached) > _PRECISION * distance and value != bound:
                    bound = reached  # It can't get any further, as at the edge of a domain.
                    continue
                stiffness = _STIFF if value == bound else _MILD * goal**2
                pulled.weight = stiffness * self._errordef
                loss, x = _least(pulled, start, self._scale)
                loss = self._objective.value(x) if loss < np.inf else loss
            if self._best - loss > self._rounding:
                name, k = ("chi2", 2) if self._is_chi2 else ("the loss", 1)
                raise NotLeastError(
                    f"{value:.6g}, {name} is {k * loss:.6g} instead of {k * self._best:.6g}. "
                    "Fit from there."
                )
            if loss == np.inf:  # The other entries may keep up with a shorter step.
                distance = last.distance + (distance - last.distance) / 4
                if distance - last.distance <= _PRECISION * max(distance, 1e-6 * size):
                    remark = "is where the function ends: the data would allow more"
                    return center + sign * last.distance, remark
                continue
            here = _Point(distance, np.sqrt(max(loss - self._best, 0) / self._errordef), x)
            path, beyond = (path, here) if here.sigmas > goal else ([*path, here], beyond)
            width = 1 - path[-1].distance / beyond.distance if beyond else np.inf
            is_met, near = abs(here.sigmas / goal - 1) <= _PRECISION, path[-1].distance
            is_level = np.isinf(error) and path[-1].sigmas < goal / 100 and not is_met
            if is_level and beyond and near < -sign * center <= beyond.distance:
                # Others can make up for a factor's size, but not for its sign. So approach
                # zero by ratios.
                if (left := abs(center) - near) < 1e-12 * abs(center):
                    return 0.0, "is 0: the loss does not rise before the sign changes"
                distance = abs(center) - left / 10
            elif is_met or width <= _PRECISION:
                value = value if source >= 0 else self._mapping.value(x)[entry]
                return value, _JUMPS if is_level else ""
            else:
                distance = _next_distance(path, beyond, goal, count)
            if distance > 1e9 * (scale + size):
                break
        return bound, "was not found: the loss does not rise that far"

    def _reach(self, entry: int) -> float:
        """Give the most that one standard error of one coordinate moves a computed value.

        Its own error is of first order, and so is zero at an extreme, as at a sphere's pole.
        """
        errors = np.diag(np.where(np.isfinite(self._errors), self._errors, 0))
        points = np.clip(self._x + errors, self._objective.low, self._objective.high)
        center = self._mapping.value(self._x)[entry]
        reach = max(abs(self._mapping.value(x)[entry] - center) for x in points)
        return reach if reach > 100 * self._objective.eps * abs(center) else 0.0

    def _held(self, source: int, value: float, distance: float, path: list[_Point]) -> Any:
        """Fit with an entry of `x` held, from the last point or the profile's secant."""
        objective, last = self._objective.holding(source, value), path[-1]
        before = path[-2] if path[1:] else last
        share = (distance - last.distance) / (last.distance - before.distance or 1)
        starts = [last.x, last.x + share * (last.x - before.x)]
        start = min(np.clip(starts, objective.low, objective.high), key=objective.value)
        return _least(objective, start, self._scale)


class _Pulled(Objective):
    """A loss plus a quadratic penalty, which holds a value that is computed from `x`."""

    weight = 1.0

    def __init__(self, base: Any, mapping: Any, entry: int, target: Any, unit: Any) -> None:
        super().__init__(base.function, base.constraints)
        self._base, self._mapping, self._entry = base, mapping, entry
        self._target, self._unit = target, unit

    def _miss(self, x: np.ndarray) -> float:
        return (self._mapping.value(x)[self._entry] - self._target) / self._unit

    def _pull(self, x: np.ndarray) -> np.ndarray:
        return 2 * self._miss(x) * self._mapping.derivative(x)[self._entry] / self._unit

    def value(self, x: np.ndarray) -> float:
        return np.fmin(self._base.value(x) + self.weight * self._miss(x) ** 2, np.inf)

    def gradient(self, x: np.ndarray) -> np.ndarray:
        return self._base.gradient(x) + self.weight * self._pull(x)

    def nearest(self, x: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, float]:
        """Give a point of the box that comes nearest to the target, and its value."""
        box = np.transpose([self.low / scale, self.high / scale])

        def square(u: np.ndarray) -> tuple[float, np.ndarray]:
            return self._miss(u * scale) ** 2, self._pull(u * scale) * scale

        # A value may have no slope at its extreme or on an edge, so this starts a little aside.
        start = np.clip(x / scale + 1e-3, box[:, 0] + 1e-3, box[:, 1] - 1e-3)
        found = scipy.optimize.minimize(square, start, jac=True, bounds=box, tol=1e-15)
        x = np.clip(found.x * scale, self.low, self.high)
        return x, self._mapping.value(x)[self._entry]


def _least(objective: Objective, x: np.ndarray, scale: np.ndarray) -> tuple[float, Any]:
    """Give the least loss and where it is. It is infinite if the constraints can't be met."""
    if objective.value(x) < np.inf and (objective.low < objective.high).any():
        kind: Any = SquaresSearch if isinstance(objective, Squares) else LossSearch
        x = kind(objective, None, {}).solve(x, scale).x
    for rule in objective.constraints:
        reached, slack = rule.value(x), objective.eps**0.4 * (abs(rule.jacobian(x)) @ scale)
        if not np.all((rule.low - slack <= reached) & (reached <= rule.high + slack)):
            return np.inf, x
    return objective.value(x), x


def _next_distance(path: list[_Point], beyond: Any, goal: float, count: int) -> float:
    """Extrapolate until the end is bracketed. Then use false position, with some bisection."""
    last = path[-1]
    if beyond is None:
        growth = (goal / last.sigmas) ** (1 + count) if last.sigmas else np.inf
        # After a short step, as near the edge of the function, the next is not much longer.
        return min(last.distance * growth, 5 * last.distance - 4 * path[-2].distance)
    bisects = count % 4 == 3 or (last.distance and last.sigmas < goal / 100)
    share = 0.5 if bisects else (goal - last.sigmas) / (beyond.sigmas - last.sigmas)
    return last.distance + share * (beyond.distance - last.distance)
