"""An objective within its limits, and what first derivatives tell about a point."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from leafwise.optimize._verdict._limits import Constraints

MAX_DENSE = 200
"""Above this many parameters, the test works in a few directions and forms no Hessian."""


class Loss(NamedTuple):
    """A scalar function of a vector. `eps` is the spacing of the floats that it computes in."""

    value: Callable[[np.ndarray], Any]
    gradient: Callable[[np.ndarray], np.ndarray]
    eps: float


class Squares(NamedTuple):
    """Half a sum of squares. `robust` gives another cost, and its two derivatives."""

    residuals: Callable[[np.ndarray], np.ndarray]
    jacobian: Any
    eps: float
    robust: Callable[[np.ndarray], tuple[Any, Any, Any]] | None = None

    def terms(self, residuals: np.ndarray) -> tuple[Any, Any, Any]:
        """Give the cost, and its first and second derivative by each residual."""
        if self.robust:
            return self.robust(residuals)
        return np.einsum("...i,...i", residuals, residuals) / 2, residuals, 1.0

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

    x: np.ndarray
    scale: np.ndarray
    loss: float
    gradient: np.ndarray
    movable: np.ndarray
    """The entries that no bound holds."""
    slope: np.ndarray
    """The gradient of the Lagrangian."""
    binding: Any = False
    multipliers: Any = None
    normals: Any = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """What is to be minimized, and what the test has learned about it."""

    objective: Loss | Squares
    low: np.ndarray
    high: np.ndarray
    constraints: Constraints | None
    unit: np.ndarray
    """The size of an entry that is near zero."""
    first_loss: float = 0.0
    tol: float = 0.0
    noise: float = 0.0
    """The measured rounding error of the loss."""
    fineness: Any = 1.0
    """How much shorter than usual each entry's difference step has to be."""
    pull: Any = None
    """The loss gains `pull * (x - anchor)**2 / 2`."""
    anchor: Any = None

    @property
    def eps(self) -> float:
        """The spacing of the floats that the objective computes in."""
        return self.objective.eps

    @property
    def is_large(self) -> bool:
        """Whether there are too many parameters to form a Hessian."""
        return self.unit.size > MAX_DENSE

    def but(self, **changes: Any) -> Self:
        """Give a copy with other fields."""
        return dataclasses.replace(self, **changes)

    def holding(self, entries: np.ndarray, x: np.ndarray) -> Self:
        """Give the problem in which the `entries` stay as they are in `x`."""
        low, high = (np.where(entries, x, side) for side in (self.low, self.high))
        return self.but(low=low, high=high)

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
            value += self.pull @ (x - self.anchor) ** 2 / 2
        return value if abs(value) < np.inf else np.inf

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient of the loss."""
        gradient = self.objective.gradient(x)
        return gradient if self.pull is None else gradient + self.pull * (x - self.anchor)

    def slope(self, x: np.ndarray, point: Point) -> np.ndarray:
        """Give the gradient at `x` of the Lagrangian that belongs to `point`."""
        if self.constraints and point.multipliers.any():
            return self.gradient(x) - point.multipliers @ self.constraints.normals(x)
        return self.gradient(x)

    def trial(self, x: np.ndarray, binding: Any = False) -> tuple[float, np.ndarray]:
        """Bring `x` within the limits and onto the `binding` ones. Give its loss, and it."""
        x = self.clip(x)
        if self.constraints:
            bounds = self.low, self.high
            restored = self.constraints.restore(x, binding, bounds, self.scale(x), self.eps)
            if restored is None:
                return np.inf, x
            x = restored
        return self.loss(x), x

    def point(self, x: np.ndarray, loss: float) -> Point:
        """Find the limits that hold `x`, and move it onto those that it all but touches.

        Interior methods stop just short of a limit, so one that is near counts as active
        if the loss is no higher on it (Bertsekas, 1982).
        """
        scale, gradient = self.scale(x), self.gradient(x)
        if not np.isfinite(gradient).all():
            # The tip of a norm or a root has no derivative, but the points beside it do.
            step = 4 * self.eps * scale
            gradient = self.gradient(self.clip(x + np.where(x < self.high, step, -step)))
        for width in (self.eps**0.25, self.eps**0.5):
            point, is_on_face = self._face(x, scale, loss, gradient, width)
            if is_on_face:
                return point
            nearest = np.where(x - self.low < self.high - x, self.low, self.high)
            lower, moved = self.trial(np.where(point.movable, x, nearest), point.binding)
            if lower <= loss + 4 * self.eps * abs(loss) + self.noise:
                there = self.gradient(moved)
                x, loss = moved, lower
                gradient = there if np.isfinite(there).all() else gradient
                break
        return self._face(x, scale, loss, gradient, 0.0)[0]

    def _face(
        self, x: np.ndarray, scale: np.ndarray, loss: float, gradient: Any, width: float
    ) -> tuple[Point, bool]:
        """Find the limits within `width` that the loss pushes against, and if `x` is on them."""
        free, reach = self.low < self.high, width * scale
        inward = 1.0 * (x - self.low <= reach) - (self.high - x <= reach)
        push, slope, is_on_face, rest = inward * gradient * scale, gradient, True, ()
        if self.constraints and np.isfinite(gradient).all():
            gaps, normals = self.constraints.gaps(x), self.constraints.normals(x)
            sizes = self.constraints.sizes(normals, np.abs(x) + self.eps**0.3 * scale)
            touched = self.constraints.is_equality | (gaps <= self.eps**0.6 * sizes)
            near = touched | (gaps <= width * sizes)
            multipliers, push = self.constraints.multipliers(
                gradient * scale * free, normals * scale * free, near, inward
            )
            binding = self.constraints.is_equality | (multipliers > 0)
            slope, is_on_face = gradient - multipliers @ normals, touched[binding].all()
            rest = binding, multipliers, normals[binding]
        # A push that is lost in rounding is no evidence: the loss may curve down from there.
        movable = free & ~(push > self.eps * abs(loss))
        is_on_face = is_on_face and (movable | (x == self.low) | (x == self.high)).all()
        slope = np.where(movable, slope, 0)
        return Point(x, scale, loss, gradient, movable, slope, *rest), bool(is_on_face)
