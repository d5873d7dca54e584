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
    """A scalar loss of the vector. An entry whose bounds are equal is held.

    Attributes:
        functions: The function of the loss, and those of the constraints.
        eps: The relative spacing of the coarsest numbers in the computation.
    """

    def __init__(self, function: Function, constraints: Sequence[Constraint] = ()) -> None:
        self.function, self.constraints = function, list(constraints)
        self.low, self.high = function.coordinates.low, function.coordinates.high
        self.functions = [function, *(c.function for c in constraints if c.function)]
        self.eps = max(each.eps for each in self.functions)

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

    def hessian(self, x: np.ndarray) -> np.ndarray:
        """Give the Hessian of the function, which must be a scalar."""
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
        """Give the residuals, at one point or at each row."""
        return self.function.value(x) if x.ndim == 1 else self.function.values(x)

    def jacobian(self, x: np.ndarray) -> Any:
        """Give their Jacobian, which is sparse if a pattern was given."""
        if self.sparsity is None:
            return self.function.derivative(x)
        if self._last[0] != x.tobytes():
            self._last = x.tobytes(), self.sparsity.jacobian(self.function, x)
        return self._last[1]

    def linearized(self, x: np.ndarray) -> tuple[Any, np.ndarray, Any]:
        """Give the cost, and the residuals and the Jacobian of its Gauss-Newton model."""
        jacobian = self.jacobian(x)  # This gives the residuals too.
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
