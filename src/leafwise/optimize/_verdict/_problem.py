"""An objective within its limits, and what first derivatives tell about a point."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from leafwise.optimize._coordinates import MAX_DENSE
from leafwise.optimize._verdict._limits import Constraints, finite

Trial = tuple[float, np.ndarray]
"""A loss, and where it is."""


def lower(one: Trial, other: Trial) -> Trial:
    """Give the trial with the lower loss, or the first of equals."""
    return other if other[0] < one[0] else one


class Loss(NamedTuple):
    """A scalar function of a vector. `eps` is the spacing of the floats that it computes in."""

    value: Callable[[np.ndarray], Any]
    gradient: Callable[[np.ndarray], np.ndarray]
    eps: float


class Squares(NamedTuple):
    """Half a sum of squares. `robust` gives another cost, and its two derivatives.

    `residuals` also takes one point in each row.
    """

    residuals: Callable[[np.ndarray], np.ndarray]
    jacobian: Any
    eps: float
    robust: Callable[[np.ndarray], tuple[Any, Any, Any]] | None = None

    def terms(self, residuals: np.ndarray) -> tuple[Any, Any, Any]:
        """Give the cost, and its first and second derivative by each residual."""
        if self.robust:
            return self.robust(residuals)
        return np.vecdot(residuals, residuals) / 2, residuals, 1.0

    def value(self, x: np.ndarray) -> Any:
        """Give the cost, which is not finite if a residual is not."""
        residuals = self.residuals(x)
        # A bounded loss, such as arctan, would hide an infinite residual.
        return self.terms(residuals)[0] + (0 * residuals.sum(-1) if self.robust else 0)

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient of the cost."""
        return self.terms(self.residuals(x))[1] @ self.jacobian(x)


class Point(NamedTuple):
    """A feasible point, and the face of the limits that it lies on."""

    loss: float
    x: np.ndarray
    scale: np.ndarray
    gradient: np.ndarray
    movable: np.ndarray
    """The entries that no bound holds."""
    slope: np.ndarray
    """The gradient of the Lagrangian."""
    binding: Any = False
    multipliers: Any = None
    normals: Any = None


@dataclasses.dataclass
class Problem:
    """What is to be minimized. The fields after `first_loss` are for the test to fill in."""

    objective: Loss | Squares
    start: np.ndarray
    unit: np.ndarray
    """The size of an entry that is near zero."""
    name: Callable[[np.ndarray], str]
    """Names the entries of a mask."""
    low: Any = -np.inf
    high: Any = np.inf
    constraints: Constraints | None = None
    tol: float = 0.0
    """The user's tolerance. It saves some of the last digits of a large problem or a root."""
    first_loss: float = np.nan
    """The loss at the start. A caller that knows it saves an evaluation."""
    noise: float = 0.0
    """The measured rounding error of the loss."""
    fineness: Any = 1.0
    """How much shorter than usual each entry's difference step has to be."""
    blind: Any = False
    """The entries that are held because the loss changes with them, but has no derivative."""
    pull: Any = None
    """The loss gains `pull * (x - start)**2 / 2`."""

    def __post_init__(self) -> None:
        # A large problem is judged in a few directions, with no Hessian.
        self.eps, self.is_large = self.objective.eps, self.start.size > MAX_DENSE

    def but(self, **changes: Any) -> Self:
        """Give a copy with other fields."""
        return dataclasses.replace(self, **changes)

    def hold(self, entries: np.ndarray, x: np.ndarray) -> None:
        """Keep the `entries` as they are in `x`."""
        self.low, self.high = (np.where(entries, x, side) for side in (self.low, self.high))

    def scale(self, x: np.ndarray) -> np.ndarray:
        """Give the size of each entry."""
        return np.maximum(np.abs(x), self.unit)

    def clip(self, x: np.ndarray) -> np.ndarray:
        """Give the nearest point within the bounds."""
        return np.minimum(np.maximum(x, self.low), self.high)

    def loss(self, x: np.ndarray) -> float:
        """Give the loss, which is infinite where it is not defined."""
        value = float(self.objective.value(x))
        if self.pull is not None:
            value += self.pull @ (x - self.start) ** 2 / 2
        return value if abs(value) < np.inf else np.inf

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient of the loss."""
        if not np.isfinite(gradient := self.objective.gradient(x)).all():
            # The tip of a norm or a root has no derivative, but the points beside it do.
            step = np.where(x < self.high, 4, -4) * self.eps * self.scale(x)
            gradient = self.objective.gradient(self.clip(x + step))
        return gradient if self.pull is None else gradient + self.pull * (x - self.start)

    def slope(self, x: np.ndarray, point: Point) -> np.ndarray:
        """Give the gradient at `x` of the Lagrangian that belongs to `point`."""
        if self.constraints and np.any(point.multipliers):
            return self.gradient(x) - point.multipliers @ self.constraints.normals(x)
        return self.gradient(x)

    def trial(self, x: np.ndarray, binding: Any = False) -> Trial:
        """Bring `x` within the limits and onto the `binding` ones. Give its loss, and it."""
        x = self.clip(x)
        if not self.constraints:
            return self.loss(x), x
        bounds = self.low, self.high
        restored = self.constraints.restore(x, binding, bounds, self.scale(x), self.eps)
        return (np.inf, x) if restored is None else (self.loss(restored), restored)

    def gains(self, trial: Trial, on: Point) -> bool:
        """Tell whether a `trial` is lower by more than its own rounding.

        Where a formula cancels, as `gammaln(1 / d)` does, the lowest losses are only noise.
        Unlike a real gain, that does not last on the first bit of the way back.
        """
        loss, x = trial
        back = np.clip(on.x - x, -np.abs(x), np.abs(x))
        beside = [self.loss(x + share * back) for share in (3e-3, 1e-3, 3e-4, 1e-4)]
        return bool(loss + 4 * finite(np.abs(np.array(beside) - loss)).max() < on.loss)

    def measure_noise(self, point: Point) -> None:
        """Measure the rounding error by third differences (Moré and Wild, 2011)."""
        way = np.sin(np.arange(1, point.x.size + 1) ** 2) * point.movable * point.x
        steps = np.arange(10)[:, None] * self.eps**0.75 * way
        losses = [self.trial(point.x + step, point.binding)[0] for step in steps]
        # The median ignores a single jump or kink.
        self.noise = float(finite(np.sort(np.abs(np.diff(losses, 3)))[3]))

    def point(self, loss: float, x: np.ndarray) -> Point:
        """Find the limits that hold `x`, and move it onto those that it all but touches.

        Interior methods stop just short of a limit, so one that is near counts as active
        if the loss is no higher on it (Bertsekas, 1982).
        """
        for width in (self.eps**0.25, self.eps**0.5):
            near = self._face(loss, x, width)
            nearest = np.where(x - self.low < self.high - x, self.low, self.high)
            if not self.constraints and (near.movable | (x == nearest)).all():
                return near
            moved = self.trial(np.where(near.movable, x, nearest), near.binding)
            if moved[0] <= loss + 4 * self.eps * abs(loss) + self.noise:
                return self._face(*moved, 0.0)
        return self._face(loss, x, 0.0)

    def _face(self, loss: float, x: np.ndarray, width: float) -> Point:
        """Find the limits within `width` that the loss pushes against."""
        free, scale, gradient = self.low < self.high, self.scale(x), self.gradient(x)
        inward = 1.0 * (x - self.low <= width * scale) - (self.high - x <= width * scale)
        push, slope = inward * gradient * scale, gradient
        rest: tuple[Any, ...] = ()
        if (limits := self.constraints) and np.isfinite(gradient).all():
            normals = limits.normals(x)
            sizes = limits.sizes(normals, np.abs(x) + self.eps**0.3 * scale)
            near = limits.is_equality | (limits.gaps(x) <= (width or self.eps**0.6) * sizes)
            multipliers, push = limits.multipliers(
                gradient * scale * free, normals * scale * free, near, inward
            )
            binding = limits.is_equality | (multipliers > 0)
            slope = gradient - multipliers @ normals
            rest = binding, multipliers, normals[binding]
        # A push that is lost in rounding is no evidence: the loss may curve down from there.
        movable = free & ~(push > self.eps * abs(loss))
        return Point(loss, x, scale, gradient, movable, np.where(movable, slope, 0), *rest)
