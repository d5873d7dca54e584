"""What `scipy.optimize.minimize` sees: parameters, loss and constraints that are near 1."""

import math
from typing import Any

import numpy as np
from scipy.optimize import NonlinearConstraint, OptimizeResult
from scipy.sparse import csr_array, diags_array

from leafwise.optimize._objective import Constraint, Objective


class ScaledLoss:
    """The problem in `z = x / unit`, with the loss divided by its steepest slope at `x`.

    With no `unit`, nothing is scaled. Either way, where the function is not finite it has a
    high constant value, so that the solver shortens its step.
    """

    def __init__(self, objective: Objective, x: Any, unit: Any, *, clips: bool) -> None:
        self._objective, self._constraints = objective, objective.constraints
        self._clips = clips and np.isfinite([objective.low, objective.high]).any()
        self.unit, self.size = np.ones_like(x), 1.0
        self._rows = [np.ones(each.low.size) for each in self._constraints]
        first = objective.value(x)
        self._high = first + 10 * (1 + abs(first))
        if unit is not None:
            slopes = np.abs(objective.gradient(x) * unit)
            steepest = slopes.max(initial=objective.eps * abs(first), where=slopes < np.inf)
            self.unit, self.size = unit, float(steepest) or 1.0
            self._rows = [self._row_sizes(each, x) for each in self._constraints]
            self._high = first / self.size + 10
        self._slope_factors = self.unit / self.size

    def _row_sizes(self, given: Constraint, x: np.ndarray) -> np.ndarray:
        slopes, values = abs(given.jacobian(x)) @ self.unit, given.value(x)
        sizes = np.fmax(slopes, np.maximum(given.low - values, values - given.high))
        sizes = np.where(sizes > 0, sizes, np.abs(values))
        return np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1.0)

    def to_user(self, z: np.ndarray) -> np.ndarray:
        """Give the vector in the user's units."""
        x, low, high = z * self.unit, self._objective.low, self._objective.high
        return np.minimum(np.maximum(x, low), high) if self._clips else x

    def fun(self, z: np.ndarray) -> float:
        """Give the loss."""
        if not math.isfinite(value := self._objective.value(self.to_user(z)) / self.size):
            return self._high
        # A constrained fit may have to climb, and undefined points must stay above it.
        if self._constraints:
            self._high = max(self._high, min(value + 10, 1e6))
        return min(value, 1e100)

    def jac(self, z: np.ndarray) -> np.ndarray:
        """Give its gradient, which is zero where the loss is not finite."""
        slope = self._objective.gradient(x := self.to_user(z)) * self._slope_factors
        if self._objective.value(x) == math.inf:
            return np.zeros_like(z)
        return slope if slope @ slope < 1e200 else _finite(slope)

    def hess(self, z: np.ndarray) -> np.ndarray:
        """Give its Hessian."""
        hessian = self._objective.hessian(self.to_user(z))
        return _finite(hessian * np.outer(self.unit, self._slope_factors))

    def hessp(self, z: np.ndarray, p: np.ndarray) -> np.ndarray:
        """Give the product of its Hessian with `p`."""
        product = self._objective.function.hessp(self.to_user(z), p * self.unit)
        return _finite(product * self._slope_factors)

    def constraints(self, is_interior: bool) -> list[NonlinearConstraint]:
        """Give the constraints. The interior point method takes Hessians and sparse matrices."""
        is_sparse = is_interior and not any(each.function for each in self._constraints)

        def scaled(given: Constraint, rows: np.ndarray) -> NonlinearConstraint:
            low, high = given.low / rows, given.high / rows
            broken = np.select([low > -np.inf, high < np.inf], [low - 10, high + 10])

            def value(z: np.ndarray) -> np.ndarray:
                values = given.value(self.to_user(z)) / rows
                return np.where(np.isfinite(values), values, broken)

            def jacobian(z: np.ndarray) -> Any:
                matrix = given.jacobian(self.to_user(z)) * self.unit * (1 / rows)[:, None]
                if given.function:
                    return _finite(matrix)
                return matrix.tocsr() if is_sparse else matrix.toarray()

            def hessian(z: np.ndarray, weights: np.ndarray) -> Any:
                if given.function is None:
                    return csr_array((z.size, z.size))
                matrix = given.hessian(self.to_user(z), weights / rows)
                return _finite(matrix * np.outer(self.unit, self.unit))

            more = (hessian, given.keep_feasible) if is_interior else ()
            return NonlinearConstraint(value, low, high, jacobian, *more)

        return list(map(scaled, self._constraints, self._rows))

    def unscaled(self, found: OptimizeResult) -> OptimizeResult:
        """Put SciPy's result into the user's units."""
        unit, size = self.unit, self.size
        found.x = self.to_user(np.ravel(found.x))
        factors = {"allvecs": unit, "direc": unit, "lagrangian_grad": size / unit}
        factors["optimality"] = size / unit.min()
        for key in factors.keys() & found.keys():
            found[key] = np.multiply(found[key], factors[key])
        if found.get("hess") is not None:
            found.hess = found.hess * size / np.outer(unit, unit)
        if simplex := found.get("final_simplex"):
            found.final_simplex = simplex[0] * unit, simplex[1] * size
        if "multipliers" in found and self._constraints:
            found.multipliers = found.multipliers * size / self._rows_of_slsqp()
        # Each list of trust-constr ends with the bounds.
        for n, rows in enumerate([*self._rows, 1 / unit][: len(found.get("constr", ()))]):
            found.constr[n], found.v[n] = found.constr[n] * rows, found.v[n] * size / rows
            found.jac[n] = diags_array(rows) @ found.jac[n] @ diags_array(1 / unit)
        return found

    def _rows_of_slsqp(self) -> np.ndarray:
        """Give the row sizes in SLSQP's order: the equalities, and then the others."""
        pairs = list(zip(self._constraints, self._rows, strict=True))
        parts = [rows[each.low == each.high] for each, rows in pairs]
        # SciPy splits a mixed constraint, and puts its inequalities last.
        for each, rows in sorted(pairs, key=lambda p: np.any(p[0].low == p[0].high)):
            sides = np.isfinite(np.array([each.low, each.high])) & (each.low < each.high)
            parts += [rows[side] for side in sides]
        return np.concatenate(parts)


def _finite(values: np.ndarray) -> np.ndarray:
    """Replace NaN by 0, and keep squares from overflowing."""
    return np.where(np.isnan(values), 0, values.clip(-1e100, 1e100))
