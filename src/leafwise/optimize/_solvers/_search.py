"""Run a solver and the verdict in turn, until a point passes or nothing helps."""

import collections
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise.optimize import _verdict
from leafwise.optimize._modes import ignoring
from leafwise.optimize._objective import Differenced, Objective, Squares
from leafwise.optimize._solvers._units import units_at
from leafwise.optimize._solvers._watch import StoppedError, Watch

_MAX_RUNS = 8
_COUNTERS = {"nfev", "njev", "nhev", "nit"}
# What solvers say of their own difficulties. The verdict says what matters.
_DIFFICULTIES = (
    "Singular Jacobian|delta_grad|Values in x were outside|Setting `gtol` below|Diagonal number"
    "|Equality and inequality|(An i|I)ll-conditioned|(overflow|invalid value|divide by zero) enc"
)
_NOISY = " If the model is noisy, tighten its solver's rtol, or set diff_step."


def failure(message: str) -> dict[str, Any]:
    """Give the fields of a fit that failed, whatever SciPy's last run reported."""
    return {"success": False, "status": -1, "message": message}


def for_verdict(objective: Objective) -> Any:
    """Give the objective as the plain functions that the verdict takes."""
    if objective.constraints or not isinstance(objective, Squares):
        return _verdict.Loss(objective.value, objective.gradient, objective.eps)
    robust = None if objective.robust.loss == "linear" else objective.robust.terms
    return _verdict.Squares(objective.residuals, objective.jacobian, objective.eps, robust)


class Search:
    """One fit's search for a point that passes the verdict. A subclass runs the solver.

    Attributes:
        options: SciPy's options, as the user gave them.
        unitless: The options that mean the same in any units.
        budgets: The options that limit the work, each with the counter that it limits.
        converged: The status with which the method reports a success.
        needs_slope: Whether the method uses the whole first derivative.
        used: The totals of the counters of all runs so far.
    """

    unitless: frozenset[str]
    budgets: dict[str, str]
    converged: int
    needs_slope: bool

    def __init__(self, objective: Any, method: Any, options: Any, tol: Any = None) -> None:
        self.objective, self.method, self.options = objective, method, options or {}
        self.tol, self.used = tol, collections.Counter[str]()
        self.watch = Watch(None, None, self.state, method)

    def run(self, x: np.ndarray, unit: Any, options: dict[str, Any]) -> OptimizeResult:
        """Run the solver from `x`, on `x / unit`. With no `unit`, nothing is scaled."""
        raise NotImplementedError

    def state(self, x: np.ndarray) -> dict[str, Any]:
        """Give the fields that describe `x`, for a callback and for the result."""
        return {"fun": self.objective.residuals(x).copy()}

    def first_units(self, start: np.ndarray) -> np.ndarray:
        """Give the size of each entry at the start."""
        return units_at(self.objective, start)

    def judge(self, problem: _verdict.Problem, x: np.ndarray) -> _verdict.Verdict:
        """Test whether `x` is a solution."""
        limits = self.objective.constraints
        problem.constraints = _verdict.Constraints(limits) if limits else None
        problem.low, problem.high = self.objective.low, self.objective.high
        return _verdict.judge(problem, x)

    def solve(self, start: np.ndarray, unit: np.ndarray | None = None) -> OptimizeResult:
        """Give SciPy's last result, with the verdict and the totals of its counters."""
        objective, watch = self.objective, self.watch
        for function in objective.functions if unit is None else ():
            function.check_start(start, needs_slope=self.needs_slope)
        self.start = watch.last = start
        self.unit = self.first_units(start) if unit is None else unit
        try:
            with ignoring(_DIFFICULTIES):
                found = self._best(self._descend(start))
            found.update({key: self.used[key] for key in _COUNTERS & found.keys()})
        except StoppedError:
            found = OptimizeResult(failure("The callback stopped the fit."), **watch.counts)
            found.update(x=watch.last, status=99)
        if found.get("status") == -1 and isinstance(objective.function, Differenced):
            found.message += _NOISY
        if not found.success and (trouble := objective.function.trouble):
            found.message += f" At some steps the function raised: {trouble[0]}"
        found.update(self.state(found.x))
        return found

    def _best(self, found: OptimizeResult) -> OptimizeResult:
        """Go on from each other point of the box that gives the same tree, as on an edge."""
        objective = self.objective
        for x in objective.function.coordinates.equivalents(found.x):
            other, least = self._descend(x), objective.value(found.x)
            if objective.value(other.x) < least - 100 * objective.eps * abs(least):
                return self._best(other)
        return found

    def _left(self) -> dict[str, int]:
        """Give what remains of each budget that the user has set."""
        given = [key for key in self.budgets if self.options.get(key) is not None]
        return {key: self.options[key] - self.used[self.budgets[key]] for key in given}

    def _run(self, x: np.ndarray) -> OptimizeResult:
        """Run on the scaled problem. Options with units make the first run an unscaled one."""
        # An option that is switched off, as `disp=False` is, has no unit.
        options = {
            key: value
            for key, value in self.options.items()
            if key in self.unitless or value is None or (np.isscalar(value) and not value)
        }
        if x is not self.start:
            unit = units_at(self.objective, x, self.unit)
            options |= {key: max(left, 1) for key, left in self._left().items()}
        elif callable(self.method) or len(options) < len(self.options):
            unit, options = None, dict(self.options)
        else:
            unit = self.unit
        found = self.run(x, unit, options)
        self.used.update({key: found[key] or 0 for key in _COUNTERS & found.keys()})
        return found

    def _descend(self, x: np.ndarray) -> OptimizeResult:
        objective, names = self.objective, self.objective.function.coordinates.some_names
        tolerances = [v or 0 for key, v in self.options.items() if key.endswith("tol")]
        problem = _verdict.Problem(for_verdict(objective), self.start, self.unit, names)
        problem.tol = max([self.tol or 0, *tolerances])
        least = np.inf
        for number in range(1 if callable(self.method) else _MAX_RUNS):
            found = self._run(x)
            spent = [f"{k}={self.options[k]}" for k, n in self._left().items() if n <= 0]
            # A quasi-Newton estimate can be wrong by any factor. The verdict measures it.
            has_inverse = found.pop("hess_inv", None) is not None
            if spent and not found.get("success"):
                reason = f"The fit reached {spent[0]}. Raise it, or go on from `params`."
                return OptimizeResult(failure(reason) | found, message=reason)
            verdict = self.judge(problem, found.x)
            # The verdict's own steps count as one iteration.
            self.used["nit"] += not (spent or np.array_equal(verdict.x, found.x))
            self.watch.moved(verdict.x)
            if spent or not verdict.retry:
                break
            x, loss = verdict.x.copy(), problem.trial(verdict.x)[0]
            if number and not loss < least:
                break
            if (least := loss) == np.inf:
                # A constraint may have no slope here, as a circle has none at its center.
                nudge = self.unit * np.random.default_rng(0).uniform(0.05, 0.1, x.size)
                x = np.clip(x + nudge, objective.low, objective.high)
        if verdict.success != found.get("success") or "status" not in found:
            found.status = self.converged if verdict.success else -1
        if has_inverse and verdict.inverse_hessian is not None:
            found.hess_inv = verdict.inverse_hessian
        found.update(x=verdict.x, success=bool(verdict.success), message=verdict.message)
        return found
