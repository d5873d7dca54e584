"""Confidence intervals by the profile likelihood, as MINOS finds them."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from leafwise._core.support import warn
from leafwise._core.traversal import steps_of
from leafwise._select import select_groups
from leafwise.optimize._coordinates import Template
from leafwise.optimize._errors._spread import Spread
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._objective import Values
from leafwise.optimize._solution import Solution

_LISTED_REMARKS = 6
_MAX_POINTS = 120
_PRECISION = 1e-5


@solver_modes()
def intervals(
    fit: Solution, spread: Spread, params: Any, selector: Any, level: float
) -> Any:
    """Give the low and the high ends, each a part of the tree, or a tuple of the selected parts."""
    space, success = fit.coordinates, np.asarray(fit.fields.success)
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}. Give a probability, such as 0.95 for 95%.")
    if not success.ndim and not success:
        raise ValueError(
            f"An interval needs a minimum. The fit failed: {fit.fields.message}"
        )
    # A mask of entries has the shape of a leaf in one fit.
    one = space.tree(fit.values[0]) if success.ndim else params
    groups = select_groups(one, selector, data_only=True)
    wanted, parts, spans = np.zeros(len(spread.names), bool), [], space.varying.spans
    for place in (place for group, _ in groups for place in group):
        paths = (steps_of(path)[: len(place.steps)] for path in space.paths)
        below = [index for index, steps in enumerate(paths) if steps == place.steps]
        if spans.keys().isdisjoint(below):
            raise ValueError(f"{place} is not a free parameter, so it has no interval.")
        marks = np.ravel(True if place.entries is None else place.entries)
        for own in (wanted[spans[index]] for index in below if index in spans):
            own |= np.repeat(marks, own.size // marks.size)
        parts.append((Template(place.value), below))
    is_one = len(groups) == len(parts) == 1 and not groups[0][1]

    def shaped(values: np.ndarray) -> Any:
        """Give the selected parts with these ends. A held leaf keeps its value."""
        leaves = dict(enumerate(Template(params).leaves))
        leaves.update(
            zip(spans, (a[()] for a in space.varying.arrays(values)), strict=True)
        )
        trees = [part.tree(range(len(own)), map(leaves.get, own)) for part, own in parts]
        return trees[0] if is_one else tuple(trees)

    return tuple(map(shaped, _ends(fit, spread, np.flatnonzero(wanted).tolist(), level)))


def _ends(fit: Solution, spread: Spread, entries: list[int], level: float) -> np.ndarray:
    """Give the low and the high ends of all values, with NaN for those that are not wanted."""
    errors, scales = spread.errors(), fit.scale
    if spread.slopes is not None:
        scales = np.vecdot(np.abs(spread.slopes), scales[..., None, :])
    ends, remarks = np.full((2, *errors.shape), np.nan), []
    for lane in map(tuple, np.argwhere(fit.fields.success).tolist()):
        profile, where = (
            _Profile(fit, spread, lane, level),
            "".join(f" in lane {n}" for n in lane),
        )
        try:
            for entry, side in itertools.product(entries, (0, 1)):
                at, name = (*lane, entry), spread.names[entry] or "the parameter"
                ends[side][at], remark = profile.end(entry, side, errors[at], scales[at])
                if remark:
                    remarks.append(
                        f"The {('low', 'high')[side]} end of {name}{where} {remark}."
                    )
        except _NotLeastError as error:
            if not lane:
                raise ValueError(*error.args) from None
            ends[:, *lane] = np.nan
            remarks.append(f"The ends{where} are NaN. {error}")
    if remarks:
        more = len(remarks) - _LISTED_REMARKS
        rest = [f"{more} more ends are like these."] * (more > 0)
        warn(" ".join(remarks[:_LISTED_REMARKS] + rest))
    return ends


class _NotLeastError(Exception):
    """The fit is a local minimum only, so no rise above it marks an interval."""


class _Point(NamedTuple):
    """A point of a profile. `sigmas`, the root of the loss's rise, grows about linearly."""

    distance: float
    sigmas: float
    x: np.ndarray


class _Profile:
    """One finished fit, which can be repeated with one value held."""

    def __init__(self, fit: Solution, spread: Spread, lane: Any, level: float) -> None:
        self._fit, self._lane, self._names = fit, lane, spread.names
        self._objective, self._x = objective, x = fit.objective(lane), fit.fields.x[lane]
        noise = spread.errordef, spread.dof, fit.fields["cost" if fit.is_squares else "fun"]
        self._errordef, dof, self._best = (np.asarray(each)[lane] for each in noise)
        self._rounding = max(1e-3 * self._errordef, 1e3 * objective.eps * abs(self._best))
        # Student's t makes this the F-test where the noise is an estimate.
        self._goal = scipy.special.stdtrit(dof, (1 + level) / 2)
        # Data without noise leave only rounding, which has no profile.
        terms = abs(objective.jacobian(x)) @ np.abs(x) if dof < np.inf else 0
        self._is_exact = self._errordef <= np.sum((10 * objective.eps * terms) ** 2)
        if (
            abs((now := objective.value(x)) - self._best) > self._rounding
            and not self._is_exact
        ):
            raise ValueError(
                f"The loss at `params` was {self._best:.6g} in the fit, and is {now:.6g} now, "
                "so a variable that the function reads has changed. Fit again."
            )

    def end(self, entry: int, side: int, error: float, scale: float) -> tuple[float, str]:
        """Give the low (0) or high (1) end of a value, and a remark if it is no ordinary one."""
        center, goal, sign = self._fit.values[self._lane][entry], self._goal, 2 * side - 1
        bound = self._fit.coordinates.varying_bounds[side][entry]
        if not error or (self._is_exact and np.isfinite(error)):
            return center + sign * min(goal * error, abs(bound - center)), ""
        if not np.isfinite(self._errordef):
            return bound, "is open: no data are left over to tell the noise"
        size = error if np.isfinite(error) else 0.1 * scale
        path, beyond, distance = [_Point(0.0, 0.0, self._x)], None, goal * size
        for count in range(_MAX_POINTS):
            last, room = path[-1], sign * (bound - center)
            if room <= last.distance * (1 + _PRECISION):
                return bound, "is its bound: the data would allow more"
            value = center + sign * distance if distance < room else bound
            distance = min(distance, room)
            start, reached = self._start(path, distance, entry, value)
            if sign * (value - reached) > _PRECISION * distance and value != bound:
                bound = reached  # The value can't get any further, as at the edge of a domain.
                continue
            here = self._point(start, distance, entry, value)
            if here.sigmas == np.inf:  # The other entries may keep up with a shorter step.
                distance = last.distance + (distance - last.distance) / 4
                if distance - last.distance <= _PRECISION * max(distance, 1e-6 * size):
                    remark = "is where the function ends: the data would allow more"
                    return center + sign * last.distance, remark
                continue
            path, beyond = (path, here) if here.sigmas > goal else ([*path, here], beyond)
            width = 1 - path[-1].distance / beyond.distance if beyond else np.inf
            if min(width, abs(here.sigmas / goal - 1)) <= _PRECISION:
                return value, ""
            distance = _next_distance(path, beyond, goal, count)
            if distance > 1e9 * (scale + size):
                break
        return bound, "was not found: the loss does not rise that far"

    def _start(self, path: list[_Point], distance: float, entry: int, value: float) -> Any:
        """Give a point at which an entry is as near to `value` as it can be, and its value."""
        objective, last, scale = self._objective, path[-1], self._fit.scale[self._lane]
        box = np.array([objective.low, objective.high])
        if (source := self._fit.coordinates.sources[entry]) >= 0:
            # Follow the profile's secant, if the loss is less there.
            before = path[-2:][0]
            share = (distance - last.distance) / (last.distance - before.distance or 1)
            starts = np.array([last.x, last.x + share * (last.x - before.x)])
            starts[:, source] = value
            return min(np.clip(starts, *box), key=objective.value), value

        def miss(u: np.ndarray) -> tuple[float, np.ndarray]:
            slope = self._mapping.derivative(u * scale)[entry] * scale / distance
            gap = (self._mapping.value(u * scale)[entry] - value) / distance
            return gap**2, 2 * gap * slope

        # On an edge of the box, a value may have no slope, so this starts a little inside.
        u = np.clip(last.x / scale, *(box / scale + [[1e-3], [-1e-3]]))
        limits = box.T / scale[:, None]
        u = scipy.optimize.minimize(miss, u, jac=True, bounds=limits, tol=1e-15).x
        return (x := np.clip(u * scale, *box)), self._mapping.value(x)[entry]

    @functools.cached_property
    def _mapping(self) -> Any:
        mapping: Any = Values(self._objective.function).function
        return mapping.lane(*self._lane) if self._lane else mapping

    def _point(self, start: Any, distance: float, entry: int, value: float) -> _Point:
        """Fit again with one value held."""
        loss, x = self._fit.refit(self._lane, entry, value, start)
        if self._best - loss > self._rounding and not self._is_exact:
            raise _NotLeastError(
                f"There is a better minimum: with {self._names[entry] or 'the parameter'} at "
                f"{value:.6g}, the loss is {loss:.6g} for {self._best:.6g}. Fit again from there."
            )
        return _Point(distance, np.sqrt(max(loss - self._best, 0) / self._errordef), x)


def _next_distance(path: list[_Point], beyond: Any, goal: float, count: int) -> float:
    """Extrapolate until the end is bracketed. Then use false position, with some bisection."""
    last = path[-1]
    if beyond is None:
        growth = (goal / last.sigmas) ** (1 + count) if last.sigmas else np.inf
        # After a short step, as near the edge of the function, the next is not much longer.
        return min(last.distance * growth, 5 * last.distance - 4 * path[-2].distance)
    share = 0.5 if count % 4 == 3 else (goal - last.sigmas) / (beyond.sigmas - last.sigmas)
    return last.distance + share * (beyond.distance - last.distance)
