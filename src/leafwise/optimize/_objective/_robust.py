"""SciPy's robust losses, which it keeps private, for NumPy and for JAX."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from leafwise._core.traversal import suggestion


def _huber(z: Any, xp: Any) -> tuple[Any, Any, Any]:
    root = xp.sqrt(xp.maximum(z, 1))
    return xp.where(z > 1, 2 * root - 1, z), 1 / root, xp.where(z > 1, -0.5 / root**3, 0)


def _soft_l1(z: Any, _: Any) -> tuple[Any, Any, Any]:
    root = (1 + z) ** 0.5
    return 2 * z / (root + 1), 1 / root, -0.5 / root**3


# Each gives the loss of a squared residual, and its first two derivatives.
_LOSSES: dict[str, Callable[[Any, Any], tuple[Any, Any, Any]]] = {
    "huber": _huber,
    "soft_l1": _soft_l1,
    "cauchy": lambda z, xp: (xp.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2),
    "arctan": lambda z, xp: (xp.arctan(z), 1 / (1 + z**2), -2 * z / (1 + z**2) ** 2),
}


class Robust(NamedTuple):
    """The options `loss` and `f_scale`."""

    loss: Any = "linear"
    scale: Any = 1.0

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Robust":
        """Read and check them."""
        loss = options.get("loss", "linear")
        if not callable(loss) and loss not in (known := ["linear", *_LOSSES]):
            raise ValueError(f"There is no loss {loss!r}. {suggestion(loss, known)}")
        return cls(loss, float(options.get("f_scale", 1.0)))

    def terms(self, residuals: Any, xp: Any = np) -> tuple[Any, Any, Any]:
        """Give the cost, and its first and second derivatives by each residual."""
        if self.loss == "linear":
            return 0.5 * (residuals**2).sum(axis=-1), residuals, 1.0
        z = (residuals / self.scale) ** 2
        if callable(self.loss):  # As in SciPy, it takes one vector.
            value, slope, bend = np.reshape(self.loss(z.ravel()), (3, *z.shape))
        else:
            value, slope, bend = _LOSSES[self.loss](z, xp)
        cost = 0.5 * self.scale**2 * xp.sum(value, axis=-1)
        return cost, slope * residuals, slope + 2 * bend * z

    def reweighted(self, residuals: Any, jacobian: Any, xp: Any) -> tuple[Any, Any, Any]:
        """Give one fit's cost, gradient and a Hessian that is safe far from the minimum."""
        cost, pull, stiffness = self.terms(residuals, xp)
        if self.loss != "linear":
            # Where the loss bends down, keep a share of the weight of reweighted squares.
            weights = xp.where(residuals == 0, 1, pull / residuals)
            stiffness = xp.maximum(stiffness, 0.1 * weights)
        return cost, pull @ jacobian, (jacobian.T * stiffness) @ jacobian

    def linearized(self, residuals: np.ndarray, jacobian: Any) -> tuple[Any, Any, Any]:
        """Give the cost, and residuals and a Jacobian whose plain squares model it, as SciPy's."""
        cost, pull, stiffness = self.terms(residuals)
        if self.loss == "linear":
            return cost, residuals, jacobian
        # The correction of Triggs et al. (2000), section 4.3.
        weights = np.sqrt(np.maximum(stiffness, np.finfo(float).eps))
        weighted = jacobian * weights[..., None]
        return cost, pull / weights, weighted.tocsr() if issparse(weighted) else weighted
