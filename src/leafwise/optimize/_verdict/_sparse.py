"""Exact sparse Jacobians, from one pass for each group of columns that share no row."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from leafwise._text import brief
from leafwise.optimize._tracing._objective import Objective
from leafwise.optimize._verdict._quadratic import inverse

_GROUPS_PER_CALL = 64


class Sparsity:
    """The pattern that `jac_sparsity=` gives."""

    def __init__(self, given: Any, shape: tuple[int, int]) -> None:
        try:
            pattern = scipy.sparse.csc_array(given, dtype=bool, copy=True)
        except (TypeError, ValueError):
            pattern = None
        if pattern is None or pattern.shape != shape:
            found = brief(given) if pattern is None else f"of shape {pattern.shape}"
            raise ValueError(
                f"jac_sparsity is {found}. Give a dense or sparse matrix of shape {shape}, "
                "with a row for each residual and a column for each entry of x."
            )
        pattern.sum_duplicates()
        pattern.eliminate_zeros()
        self._pattern, self._groups = pattern, _grouped(pattern)
        self._group_of_entry = np.repeat(self._groups, np.diff(pattern.indptr))

    def jacobian(self, objective: Objective, x: np.ndarray) -> Any:
        """Give the Jacobian at `x`."""
        pattern, count = self._pattern, self._groups.max() + 1
        entries, width = np.zeros(pattern.nnz), min(count, _GROUPS_PER_CALL)
        for first in range(0, count, width):
            slopes = objective.along(
                x, self._groups == np.arange(first, first + width)[:, None]
            )
            column = self._group_of_entry - first
            known = (column >= 0) & (column < width)
            entries[known] = slopes[pattern.indices[known], column[known]]
        matrix = (entries, pattern.indices, pattern.indptr)
        return scipy.sparse.csc_array(matrix, shape=pattern.shape).tocsr()

    def check(self, objective: Objective, x: np.ndarray, scale: np.ndarray) -> None:
        """Refuse a pattern that misses an entry, by the slope in a random direction."""
        jacobian, width = (
            self.jacobian(objective, x),
            min(self._groups.max() + 1, _GROUPS_PER_CALL),
        )
        direction = scale * np.random.default_rng(0).uniform(0.5, 1.5, x.size)
        exact = objective.along(x, np.tile(direction, (width, 1)))[:, 0]
        size = abs(jacobian) @ direction
        wrong = np.abs(jacobian @ direction - exact) > np.sqrt(objective.eps) * (
            size + size.mean()
        )
        if wrong.any():
            raise ValueError(
                f"jac_sparsity lacks an entry in row {np.argmax(wrong)}: that residual depends "
                "on a parameter that is not marked. Rows and columns are in the order of "
                "`jax.tree.leaves`, which sorts the keys of a dict."
            )


def _grouped(pattern: Any) -> np.ndarray:
    """Give each column the first group in which no column shares a row with it."""
    taken, rows = [0] * pattern.shape[0], pattern.indices.tolist()
    groups = np.zeros(pattern.shape[1], int)
    for column in range(groups.size):
        own, used = rows[pattern.indptr[column] : pattern.indptr[column + 1]], 0
        for row in own:
            used |= taken[row]
        first_unused = ~used & (used + 1)
        groups[column] = first_unused.bit_length() - 1
        for row in own:
            taken[row] |= first_unused
    return groups


def sparse_norms(matrix: Any) -> np.ndarray:
    """Give the norm of each column."""
    return scipy.sparse.linalg.norm(matrix, axis=0)


def damped_solver(matrix: Any, damping: float) -> Callable[[np.ndarray], np.ndarray]:
    """Give a function that solves with `matrix.T @ matrix + damping`."""
    normal = matrix.T @ matrix + damping * scipy.sparse.eye_array(matrix.shape[1])
    return scipy.sparse.linalg.splu(normal.tocsc(), diag_pivot_thresh=0.0).solve


def unit_columns(matrix: Any) -> tuple[Any, np.ndarray]:
    """Give `matrix` with columns of norm 1, and the factors that make them so."""
    units = inverse(sparse_norms(matrix))
    return matrix @ scipy.sparse.diags_array(units), units
