"""Sparse Jacobians by groups of columns that share no row (Curtis, Powell and Reid, 1974)."""

from typing import Any

import numpy as np
import scipy.sparse

from leafwise._text import brief
from leafwise.optimize._objective._function import Function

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
        self._width = min(self._groups.max() + 1, _GROUPS_PER_CALL)

    def jacobian(self, function: Function, x: np.ndarray) -> Any:
        """Give the Jacobian at `x`."""
        pattern, count, width = self._pattern, self._groups.max() + 1, self._width
        entries, start = np.zeros(pattern.nnz), np.abs(function.coordinates.start)
        # An entry near zero is no measure of its own size, so its start stands in.
        steps = function.steps(x, np.maximum(np.abs(x), np.where(start > 0, start, 1)))
        for first in range(0, count, width):
            chosen = self._groups == np.arange(first, first + width)[:, None]
            slopes = function.along(x, chosen * steps)
            column = self._group_of_entry - first
            known = (column >= 0) & (column < width)
            entries[known] = slopes[pattern.indices[known], column[known]]
        entries /= np.repeat(steps, np.diff(pattern.indptr))
        matrix = (entries, pattern.indices, pattern.indptr)
        return scipy.sparse.csc_array(matrix, shape=pattern.shape).tocsr()

    def check(self, function: Function, x: np.ndarray, scale: np.ndarray) -> None:
        """Refuse a pattern that misses an entry, by the slope in a random direction."""
        jacobian = self.jacobian(function, x)
        shares = np.random.default_rng(0).uniform(0.5, 1, x.size)
        direction = function.steps(x, scale) * shares
        exact = function.along(x, np.tile(direction, (self._width, 1)))[:, 0]
        size = function.slope_eps**0.4 * (abs(jacobian) @ abs(direction))
        if (wrong := np.abs(jacobian @ direction - exact) > size + size.mean()).any():
            raise ValueError(
                f"jac_sparsity lacks an entry in row {np.argmax(wrong)}: that residual depends "
                "on a parameter that is not marked. Rows and columns are in the order of "
                "`jax.tree.leaves`, which sorts the keys of a dict. With jac=, the cause may also "
                "be a parameter with a large offset: subtract that, or pass a smaller diff_step."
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
