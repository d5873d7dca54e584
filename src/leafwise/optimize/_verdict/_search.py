"""Look for a point with a lower loss. Only the loss itself decides, never a model."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from leafwise.optimize._verdict._landscape import Landscape, Point
from leafwise.optimize._verdict._quadratic import Quadratic

_TRIES = 30
_LENGTHS = 4.0 ** -np.arange(14)


class Trial(NamedTuple):
    """A feasible point. Its loss is infinite if there is none."""

    loss: float
    x: np.ndarray


def lowest(trials: Iterable[Trial]) -> Trial:
    """Give the trial with the lowest loss, and the first of equals."""
    return min(trials, key=lambda trial: trial.loss)


class Search:
    """Trials around one point. A search that finds nothing gives that point back."""

    def __init__(self, landscape: Landscape, point: Point) -> None:
        self.landscape, self.point = landscape, point
        self.here = Trial(point.loss, point.x)
        self.met_undefined = False

    def at(self, step: np.ndarray) -> Trial:
        """Try one step, bent back within the limits."""
        landscape, point = self.landscape, self.point
        if not np.isfinite(point.x + step).all():
            return Trial(np.inf, point.x)
        x = landscape.feasible(point.x + step, point.scale, point.binding)
        if x is None:
            return Trial(np.inf, point.x)
        loss = landscape.loss(x)
        if loss == np.inf and np.all(np.abs(step) <= 1e-3 * point.scale):
            self.met_undefined = True
        return Trial(loss, x)

    def gain(self, trial: Trial) -> float:
        """Give the fall of the loss, or 0 if that may be rounding."""
        gain = self.point.loss - trial.loss
        return gain if gain > self.point.noise else 0.0

    def snapped(self) -> Point:
        """Put on its bound each entry that an interior method has left just short of it."""
        landscape, point, x = self.landscape, self.point, self.point.x
        bound = np.where(
            x - landscape.low < landscape.high - x, landscape.low, landscape.high
        )
        pushed = (point.gradient * (x - bound) > 0) | (landscape.constraints is not None)
        for reach in (1e-4, 1e-10):
            near = pushed & (x != bound) & (np.abs(x - bound) <= reach * point.scale)
            if not near.any():
                break
            trial = self.at(np.where(near, 2 * (bound - x), 0))
            # A hair beyond its constraints, the loss may be lower than at the solution.
            is_hair = landscape.constraints and reach < 1e-4 and np.isfinite(trial.loss)
            if is_hair or trial.loss <= point.loss + point.noise:
                return landscape.point(trial.x, point.scale)
        return point

    def descend(self, model: Quadratic, exact: bool) -> Trial:
        """Try Newton's step, and if that disappoints, shorter steps in other directions."""
        landscape, point = self.landscape, self.point
        best = self.along(model.step())
        # An entry that heads for zero would shrink for ever.
        tiny = point.movable & (best.x != 0) & (np.abs(best.x) < 1e-6 * point.scale)
        if tiny.any() and self.gain(zeroed := self.at(np.where(tiny, 0, best.x) - point.x)):
            best = lowest([zeroed, best])
        if self.keeps_promise(best, model):
            return best
        if landscape.is_dense or not exact:
            model = landscape.model(point, exact=exact, relative=True)
        return lowest([best, self._within_radii(model)])

    def keeps_promise(self, trial: Trial, model: Quadratic) -> bool:
        """Tell whether a trial gains a fair part of what `model` promised, or meets a bound."""
        x, gain = trial.x, self.gain(trial)
        on_bound = (x <= self.landscape.low) | (x >= self.landscape.high)
        promised = min(model.gain(), abs(self.point.loss) or np.inf)
        return bool(
            gain and (gain >= 0.1 * promised or np.any(on_bound & (x != self.point.x)))
        )

    def along(self, step: np.ndarray) -> Trial:
        """Shorten `step` until the loss falls, and then adjust it while that pays."""
        point = self.point
        for _ in range(_TRIES):
            if not -point.gradient @ step > point.noise or np.all(
                point.x + step == point.x
            ):
                break
            if self.gain(trial := self.at(step)):
                return self.adjusted(trial, step)
            step = step / max(4, np.abs(step / point.scale).max())
        return self.here

    def adjusted(self, best: Trial, step: np.ndarray) -> Trial:
        """Double or halve a good `step` while the loss falls further."""
        for factor in (2.0, 0.5):
            for tries in range(_TRIES):
                trial = self.at(step * factor ** (tries + 1))
                if not trial.loss < best.loss - self.point.noise:
                    break
                best = trial
            if tries:
                break
        return best

    def _within_radii(self, model: Quadratic) -> Trial:
        """Try the best step of each length, for a `model` in relative units."""
        dampings = np.linalg.norm(model.slopes) * np.logspace(-24, 9, 100)
        lengths = np.linalg.norm(model.slopes / model.stiffness(dampings[:, None]), axis=1)
        best = self.here
        for damping in dampings[np.unique(np.argmax(lengths[:, None] <= _LENGTHS, axis=0))]:
            step = model.step(damping)
            if not -self.point.gradient @ step > max(self.point.noise, self.gain(best)):
                break
            best = lowest([best, self.at(step)])
        return best if self.gain(best) else self.here
