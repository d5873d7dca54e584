"""Run a solver and the verdict in turn, until a point passes or nothing helps."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise.optimize._solvers._watch import Watch
from leafwise.optimize._verdict._judge import Judge, Verdict
from leafwise.optimize._verdict._units import restart_units

CONVERGED = "No step improves on this point."
OVERRULED = -1
"""The status of a fit that failed, although SciPy's last run reported success."""

Solver = Callable[[np.ndarray, np.ndarray | None, Mapping[str, int]], OptimizeResult]
"""Takes a start, its units or `None` for the user's, and what is left of the budgets."""

_COUNTERS = ("nfev", "njev", "nhev", "nit")


class Budgets(NamedTuple):
    """The user's limits on work, by option, and the counter that each one limits."""

    limits: Mapping[str, int] = {}
    counters: Mapping[str, str] = {}

    @classmethod
    def of(cls, options: Mapping[str, Any], **counters: str) -> "Budgets":
        """Pick the budgets from the user's options. The keywords name their counters."""
        return cls({k: options[k] for k in counters if options.get(k)}, counters)

    def left(self, used: Mapping[str, int]) -> dict[str, int]:
        """Give what remains of each."""
        return {key: n - used.get(self.counters[key], 0) for key, n in self.limits.items()}


def loosest(options: Mapping[str, Any]) -> float:
    """Give the largest tolerance among the user's options, or 0."""
    named = [v for k, v in options.items() if k.endswith("tol") or k == "final_tr_radius"]
    return float(max((value for value in named if value is not None), default=0.0))


class Effort(NamedTuple):
    """How often the solver may start, and how many steps the verdict may add each time."""

    rounds: int = 8
    steps: int = 30


def solve(
    solver: Solver,
    judge: Judge,
    watch: Watch,
    *,
    budgets: Budgets,
    effort: Effort,
    as_given: bool = False,
    begin: np.ndarray | None = None,
) -> tuple[OptimizeResult, Verdict]:
    """Give SciPy's last result with the total of its counters, and the verdict.

    With `as_given`, the first run is in the user's units, since options are.
    """
    landscape, x = judge.landscape, judge.start if begin is None else begin
    used: dict[str, int] = {}
    first = landscape.loss(x)
    unit = judge.unit if begin is None else restart_units(landscape, x, judge.unit)
    for number in range(effort.rounds):
        before = landscape.loss(x)
        found = watch.run(
            solver, x, None if as_given and not number else unit, budgets.left(used)
        )
        for key in _COUNTERS:
            if found.get(key) is not None:
                found[key] = used[key] = used.get(key, 0) + found[key]
        ended = np.array(found.x, float).reshape(x.shape)
        spent = [key for key, left in budgets.left(used).items() if left <= 0]
        if watch.stopped or (spent and not found.get("success")):
            return found, Verdict(ended, _interrupted(budgets, spent, watch))
        verdict = _review(
            judge, _usable(judge, x, before, ended), watch, found, effort.steps
        )
        used["nit"] = found.get("nit") or 0
        if watch.stopped:
            return found, Verdict(verdict.x, _interrupted(budgets, [], watch))
        is_spent = any(left <= 0 for left in budgets.left(used).values())
        after = landscape.loss(verdict.x)
        size = min(abs(before), abs(first - before)) if number else 0.0
        is_crawling = number and not after < before - 1e-3 * size
        if not verdict.reason or is_spent or is_crawling or judge.is_lost(verdict.x).any():
            break
        x, unit = verdict.x, restart_units(landscape, verdict.x, judge.unit)
        if landscape.feasible(x, judge.scale(x)) is None:
            if number > 1:
                break
            # A constraint may have no slope here, as that of a circle has none at its center.
            nudge = 0.1 * unit * np.random.default_rng(number).uniform(0.5, 1, x.size)
            x = np.clip(x + nudge, landscape.low, landscape.high)
    if verdict.is_step and not (last := judge(verdict.x, is_last=True)).is_step:
        verdict = last
    return found, verdict


def _usable(
    judge: Judge, start: np.ndarray, before: float, ended: np.ndarray
) -> np.ndarray:
    """Give where the solver ended, unless that is worse than where it began."""
    landscape = judge.landscape
    if not np.isfinite(ended).all():
        return start
    ended = np.clip(ended, landscape.low, landscape.high)
    if landscape.constraints is None:
        return ended if landscape.loss(ended) <= before else start
    feasible = [
        x
        for each in (ended, start)
        if (x := landscape.feasible(each, judge.scale(each))) is not None
    ]
    return min(feasible, key=landscape.loss, default=ended)


def _review(
    judge: Judge,
    x: np.ndarray,
    watch: Watch,
    found: OptimizeResult,
    steps: int,
) -> Verdict:
    for _ in range(steps):
        verdict = judge(x)
        if not verdict.is_step:
            break
        x = verdict.x
        if "nit" in found:
            found.nit += 1
        if watch.step(x):
            break
    return verdict


def _interrupted(budgets: Budgets, spent: list[str], watch: Watch) -> str:
    if watch.stopped:
        return "The callback stopped the fit."
    limit = f"{spent[0]}={budgets.limits[spent[0]]}"
    return f"The fit reached {limit}. Raise that, or fit again from `params`."


def concluded(
    found: OptimizeResult, verdict: Verdict, converged: int, trouble: Any
) -> None:
    """Put the verdict in place of SciPy's. `converged` is the status of a success."""
    said, reason = " ".join(str(found.get("message", "nothing")).split()), verdict.reason
    if not reason:
        if not found.get("success") or "message" not in found:
            found.update(status=converged, message=CONVERGED)
    else:
        if trouble:
            reason += (
                f" At some steps the function raised: {trouble[0]} If it solves an equation "
                "with Diffrax or Optimistix, pass throw=False to that."
            )
        status = OVERRULED if found.get("success") else found.get("status", OVERRULED)
        found.update(status=status, message=f"{reason} (SciPy said: {said})")
    found.update(x=verdict.x, success=not reason)
