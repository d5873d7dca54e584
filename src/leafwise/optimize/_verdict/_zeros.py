"""The verdict for equations: the least sum of squares, which must also be zero."""

from collections.abc import Callable

import numpy as np

from leafwise.optimize._tracing._objective import Objective
from leafwise.optimize._verdict._judge import Judge, Verdict
from leafwise.optimize._verdict._landscape import MAX_DENSE, resolution
from leafwise.optimize._verdict._quadratic import inverse
from leafwise.optimize._verdict._squares import Squares
from leafwise.optimize._verdict._units import sizes, start_units


class Equations(Squares):
    """Residuals, weighted so that a change of `x` by its `unit` changes each by about 1."""

    def __init__(
        self, objective: Objective, start: np.ndarray, *, has_jacobian: bool
    ) -> None:
        super().__init__(
            objective, np.full(start.size, -np.inf), np.full(start.size, np.inf)
        )
        self.has_jacobian = has_jacobian or start.size <= MAX_DENSE
        self.is_square = objective.size == start.size
        value = np.abs(objective.value(start))
        if self.has_jacobian:
            self.unit = start_units(self, start)
            rows = np.fmax(self.spread(start, self.unit), 1e-3 * value)
        else:  # One scale for each leaf keeps the symmetry that Krylov methods live on.
            unit = sizes(start, objective.call.embedding.spans.values())
            self.unit = np.full(start.size, np.mean(unit) or 1.0)
            rows = np.full(value.size, value.max())
        if not self.is_square:  # Weights would change the solution.
            rows = np.full(value.size, rows.max())
        self.weights = np.where(np.isfinite(rows) & (rows > 0), inverse(rows), 1.0)

    def spread(self, x: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """Give the most that each residual moves if the entries move by `changes`."""
        if self.has_jacobian:
            return np.nan_to_num(np.abs(self.objective.derivative(x)), posinf=0) @ changes
        # Uneven directions, so that no residual is blind to all of them.
        directions = np.random.default_rng(0).standard_normal((4, x.size)) * changes
        slopes = [self.objective.along(x, each[None])[:, 0] for each in directions]
        return 2 * np.nan_to_num(np.abs(slopes), posinf=0).max(axis=0)


class ZeroJudge(Judge):
    """Judges the points of `root`."""

    def __init__(
        self,
        equations: Equations,
        start: np.ndarray,
        name: Callable[[np.ndarray], str],
        tolerance: float,
    ) -> None:
        super().__init__(
            equations,
            start,
            equations.unit,
            name,
            0.0 if equations.is_square else tolerance,
        )
        self.equations, self._slack = equations, min(tolerance, 1e-2)
        self._first = np.abs(equations.residuals(start)).max()

    def reach(self, x: np.ndarray) -> np.ndarray:
        """Give how far from a root each entry may be."""
        eps = self.equations.eps
        return max(np.sqrt(eps), self._slack) * np.abs(x) + resolution(eps) * self.unit

    def is_rounding(self, x: np.ndarray) -> bool:
        """Tell whether each residual is as small as the rounding of `x` allows."""
        eps, value = self.equations.eps, np.abs(self.equations.objective.value(x))
        if not np.isfinite(value).all():
            return False
        floor = self.equations.spread(x, resolution(eps) * np.abs(x) + eps**2 * self.unit)
        if not self.equations.has_jacobian:  # A few directions give each row only roughly.
            floor = np.maximum(floor, np.mean(floor)) / 2
        return bool(np.all(value <= floor))

    def _is_small(self, x: np.ndarray, share: float) -> bool:
        """Tell whether the residuals fell to a `share` of the first, and are near a zero."""
        value, eps = np.abs(self.equations.objective.value(x)), self.equations.eps
        floor = self.equations.spread(
            x, self.reach(x) + (share if self._slack else eps**0.7) * self.unit
        )
        floor = floor if self.equations.has_jacobian else np.maximum(floor, np.mean(floor))
        return bool(
            np.all(value <= floor)
            and np.max(value * self.equations.weights) <= share * self._first
        )

    def __call__(self, x: np.ndarray, *, is_last: bool = False) -> Verdict:
        """Judge `x`."""
        equations = self.equations
        if not equations.is_square:
            return super().__call__(x, is_last=is_last)
        if self._slack and self._is_small(x, self._slack):
            return Verdict(x)
        if self.is_rounding(x):
            return Verdict(x)
        if not equations.has_jacobian:
            if self._is_small(x, equations.eps ** (2 / 3)):
                return Verdict(x)
            return Verdict(
                x, self._not_zero(x, "Start nearer, or precondition the method.")
            )
        verdict = super().__call__(x, is_last=is_last)
        if verdict.is_step and not is_last:
            return verdict
        if self.is_rounding(verdict.x) or self._is_near(verdict.x):
            return Verdict(verdict.x)
        advice = "Their squares have a minimum here: there may be no root nearby. Start elsewhere."
        return Verdict(verdict.x, self._not_zero(verdict.x, verdict.reason or advice))

    def _is_near(self, x: np.ndarray) -> bool:
        """Tell whether Newton's step, which can get no further, is short and ends at a zero."""
        equations = self.equations
        residuals, jacobian = equations.residuals(x), equations.jacobian(x) * self.scale(x)
        if self._is_small(x, np.sqrt(equations.eps)):
            return True
        if not (np.isfinite(jacobian).all() and np.isfinite(residuals).all()):
            return False
        step = np.linalg.lstsq(jacobian, -residuals)[0]
        is_solved = np.linalg.norm(residuals + jacobian @ step) <= 0.1 * np.linalg.norm(
            residuals
        )
        reach = self.reach(x) + equations.eps**0.7 * self.unit
        is_smooth = not equations.objective.survey.branches
        return bool(
            is_solved and is_smooth and np.all(np.abs(step) * self.scale(x) <= reach)
        )

    def _not_zero(self, x: np.ndarray, advice: str) -> str:
        largest = np.abs(self.equations.objective.value(x)).max()
        return f"The residuals are not zero: the largest is {largest:.3g}. {advice}"
