"""What `scipy.optimize.minimize` sees: parameters, loss and constraints that are near 1."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from scipy.optimize import NonlinearConstraint, OptimizeResult

from leafwise.optimize._objective import Constraint, Objective


class ScaledLoss:
    """The problem in `z = x / unit`, with the loss divided by its steepest slope at `start`.

    With no `unit`, nothing is scaled. Either way, a point at which the function is not finite
    looks like a wall, so that the solver shortens its step.
    """

    def __init__(
        self,
        objective: Objective,
        start: np.ndarray,
        unit: np.ndarray | None,
        *,
        clips: bool,
    ) -> None:
        self._objective, self._constraints = objective, objective.constraints
        self._clips = clips and bool(np.isfinite([objective.low, objective.high]).any())
        self.unit, self.size = np.ones_like(start) if unit is None else unit, 1.0
        self._rows = [np.ones(each.low.size) for each in self._constraints]
        first = objective.value(start)
        self._wall = first + 10 * (1 + abs(first))
        if unit is not None:
            slope = np.abs(
                np.nan_to_num(objective.gradient(start), posinf=0, neginf=0) * unit
            )
            self.size = max(slope.max(), objective.eps * abs(first)) or 1.0
            self._rows = [self._row_sizes(each, start) for each in self._constraints]
            self._wall = first / self.size + 10
        self._slope_factors = self.unit / self.size

    def _row_sizes(self, constraint: Constraint, x: np.ndarray) -> np.ndarray:
        slopes, values = abs(constraint.jacobian(x)) @ self.unit, constraint.value(x)
        sizes = np.fmax(
            slopes, np.abs(values - np.clip(values, constraint.low, constraint.high))
        )
        sizes = np.where(sizes > 0, sizes, np.abs(values))
        return np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1.0)

    def to_user(self, z: np.ndarray) -> np.ndarray:
        """Give the vector in the user's units."""
        x, objective = z * self.unit, self._objective
        return (
            np.minimum(np.maximum(x, objective.low), objective.high) if self._clips else x
        )

    def fun(self, z: np.ndarray) -> float:
        """Give the loss."""
        if not math.isfinite(value := self._objective.value(self.to_user(z)) / self.size):
            return self._wall
        # A constrained fit may have to climb, and the wall must stay above it.
        if self._constraints:
            self._wall = max(self._wall, min(value + 10, 1e6))
        return min(value, 1e100)

    def jac(self, z: np.ndarray) -> np.ndarray:
        """Give its gradient, which is zero on the wall."""
        slope = self._objective.gradient(x := self.to_user(z)) * self._slope_factors
        if self._objective.value(x) == math.inf:
            return np.zeros_like(z)
        return slope if slope @ slope < 1e200 else _finite(slope)

    def hess(self, z: np.ndarray) -> np.ndarray:
        """Give its Hessian."""
        return self._scaled(self._objective.hessian(self.to_user(z)) / self.size)

    def _scaled(self, hessian: np.ndarray) -> np.ndarray:
        return _finite(hessian * self.unit * self.unit[:, None])

    def hessp(self, z: np.ndarray, p: np.ndarray) -> np.ndarray:
        """Give the product of its Hessian with `p`."""
        product = self._objective.function.hessp(self.to_user(z), p * self.unit)
        return _finite(product * self._slope_factors)

    def constraints(self, *, interior: bool) -> list[Any]:
        """Give the constraints. The `interior` point method takes Hessians and sparse matrices."""
        sparse = interior and not any(each.function for each in self._constraints)
        pairs = zip(self._constraints, self._rows, strict=True)
        return [self._constraint(*pair, interior, sparse) for pair in pairs]

    def _constraint(
        self, given: Constraint, rows: np.ndarray, hessians: bool, sparse: bool
    ) -> NonlinearConstraint:
        low, high = given.low / rows, given.high / rows
        broken = np.where(
            np.isfinite(low), low - 10, np.where(np.isfinite(high), high + 10, 0)
        )

        def value(z: np.ndarray) -> np.ndarray:
            values = given.value(self.to_user(z)) / rows
            return np.where(np.isfinite(values), values, broken)

        def jacobian(z: np.ndarray) -> Any:
            matrix = given.jacobian(self.to_user(z)) * self.unit * (1 / rows)[:, None]
            return (
                _finite(matrix)
                if given.function
                else matrix.tocsr()
                if sparse
                else matrix.toarray()
            )

        def hessian(z: np.ndarray, weights: np.ndarray) -> Any:
            if given.function is None:
                return scipy.sparse.csr_array((z.size, z.size))
            return self._scaled(given.hessian(self.to_user(z), weights / rows))

        more = {"hess": hessian, "keep_feasible": given.keep_feasible} if hessians else {}
        return NonlinearConstraint(value, low, high, jacobian, **more)

    def unscaled(self, found: OptimizeResult) -> OptimizeResult:
        """Put SciPy's result into the user's units."""
        unit, size = self.unit, self.size
        found.x = self.to_user(np.ravel(found.x))
        factors = {
            "lagrangian_grad": size / unit,
            "direc": unit,
            "optimality": size / unit.min(),
        }
        for key in factors.keys() & found.keys():
            found[key] = found[key] * factors[key]
        if found.get("hess") is not None:
            found.hess = found.hess * size / unit / unit[:, None]
        if "allvecs" in found:
            found.allvecs = [z * unit for z in found.allvecs]
        if "final_simplex" in found:
            found.final_simplex = (
                found.final_simplex[0] * unit,
                found.final_simplex[1] * size,
            )
        if "multipliers" in found and self._constraints:
            found.multipliers = found.multipliers * size / self._rows_of_slsqp()
        if "constr" in found:  # Each list of trust-constr ends with the bounds.
            rows = [*self._rows, 1 / unit][: len(found.constr)]
            found.constr = [c * r for c, r in zip(found.constr, rows, strict=True)]
            found.v = [v * size / r for v, r in zip(found.v, rows, strict=True)]
            found.jac = [
                scipy.sparse.diags_array(r) @ j @ scipy.sparse.diags_array(1 / unit)
                for j, r in zip(found.jac, rows, strict=True)
            ]
        return found

    def _rows_of_slsqp(self) -> np.ndarray:
        """Give the row sizes in SLSQP's order: the equalities, and then the others."""
        equalities: list[np.ndarray] = []
        others, moved = list(equalities), list(equalities)
        for constraint, rows in zip(self._constraints, self._rows, strict=True):
            is_equal = constraint.low == constraint.high
            equalities.append(rows[is_equal])
            sides = [
                rows[np.isfinite(side) & ~is_equal]
                for side in (constraint.low, constraint.high)
            ]
            # SciPy splits a mixed constraint, and puts its inequalities last.
            (moved if is_equal.any() else others).extend(sides)
        return np.concatenate([*equalities, *others, *moved])


def _finite(values: np.ndarray) -> np.ndarray:
    return np.clip(np.nan_to_num(values), -1e100, 1e100)
