"""The covariance of `x`, in forms that give errors without a dense matrix.

Stored results hold the fields of these classes by name, so a new field needs a default.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

_BLOCK = 128
_RIDGE = 1e-14
# Up to this many operations, a dense decomposition takes a few milliseconds.
_MAX_DENSE_WORK = 1e7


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
        known = np.isfinite(along)
        if known.all():
            return moves * np.sqrt(along), np.zeros(moves.shape[:-1])
        least = (
            np.abs(moves).max(axis=-1, keepdims=True) * np.sqrt(self.eps)[..., None, None]
        )
        has_share = np.abs(moves) > least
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

    def _blocks(self, slopes: Any) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield blocks of rows of `slopes`, their products with the covariance, and the loose."""
        normal, units = _normal_equations(self.jacobian, _RIDGE)
        units = np.where(units > 0, units, 1) * self.is_free
        count = units.size if slopes is None else len(slopes)
        for first in range(0, count, _BLOCK):
            last = min(first + _BLOCK, count)
            rows = (
                np.eye(last - first, count, first) if slopes is None else slopes[first:last]
            )
            solved = normal.solve((rows * units).T).T
            by_ridge = _RIDGE * np.sum(solved**2, axis=1)
            whole = np.sum(solved * rows * units, axis=1)
            loose = by_ridge > 0.1 * whole  # What only the ridge holds is not determined.
            if np.any(
                ~loose & (by_ridge > 1e-4 * whole)
            ):  # Undo the ridge, to first order.
                solved = solved + _RIDGE * normal.solve(solved.T).T
            yield rows, self.factor * solved * units, loose

    def errors(self, slopes: Any = None) -> np.ndarray:
        """Give the standard errors of `x`, or of quantities that have these `slopes` by `x`."""
        parts = [
            np.where(loose, np.inf, np.sqrt(np.sum(rows * products, axis=1)))
            for rows, products, loose in self._blocks(slopes)
        ]
        return np.nan_to_num(np.concatenate(parts), nan=np.inf, posinf=np.inf)

    def matrix(self) -> np.ndarray:
        """Give the covariance itself."""
        size = self.jacobian.shape[1]
        matrix, undetermined = np.empty((size, size)), np.zeros(size, bool)
        for number, (_, products, loose) in enumerate(self._blocks(None)):
            rows = slice(number * _BLOCK, (number + 1) * _BLOCK)
            matrix[rows], undetermined[rows] = products, loose
        matrix[undetermined] = matrix[:, undetermined] = np.inf
        return matrix


Covariance = Dense | Sparse


def _normal_equations(jacobian: Any, shift: float) -> tuple[Any, np.ndarray]:
    """Factorize `J.T @ J + shift` for columns of norm 1, and give what scales them so."""
    units = inverse(scipy.sparse.linalg.norm(jacobian, axis=0))
    scaled = jacobian @ scipy.sparse.diags_array(units)
    normal = scaled.T @ scaled + shift * scipy.sparse.eye_array(units.size)
    return scipy.sparse.linalg.splu(normal.tocsc(), diag_pivot_thresh=0.0), units


def from_jacobian(jacobian: np.ndarray, eps: float) -> Dense:
    """Give the covariance for residuals of unit variance, by a singular value decomposition."""
    rows, columns = jacobian.shape[-2:]
    # With unit columns, the rank does not depend on the units of the parameters. Dividing by
    # the largest entry first keeps the squares from overflowing.
    units = inverse(np.abs(jacobian).max(axis=-2))
    scaled = jacobian * units[..., None, :]
    if not np.isfinite(scaled.sum()):  # A failed fit determines nothing.
        is_finite = np.isfinite(scaled).all(axis=(-2, -1), keepdims=True)
        scaled = np.where(is_finite, scaled, 0)
    gram = np.swapaxes(scaled, -1, -2) @ scaled
    norms = inverse(np.sqrt(gram.diagonal(0, -2, -1)))
    squares, vectors = np.linalg.eigh(gram * norms[..., None] * norms[..., None, :])
    # The normal equations are many times quicker, but lose half the digits of a small value.
    if not np.all(squares > 1e-6):
        # Rows of zeros bring out the directions that too few residuals leave open.
        padding = np.zeros((*jacobian.shape[:-2], max(columns - rows, 0), columns))
        scaled = np.concatenate([scaled * norms[..., None, :], padding], axis=-2)
        _, singular, right = np.linalg.svd(np.linalg.qr(scaled, "r"))
        squares, vectors = singular**2, np.swapaxes(right, -1, -2)
    top = squares.max(axis=-1)
    known = squares > (4 * columns * eps) ** 2 * top[..., None]
    along = np.where(known, inverse(squares), np.inf)
    directions = np.where(norms > 0, units * norms, 1)[..., None] * vectors
    # Rounding turns an open direction by eps over its gap to the others.
    gap = np.where(known, squares, np.inf).min(axis=-1)
    return Dense(directions, along, np.fmin(eps, (1e4 * eps) ** 2 * top / gap))


def sparse_rank(jacobian: Any, eps: float) -> int:
    """Count the directions that a sparse Jacobian determines."""
    rows, columns = jacobian.shape
    if max(rows, columns) * columns**2 <= _MAX_DENSE_WORK:
        return int(np.isfinite(from_jacobian(jacobian.toarray(), eps).along).sum())
    if not np.isfinite(jacobian.data).all():
        return 0
    # By Sylvester's law of inertia, each eigenvalue above the shift gives a positive pivot.
    factors = _normal_equations(jacobian, -max(_RIDGE, (10 * eps) ** 2))[0]
    return int(np.count_nonzero(factors.U.diagonal() > 0))
