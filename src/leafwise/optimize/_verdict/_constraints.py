"""Constraints on trees, as functions of the vector."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.optimize import LinearConstraint, NonlinearConstraint

from leafwise.optimize._tracing._objective import Objective
from leafwise.optimize._verdict._quadratic import inverse

_LIMITS = {"eq": (0.0, 0.0), "ineq": (0.0, np.inf)}


class Rule(NamedTuple):
    """`low <= source(x) <= high`, for a traced function or a matrix."""

    source: Any
    low: np.ndarray
    high: np.ndarray
    keep_feasible: Any

    def value(self, x: np.ndarray) -> np.ndarray:
        """Give the constrained values."""
        return (
            self.source.value(x) if isinstance(self.source, Objective) else self.source @ x
        )

    def jacobian(self, x: np.ndarray) -> Any:
        """Give their derivatives. Those of a matrix are sparse."""
        return (
            self.source.derivative(x) if isinstance(self.source, Objective) else self.source
        )


def listed(constraints: Any) -> list[Any]:
    """Give one constraint or several as a list."""
    single = isinstance(constraints, (dict, LinearConstraint, NonlinearConstraint))
    return [constraints] if single or callable(constraints) else list(constraints or ())


def rule_of(
    given: Any, number: int, size: int, traced: Callable[[Any, Any], Objective]
) -> Rule:
    """Read one of SciPy's constraints. A linear one is on the vector already."""
    source: Any
    if isinstance(given, LinearConstraint):
        source, limits = scipy.sparse.csr_array(given.A, dtype=float), (given.lb, given.ub)
        if source.shape[1] != size:
            raise ValueError(
                f"The matrix of constraints[{number}] has {source.shape[1]} columns. "
                f"Give it {size}, one per free parameter."
            )
    elif isinstance(given, NonlinearConstraint):
        if any(np.asarray(side).dtype.hasobject for side in (given.lb, given.ub)):
            raise TypeError(
                f"The limits of constraints[{number}] must be numbers, or vectors in the "
                "order of its leaves. Subtract a tree of limits inside the function."
            )
        source, limits = traced(given.fun, ()), (given.lb, given.ub)
    elif isinstance(given, dict) and "fun" in given and given.get("type") in _LIMITS:
        source = traced(given["fun"], tuple(given.get("args", ())))
        limits = _LIMITS[given["type"]]
    else:
        raise TypeError(
            f"constraints[{number}] is {given!r}. Give a NonlinearConstraint, a "
            "LinearConstraint, or {'type': 'eq' or 'ineq', 'fun': function of the tree}."
        )
    rows = source.size if isinstance(source, Objective) else source.shape[0]
    if not {np.size(side) for side in limits} <= {1, rows}:
        raise ValueError(
            f"constraints[{number}] has {rows} values. Give it as many limits."
        )
    low, high = (np.ravel(side) + np.zeros(rows) for side in limits)
    return Rule(source, low, high, getattr(given, "keep_feasible", False))


class Constraints:
    """All rules as gaps, of which each must be at least 0, or exactly 0 for an equality."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        low, high = (np.concatenate([rule[side] for rule in rules]) for side in (1, 2))
        below, above = np.isfinite(low), np.isfinite(high) & (high != low)
        self._rows = np.concatenate([np.flatnonzero(below), np.flatnonzero(above)])
        self._signs = np.repeat([1.0, -1.0], [below.sum(), above.sum()])
        self._limits = np.concatenate([low[below], high[above]])
        self._ends = np.cumsum([rule.low.size for rule in rules])
        self.is_equality = (low == high)[self._rows]

    def gaps(self, x: np.ndarray) -> np.ndarray:
        """Give the distance to each limit, which is negative beyond it."""
        values = np.concatenate([rule.value(x) for rule in self.rules])
        return self._signs * (values[self._rows] - self._limits)

    def normals(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient of each gap."""
        parts = [rule.jacobian(x) for rule in self.rules]
        dense = [part.toarray() if scipy.sparse.issparse(part) else part for part in parts]
        rows = np.nan_to_num(np.concatenate(dense)[self._rows], posinf=0, neginf=0)
        return self._signs[:, None] * rows

    def weights(self, multipliers: np.ndarray) -> list[tuple[Objective, np.ndarray]]:
        """Give each curved rule that binds, with its weights in the Lagrangian."""
        weights = np.bincount(self._rows, -self._signs * multipliers, self._ends[-1])
        pairs = zip(self.rules, np.split(weights, self._ends[:-1]), strict=True)
        return [
            (r.source, w) for r, w in pairs if isinstance(r.source, Objective) and w.any()
        ]

    def violations(self, x: np.ndarray) -> np.ndarray:
        """Give the amount by which each limit is broken."""
        gaps = self.gaps(x)
        return np.where(self.is_equality, np.abs(gaps), np.maximum(-gaps, 0))

    def worst(self, x: np.ndarray) -> str:
        """Say which rule is broken most."""
        violations = self.violations(x)
        at = np.argmax(violations)
        number = np.searchsorted(self._ends, self._rows[at], side="right")
        return f"constraints[{number}] is broken by {violations[at]:.3g}"

    def restored(
        self,
        x: np.ndarray,
        held: np.ndarray | bool,
        bounds: tuple[np.ndarray, np.ndarray],
        scale: np.ndarray,
        eps: float,
    ) -> np.ndarray | None:
        """Give a point near `x` that keeps to all limits, and lies on those `held`."""
        working, scale = self.is_equality | held, np.where(bounds[0] < bounds[1], scale, 0)
        best, least = None, eps**0.6
        for _ in range(20):
            gaps, normals = self.gaps(x), self.normals(x)
            if not np.isfinite(gaps).all():
                break
            working = working | (gaps < 0)
            wrong = np.where(self.is_equality | held, np.abs(gaps), -gaps)
            sizes = np.abs(normals) @ (np.abs(x) + eps**0.3 * scale) + np.abs(self._limits)
            error = np.max(np.where(wrong > 0, wrong / sizes, 0), initial=0)
            if error < least:
                best, least = x, error
            elif best is not None:
                break
            if error <= 2 * eps:
                break
            x = self._projected(x, gaps[working], normals[working], bounds, scale)
        return best

    @staticmethod
    def _projected(
        x: np.ndarray, gaps: np.ndarray, normals: np.ndarray, bounds: Any, scale: np.ndarray
    ) -> np.ndarray:
        def solved(scale: np.ndarray) -> tuple[np.ndarray, bool]:
            weights = inverse(np.linalg.norm(normals * scale, axis=1))
            step = (
                np.linalg.lstsq(normals * scale * weights[:, None], -gaps * weights)[0]
                * scale
            )
            left = np.abs(gaps + normals @ step)
            return step, bool(
                np.all(left <= 1e-6 * (np.abs(gaps) + np.abs(normals) @ np.abs(step)))
            )

        # An entry stays on its bound, unless the others can't do without it.
        step, is_solved = solved(np.where((x <= bounds[0]) | (x >= bounds[1]), 0, scale))
        while not is_solved:
            step = solved(scale)[0]
            blocked = ((x <= bounds[0]) & (step < 0)) | ((x >= bounds[1]) & (step > 0))
            scale, is_solved = np.where(blocked, 0, scale), not blocked.any()
        return np.clip(x + step, *bounds)
