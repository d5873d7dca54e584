"""The domains whose members are symmetric matrices. Both go by the Cholesky factor."""

import math
from typing import Any

import jax
import numpy as np

from leafwise.domains._arrays import like, namespace, padded, stick_breaking, tail_sums
from leafwise.domains._domain import Box, BuiltIn


def _side(x: Any) -> int:
    """Give the side of the triangle that the last axis of `x` fills."""
    return math.isqrt(2 * x.shape[-1])


def _triangle(x: Any, fill: float = 0) -> Any:
    """Write the last axis of `x` into a lower triangle, row by row."""
    places = np.full((_side(x),) * 2, x.shape[-1])
    places[np.tril_indices(_side(x))] = np.arange(x.shape[-1])
    return padded(x, 0, 1, fill)[..., places]


def _entries(matrix: Any) -> Any:
    """Undo `_triangle`."""
    return matrix[(..., *np.tril_indices(matrix.shape[-1]))]


def _gram(factor: Any) -> Any:
    # By default, a GPU would multiply with three digits.
    with jax.default_matmul_precision("highest"):
        return factor @ factor.swapaxes(-1, -2)


def _cholesky(matrix: Any) -> Any:
    """Give the Cholesky factor. In NumPy, a pivot that is not positive gives a zero column."""
    if namespace(matrix) is not np:
        return jax.numpy.linalg.cholesky(matrix)
    factor = np.zeros_like(matrix)
    for j in range(matrix.shape[-1]):
        known = factor[..., j:, :j] @ factor[..., j, :j, None]
        column = matrix[..., j:, j] - known[..., 0]
        # A pivot within the rounding of its own subtraction is zero.
        is_positive = column[..., :1] > j * np.spacing(matrix[..., j, j, None])
        factor[..., j:, j] = np.where(is_positive, column / np.sqrt(column[..., :1]), 0)
    return factor


def _scaled(value: np.ndarray) -> np.ndarray:
    """Scale a matrix to a diagonal of ones, so that the units of its rows don't matter."""
    scale = np.sqrt(abs(value.diagonal(0, -2, -1)))
    scale = np.where(scale > 0, scale, 1)
    return value / scale[..., None] / scale[..., None, :]


def least_eigenvalue(value: np.ndarray) -> np.ndarray:
    """Give the least eigenvalue of each matrix, relative to its diagonal."""
    return np.linalg.eigvalsh(_scaled(value))[..., 0]


def _off_edge(matrix: Any) -> Any:
    """Shrink a traced matrix's correlations by a few roundings. Results come from NumPy.

    A singular matrix may round to an indefinite one, whose Gaussian loss is hugely negative.
    A solver that stepped onto the edge would then stay there.
    """
    if namespace(matrix) is np:
        return matrix
    n = matrix.shape[-1]
    share = 1 - 8 * n * float(jax.numpy.finfo(matrix.dtype).eps)
    return jax.numpy.where(np.eye(n, dtype=bool), matrix, share * matrix)


class _Factor(Box):
    """The Cholesky factor, with the square of its last entry.

    The matrix is linear in that square, so a fit ends on a singular matrix as on a bound. The
    other pivots may change sign: a limit on them would trap a fit where one of them is zero.
    """

    def limits(self, n: int) -> tuple[Any, Any]:
        return np.append(np.full(n * (n + 1) // 2 - 1, -np.inf), 0), np.inf

    def constrain(self, x: Any) -> Any:
        corner = _triangle(padded(x[..., -1:], x.shape[-1] - 1, 0, 0))
        return _off_edge(_gram(_triangle(padded(x[..., :-1], 0, 1, 0))) + corner)

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        x = _entries(_cholesky(value))
        x[..., -1] **= 2
        return x


class PositiveDefinite(BuiltIn):
    """The log-Cholesky transform (Pinheiro and Bates, 1996)."""

    ndim = 2
    box: Box = _Factor()

    def _on_diagonal(self, function: Any, x: Any) -> Any:
        xp, is_diagonal = namespace(x), _entries(np.eye(_side(x), dtype=bool))
        # The inner `where` keeps the other entries from making the gradient NaN.
        return xp.where(is_diagonal, function(xp.where(is_diagonal, x, 1)), x)

    def constrain(self, x: Any) -> Any:
        return _gram(_triangle(self._on_diagonal(namespace(x).exp, x)))

    def unconstrain(self, value: Any) -> Any:
        return self._on_diagonal(namespace(value).log, _entries(_cholesky(value)))

    def log_det(self, x: Any) -> Any:
        n = _side(x)
        powers = like(x, _entries(np.diag(np.arange(n + 1, 1, -1))))
        return (powers * x).sum(axis=-1) + n * math.log(2)

    def faults(self, value: np.ndarray, tolerance: float) -> dict[str, Any]:
        skew = abs(_scaled(value) - _scaled(value).swapaxes(-1, -2))
        return {
            "is not symmetric": skew > tolerance,
            "has a negative eigenvalue": least_eigenvalue(value) < -tolerance,
        }


def _correlations(sines: Any, cosines: Any) -> Any:
    """Give the correlation matrix whose factor has rows with these spherical angles."""
    xp, n = namespace(sines), _side(sines) + 1
    # A sine of one ends each row at the diagonal.
    rows = stick_breaking(_triangle(sines, 1), _triangle(cosines, 0))
    first = xp.broadcast_to(np.eye(1, n, dtype=rows.dtype), (*rows.shape[:-2], 1, n))
    factor = xp.concatenate([first, rows], axis=-2)
    return xp.where(np.eye(n, dtype=bool), 1, _gram(factor))


def _legs(value: Any) -> tuple[Any, Any]:
    """Give each entry below the factor's diagonal, and the length of the rest of its row."""
    rows = _cholesky(value)[..., 1:, :]
    return _entries(rows[..., :-1]), _entries(tail_sums(rows**2)) ** 0.5


class _PartialAngles(Box):
    """The angles whose sines are the partial correlations, but the last such sine itself.

    As in `_Factor`, the matrix is linear in the last coordinate, and only that has limits.
    """

    def _is_last(self, count: int) -> np.ndarray:
        return np.arange(count) == count - 1

    def limits(self, n: int) -> tuple[Any, Any]:
        high = np.where(self._is_last(n * (n - 1) // 2), 1, np.inf)
        return -high, high

    def constrain(self, x: Any) -> Any:
        # The last cosine enters only the diagonal, which is set to one.
        xp = namespace(x)
        sines = xp.where(self._is_last(x.shape[-1]), x, xp.sin(x))
        return _off_edge(_correlations(sines, xp.cos(x)))

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        angles = np.arctan2(*_legs(value))
        return np.where(self._is_last(angles.shape[-1]), np.sin(angles), angles)


class Correlation(PositiveDefinite):
    """Canonical partial correlations (Lewandowski, Kurowicka and Joe, 2009)."""

    box = _PartialAngles()

    def _log_sech(self, x: Any) -> Any:
        # Unlike `1 - tanh(x)**2`, this keeps its digits for a large `x`.
        return math.log(2) - namespace(x).logaddexp(x, -x)

    def constrain(self, x: Any) -> Any:
        xp = namespace(x)
        return _correlations(xp.tanh(x), xp.exp(self._log_sech(x)))

    def unconstrain(self, value: Any) -> Any:
        opposite, adjacent = _legs(value)
        return namespace(value).arcsinh(opposite / adjacent)

    def log_det(self, x: Any) -> Any:
        columns = np.tril_indices(_side(x))[1]
        return like(x, _side(x) + 1 - columns) * self._log_sech(x)

    def faults(self, value: np.ndarray, tolerance: float) -> dict[str, Any]:
        is_off = abs(value.diagonal(0, -2, -1) - 1) > tolerance
        return {"lacks ones on its diagonal": is_off} | super().faults(value, tolerance)
