"""What `scipy.optimize.minimize` sees: parameters, loss and constraints that are near 1."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.optimize import (
    Bounds,
    LbfgsInvHessProduct,
    LinearConstraint,
    NonlinearConstraint,
    OptimizeResult,
)

from leafwise.optimize._tracing._objective import Objective
from leafwise.optimize._verdict._constraints import Rule
from leafwise.optimize._verdict._landscape import Landscape


class Scaled:
    """The problem in `z = x / unit`, with the loss divided by its steepest slope at `start`.

    With no `unit`, nothing is scaled. Either way, a point at which the function is not finite
    looks like a wall, so that the solver shortens its step.
    """

    def __init__(
        self,
        landscape: Landscape,
        start: np.ndarray,
        unit: np.ndarray | None,
        *,
        clips: bool,
    ) -> None:
        self._landscape, self._objective = landscape, landscape.objective
        self._start, self._is_scaled = start, unit is not None
        self._clips = clips and bool(np.isfinite([landscape.low, landscape.high]).any())
        self.unit, self.size = np.ones_like(start) if unit is None else unit, 1.0
        self._rules = landscape.constraints.rules if landscape.constraints else []
        first = landscape.loss(start)
        if self._is_scaled:
            slope = np.abs(
                np.nan_to_num(landscape.gradient(start), posinf=0, neginf=0) * unit
            ).max()
            self.size = max(slope, landscape.eps * abs(first)) or 1.0
        self._slope_factors = self.unit / self.size
        self._rows = [self._row_sizes(rule) for rule in self._rules]
        self._wall = first / self.size + 10 * (1 + (not self._is_scaled) * abs(first))

    def _row_sizes(self, rule: Rule) -> np.ndarray:
        if not self._is_scaled:
            return np.ones(rule.low.size)
        slopes = abs(rule.jacobian(self._start)) @ self.unit
        values = rule.value(self._start)
        sizes = np.fmax(slopes, np.abs(values - np.clip(values, rule.low, rule.high)))
        sizes = np.where(sizes > 0, sizes, np.abs(values))
        return np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1.0)

    def to_user(self, z: np.ndarray) -> np.ndarray:
        """Give the vector in the user's units."""
        x, landscape = z * self.unit, self._landscape
        return np.clip(x, landscape.low, landscape.high) if self._clips else x

    def fun(self, z: np.ndarray) -> float:
        """Give the loss."""
        return self._walled(self._landscape.loss(self.to_user(z)))

    def _walled(self, loss: float) -> float:
        if not np.isfinite(value := loss / self.size):
            return self._wall
        if (
            self._rules
        ):  # A constrained fit may have to climb, and the wall must stay above it.
            self._wall = max(self._wall, min(value + 10, 1e6))
        return min(value, 1e100)

    def fun_and_jac(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the loss and its gradient."""
        loss, slope = self._objective.both(self.to_user(z))
        slope = slope * self._slope_factors
        if not (np.isfinite(loss) and slope @ slope < 1e200):
            slope = _finite(slope) * np.isfinite(loss)
        return self._walled(float(loss)), slope

    def hess(self, z: np.ndarray) -> np.ndarray:
        """Give its Hessian."""
        return self._hessian(self._objective, z, 1 / self.size)

    def _hessian(self, objective: Objective, z: np.ndarray, weights: Any) -> np.ndarray:
        return _finite(
            objective.hessian(self.to_user(z), weights) * self.unit * self.unit[:, None]
        )

    def hessp(self, z: np.ndarray, p: np.ndarray) -> np.ndarray:
        """Give the product of its Hessian with `p`."""
        return _finite(
            self._objective.hessp(self.to_user(z), p * self.unit) * self.unit / self.size
        )

    def bounds(self, keep_feasible: Any) -> Bounds | None:
        """Give the bounds, if there are any."""
        low, high = self._landscape.low / self.unit, self._landscape.high / self.unit
        return Bounds(low, high, keep_feasible) if np.isfinite([low, high]).any() else None

    def constraints(self, *, hessians: bool, sparse: bool) -> list[Any]:
        """Give the constraints."""
        pairs = zip(self._rules, self._rows, strict=True)
        return [self._constraint(rule, rows, hessians, sparse) for rule, rows in pairs]

    def _constraint(
        self, rule: Rule, rows: np.ndarray, hessians: bool, sparse: bool
    ) -> Any:
        low, high = rule.low / rows, rule.high / rows
        if not isinstance(rule.source, Objective):
            matrix = scipy.sparse.csr_array(rule.source * self.unit * (1 / rows)[:, None])
            return LinearConstraint(
                matrix if sparse else matrix.toarray(), low, high, rule.keep_feasible
            )
        broken = np.where(
            np.isfinite(low), low - 10, np.where(np.isfinite(high), high + 10, 0)
        )

        def value(z: np.ndarray) -> np.ndarray:
            values = rule.value(self.to_user(z)) / rows
            return np.where(np.isfinite(values), values, broken)

        def jacobian(z: np.ndarray) -> np.ndarray:
            return _finite(rule.jacobian(self.to_user(z)) * self.unit / rows[:, None])

        def hessian(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return self._hessian(rule.source, z, weights / rows)

        more = {"hess": hessian} if hessians else {}
        return NonlinearConstraint(
            value, low, high, jacobian, keep_feasible=rule.keep_feasible, **more
        )

    def unscaled(self, found: OptimizeResult) -> OptimizeResult:
        """Put SciPy's result into the user's units."""
        unit, size = self.unit, self.size
        found.x = self.to_user(np.ravel(found.x))
        if not self._is_scaled:
            return found
        factors = {
            "lagrangian_grad": size / unit,
            "direc": unit,
            "optimality": size / unit.min(),
        }
        for key in factors.keys() & found.keys():
            found[key] = found[key] * factors[key]
        if found.get("hess") is not None:
            found.hess = found.hess * size / unit / unit[:, None]
        if isinstance(inverse := found.get("hess_inv"), LbfgsInvHessProduct):
            found.hess_inv = LbfgsInvHessProduct(
                inverse.sk * unit, inverse.yk * (size / unit)
            )
        elif inverse is not None:
            found.hess_inv = inverse * unit * unit[:, None] / size
        if "allvecs" in found:
            found.allvecs = [z * unit for z in found.allvecs]
        if "final_simplex" in found:
            found.final_simplex = (
                found.final_simplex[0] * unit,
                found.final_simplex[1] * size,
            )
        if "multipliers" in found and self._rules:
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
        for rule, rows in zip(self._rules, self._rows, strict=True):
            is_equal = rule.low == rule.high
            equalities.append(rows[is_equal])
            sides = [rows[np.isfinite(side) & ~is_equal] for side in (rule.low, rule.high)]
            # SciPy splits a mixed constraint, and puts its inequalities last.
            (moved if is_equal.any() else others).extend(sides)
        return np.concatenate([*equalities, *others, *moved])


def _finite(values: np.ndarray) -> np.ndarray:
    return np.clip(np.nan_to_num(values), -1e100, 1e100)
