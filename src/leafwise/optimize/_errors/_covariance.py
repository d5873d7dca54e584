"""The covariance of `x`, in forms that give errors without a dense matrix."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from leafwise.optimize._modes import solver_modes
from leafwise.optimize._verdict._landscape import Landscape
from leafwise.optimize._verdict._quadratic import column_norms, decomposed, inverse
from leafwise.optimize._verdict._sparse import damped_solver, unit_columns

_BLOCK = 128
_RIDGE = 1e-14
# Up to this many operations, a dense decomposition takes a few milliseconds.
_MAX_DENSE_WORK = 1e7


@dataclasses.dataclass(frozen=True)
class Dense:
    """Independent variances along some directions. For a batch, each field has a leading axis.

    The variance is infinite along a direction that the data do not determine. A quantity's
    share in such a direction is mere rounding if its square is below `eps`.
    """

    directions: np.ndarray
    along: np.ndarray
    eps: Any

    @property
    def rank(self) -> Any:
        """The number of directions that the data determine."""
        return np.isfinite(self.along).sum(axis=-1)

    def scaled(self, factor: Any) -> "Dense":
        """Give the covariance times `factor`."""
        along = np.where(
            np.isfinite(self.along), self.along * np.asarray(factor)[..., None], np.inf
        )
        return dataclasses.replace(self, along=np.where(np.isnan(along), np.inf, along))

    def _parts(self, slopes: Any) -> tuple[np.ndarray, np.ndarray]:
        moves = self.directions if slopes is None else slopes @ self.directions
        known = np.isfinite(self.along)[..., None, :]
        if known.all():
            return moves * np.sqrt(self.along)[..., None, :], np.zeros(
                moves.shape[:-1], bool
            )
        shares = np.abs(moves) * inverse(np.abs(moves).max(axis=-1, initial=0))[..., None]
        loose = np.any(~known & (shares > np.sqrt(self.eps)[..., None, None]), axis=-1)
        return moves * np.sqrt(np.where(known, self.along[..., None, :], 0)), loose

    def errors(self, slopes: Any = None) -> np.ndarray:
        """Give the standard errors of `x`, or of quantities that have these `slopes` by `x`."""
        factor, loose = self._parts(slopes)
        return np.where(loose, np.inf, np.linalg.norm(factor, axis=-1))

    def matrix(self) -> np.ndarray:
        """Give the covariance itself."""
        factor, loose = self._parts(None)
        matrix = factor @ np.swapaxes(factor, -1, -2)
        return np.where(loose[..., None] | loose[..., None, :], np.inf, matrix)


@dataclasses.dataclass(frozen=True)
class Sparse:
    """The covariance that a sparse Jacobian implies. Its parts are solved for on demand."""

    jacobian: Any
    factor: float = 1.0

    def scaled(self, factor: Any) -> "Sparse":
        """Give the covariance times `factor`."""
        return Sparse(self.jacobian, factor if np.isfinite(factor) else np.inf)

    def _blocks(self, slopes: Any) -> Any:
        """Yield blocks of rows of `slopes`, their products with the covariance, and the loose."""
        scaled, units = unit_columns(self.jacobian)
        solve, units = damped_solver(scaled, _RIDGE), np.where(units > 0, units, 1)
        count = units.size if slopes is None else len(slopes)
        for first in range(0, count, _BLOCK):
            width = min(_BLOCK, count - first)
            rows = (
                np.eye(width, units.size, first)
                if slopes is None
                else slopes[first : first + width]
            )
            solved = solve((rows * units).T).T
            held = _RIDGE * np.sum(solved**2, axis=1)
            whole = np.sum(solved * rows * units, axis=1)
            loose = held > 0.1 * whole  # What only the ridge holds is not determined.
            if np.any(~loose & (held > 1e-4 * whole)):  # Undo the ridge, to first order.
                solved = solved + _RIDGE * solve(solved.T).T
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


class Deferred:
    """A covariance that is computed on first use."""

    def __init__(self, compute: Callable[[], Covariance]) -> None:
        self._compute = compute

    @functools.cached_property
    def value(self) -> Covariance:
        """The covariance."""
        return self._compute()


def _from_jacobian(jacobian: np.ndarray, eps: float) -> Dense:
    """Give the covariance for residuals of unit variance."""
    rows, columns = jacobian.shape[-2:]
    is_finite = np.isfinite(jacobian).all(axis=(-2, -1), keepdims=True)
    jacobian = jacobian if is_finite.all() else np.where(is_finite, jacobian, 0)
    # With unit columns, the rank does not depend on the units of the parameters.
    units = inverse(column_norms(jacobian))
    if rows < columns:  # Rows of zeros bring out the directions that nothing determines.
        jacobian = np.concatenate(
            [jacobian, np.zeros((*jacobian.shape[:-2], columns - rows, columns))], axis=-2
        )
    singular, right, _ = decomposed(jacobian, units)
    known = singular > 4 * columns * eps * singular[..., :1]
    along = np.where(known, inverse(singular) ** 2, np.inf)
    directions = np.where(units > 0, units, 1)[..., None] * np.swapaxes(right, -1, -2)
    # Rounding turns an open direction by eps over its gap to the others.
    gap = np.where(known, singular, np.inf).min(axis=-1)
    return Dense(directions, along, np.fmin(eps, (1e4 * eps * singular[..., 0] / gap) ** 2))


def _sparse_rank(jacobian: Any, eps: float) -> int:
    """Count the directions that a sparse Jacobian determines."""
    rows, columns = jacobian.shape
    if max(rows, columns) * columns**2 <= _MAX_DENSE_WORK:
        return int(_from_jacobian(jacobian.toarray(), eps).rank)
    if not np.isfinite(jacobian.data).all():
        return 0
    scaled, least = unit_columns(jacobian)[0], max(_RIDGE, (10 * eps) ** 2)
    shifted = scaled.T @ scaled - least * scipy.sparse.eye_array(columns)
    # By Sylvester's law of inertia, each eigenvalue above the shift gives a positive pivot.
    factors = scipy.sparse.linalg.splu(shifted.tocsc(), diag_pivot_thresh=0.0)
    return int(np.count_nonzero(factors.U.diagonal() > 0))


@solver_modes()
def from_curvature(
    landscape: Landscape, x: np.ndarray, scale: np.ndarray, errordef: float
) -> Dense:
    """Give the covariance from the exact Hessian, within the constraints that bind."""
    point = landscape.point(x, scale)
    unknown = Dense(np.eye(x.size), np.full(x.size, np.inf), landscape.eps)
    if not (np.isfinite(point.gradient).all() and np.isfinite(point.loss)):
        return unknown
    free, off_bounds = landscape.low < landscape.high, point.movable
    # Bounds are ignored, as for least squares, unless the loss curves down beyond one.
    for point.movable in (free, off_bounds):
        model = landscape.dense_model(point)
        least = (
            np.sqrt(model.floor * model.doubt) if landscape.eps < 1e-10 else 4 * model.floor
        )
        if np.all(model.curvatures > -least):
            break
    along = np.where(
        model.curvatures > least, 2 * errordef * inverse(model.curvatures), np.inf
    )
    held = np.eye(x.size)[:, free & ~point.movable]
    along = np.concatenate([along, np.full(held.shape[1], np.inf)])
    return Dense(np.hstack([model.directions, held]), along, landscape.eps)


def errors_of(
    jacobian: Any, cost: Any, points: Any, eps: float, absolute_sigma: bool
) -> tuple[Covariance, Any, Any]:
    """Give the covariance, the degrees of freedom and the variance of a residual."""
    unit = (
        Sparse(jacobian)
        if scipy.sparse.issparse(jacobian)
        else _from_jacobian(jacobian, eps)
    )
    dof = points - (unit.rank if isinstance(unit, Dense) else _sparse_rank(jacobian, eps))
    is_known = np.greater(points, jacobian.shape[-1]) & np.isfinite(cost)
    variance = (
        np.ones_like(cost)
        if absolute_sigma
        else np.where(is_known, 2 * cost / np.maximum(dof, 1), np.inf)
    )
    return unit.scaled(variance[()]), dof, variance[()]
