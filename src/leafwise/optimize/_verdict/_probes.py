"""Look at the loss itself where its model is in doubt: on saddles, plateaus and in bad units."""

from typing import Any

import numpy as np

from leafwise.optimize._verdict._limits import finite
from leafwise.optimize._verdict._newton import Descent, extend
from leafwise.optimize._verdict._problem import Point, Problem, Trial


def pole_on_bound(problem: Problem, point: Point) -> np.ndarray:
    """Give the entries on a bound at which most of the loss's fall lies within rounding."""
    way = np.where(point.x == 0, point.scale, np.abs(point.x)) * np.sign(point.gradient)
    steep = ~point.movable & (problem.eps * way * point.gradient > abs(point.loss))
    if not steep.any():
        return steep
    near = problem.trial(point.x + problem.eps**0.9 * way * steep)[0]
    far = problem.trial(point.x + problem.eps**0.25 * way * steep)[0]
    return steep & (near - point.loss > (far - point.loss) / 4 > 0)


class Prober:
    """Walks away from one point, and remembers the lowest loss that it meets."""

    def __init__(self, problem: Problem, descent: Descent) -> None:
        self.problem, self.point, self.model = problem, descent.point, descent.model
        self.lowest: Trial = self.point[:2]
        self.stairs = np.zeros(self.point.x.size, bool)
        """The entries without a derivative along which the loss jumps to a lower level."""
        problem.measure_noise(self.point)
        eps = problem.eps
        self.noise = max(self.model.noise, problem.noise)
        # From well below a parameter's size to far above any bad guess of it.
        self.ladder = np.r_[4.0 ** np.arange(np.log2(eps) // 6, 4), 1e3 ** np.arange(1, 11)]

    def _trial(self, step: np.ndarray) -> Trial:
        return self.problem.trial(self.point.x + step, self.point.binding)

    def _rise(self, step: np.ndarray, growth: float = 1.0) -> float:
        """Give the change of the loss, or 0 for rounding. Follow a step that lowers it."""
        trial = self._trial(step)
        if abs(rise := trial[0] - self.point.loss) <= 16 * self.noise * max(growth, 1):
            return 0.0
        if rise < 0:
            trial = extend(self.problem, self.point, step, trial)
            if trial[0] < self.lowest[0] and self.problem.gains(trial, self.point):
                self.lowest = trial
        return rise

    def walk(self, way: np.ndarray, *, cancels: bool = False) -> float:
        """Give the first length along `way` at which the loss has changed.

        If large terms along the way may cancel, their rounding grows with the length.
        """
        reach, is_large = np.inf, self.problem.is_large
        for length in 4.0 ** np.arange(-4, 1) if is_large else self.ladder:
            # A whole step could end on zero, where a formula may be undefined.
            if rise := abs(self._rise(0.9 * length * way, length * cancels)):
                reach = min(reach, length)
            # A slight change may still be noise, as where a formula cancels near zero.
            if rise > 1e-4 * abs(self.point.loss):
                break
        if reach == self.ladder[0] and not is_large:
            # The first step may have passed over a narrow dip.
            all(self._rise(reach * way / 30**k) for k in range(1, 20))
        return reach

    def pole(self) -> np.ndarray:
        """Give the entries whose slope is so steep that it can't last."""
        point, eps = self.point, self.problem.eps
        rounding = eps * np.abs(point.slope * point.x)
        steep = rounding > max(rounding.max() / 10, 16 * eps * abs(point.loss))
        uphill = eps**0.25 * np.abs(point.x) * np.sign(point.slope) * steep
        return steep & (self._trial(uphill)[0] - point.loss < rounding.max() * eps**-0.25)

    def meets_jump(self) -> bool:
        """Tell whether the loss jumps within Newton's step, or where its curvature is probed."""
        model = self.model
        level = max(model.level(self.problem.eps), 64 * self.noise)
        lengths = 3 * np.sqrt(2 * level / model.curvatures)
        # Far along a flat direction, a formula may be all rounding.
        probes = np.diag(lengths)[lengths < 0.5][:16]
        least = max(16 * self.noise, 1e-6 * abs(self.point.loss))
        steps = model.newton(), *probes, *-probes
        return any(least < self._jump(z) < np.inf for z in steps)

    def _jump(self, z: np.ndarray) -> float:
        """Bisect for a jump of what the model does not explain. A smooth change shrinks to 0."""

        def excess(share: float) -> float:
            loss = self._trial(self.model.step(share * z))[0]
            return loss + self.model.gains(share * z).sum()

        near, far, before, after = 0.0, 1.0, excess(0), excess(1)
        for _ in range(45):
            value = excess(middle := (near + far) / 2)
            if abs(value - before) > abs(after - value):
                far, after = middle, value
            else:
                near, before = middle, value
        return abs(after - before)

    def along_model(self) -> None:
        """Walk along the directions that the model calls flat or curving down."""
        directions, curvatures = self.model[:2]
        least = np.sqrt(self.problem.eps) * curvatures.max(initial=0) + self.noise
        ways = directions[:, curvatures < least].T
        if len(ways) > 1:  # A product such as a * b * c falls along no single axis.
            mixes = np.random.default_rng(0).normal(size=(8, len(ways)))
            ways = np.vstack([ways, mixes @ ways, np.abs(ways).sum(0)])
        for way in (*ways, *-ways):
            self.walk(way, cancels=True)

    def along_axes(self) -> np.ndarray:
        """Walk along each entry, and tell the problem over what lengths it acts.

        Gives, for each entry on a plateau, a value at which it has an effect, and else NaN.
        """
        point, problem, size = self.point, self.problem, self.point.x.size
        unit, fineness, anchors = problem.unit.copy(), np.ones(size), np.full(size, np.nan)
        clear = max(problem.noise * problem.eps**-0.25, 1e-4 * abs(point.loss))
        for entry in np.flatnonzero(point.movable):
            axis, value, before = np.arange(size) == entry, point.x[entry], self.lowest
            if 0 < abs(value) < unit[entry] / 16:
                # An entry far below its unit is small by nature if a zero is not the same.
                change = problem.loss(problem.clip(point.x * ~axis)) - point.loss
                unit[entry] = abs(value) if abs(change) > clear else unit[entry]
            way = max(abs(value), unit[entry]) * axis
            up, down = (
                self.walk(s * way, cancels=bool(np.any(point.binding))) for s in (1, -1)
            )
            if (reach := min(up, down)) < 1:
                fineness[entry] = self._fineness(way)
            elif reach > 1 and max(up, down) < np.inf:
                unit[entry] = 4 * reach * way[entry]
            if max(up, down) > 1:
                anchors[entry] = value + self._to_effect(axis, value, way[entry])
            step = np.copysign(reach, down - up) * way
            is_blind = point.gradient[entry] == 0 and reach < np.inf
            if (
                is_blind
                and not problem.constraints
                and (change := self._unseen(entry, step))
            ):
                # Under `stop_gradient` the loss changes smoothly, and the entry is to be held.
                if change > self.noise * problem.eps**-0.25:
                    self._unseen(entry, -step * min(max(up, down) / reach, 1e3))
                    self.stairs[entry] = self.lowest[0] < before[0]
                anchors[entry], self.lowest = np.nan, before
                problem.hold(axis, point.x)
                problem.blind = problem.blind | axis
        self._balance_zeros(unit, clear)
        # That an entry has little effect here says nothing about a lower point.
        if self.lowest[0] < point.loss:
            unit = np.minimum(unit, problem.unit)
        problem.unit, problem.fineness = unit, fineness
        return anchors

    def _balance_zeros(self, unit: np.ndarray, clear: float) -> None:
        """Shrink the units of stationary zeros, which are mere guesses, to equal effects.

        The steepest entry would otherwise hide a valley that bends, as on Peano's surface.
        """
        point = self.point
        zeros = point.movable & (point.x == 0) & (point.gradient == 0)
        axes = np.eye(zeros.size, dtype=bool)[zeros & (zeros.sum() > 1)]
        if limits := self.problem.constraints:
            # Nor is a unit longer than the way to a constraint.
            gaps, normals = limits.gaps(point.x), limits.normals(point.x)
            apart = gaps > self.problem.eps**0.6 * limits.sizes(normals, np.abs(point.x))
            room = (gaps[:, None] / np.abs(normals))[apart].min(axis=0, initial=np.inf)
            np.minimum(unit, room, out=unit, where=zeros)

        def rise(shares: np.ndarray) -> float:
            return self._trial(unit * shares)[0] - point.loss

        least = min((each for each in map(rise, axes) if each > clear), default=np.inf)
        for axis in axes:
            while unit[axis] > 1e-60 and rise(axis / 16) > least:
                unit[axis] /= 16

    def _fineness(self, way: np.ndarray) -> float:
        """Shorten a difference step until the loss is quadratic within it (Gill et al., 1983)."""
        usual, fineness = self.problem.eps ** (1 / 3), 1.0

        def bend(length: float) -> float:
            step = usual * length * way
            return self._trial(step)[0] + self._trial(-step)[0] - 2 * self.point.loss

        while fineness > 10 * usual and not abs(wide := bend(fineness)) < 1e4 * self.noise:
            if abs(wide - 100 * bend(fineness / 10)) < abs(wide) / 10:
                break
            fineness /= 10
        return fineness

    def _to_effect(self, axis: np.ndarray, value: float, scale: float) -> Any:
        """Give a change of an entry on a plateau that clearly raises the loss, or NaN."""
        # The data that a peak has missed are usually nearer to zero.
        shrunk, far = value * 0.5 ** np.arange(1, 50) - value, scale * 4.0 ** np.arange(12)
        found, highest = np.nan, 0.0
        for change in (*shrunk, *far, *-far):
            rise = self._rise(change * axis, abs(value + change) / scale)
            if highest < rise < np.inf and highest < self.noise * self.problem.eps**-0.5:
                found, highest = change, rise
        return found

    def _unseen(self, entry: np.intp, step: np.ndarray) -> float:
        """Give the first change within `step` if it has no derivative, as under `round`, or 0."""
        near, far = 0.0, 1.0
        # Bisect to where the change begins, since a sigmoid is level again beyond it.
        for _ in range(40):
            middle = (near + far) / 2
            near, far = (near, middle) if self._rise(middle * step) else (middle, far)
        loss, x = self._trial(far * step)
        is_unseen = np.isfinite(loss) and self.problem.gradient(x)[entry] == 0
        change = abs(loss - self.point.loss) if is_unseen else 0.0
        if 0 < change <= self.noise * self.problem.eps**-0.25:
            # A finite difference that is lost in rounding here shows the slope further out.
            x = self._trial(far * step * self.problem.eps**-0.75)[1]
            return 0.0 if finite(self.problem.gradient(x))[entry] else change
        return change
