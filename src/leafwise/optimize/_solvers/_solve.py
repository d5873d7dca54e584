"""Run a solver and the verdict in turn, until a point passes or nothing helps."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise.optimize import _verdict
from leafwise.optimize._modes import ignoring
from leafwise.optimize._objective import Objective, Squares
from leafwise.optimize._solvers._units import units_at
from leafwise.optimize._solvers._watch import Watch

OVERRULED = -1
"""The status of a fit that failed, although SciPy's last run reported success."""
_MAX_RUNS = 8
_COUNTERS = ("nfev", "njev", "nhev", "nit")
# What solvers say of their own difficulties. The verdict says what matters.
_DIFFICULTIES = (
    "Singular Jacobian|delta_grad|Values in x were outside|Setting `gtol` below|Diagonal number"
    "|(An i|I)ll-conditioned|(overflow|invalid value|divide by zero) encountered"
)


def loosest(options: Mapping[str, Any]) -> float:
    """Give the largest tolerance among the user's options, or 0."""
    named = [v for k, v in options.items() if k.endswith("tol") or k == "final_tr_radius"]
    return float(max((value for value in named if value is not None), default=0.0))


def for_verdict(objective: Objective) -> Any:
    """Give the objective as the plain functions that the verdict takes."""
    if objective.constraints or not isinstance(objective, Squares):
        return _verdict.Loss(objective.value, objective.gradient, objective.eps)
    robust = None if objective.robust.loss == "linear" else objective.robust.terms
    return _verdict.Squares(objective.residuals, objective.jacobian, objective.eps, robust)


@dataclasses.dataclass
class Search:
    """One fit's search for a point that passes the verdict. A subclass runs the solver.

    Attributes:
        options: SciPy's options, as the user gave them.
        unit: The size of each entry at the start.
    """

    objective: Any
    start: np.ndarray
    unit: np.ndarray
    method: Any = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    watch: Watch = dataclasses.field(default_factory=Watch)

    def run(
        self, x: np.ndarray, unit: np.ndarray, left: Mapping[str, int], is_first: bool
    ) -> OptimizeResult:
        """Run the solver from `x`, within what is `left` of the budgets."""
        raise NotImplementedError

    def budgets(self) -> dict[str, str]:
        """Give the options that limit the work, each with the counter that it limits."""
        raise NotImplementedError

    def converged(self) -> int:
        """Give the status with which the method reports a success."""
        raise NotImplementedError

    def judge(self, x: np.ndarray) -> _verdict.Verdict:
        """Test whether `x` is a solution."""
        objective = self.objective
        constraints = [
            _verdict.Constraint(each.value, each.jacobian, each.low, each.high)
            for each in objective.constraints
        ]
        return _verdict.judge(
            for_verdict(objective),
            x,
            start=self.start,
            unit=self.unit,
            name=objective.function.coordinates.some_names,
            bounds=(objective.low, objective.high),
            constraints=constraints,
            tol=loosest(self.options),
        )

    def solve(self, begin: np.ndarray | None = None) -> OptimizeResult:
        """Give SciPy's last result, with the verdict and the totals of its counters."""
        used = dict.fromkeys(_COUNTERS, 0)
        found, objective = self._solve_from(begin, used), self.objective
        # On a domain's edge, the loss may fall along a way that another point of the box has.
        pending = list(objective.function.coordinates.equivalents(found.x))
        while pending and not self.watch.stopped:
            other, least = self._solve_from(pending.pop(), used), objective.value(found.x)
            if objective.value(other.x) < least - 100 * objective.eps * abs(least):
                found = other
                pending = list(objective.function.coordinates.equivalents(found.x))
        found.update({key: used[key] for key in _COUNTERS if found.get(key) is not None})
        return found

    def _solve_from(self, begin: np.ndarray | None, used: dict[str, int]) -> OptimizeResult:
        x, budgets = self.start if begin is None else begin, self.budgets()
        limits = {k: self.options[k] for k in budgets if self.options.get(k) is not None}
        for number in range(1 if callable(self.method) else _MAX_RUNS):
            is_first = begin is None and not number
            unit = self.unit if is_first else units_at(self.objective, x, self.unit)
            left = {
                key: max(limit - used[budgets[key]], 0) for key, limit in limits.items()
            }
            found = self._watched(x, unit, left, is_first)
            for key in _COUNTERS:
                used[key] += found.get(key) or 0
            x = np.array(found.x, float).reshape(x.shape)
            spent = [f"{k}={n}" for k, n in limits.items() if used[budgets[k]] >= n]
            if self.watch.stopped:
                break
            if spent and not found.get("success"):
                reason = (
                    f"The fit reached {spent[0]}. Raise that, or fit again from `params`."
                )
                return self._concluded(found, x, False, reason)
            verdict = self.judge(x)
            x = verdict.x
            if not np.array_equal(x, self.watch.last):  # The verdict's steps count as one.
                used["nit"] += 1
                with contextlib.suppress(StopIteration):
                    self.watch.step(x)
            if spent or self.watch.stopped or not verdict.retry:
                break
        if self.watch.stopped:
            return self._concluded(found, x, False, "The callback stopped the fit.")
        inverse = verdict.inverse_hessian
        return self._concluded(found, x, verdict.success, verdict.message, inverse)

    def _watched(self, *arguments: Any) -> OptimizeResult:
        """Run the solver. Some of SciPy's let the callback's `StopIteration` through."""
        watch = self.watch
        iterations, evaluations = watch.iterations, watch.evaluations
        try:
            with ignoring(_DIFFICULTIES):
                return self.run(*arguments)
        except StopIteration:
            if not watch.stopped:
                raise
        counts = {
            "nit": watch.iterations - iterations,
            "nfev": watch.evaluations - evaluations,
        }
        return OptimizeResult(counts, x=watch.last, success=False, status=99)

    def _concluded(
        self,
        found: OptimizeResult,
        x: np.ndarray,
        success: bool,
        message: str,
        inverse: Any = None,
    ) -> OptimizeResult:
        """Put the verdict in place of SciPy's."""
        if not success and (trouble := self.objective.function.trouble):
            message += f" At some steps the function raised: {trouble[0]}"
        if bool(found.get("success")) != success or "status" not in found:
            found.status = self.converged() if success else OVERRULED
        # A quasi-Newton estimate can be wrong by any factor, and the verdict has measured it.
        if found.pop("hess_inv", None) is not None and inverse is not None:
            found.hess_inv = inverse
        found.update(x=x, success=bool(success), message=message)
        return found
