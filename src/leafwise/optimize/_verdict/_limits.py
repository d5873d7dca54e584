"""Bounds and constraints: which of them hold a point, and how to get back within them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse


def inverse(sizes: Any) -> np.ndarray:
    """Give `1 / sizes`, and 0 for a size of 0."""
    return 1 / np.where(sizes == 0, np.inf, sizes)


def finite(values: Any) -> np.ndarray:
    """Put 0 in place of what is not finite."""
    return np.where(np.isfinite(values), values, 0)


class Constraints:
    """All constraints as gaps, each of which must be at least 0, or 0 for an equality.

    Each of those `given` has the functions `value` and `jacobian`, and `low` and `high`.
    """

    def __init__(self, given: Sequence[Any]) -> None:
        self._given = given
        low = np.concatenate([each.low for each in given])
        high = np.concatenate([each.high for each in given])
        below, above = np.isfinite(low), np.isfinite(high) & (high != low)
        self._rows = np.concatenate([np.flatnonzero(below), np.flatnonzero(above)])
        self._signs = np.repeat([1.0, -1.0], [below.sum(), above.sum()])
        self._limits = np.concatenate([low[below], high[above]])
        self.is_equality = (low == high)[self._rows]

    def gaps(self, x: np.ndarray) -> np.ndarray:
        """Give the distance to each limit, which is negative beyond it."""
        values = np.concatenate([np.ravel(each.value(x)) for each in self._given])
        return self._signs * (values[self._rows] - self._limits)

    def normals(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient of each gap."""
        parts = [each.jacobian(x) for each in self._given]
        rows = np.vstack([p.toarray() if scipy.sparse.issparse(p) else p for p in parts])
        return self._signs[:, None] * finite(rows)[self._rows]

    def worst(self, x: np.ndarray) -> dict[str, Any]:
        """Give the number of the constraint that is broken most, and by how much."""
        gaps = self.gaps(x)
        violations = np.where(self.is_equality, np.abs(gaps), -gaps)
        ends = np.cumsum([each.low.size for each in self._given])
        row = self._rows[np.argmax(violations)]
        return {"number": np.searchsorted(ends, row, "right"), "gap": violations.max()}

    def sizes(self, normals: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Give the size of the terms in each gap, for entries as large as `lengths`."""
        return np.abs(normals) @ lengths + np.abs(self._limits)

    def multipliers(
        self, slope: np.ndarray, normals: np.ndarray, near: np.ndarray, inward: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give the multipliers of the constraints that are `near`, and of the bounds.

        They explain as much of the `slope` as their signs allow, by non-negative least
        squares (Lawson and Hanson, 1974). `inward` is 1 or -1 for an entry on a bound.
        """
        weights = inverse(np.linalg.norm(normals, axis=1))
        rows, edges = normals * weights[:, None], np.flatnonzero(inward)
        walls = inward * (np.arange(inward.size) == edges[:, None])
        cone = np.concatenate([rows[near], -rows[self.is_equality], walls])
        size, found = np.abs(slope).max() or 1.0, np.zeros(len(cone))
        if len(cone):
            found = scipy.optimize.nnls(cone.T, slope / size, maxiter=100 * len(cone))[0]
        ends = np.cumsum([near.sum(), self.is_equality.sum()])
        of_gaps, of_bounds = np.zeros(near.size), np.zeros(inward.size)
        of_gaps[near], backward, of_bounds[edges] = np.split(found * size, ends)
        of_gaps[self.is_equality] -= backward
        return of_gaps * weights, of_bounds

    def restore(
        self, x: np.ndarray, binding: Any, bounds: Any, scale: np.ndarray, eps: float
    ) -> np.ndarray | None:
        """Give a point near `x` within all limits and on the `binding` ones, if there is one.

        This is Newton's method with steps of least norm, run until only rounding is left.
        """
        working = exact = self.is_equality | binding
        best, least, (low, high) = None, eps**0.6, bounds
        step = np.zeros(x.size)
        for _ in range(20):
            gaps, normals = self.gaps(x), self.normals(x)
            working, wrong = working | (gaps < 0), np.where(exact, np.abs(gaps), -gaps)
            sizes = self.sizes(normals, np.abs(x) + eps**0.3 * scale)
            error = np.max(wrong / sizes, where=~(wrong <= 0), initial=0)
            if error < least:
                best, least = x, error
            elif best is not None or not np.isfinite(gaps).all():
                break
            # The scale may be a guess that is far too large, so it can't end the steps.
            if np.all(wrong <= 2 * eps * self.sizes(normals, np.abs(x))):
                break
            # An entry on a bound moves only if the others can't do without it, and not at
            # all after a step that led out of the bounds.
            ease = np.where((x <= low) | (x >= high), np.sqrt(eps), 1.0) * (low < high)
            ease[((x <= low) & (step < 0)) | ((x >= high) & (step > 0))] = 0
            rows = normals[working] * scale * ease
            weights = inverse(np.linalg.norm(rows, axis=1))
            found = np.linalg.lstsq(rows * weights[:, None], -gaps[working] * weights)[0]
            step = np.where(ease, found * scale * ease, step)
            x = np.clip(x + step, low, high)
        return best
