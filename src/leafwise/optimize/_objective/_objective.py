"""What a fit minimizes: a loss or a sum of squares, within bounds and constraints."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from leafwise.optimize._objective._constraints import Constraint
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._robust import Robust


class Objective:
    """A scalar loss of the vector. An entry whose bounds are equal is held."""

    def __init__(self, function: Function, constraints: Sequence[Constraint] = ()) -> None:
        self.function, self.constraints = function, list(constraints)
        self.low, self.high = function.coordinates.low, function.coordinates.high

    @property
    def functions(self) -> list[Function]:
        """The function of the loss, and those of the constraints."""
        return [self.function, *(c.function for c in self.constraints if c.function)]

    @property
    def eps(self) -> float:
        """The relative spacing of the coarsest numbers in the computation."""
        return max(each.eps for each in self.functions)

    @property
    def slope_eps(self) -> float:
        """The relative error of a derivative."""
        return max(each.slope_eps for each in self.functions)

    def holding(self, entry: int, value: float) -> Self:
        """Give the objective in which one entry is held at `value`."""
        other = copy.copy(self)
        other.low, other.high = self.low.copy(), self.high.copy()
        other.low[entry] = other.high[entry] = value
        return other

    def value(self, x: np.ndarray) -> float:
        """Give the loss, which is infinite where it is not defined."""
        value = float(self.function.value(x))
        return value if math.isfinite(value) else math.inf

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient of the loss."""
        return self.function.derivative(x)

    def hessian(self, x: np.ndarray, steps: np.ndarray | None = None) -> np.ndarray:
        """Give the Hessian. With `steps`, it is from differences, and compiles nothing."""
        if steps is None:
            return self._exact_hessian(x)
        changes = self.function.changes(x, self.gradient(x), np.diag(steps), self.gradient)
        columns = changes / steps[:, None]
        return (columns + columns.T) / 2

    def _exact_hessian(self, x: np.ndarray) -> np.ndarray:
        return self.function.hessian(x)


class Squares(Objective):
    """Half the sum of the squared residuals, or a robust loss of them: SciPy's `cost`."""

    def __init__(
        self, function: Function, robust: Robust | None = None, sparsity: Any = None
    ) -> None:
        super().__init__(function)
        self.robust, self.sparsity = robust or Robust(), sparsity
        self.is_sparse = sparsity is not None
        self._last: tuple[bytes, Any] = b"", None

    def lane(self, lane: int) -> "Squares":
        """Give the objective of one fit of a batch."""
        return Squares(self.function.lane(lane), self.robust, self.sparsity)

    def residuals(self, x: np.ndarray) -> np.ndarray:
        """Give the residuals."""
        return self.function.value(x)

    def jacobian(self, x: np.ndarray) -> Any:
        """Give their Jacobian, which is sparse if a pattern was given."""
        if self.sparsity is None:
            return self.function.derivative(x)
        if self._last[0] != x.tobytes():
            self._last = x.tobytes(), self.sparsity.jacobian(self.function, x)
        return self._last[1]

    def linearized(self, x: np.ndarray) -> tuple[Any, np.ndarray, Any]:
        """Give the cost, and the residuals and the Jacobian of its Gauss-Newton model."""
        jacobian = self.jacobian(x)
        return self.robust.linearized(self.residuals(x), jacobian)

    def value(self, x: np.ndarray) -> float:
        """Give the cost, which is infinite where it is not defined."""
        residuals = self.residuals(x)
        cost = float(self.robust.terms(residuals)[0])
        return cost if math.isfinite(cost + residuals.sum()) else math.inf

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient of the cost."""
        jacobian = self.jacobian(x)
        return self.robust.terms(self.residuals(x))[1] @ jacobian

    def _exact_hessian(self, x: np.ndarray) -> np.ndarray:
        jacobian = self.jacobian(x).toarray() if self.is_sparse else self.jacobian(x)
        _, pull, stiffness = self.robust.terms(self.residuals(x))
        return (jacobian.T * stiffness) @ jacobian + self.function.hessian(x, pull)
