"""The covariance of `x`, in forms that give errors without a dense matrix.

Stored results hold the fields of these classes by name, so a new field needs a default.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse.linalg

_BLOCK = 128
_RIDGE = 1e-14


def inverse(values: np.ndarray) -> np.ndarray:
    """Give `1 / values`, and 0 where that would overflow."""
    return np.divide(1, values, out=np.zeros(values.shape), where=np.abs(values) > 1e-300)


@dataclasses.dataclass(frozen=True)
class Dense:
    """Independent variances `along` some directions. A batch has a leading axis on each field.

    The variance is infinite along a direction that the data do not determine, and NaN along
    one that a bound blocks. A quantity's share in a direction is mere rounding if its square
    is below `eps`.
    """

    directions: np.ndarray
    along: np.ndarray
    eps: Any

    def _parts(self, slopes: Any) -> tuple[np.ndarray, np.ndarray]:
        """Give a square root of the covariance, and 0, infinity or NaN to add to each error."""
        moves = self.directions if slopes is None else slopes @ self.directions
        along = self.along[..., None, :]
        if (known := np.isfinite(along)).all():
            return moves * np.sqrt(along), np.zeros(moves.shape[:-1])
        largest = np.abs(moves).max(axis=-1, keepdims=True)
        has_share = np.abs(moves) > largest * np.sqrt(self.eps)[..., None, None]
        is_loose = np.any(has_share & np.isinf(along), axis=-1)
        # An error of 0 would claim that a quantity is exact, where only a bound holds it.
        is_blocked = has_share.any(axis=-1) & ~np.any(has_share & known, axis=-1)
        extra = np.where(is_loose, np.inf, np.where(is_blocked, np.nan, 0))
        return moves * np.sqrt(np.where(known, along, 0)), extra

    def errors(self, slopes: Any = None) -> np.ndarray:
        """Give the standard errors of `x`, or of quantities that have these `slopes` by `x`."""
        root, extra = self._parts(slopes)
        return np.linalg.norm(root, axis=-1) + extra

    def matrix(self) -> np.ndarray:
        """Give the covariance itself."""
        root, extra = self._parts(None)
        return root @ np.swapaxes(root, -1, -2) + extra[..., None] + extra[..., None, :]


@dataclasses.dataclass(frozen=True)
class Sparse:
    """`factor` times the inverse of `J.T @ J`, whose parts are solved for on demand."""

    jacobian: Any
    factor: float
    is_free: Any = True

    def _blocks(self, slopes: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the errors for some rows of `slopes`, and their products with the covariance."""
        normal, units = _normal_equations(self.jacobian, _RIDGE)
        units = np.where(units > 0, units, 1) * self.is_free
        slopes = scipy.sparse.eye_array(units.size) if slopes is None else slopes
        slopes = scipy.sparse.csr_array(slopes)
        for first in range(0, slopes.shape[0], _BLOCK):
            rows = slopes[first : first + _BLOCK].toarray() * units
            solved = normal.solve(rows.T).T
            by_ridge = _RIDGE * np.vecdot(solved, solved) / np.vecdot(solved, rows)
            is_loose = by_ridge > 0.1  # What only the ridge holds is not determined.
            if np.any(~is_loose & (by_ridge > 1e-4)):  # Undo the ridge, to first order.
                solved += _RIDGE * normal.solve(solved.T).T
            errors = np.sqrt(self.factor * np.vecdot(solved, rows))
            yield np.where(is_loose | np.isnan(errors), np.inf, errors), solved * units

    def errors(self, slopes: Any = None) -> np.ndarray:
        """Give the standard errors of `x`, or of quantities that have these `slopes` by `x`."""
        return np.concatenate([errors for errors, _ in self._blocks(slopes)])

    def matrix(self) -> np.ndarray:
        """Give the covariance itself."""
        errors, matrix = map(np.concatenate, zip(*self._blocks(None), strict=True))
        return np.where(np.isinf(errors + errors[:, None]), np.inf, self.factor * matrix)


def _normal_equations(jacobian: Any, shift: float) -> tuple[Any, np.ndarray]:
    """Factorize `J.T @ J + shift` for columns of norm 1, and give what scales them so."""
    units = inverse(scipy.sparse.linalg.norm(jacobian, axis=0))
    scaled = jacobian @ scipy.sparse.diags_array(units)
    normal = scaled.T @ scaled + shift * scipy.sparse.eye_array(units.size)
    return scipy.sparse.linalg.splu(normal.tocsc(), diag_pivot_thresh=0.0), units


def from_jacobian(jacobian: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray, Any]:
    """Invert `J.T @ J` by a singular value decomposition, and give the fields of a `Dense`."""
    rows, columns = jacobian.shape[-2:]
    units, gram = np.ones(columns), jacobian.mT @ jacobian
    if not np.all(np.abs(np.log10(gram.diagonal(0, -2, -1))) < 200):
        # Dividing by the largest entry keeps the squares from overflowing or underflowing.
        units = inverse(np.abs(jacobian).max(axis=-2, keepdims=True))
        # A failed fit determines nothing.
        is_finite = np.isfinite(jacobian).all(axis=(-2, -1), keepdims=True)
        jacobian = np.where(is_finite, jacobian * units, 0)
        gram = jacobian.mT @ jacobian
    # With unit columns, the rank does not depend on the units of the parameters.
    norms = inverse(np.sqrt(gram.diagonal(0, -2, -1)))[..., None, :]
    squares, vectors = np.linalg.eigh(gram * norms * norms.mT)
    # The normal equations are many times quicker, but lose half the digits of a small value.
    if not np.all(squares > 1e-6):
        # Rows of zeros bring out the directions that too few residuals leave open.
        padding = np.zeros((*jacobian.shape[:-2], max(columns - rows, 0), columns))
        triangle = np.linalg.qr(np.concatenate([jacobian * norms, padding], axis=-2), "r")
        _, singular, right = np.linalg.svd(triangle)
        squares, vectors = singular**2, right.mT
    top = squares.max(axis=-1)
    known = squares > (4 * columns * eps) ** 2 * top[..., None]
    # Rounding turns an open direction by eps over its gap to the others.
    turn = (1e4 * eps) ** 2 * top / np.where(known, squares, np.inf).min(axis=-1)
    directions = np.where(norms > 0, units * norms, 1).mT * vectors
    return directions, np.where(known, inverse(squares), np.inf), np.fmin(eps, turn)


def sparse_rank(jacobian: Any, eps: float) -> int:
    """Count the directions that a sparse Jacobian determines."""
    if not np.isfinite(jacobian.data).all():
        return 0
    # By Sylvester's law of inertia, each eigenvalue above the shift gives a positive pivot.
    factors = _normal_equations(jacobian, -max(_RIDGE, (10 * eps) ** 2))[0]
    return int(np.count_nonzero(factors.U.diagonal() > 0))
