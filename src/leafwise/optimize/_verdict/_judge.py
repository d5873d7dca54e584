"""The one test of whether a point solves a fit. What the solver said plays no part.

A point is a solution if it is feasible, if Newton's step from it gains nothing beyond
rounding or the user's tolerance, and if trials in flat directions find nothing lower.
Whenever the test finds a lower point, it hands that on, and the fit goes on from there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leafwise.optimize._verdict import _reasons
from leafwise.optimize._verdict._flats import Flats, at_pole, has_underflowed, weak_entries
from leafwise.optimize._verdict._kinks import Kinks
from leafwise.optimize._verdict._landscape import Landscape, Point
from leafwise.optimize._verdict._quadratic import Quadratic
from leafwise.optimize._verdict._search import Search, Trial, lowest
from leafwise.optimize._verdict._settled import (
    MAX_TOLERANCE,
    is_plain,
    is_settled,
    rounding_gain,
)

_MAX_FREE_STEPS = 8


class Verdict(NamedTuple):
    """A point, and why it is no solution. The reason is empty for a solution."""

    x: np.ndarray
    reason: str = ""
    is_step: bool = False
    """Whether `x` is a better point than the one judged, and still to be judged itself."""


def _step(better: Trial) -> Verdict:
    return Verdict(better.x, _reasons.STILL_FALLING, is_step=True)


class Judge:
    """Judges the points of one fit.

    Args:
        landscape: The loss and its limits.
        start: The user's start.
        unit: The size of each entry at the start.
        name: Names the first entry of a mask.
        tolerance: The loosest tolerance that the user chose.
        is_warm: Whether the start comes from a solution, and so is on no saddle.
    """

    def __init__(
        self,
        landscape: Landscape,
        start: np.ndarray,
        unit: np.ndarray,
        name: Callable[[np.ndarray], str],
        tolerance: float = 0.0,
        *,
        is_warm: bool = False,
    ) -> None:
        self.landscape, self.start, self.unit, self._name = landscape, start, unit, name
        self._cold_start = np.nan * start if is_warm else start
        self._tolerance, self._eps = min(tolerance, MAX_TOLERANCE), landscape.eps
        self._first_loss, self._survey = landscape.loss(start), landscape.objective.survey
        self._kinks, self._free_steps, self._has_slid = Kinks(self._eps), 0, is_warm

    def scale(self, x: np.ndarray) -> np.ndarray:
        """Give the size of each entry, here or at the start."""
        return np.maximum(np.abs(x), self.unit)

    def _scale_here(self, x: np.ndarray) -> np.ndarray:
        """Measure an entry that has shrunk by its own size, unless it is as good as zero."""
        landscape, scale = self.landscape, self.scale(x)
        shrunk = (x != 0) & (np.abs(x) < 1e-3 * scale)
        if not (shrunk.any() and landscape.is_dense):
            return scale
        loss = landscape.loss(x)

        def matters(entries: np.ndarray) -> bool:
            zeroed = np.clip(np.where(entries, 0, x), landscape.low, landscape.high)
            return landscape.loss(zeroed) > loss + 1e-4 * abs(loss)

        if matters(shrunk):
            for entry in np.flatnonzero(shrunk):
                if matters(np.arange(x.size) == entry):
                    scale[entry] = abs(x[entry])
        return scale

    def is_lost(self, x: np.ndarray) -> np.ndarray:
        """Tell which entries have grown beyond any meaning."""
        return np.abs(x) > 1e60 * self.unit

    def __call__(self, x: np.ndarray, *, is_last: bool = False) -> Verdict:
        """Judge `x`. If it `is_last`, a loss that falls only by trifles is at its minimum."""
        landscape = self.landscape
        feasible = landscape.feasible(x, self.scale(x))
        if feasible is not None:
            x = feasible
        elif landscape.constraints:
            return Verdict(x, _reasons.infeasible(landscape.constraints.worst(x)))
        if (far := self.is_lost(x)).any():
            return Verdict(x, _reasons.unbounded(self._name(far)))
        point = Search(landscape, landscape.point(x, self._scale_here(x))).snapped()
        if not np.isfinite(point.loss):
            return Verdict(x, _reasons.NOT_FINITE)
        if not np.isfinite(point.gradient).all():
            return Verdict(x, _reasons.no_slope(self._name(~np.isfinite(point.gradient))))
        if not point.movable.any():
            return Verdict(point.x)
        search = Search(landscape, point)
        verdict = self._examine(search, is_last)
        if verdict.reason:
            return verdict
        if has_underflowed(search, self.start):
            moved = np.abs(point.x - self.start) / self.unit
            return Verdict(point.x, _reasons.underflow(self._name(moved == moved.max())))
        if (shrunk := self._collapsed(point)).any():
            return Verdict(point.x, _reasons.collapsed(self._name(shrunk)))
        if (steep := at_pole(search)).any():
            return Verdict(point.x, _reasons.pole(self._name(steep)))
        return verdict

    def _collapsed(self, point: Point) -> np.ndarray:
        """Tell which entries have all but vanished, so that rounding rules the loss.

        A peak of a likelihood can narrow on one datum, until it is a few spacings wide.
        """
        if point.curvature is None or self.landscape.constraints:
            return np.zeros_like(point.movable)
        is_tiny = point.movable & (np.abs(point.x) < self._eps**0.5 * self.unit)
        notable = 1e-4 * max(abs(point.loss), self._progress(point))
        matters = np.abs(point.curvature) * point.x**2 > notable
        return is_tiny & matters & (rounding_gain(point, self._eps) > notable)

    def _examine(self, search: Search, is_last: bool) -> Verdict:
        landscape, point, best = self.landscape, search.point, search.here
        for exact in (False, True) if landscape.has_shortcut else (True,):
            model = landscape.model(point, exact=exact)
            is_enough = exact or is_plain(point, model, self._cold_start, self._eps)
            allowed = self._allowed(point, model)
            if is_settled(point, model, self._eps, allowed):
                if is_enough and search.gain(best) <= allowed:
                    return self._conclude(search, model, exact)
                continue
            if is_last and is_enough and self._is_trifle(point, model):
                return self._conclude(search, model, exact)
            best = lowest([best, search.descend(model, exact)])
            if search.keeps_promise(best, model):
                return _step(best)
            if (
                is_enough
                and not (exact or search.gain(best))
                and self._is_trifle(point, model)
            ):
                return self._conclude(search, model, exact)
        return self._blocked(search, model, best)

    def _blocked(self, search: Search, model: Quadratic, best: Trial) -> Verdict:
        """Judge a point from which no step gains what the `model` promises."""
        point = search.point
        across: Trial | None = search.here
        if any(each.survey.kinked for each in self.landscape.objectives):
            across = self._kinks.descend(search)
        if across is not None and search.gain(best := lowest([best, across])):
            return _step(best)
        # One steep or blocked entry can hide the slopes of all others.
        notable = self._notable(search, model)
        if better := notable.along_axes() or notable.beyond_own_size():
            return _step(better)
        if across is None:
            return Verdict(best.x)
        # The function has fewer good digits than its dtype, as an adaptive solver's result has.
        length = np.abs(model.step() / point.scale)
        is_noise = length.max() <= 1e-2 and model.gain() <= 1e-4 * abs(point.loss)
        if (
            is_noise
            or length.max() <= 8 * np.sqrt(self._eps)
            or self._is_trifle(point, model)
        ):
            return self._conclude(search, model, True)
        if (far := np.abs(point.x) > 1e12 * self.unit).any():
            return Verdict(point.x, _reasons.unbounded(self._name(far)))
        name = self._name(length == length.max())
        return Verdict(
            point.x, _reasons.stalled(name, self._eps, at_edge=search.met_undefined)
        )

    def _progress(self, point: Point) -> float:
        return abs(self._first_loss - point.loss)

    def _allowed(self, point: Point, model: Quadratic) -> float:
        """Give the gain beyond rounding that does not count."""
        progress = self._progress(point)
        allowed = self._tolerance * (abs(point.loss) + min(progress, 1.0))
        if self.landscape.is_dense:
            return allowed
        # Without a Hessian, the last digits would cost more than the whole fit.
        step, size = (
            np.linalg.norm(each / point.scale) for each in (model.step(), point.x)
        )
        if step <= self._eps ** (1 / 3) * size:
            allowed += self._eps ** (2 / 3) * progress
        return allowed + self._eps**0.6 * min(abs(point.loss), progress or np.inf)

    def _notable(self, search: Search, model: Quadratic) -> Flats:
        """Give trials for which only a fair share of the loss counts."""
        point = search.point
        steepness = np.abs(point.gradient * point.scale) @ point.movable
        share = 1e-4 * abs(point.loss) + self._eps * steepness
        rounding = point.noise + rounding_gain(point, self._eps)
        return Flats(search, max(share, rounding, self._allowed(point, model)))

    def _is_trifle(self, point: Point, model: Quadratic) -> bool:
        """Tell whether the promised gain is too small to matter, although beyond rounding."""
        is_short = np.all(np.abs(model.step()) <= np.sqrt(self._eps) * point.scale)
        share = min(self._eps**0.4, 1e-4) * abs(point.loss)
        return bool(model.gain() <= share + is_short * self._eps * self._progress(point))

    def _conclude(self, search: Search, model: Quadratic, exact: bool) -> Verdict:
        """Look into what the model leaves open, and take Newton's last step."""
        point = search.point
        if exact and (other := self._look_into_flats(search, model)):
            return other
        step = model.step()
        length = np.abs(step / point.scale).max()
        if length and (model.rank() == model.slopes.size or length < 1e-6):
            # Slopes still guide where rounding has made the loss itself flat.
            trial = search.at(step)
            if trial.loss <= point.loss + point.noise:
                self._free_steps += 1
                goes_on = self.landscape.is_dense and self._free_steps <= _MAX_FREE_STEPS
                if goes_on and length > 64 * np.sqrt(self._eps) and not self._tolerance:
                    return _step(trial)
                return Verdict(trial.x)
        return Verdict(point.x)

    def _look_into_flats(self, search: Search, model: Quadratic) -> Verdict | None:
        point, landscape = search.point, self.landscape
        rounding = point.noise + rounding_gain(point, self._eps)
        flats = Flats(search, 16 * rounding + self._allowed(point, model))
        at_start = np.allclose(point.x / self.unit, self.start / self.unit, 0, 1e-9)
        at_start = at_start and not landscape.constraints
        flat = Verdict(point.x, _reasons.flat(self._eps))
        is_level = at_start and not (model.curvatures.any() or point.gradient.any())
        if is_level and self._survey.branches:
            # Steps or a hinge: a trial might land lower, but nothing guides the fit from there.
            return None if point.loss == 0 else flat
        if better := flats.along_doubts(model):
            return _step(better)
        if not landscape.is_dense:
            if better := flats.along_leaves() or flats.in_balanced_units():
                return _step(better)
            return flat if is_level else None
        if not self._has_slid and (slid := flats.toward(self.start, self.unit, model)):
            self._has_slid = True
            return _step(slid)
        notable = self._notable(search, model)
        if better := notable.along_valleys(model):
            return _step(better)
        size = np.maximum(abs(point.loss), self._progress(point))
        better, sides = flats.along_entries(weak_entries(point, size))
        if better:
            return _step(better)
        dead = flats.without_curvature(sides[0] & sides[1])
        bending = np.abs(point.hessian * point.scale * point.scale[:, None]).max()
        if at_start and dead.all() and bending <= 1e4 * rounding:
            return flat
        far = np.abs(point.x) > 1e6 * self.unit
        if far.any() and dead.any():
            return Verdict(point.x, _reasons.runaway(self._name(far), self._name(dead)))
        if far.any() and flats.levels_off(far, self.unit):
            return Verdict(point.x, _reasons.asymptote(self._name(far)))
        better, alive = flats.far_along(sides[0] | sides[1], self.start)
        if better := better or notable.beyond_own_size():
            return _step(better)
        alive &= dead
        # A function without branches is constant on a region only through underflow.
        if alive.any() and not (self._survey.branches or landscape.constraints):
            value = point.x[np.argmax(alive)]
            return Verdict(point.x, _reasons.plateau(self._name(alive), value))
        return None
