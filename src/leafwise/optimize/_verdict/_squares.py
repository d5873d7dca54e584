"""A sum of squares as a landscape, whose cheap model is that of Gauss and Newton."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from leafwise.optimize._tracing._objective import Objective
from leafwise.optimize._verdict._landscape import (
    Landscape,
    Point,
    held_by_bounds,
    resolution,
)
from leafwise.optimize._verdict._quadratic import (
    Quadratic,
    column_norms,
    from_jacobian,
    inverse,
)
from leafwise.optimize._verdict._robust import Robust
from leafwise.optimize._verdict._sparse import Sparsity, damped_solver, sparse_norms


def point_of_squares(
    x: np.ndarray,
    scale: np.ndarray,
    linearized: tuple[Any, np.ndarray, Any],
    bounds: tuple[np.ndarray, np.ndarray],
    eps: float,
) -> Point:
    """Look at one fit, or at a batch, given its cost, residuals and Jacobian."""
    cost, residuals, jacobian = linearized
    if scipy.sparse.issparse(jacobian):
        gradient, spread = residuals @ jacobian, abs(jacobian) @ np.abs(x)
        norms = sparse_norms(jacobian)
    else:
        gradient = (residuals[..., None, :] @ jacobian)[..., 0, :]
        spread = (np.abs(jacobian) @ np.abs(x)[..., None])[..., 0]
        norms = column_norms(jacobian)
    # Each residual is a difference of numbers as large as `spread`, and has their rounding.
    rounding = resolution(eps) * np.linalg.norm(residuals * spread, axis=-1)
    noise = resolution(eps) * cost + np.minimum(rounding, 0.1 * np.sqrt(eps) * cost)
    movable = ~held_by_bounds(x, gradient, *bounds)
    return Point(x, scale, cost, gradient, movable, noise, norms**2)


class Squares(Landscape):
    """Half the sum of the squared residuals, each times its weight, or a robust loss."""

    has_shortcut = True

    def __init__(
        self,
        objective: Objective,
        low: np.ndarray,
        high: np.ndarray,
        robust: Robust | None = None,
        sparsity: Sparsity | None = None,
    ) -> None:
        super().__init__(objective, low, high)
        self.robust, self.sparsity = robust or Robust(), sparsity
        self.weights: Any = None
        self._sparse: tuple[bytes, Any] | None = None

    def residuals(self, x: np.ndarray) -> np.ndarray:
        """Give the weighted residuals."""
        value = self.objective.value(x)
        return value if self.weights is None else value * self.weights

    def jacobian(self, x: np.ndarray) -> Any:
        """Give their Jacobian, which is sparse if a pattern was given."""
        if self.sparsity is None:
            jacobian = self.objective.derivative(x)
            return jacobian if self.weights is None else jacobian * self.weights[:, None]
        if self._sparse is None or self._sparse[0] != x.tobytes():
            self._sparse = x.tobytes(), self.sparsity.jacobian(self.objective, x)
        return self._sparse[1]

    def linearized(self, x: np.ndarray) -> tuple[Any, np.ndarray, Any]:
        """Give the cost, residuals and Jacobian, all under the robust loss."""
        jacobian = self.jacobian(x)
        cost, residuals, jacobian = self.robust.linearized(self.residuals(x), jacobian)
        return cost, residuals, jacobian if self.sparsity is None else jacobian.tocsr()

    def loss(self, x: np.ndarray) -> float:
        """Give the cost, which is infinite where it is not defined."""
        residuals = self.residuals(x)
        cost = float(self.robust.terms(residuals)[0])
        return cost if np.isfinite(cost) and np.isfinite(residuals).all() else np.inf

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient of the cost."""
        jacobian = self.jacobian(x)
        return self.robust.terms(self.residuals(x))[1] @ jacobian

    def _finite(self, point: Point) -> tuple[Any, np.ndarray, Any]:
        cost, residuals, jacobian = self.linearized(point.x)
        if not np.isfinite(jacobian.sum()):
            jacobian = self.linearized(self._beside(point.x, point.scale))[2]
        return cost, residuals, jacobian

    def point(self, x: np.ndarray, scale: np.ndarray) -> Point:
        """Look at the cost at `x`."""
        linearized = self._finite(Point(x, scale, 0.0, x, x, 0.0))
        return point_of_squares(x, scale, linearized, (self.low, self.high), self.eps)

    def model(
        self, point: Point, *, exact: bool = True, relative: bool = False
    ) -> Quadratic:
        """Model the cost. Unless it is to be `exact`, the residuals count as straight."""
        if exact:
            return super().model(point, relative=relative)
        _, residuals, jacobian = self._finite(point)
        units = point.movable * (
            point.scale if relative else inverse(np.sqrt(point.curvature))
        )
        if self.sparsity is None:
            return from_jacobian(jacobian, residuals, units, self.eps)
        # A few solutions of the sparse equations span all the steps that are worth trying.
        scaled, slope = jacobian @ scipy.sparse.diags_array(units), point.gradient * units
        top = sparse_norms(scaled).max() ** 2 or 1.0
        dampings = (1e-14, 1e-9, 1e-6, 1e-3) if relative else (1e-14,)
        steps = np.array(
            [slope, *(damped_solver(scaled, top * d)(slope) for d in dampings)]
        ).T
        steps *= inverse(column_norms(steps))
        basis = scipy.linalg.qr(steps, mode="economic")[0]
        inner = from_jacobian(scaled @ basis, residuals, np.ones(basis.shape[1]), self.eps)
        return inner._replace(directions=units[:, None] * (basis @ inner.directions))

    def _own_hessian(self, point: Point) -> np.ndarray:
        jacobian = self.jacobian(point.x)
        jacobian = jacobian if self.sparsity is None else jacobian.toarray()
        jacobian = np.nan_to_num(jacobian, posinf=0, neginf=0)
        _, pull, stiffness = self.robust.terms(self.residuals(point.x))
        weights = pull if self.weights is None else pull * self.weights
        bending = self.weighted_hessian(point, self.objective, weights)
        return (jacobian.T * stiffness) @ jacobian + bending
