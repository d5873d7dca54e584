"""Look at the loss itself where its model is in doubt: on saddles, plateaus and in bad units."""

from typing import NamedTuple

import numpy as np

from leafwise.optimize._verdict._model import Model
from leafwise.optimize._verdict._newton import Trial, extend, lower
from leafwise.optimize._verdict._problem import Point, Problem


class Findings(NamedTuple):
    """What probes around a point have shown."""

    problem: Problem
    """The problem with its measured noise and units."""
    lowest: Trial
    """The point itself, unless another is lower beyond rounding."""
    anchors: np.ndarray
    """For an entry on a plateau, a value at which it has an effect. For others, NaN."""


def measure_noise(problem: Problem, point: Point) -> float:
    """Measure the rounding error from third differences of the loss (Moré and Wild, 2011)."""
    way = np.random.default_rng(0).uniform(-1, 1, point.x.size) * point.movable
    step = problem.eps**0.75 * way * np.abs(point.x)
    losses = [problem.trial(point.x + k * step, point.binding)[0] for k in range(10)]
    # The median ignores a single jump or kink.
    noise = np.median(np.abs(np.diff(losses, 3)))
    return float(noise) if np.isfinite(noise) else 0.0


class Prober:
    """Walks away from one point, and remembers the lowest loss that it meets."""

    def __init__(self, problem: Problem, point: Point, model: Model) -> None:
        self.problem = problem.but(noise=measure_noise(problem, point))
        self.point, self.model = point, model
        self.noise = max(model.noise, self.problem.noise)
        self.lowest: Trial = point.loss, point.x

    def _trial(self, step: np.ndarray) -> Trial:
        return self.problem.trial(self.point.x + step, self.point.binding)

    def _changes(self, step: np.ndarray, noise: float) -> bool:
        """Tell whether the loss differs after a `step`, and follow it if it falls."""
        trial = self._trial(step)
        if trial[0] < self.point.loss - 16 * noise:
            self.lowest = lower(self.lowest, extend(self.problem, self.point, step, trial))
        return abs(trial[0] - self.point.loss) > 16 * noise

    def walk(self, way: np.ndarray, lengths: np.ndarray, *, cancels: bool = False) -> float:
        """Give the first of the `lengths` along `way` at which the loss has changed.

        If large terms along the way may cancel, their rounding grows with the length.
        """
        for length in lengths:
            if self._changes(length * way, self.noise * (max(length, 1) if cancels else 1)):
                break
        else:
            return np.inf
        if length == lengths[0] and not self.problem.is_large:
            # The first step may have passed over a narrow dip.
            all(self._changes(length * way / 30**k, self.noise) for k in range(1, 20))
        return float(length)

    def past_noise(self) -> None:
        """Walk along each entry past the first rise, as where a formula cancels near zero."""
        for axis in np.diag(self.point.scale)[self.point.movable]:
            for length in 10.0 ** np.arange(-2, 13):
                self._changes(length * axis, self.noise)
                self._changes(-length * axis, self.noise)

    def pole(self) -> np.ndarray:
        """Give the entries whose rounding alone makes up much of the loss's fall to here."""
        point, eps = self.point, self.problem.eps
        rounding = eps * np.abs(point.slope * point.x)
        steep = rounding > max(rounding.max() / 10, 16 * eps * abs(point.loss))
        uphill = eps**0.25 * np.abs(point.x) * np.sign(point.slope) * steep
        return steep & (self._trial(uphill)[0] - point.loss < rounding.max() * eps**-0.25)

    def along_model(self) -> None:
        """Walk along the directions that the model calls flat or curving down."""
        model, eps = self.model, self.problem.eps
        flat = (
            model.curvatures < np.sqrt(eps) * model.curvatures.max(initial=0) + self.noise
        )
        ways = model.directions[:, flat].T
        if len(ways) > 1:  # A product such as a * b * c falls along no single axis.
            mixes = np.random.default_rng(0).normal(size=(8, len(ways)))
            mixed = np.concatenate([mixes @ ways, [np.abs(ways).sum(0)]])
            ways = np.concatenate([ways, mixed])
        lengths = 4.0 ** np.arange(-4, 1) if self.problem.is_large else _ladder(eps)
        for way in ways:
            for sign in (1, -1):
                self.walk(sign * way, lengths, cancels=True)

    def along_axes(self) -> Findings:
        """Walk along each entry, and learn over what lengths it acts."""
        point, problem = self.point, self.problem
        unit, fineness = problem.unit.copy(), np.ones(point.x.size)
        anchors, blind = np.full(point.x.size, np.nan), np.zeros(point.x.size, bool)
        for entry in np.flatnonzero(point.movable):
            axis, size = 1.0 * (np.arange(point.x.size) == entry), abs(point.x[entry])
            if 0 < size < unit[entry] / 16 and self._shrinking_matters(axis):
                unit[entry] = size
            scale, before = max(size, unit[entry]), self.lowest
            ladder, cancels = _ladder(problem.eps), bool(np.any(point.binding))
            reaches = {s: self.walk(s * scale * axis, ladder, cancels=cancels) for s in (1.0, -1.0)}
            if (reach := min(reaches.values())) < 1:
                fineness[entry] = self._fineness(scale * axis)
            elif 1 < reach < np.inf:
                unit[entry] = 4 * reach * scale
            if max(reaches.values()) > 1:
                anchors[entry] = self._anchor(axis, entry)
            if point.gradient[entry] == 0 and self._is_blind(entry, scale * axis, reaches):
                blind[entry], anchors[entry], self.lowest = True, np.nan, before
        problem = problem.but(unit=unit, fineness=fineness).holding(blind, point.x)
        return Findings(problem, self.lowest, anchors)

    def _shrinking_matters(self, axis: np.ndarray) -> bool:
        """Tell whether an entry far below its unit is small by nature, and not a zero."""
        rise = self._trial(-axis * self.point.x)[0] - self.point.loss
        return rise > max(self.noise * self.problem.eps**-0.25, 1e-4 * abs(self.point.loss))

    def _fineness(self, way: np.ndarray) -> float:
        """Shorten a difference step until the loss is quadratic within it (Gill et al., 1983)."""
        eps, fineness = self.problem.eps, 1.0

        def bend(length: float) -> float:
            step = eps ** (1 / 3) * length * way
            return self._trial(step)[0] + self._trial(-step)[0] - 2 * self.point.loss

        wide = bend(1.0)
        while fineness > 10 * eps ** (1 / 3) and not abs(wide) < 1e4 * self.noise:
            narrow = bend(fineness / 10)
            if abs(wide - 100 * narrow) < abs(wide) / 10:
                break
            wide, fineness = narrow, fineness / 10
        return fineness

    def _anchor(self, axis: np.ndarray, entry: int) -> float:
        """Look for a value at which an entry that has no effect here has a clear one."""
        value, scale = self.point.x[entry], self.point.scale[entry]
        # The data that a peak has missed are usually nearer to zero.
        shrunk, far = value * 0.5 ** np.arange(1, 50), scale * 4.0 ** np.arange(12)
        clear = self.noise * self.problem.eps**-0.5
        anchor, highest = np.nan, 0.0
        for other in (*shrunk, *(value + far), *(value - far)):
            loss, x = trial = self._trial((other - value) * axis)
            rise, noise = loss - self.point.loss, self.noise * max(abs(other) / scale, 1)
            if rise < -16 * noise:
                self.lowest = lower(self.lowest, trial)
            if max(highest, 16 * noise) < rise < np.inf and highest < clear:
                anchor, highest = x[entry], rise
        return anchor

    def _is_blind(self, entry: int, way: np.ndarray, reaches: dict[float, float]) -> bool:
        """Tell whether an entry changes the loss but has no derivative, as under `round`."""
        sign = min(reaches, key=reaches.__getitem__)
        near, far = 0.0, reaches[sign]
        if np.isinf(far):
            return False
        # Bisect to where the change begins, since a sigmoid is level again beyond it.
        for _ in range(40):
            middle = (near + far) / 2
            change = abs(self._trial(sign * middle * way)[0] - self.point.loss)
            near, far = (near, middle) if change > 16 * self.noise else (middle, far)
        loss, x = self._trial(sign * far * way)
        return bool(np.isfinite(loss) and self.problem.gradient(x)[entry] == 0)


def _ladder(eps: float) -> np.ndarray:
    """Give lengths from well below a parameter's size to far above any bad guess of it."""
    return np.concatenate([4.0 ** np.arange(np.log2(eps) // 6, 4), 1e3 ** np.arange(1, 11)])
