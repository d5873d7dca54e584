"""A loss within its bounds and constraints, as the verdict sees it."""

import copy
import dataclasses
from typing import Any, Self

import numpy as np
import scipy.linalg
import scipy.optimize

from leafwise.optimize._tracing._objective import UNSUPPORTED, Objective
from leafwise.optimize._verdict._constraints import Constraints
from leafwise.optimize._verdict._quadratic import (
    Quadratic,
    balancing_units,
    from_hessian,
    inverse,
    krylov,
    probed_units,
)

MAX_DENSE = 200
"""Above this many parameters, no Hessian is formed."""
_KRYLOV_SIZE = 32


@dataclasses.dataclass
class Point:
    """What is known at `x`. For a batch, each array has a leading axis."""

    x: np.ndarray
    scale: np.ndarray
    """The size of each entry, here or at the start."""
    loss: Any
    gradient: np.ndarray
    movable: np.ndarray
    """The entries that no bound holds."""
    noise: Any
    """A change of the loss below this is rounding."""
    curvature: Any = None
    """The diagonal of the Hessian, once it is known."""
    binding: Any = False
    multipliers: Any = None
    normals: Any = None
    hessian: Any = None


def resolution(eps: float) -> float:
    """Give the relative error of a short computation: 37 spacings in double, 5 in single."""
    return float(eps**0.9)


def held_by_bounds(x: np.ndarray, gradient: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Tell which entries lie on a bound that the loss pushes against."""
    return ((x <= low) & (gradient > 0)) | ((x >= high) & (gradient < 0)) | (low == high)


class Landscape:
    """A scalar loss. Its model is Newton's, on the face that the active limits leave."""

    has_shortcut = False
    """Whether `model` is a cheaper one unless it is asked to be exact."""

    def __init__(
        self,
        objective: Objective,
        low: np.ndarray,
        high: np.ndarray,
        constraints: Constraints | None = None,
    ) -> None:
        self.objective, self.low, self.high = objective, low, high
        self.constraints, self.is_dense = constraints, low.size <= MAX_DENSE
        sources = [rule.source for rule in constraints.rules] if constraints else []
        self.objectives = [objective, *(s for s in sources if isinstance(s, Objective))]
        self.eps = max(each.eps for each in self.objectives)

    def holding(self, entry: int, value: float) -> Self:
        """Give the landscape in which one entry is fixed at `value`."""
        other = copy.copy(self)
        other.low, other.high = self.low.copy(), self.high.copy()
        other.low[entry] = other.high[entry] = value
        return other

    def loss(self, x: np.ndarray) -> float:
        """Give the loss, which is infinite where it is not defined."""
        value = float(self.objective.value(x))
        return value if np.isfinite(value) else np.inf

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient of the loss."""
        return self.objective.derivative(x)

    def feasible(
        self, x: np.ndarray, scale: np.ndarray, held: Any = False
    ) -> np.ndarray | None:
        """Give a point near `x` within all limits, or `None` if none is found."""
        x = np.clip(x, self.low, self.high)
        if self.constraints is None:
            return x
        return self.constraints.restored(x, held, (self.low, self.high), scale, self.eps)

    def point(self, x: np.ndarray, scale: np.ndarray) -> Point:
        """Look at the loss at `x`."""
        loss, gradient = self.loss(x), self.gradient(x)
        if not np.isfinite(gradient).all():
            gradient = self.gradient(self._beside(x, scale))
        movable = ~held_by_bounds(x, gradient, self.low, self.high)
        point = Point(x, scale, loss, gradient, movable, 0.0)
        if self.constraints and np.isfinite(gradient).all():
            self._find_binding(point, self.constraints)
        pull = np.abs(gradient * x) @ point.movable
        point.noise = resolution(self.eps) * (abs(loss) + pull)
        return point

    def _beside(self, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Step off a point, such as the tip of a norm, at which derivatives are not finite."""
        step = 4 * self.eps * scale
        return np.clip(
            np.where(x + step <= self.high, x + step, x - step), self.low, self.high
        )

    def _find_binding(self, point: Point, constraints: Constraints) -> None:
        """Find the limits that hold the point: those with a positive multiplier."""
        x, scale = point.x, point.scale * (self.low < self.high)
        normals, equal = constraints.normals(x), constraints.is_equality
        reach = np.abs(normals) @ (np.abs(x) + self.eps**0.3 * scale) * self.eps**0.7
        near = equal | (constraints.gaps(x) <= reach)
        weights = inverse(np.linalg.norm(normals * scale, axis=1))
        rows = normals * scale * weights[:, None]
        inward = np.where(x <= self.low, 1.0, 0.0) - np.where(x >= self.high, 1.0, 0.0)
        edges = np.flatnonzero(inward)
        walls = np.zeros((edges.size, x.size))
        walls[np.arange(edges.size), edges] = inward[edges]
        cone = np.concatenate([rows[near], -rows[equal], walls])
        size = np.abs(point.gradient * scale).max() or 1.0
        found = np.zeros(len(cone))
        if len(cone):
            target = point.gradient * scale / size
            found = scipy.optimize.nnls(cone.T, target, maxiter=30 * len(cone) + 100)[0]
        forward, backward, on_walls = np.split(found, np.cumsum([near.sum(), equal.sum()]))
        multipliers = np.zeros(near.size)
        multipliers[near] = forward
        multipliers[equal] -= backward
        point.binding = equal | (multipliers > 0)
        point.multipliers, point.normals = (
            multipliers * weights * size,
            normals[point.binding],
        )
        point.movable = self.low < self.high
        point.movable[edges[on_walls > 0]] = False

    def model(
        self, point: Point, *, exact: bool = True, relative: bool = False
    ) -> Quadratic:
        """Model the loss, in balanced units or else in units `relative` to the entries."""
        return (
            self.dense_model(point, relative)
            if self.is_dense
            else self.krylov_model(point, point.scale * point.movable)
        )

    def dense_model(self, point: Point, relative: bool = False) -> Quadratic:
        """Model the loss with its whole Hessian."""
        hessian, movable = self.hessian(point), point.movable
        inner, units = hessian[np.ix_(movable, movable)], point.scale[movable]
        if not relative:
            size = max(np.abs(point.gradient * point.scale).max(), point.noise) or 1.0
            units = balancing_units(inner, units / np.sqrt(size))
        face = np.diag(units)
        if self.constraints and point.binding.any():
            face = face @ scipy.linalg.null_space(
                self._unit_rows(point, units), self.eps**0.7
            )
        basis = np.zeros((movable.size, face.shape[1]))
        basis[movable] = face
        return from_hessian(
            basis, face.T @ inner @ face, self._residual_slope(point), self.eps
        )

    def _residual_slope(self, point: Point) -> np.ndarray:
        slope = np.where(point.movable, point.gradient, 0)
        if self.constraints:
            slope = slope - point.multipliers[point.binding] @ point.normals
        return slope

    @staticmethod
    def _unit_rows(point: Point, units: np.ndarray) -> np.ndarray:
        rows = point.normals[:, point.movable] * units
        return rows * inverse(np.linalg.norm(rows, axis=1))[:, None]

    def hessian(self, point: Point) -> np.ndarray:
        """Give the Hessian of the Lagrangian."""
        if point.hessian is None:
            point.hessian = self._own_hessian(point)
            for curved in (
                self.constraints.weights(point.multipliers) if self.constraints else ()
            ):
                point.hessian += self.weighted_hessian(point, *curved)
            point.curvature = np.diag(point.hessian)
        return point.hessian

    def _own_hessian(self, point: Point) -> np.ndarray:
        return self.weighted_hessian(point, self.objective, np.ones(()))

    def weighted_hessian(
        self, point: Point, objective: Objective, weights: Any
    ) -> np.ndarray:
        """Give an exact Hessian, or where JAX has none, one from differences of slopes."""
        try:
            for x in (point.x, self._beside(point.x, point.scale)):
                hessian = objective.hessian(x, weights, quick=True)
                if np.isfinite(hessian).all():
                    return hessian
        except UNSUPPORTED:
            pass
        columns = []
        for entry, step in enumerate(self.eps ** (1 / 3) * point.scale):
            ends = np.array([point.x, point.x])
            ends[:, entry] += -step, step
            ends = np.clip(ends, self.low, self.high)
            before, after = (np.dot(weights, objective.derivative(end)) for end in ends)
            columns.append((after - before) * inverse(ends[1, entry] - ends[0, entry]))
        hessian = np.nan_to_num(columns, posinf=0, neginf=0)
        return (hessian + hessian.T) / 2

    def balanced(self, x: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Mend `units` in which the loss bends far more along some entries than along others.

        This forms no Hessian. An entry whose unit is 0 does not move.
        """
        if self.constraints or not self.objective.call.scalar:
            return units
        here, step = self.gradient(x), np.sqrt(self.eps)
        return probed_units(
            lambda way: (self.gradient(x + step * way) - here) / step, units
        )

    def krylov_model(self, point: Point, units: np.ndarray) -> Quadratic:
        """Model the loss in a few directions, with differences of gradients alone."""
        across = np.zeros((units.size, 0))
        curved = self.constraints.weights(point.multipliers) if self.constraints else []
        if self.constraints and point.binding.any():
            inner = scipy.linalg.orth(self._unit_rows(point, units[point.movable]).T)
            across = np.zeros((units.size, inner.shape[1]))
            across[point.movable] = inner

        def on_face(vector: np.ndarray) -> np.ndarray:
            return vector - across @ (vector @ across)

        def slope(x: np.ndarray) -> np.ndarray:
            return self.gradient(x) + sum(w @ each.derivative(x) for each, w in curved)

        here = slope(point.x)

        def product(direction: np.ndarray) -> np.ndarray:
            step = np.sqrt(self.eps) / np.sqrt(np.mean(direction**2))
            return on_face(
                (slope(point.x + step * units * direction) - here) * units / step
            )

        gradient = self._residual_slope(point)
        any_way = np.random.default_rng(0).standard_normal(units.size) * point.movable
        starts = [on_face(gradient * units), on_face(any_way)]
        basis, matrix = krylov(product, starts, _KRYLOV_SIZE)
        return from_hessian(basis * units[:, None], matrix, gradient, self.eps**0.75)
