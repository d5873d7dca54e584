"""Judge the directions in which a model does not show that the loss rises.

These hold saddles, inflections, plateaus where an exponential has died out, and harmless
parameters that the loss does not determine. Only trials tell them apart.
"""

from typing import Any

import numpy as np

from leafwise.optimize._verdict._landscape import Point, resolution
from leafwise.optimize._verdict._quadratic import Quadratic
from leafwise.optimize._verdict._search import Search, Trial, lowest

_MAX_DIRECTIONS = 8
_MAX_ENTRIES = 20
_MAX_VALLEYS, _SETTLING_STEPS = 2, 6
_SHARES = (1e-3, 1e-2, 0.1, 0.5)
_LADDER = 3 * 10.0 ** np.arange(-4, 13)  # No rung takes an entry to exactly 0.
_FACTORS = (0.3, 0.1, 0.03, 1e-2, 1e-3, 0, -1, 3, 10, 30, 100)


def weak_entries(point: Point, loss: Any) -> np.ndarray:
    """Tell which entries barely change a loss of that size, when changed by their own."""
    effect = np.abs(point.curvature) * point.scale**2
    return point.movable & (effect <= 1e-8 * np.abs(loss)[..., None])


def has_underflowed(search: Search, start: np.ndarray) -> bool:
    """Tell whether a loss of 0 is only too small to hold, as that of `exp(-x)` gets.

    It then stays 0 further on. Unlike a hinge, it is all but 0 long before.
    """
    landscape, point = search.landscape, search.point
    tiny = float(np.finfo(float if landscape.eps < 1e-10 else np.float32).tiny) ** 0.5
    if not 0 <= point.loss < tiny or landscape.constraints:
        return False
    way = point.x - start
    beyond = search.at(way)
    if beyond.loss > point.loss or not np.allclose(beyond.x, point.x + way, 1e-6, 0):
        return False
    inside, outside, loss = 0.0, 1.0, (first := landscape.loss(start))
    for _ in range(8):
        middle = (inside + outside) / 2
        if found := search.at(-middle * way).loss:
            outside, loss = middle, found
        else:
            inside = middle
    return bool(0 < loss < min(tiny, landscape.eps**2 * first))


def at_pole(search: Search) -> np.ndarray:
    """Tell along which entries the loss falls steeply, and then at once stops being finite."""
    point = search.point
    steep = point.movable & (np.abs(point.gradient * point.x) > abs(point.loss))
    # Rounding ends the fall a few resolutions before the pole.
    step = (
        -np.sign(point.gradient) * np.abs(point.x) * 30 * resolution(search.landscape.eps)
    )
    if (
        not steep.any()
        or search.landscape.constraints
        or search.at(steep * step).loss < np.inf
    ):
        return np.zeros_like(steep)
    pull = np.abs(point.gradient * point.x) * steep
    return pull == pull.max()


def _doubts(model: Quadratic) -> list[int]:
    """Number the directions in which the loss may not rise, the flattest first."""
    return [
        n
        for n in np.argsort(model.curvatures)
        if model.curvatures[n] <= model.doubt and model.directions[:, n].any()
    ]


class Flats:
    """Trials around a point. Only a change of the loss beyond `clear` counts."""

    def __init__(self, search: Search, clear: float) -> None:
        self._search, self._point, self._clear = search, search.point, clear

    def _is_lower(self, trial: Trial) -> bool:
        return bool(trial.loss < self._point.loss - self._clear)

    def _differs(self, trial: Trial) -> bool:
        return bool(abs(trial.loss - self._point.loss) > self._clear)

    def _probe(self, direction: np.ndarray, curvature: float) -> list[Trial]:
        """Step both ways, by shares of the entries, and by what the curvature would show."""
        sizes = list(_SHARES / np.abs(direction / self._point.scale).max())
        if curvature < 0:
            sizes += [np.sqrt(times * self._clear / -curvature) for times in (1e2, 1e6)]
        trials = []
        for step in [sign * size * direction for size in sizes for sign in (1, -1)]:
            if self._is_lower(trial := self._search.at(step)):
                return [self._search.adjusted(trial, step)]
            trials.append(trial)
        return trials

    def along_doubts(self, model: Quadratic) -> Trial | None:
        """Look for a lower point along the directions with the least curvature."""
        point, landscape = self._point, self._search.landscape
        doubts = _doubts(model)
        probes = [
            (model.directions[:, n], model.curvatures[n]) for n in doubts[:_MAX_DIRECTIONS]
        ]
        if (
            len(doubts) > 1
        ):  # A product such as `x * y * z` is flat along each of them alone.
            directions = model.directions[:, doubts]
            directions = directions / np.abs(directions / point.scale[:, None]).max(axis=0)
            mixes = directions @ np.random.default_rng(0).standard_normal((len(doubts), 4))
            inward = np.where(landscape.high - point.x < point.x - landscape.low, -1, 1)
            probes += [
                (mix, 0.0) for mix in (*mixes.T, inward * np.abs(directions).sum(axis=1))
            ]
        for direction, curvature in probes:
            if self._is_lower(best := lowest(self._probe(direction, curvature))):
                return best
        return None

    def along_valleys(self, model: Quadratic) -> Trial | None:
        """Look for a lower point in a valley that bends, so that straight steps climb its side.

        Each trial holds the entry that moved most, and lets the others settle.
        """
        point = self._point
        for direction in model.directions.T[_doubts(model)[:_MAX_VALLEYS]]:
            entry = int(np.argmax(np.abs(direction / point.scale)))
            step = 0.5 * direction * point.scale[entry] / direction[entry]
            for trial in map(self._search.at, (step, -step)):
                if self._is_lower(trial := self._settled(trial, entry)):
                    return trial
        return None

    def _settled(self, trial: Trial, entry: int) -> Trial:
        held = self._search.landscape.holding(entry, trial.x[entry])
        for _ in range(_SETTLING_STEPS):
            if self._is_lower(trial) or trial.loss == np.inf:
                break
            search = Search(held, held.point(trial.x, self._point.scale))
            if not (
                search.point.movable.any() and np.isfinite(search.point.gradient).all()
            ):
                break
            trial = search.along(held.model(search.point, exact=False).step())
            if not search.gain(trial):
                break
        return trial

    def toward(self, start: np.ndarray, unit: np.ndarray, model: Quadratic) -> Trial | None:
        """Slide along a level valley toward the start. It may end in a saddle there.

        Two merged exponentials with huge, opposite amplitudes lie in such a valley.
        """
        least = max(1e3 * model.floor, model.curvatures.min(initial=model.doubt))
        point, level = self._point, model.directions[:, model.curvatures <= least]
        if not level.size:
            return None
        step = level @ np.linalg.lstsq(level / unit[:, None], (start - point.x) / unit)[0]
        if np.abs(step / point.scale).max() < 0.5:
            return None
        trial = self._search.at(step)
        return trial if trial.loss <= point.loss + 1e-3 * abs(point.loss) else None

    def along_axes(self) -> Trial | None:
        """Move each of the steepest entries alone, downhill."""
        point = self._point
        steepness = np.abs(point.gradient * point.scale) * point.movable
        order = np.argsort(-steepness)[: np.count_nonzero(steepness)]
        return self._ladders(order, -np.sign(point.gradient))

    def beyond_own_size(self) -> Trial | None:
        """Move both ways each entry that is too small to matter, as a start of 1e-9 may be.

        Rounding can rule its derivatives there, as in `log(1 + x) / x`.
        """
        point = self._point
        if point.curvature is None:
            return None
        faint = point.curvature * point.scale**2 <= self._clear
        entries, up = np.flatnonzero(faint & point.movable), np.ones(faint.size)
        return self._ladders(entries, up) or self._ladders(entries, -up)

    def _ladders(self, entries: np.ndarray, signs: np.ndarray) -> Trial | None:
        """Move each entry ever further, until the loss changes."""
        for entry in entries[:_MAX_ENTRIES].tolist():
            axis = np.eye(1, signs.size, entry) * signs * self._point.scale
            for step in np.outer(_LADDER, axis):
                if self._is_lower(trial := self._search.at(step)):
                    return self._search.adjusted(trial, step)
                if self._differs(trial):
                    break
        return None

    def along_entries(self, weak: np.ndarray) -> tuple[Trial | None, np.ndarray]:
        """Look for a lower point along each weak entry, and tell on which sides it is level."""
        level = np.zeros((2, weak.size), bool)
        for entry in np.flatnonzero(weak)[:_MAX_ENTRIES]:
            axis, curvature = np.eye(1, weak.size, entry)[0], self._point.curvature[entry]
            trials = self._probe(axis, curvature)
            if self._is_lower(best := lowest(trials)):
                return best, level
            level[:, entry] = [not any(map(self._differs, trials[n:6:2])) for n in (0, 1)]
        return None, level

    def without_curvature(self, level: np.ndarray) -> np.ndarray:
        """Tell which `level` entries have no effect. The others are sound, and only tiny."""
        point, dead = self._point, level.copy()
        for entry in np.flatnonzero(level & (point.curvature > 0)).tolist():
            axis = np.eye(1, level.size, entry)[0]
            step = axis * np.sqrt(200 * self._clear / point.curvature[entry])
            rises = [self._search.at(s).loss - point.loss for s in (step, -step)]
            dead[entry] = not all(rise > 30 * self._clear for rise in rises)
        return dead

    def far_along(
        self, level: np.ndarray, start: np.ndarray
    ) -> tuple[Trial | None, np.ndarray]:
        """Look far along each level entry, and tell which have an effect there."""
        x, alive = self._point.x, np.zeros_like(level)
        for entry in np.flatnonzero(level).tolist():
            axis, size = np.eye(1, x.size, entry)[0], x[entry] or self._point.scale[entry]
            values = np.array([start[entry], *(size * factor for factor in _FACTORS)])
            trials = {way: self._search.at(axis * way) for way in values - x[entry]}
            beyond = [way for way, trial in trials.items() if self._differs(trial)]
            below, above = [w for w in beyond if w < 0], [w for w in beyond if w > 0]
            edges = [
                self._edge(axis * min(ways, key=abs)) for ways in (below, above) if ways
            ]
            if self._is_lower(best := lowest([*trials.values(), *edges])):
                return best, alive
            alive[entry] = any(trials[way].loss < np.inf for way in beyond)
        return None, alive

    def levels_off(self, far: np.ndarray, unit: np.ndarray) -> bool:
        """Tell whether the loss is level as the `far` entries grow, but not as they shrink."""
        outward = far * self._point.x
        back = 1 / np.abs(outward / unit).max() - 1
        beyond, within = (self._search.at(share * outward) for share in (2, back))
        has_room = np.allclose(beyond.x, self._point.x + 2 * outward, 1e-6, 0)
        return has_room and not self._differs(beyond) and self._differs(within)

    def _edge(self, step: np.ndarray) -> Trial:
        """Close in on where a plateau ends within `step`. The loss may dip before it rises."""
        inside, outside = 0.0, 1.0
        for _ in range(8):
            middle = (inside + outside) / 2
            if self._is_lower(trial := self._search.at(middle * step)):
                break
            inside, outside = (
                (inside, middle) if self._differs(trial) else (middle, outside)
            )
        return trial

    def in_balanced_units(self) -> Trial | None:
        """Try Newton's step again, if the entries' sizes hid some of them from the model."""
        point, landscape = self._point, self._search.landscape
        given = point.scale * point.movable
        if (units := landscape.balanced(point.x, given)) is given:
            return None
        trial = self._search.along(landscape.krylov_model(point, units).step())
        return trial if self._is_lower(trial) else None

    def along_leaves(self) -> Trial | None:
        """Step down each leaf's own slope, as far as would gain something, whatever its units."""
        point, least_gain = self._point, self._clear
        spans = list(self._search.landscape.objective.call.embedding.spans.values())
        slope = np.where(point.movable, point.gradient, 0) * point.scale
        norms = [np.linalg.norm(slope[span]) for span in spans]
        for leaf in [n for n in np.argsort(norms) if norms[n]][:_MAX_ENTRIES]:
            step, span = np.zeros_like(slope), spans[leaf]
            step[span] = -10 * least_gain * (point.scale * slope)[span] / norms[leaf] ** 2
            if (trial := self._search.at(step)).loss < point.loss - 5 * least_gain:
                return self._search.adjusted(trial, step)
        return None
