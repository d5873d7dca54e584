"""The one test of whether a point is a minimum. What the solver said plays no part.

Newton's method first takes the point as far down as it goes. A success then needs evidence:
curvature that the loss confirms or, for a flat minimum or a kink, a path that converges.
Finding no fault is not evidence.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from leafwise.optimize._verdict import _messages
from leafwise.optimize._verdict._limits import Constraint, Constraints
from leafwise.optimize._verdict._newton import Descent, Trial, descend, lower, polish
from leafwise.optimize._verdict._nonsmooth import settle
from leafwise.optimize._verdict._path import follow
from leafwise.optimize._verdict._probes import Prober
from leafwise.optimize._verdict._problem import Loss, Point, Problem, Squares

_MAX_ROUNDS = 8
"""How often the test goes on from a lower point that it has found."""


class Verdict(NamedTuple):
    """The point to report, and why it is a minimum or why not."""

    x: np.ndarray
    success: bool
    message: str
    retry: bool
    """Whether another run of the solver from `x` may help."""
    active: np.ndarray
    """The entries that lie on a bound."""
    inverse_hessian: np.ndarray | None = None
    """The confirmed curvature's inverse, on the face that the limits leave."""


def judge(
    objective: Loss | Squares,
    x: np.ndarray,
    *,
    start: np.ndarray,
    unit: np.ndarray,
    name: Callable[[np.ndarray], str],
    bounds: tuple[np.ndarray, np.ndarray],
    constraints: Sequence[Constraint] = (),
    tol: float = 0.0,
) -> Verdict:
    """Judge the point `x`, at which a solver ended.

    Args:
        objective: What is to be minimized.
        x: The solver's result, which need not be finite or feasible.
        start: The user's start.
        unit: The size of each entry at the start.
        name: Names the entries of a mask.
        bounds: The least and the greatest value of each entry.
        constraints: Other limits.
        tol: The user's tolerance. It saves steps, but the evidence needed is the same.
    """
    limits = Constraints(constraints) if constraints else None
    with np.errstate(all="ignore"):
        problem = Problem(objective, *bounds, limits, unit, tol=tol)
        first = problem.trial(start)
        test = _Test(problem.but(first_loss=first[0]), first, name)
        found = problem.trial(x) if np.isfinite(x).all() else first
        return test.run(found if found[0] <= first[0] else first)


class _Test:
    """The state of one verdict: the problem as far as it is known, and the start."""

    def __init__(self, problem: Problem, first: Trial, name: Callable[..., str]) -> None:
        self.problem, self.first, self.name = problem, first, name
        self.bounds = problem.low, problem.high

    def verdict(self, x: np.ndarray, message: str, *, retry: bool = False) -> Verdict:
        active = (x == self.bounds[0]) | (x == self.bounds[1])
        return Verdict(x, message in _messages.SUCCESSES, message, retry, active)

    def run(self, found: Trial) -> Verdict:
        """Descend and look for evidence, again from each lower point that turns up."""
        loss, x = found
        self.found = loss
        if np.isinf(loss):
            if self.problem.constraints and np.isfinite(self.problem.loss(x)):
                broken = _messages.infeasible(*self.problem.constraints.worst(x))
                return self.verdict(x, broken, retry=True)
            return self.verdict(x, _messages.NOT_FINITE)
        for number in range(_MAX_ROUNDS):
            steps = 3 if self.problem.is_large else 30
            descent = descend(self.problem, *found, careful=number > 0, steps=steps)
            point, model = descent.point, descent.model
            if (far := ~(np.abs(point.x / self.problem.unit) < 1e60)).any():
                return self.verdict(point.x, _messages.runaway(self.name(far)))
            if (undefined := ~np.isfinite(point.slope)).any():
                return self.verdict(point.x, _messages.no_slope(self.name(undefined)))
            if self.problem.is_large:
                outcome = self._in_subspace(descent)
            elif confirmed := self._by_curvature(descent, np.sqrt(self.problem.eps)):
                return confirmed
            elif number == 0:
                # Gauss and Newton's Hessian, or the units, may be all that is wrong.
                self.problem, outcome, _ = Prober(self.problem, point, model).along_axes()
            else:
                outcome = self._look_closer(descent, is_last=number >= _MAX_ROUNDS - 3)
            if (self.problem.low == self.problem.high).all() and not point.gradient.any():
                return self.verdict(point.x, _messages.flat(self.problem.eps))
            if isinstance(outcome, Verdict):
                return outcome
            found = outcome
        return self.verdict(found[1], _messages.falling(self._moving(descent)), retry=True)

    def _moving(self, descent: Descent) -> str:
        """Name the entries that Newton's step would move most."""
        step = np.abs(descent.model.step(descent.model.newton()) / descent.point.scale)
        return self.name(~(step < step.max() / 10))

    def _by_curvature(self, descent: Descent, share: float) -> Verdict | None:
        """Give a success if little is left to gain, and the loss confirms its curvature.

        No step can gain the last `share` of a loss that has fewer digits than its dtype.
        """
        problem, (point, model, is_settled, is_stuck) = self.problem, descent
        length = np.abs(model.step(model.newton()) / point.scale).max()
        is_slight = model.gain() <= share * abs(point.loss) and length <= np.sqrt(share)
        is_slight |= length <= np.sqrt(problem.eps)
        if not (is_settled or (is_stuck and is_slight)):
            return None

        def rise(step: np.ndarray) -> float:
            return problem.trial(point.x + step, point.binding)[0] - point.loss

        # A bent valley is quadratic only nearby, so try a lower level too.
        levels = model.level(problem.eps), 64 * (model.noise + model.gain())
        if not any(model.is_confirmed(rise, level) for level in levels):
            return None
        inverse = model.directions / model.curvatures @ model.directions.T
        verdict = self.verdict(polish(problem, point, model), _messages.CURVED)
        return verdict._replace(inverse_hessian=inverse)

    def _look_closer(self, descent: Descent, *, is_last: bool) -> Verdict | Trial:
        """Give a lower point if probes find one, and otherwise judge by the path."""
        prober = Prober(self.problem, descent.point, descent.model)
        prober.along_model()
        self.problem, _, anchors = prober.along_axes()
        settled = settle(self.problem, descent)
        point, noise = settled.point, max(prober.noise, settled.model.noise)
        if settled.is_stuck:
            if confirmed := self._by_curvature(descent, 1e-4):
                return confirmed
            prober.past_noise()
        lowest = lower((point.loss, point.x), prober.lowest)
        if settled.is_settled and lowest[0] < point.loss - 16 * noise:
            return lowest
        # Where Newton's method is stuck, small gains could go on for ever.
        is_notable = lowest[0] < descent.point.loss - max(1e-4 * abs(lowest[0]), 16 * noise)
        if descent.is_stuck and is_notable and not is_last:
            return lowest
        if (steep := prober.pole()).any():
            return self.verdict(point.x, _messages.pole(self.name(steep)))
        return self._by_path(settled, anchors, noise)

    def _by_path(
        self, descent: Descent, anchors: np.ndarray, noise: float
    ) -> Verdict | Trial:
        problem, point = self.problem, descent.point
        anchor = self._anchor(point, anchors, noise)
        if anchor is None:
            if descent.is_settled:
                return self.verdict(point.x, _messages.flat(problem.eps))
            return self._unfinished(descent, point.x)
        end, converges, runaway = follow(problem, descent, anchor, noise)
        is_lower = end[0] < point.loss - 64 * noise
        x = end[1] if is_lower else point.x
        if converges:
            if is_lower and end[0] < point.loss - np.sqrt(problem.eps) * (
                anchor[0] - end[0]
            ):
                return end  # This is another point, which may be a saddle.
            return self.verdict(x, _messages.FLAT)
        has_grown = np.abs(x) > 10 * problem.scale(anchor[1])
        if runaway is None or not (descent.is_settled or runaway[has_grown].any()):
            return self._unfinished(descent, x)
        # A parameter that runs toward a bound has its minimum there.
        bound = np.where(runaway > 0, problem.high, problem.low)
        stopped = (runaway != 0) & np.isfinite(bound)
        if stopped.any():
            there = np.where(stopped, bound, x)
            held = problem.holding(stopped, there)
            if np.isfinite((found := held.trial(there))[0]):
                reached = descend(held, *found, careful=False).point
                if reached.loss <= min(point.loss, end[0]) + 16 * noise:
                    self.problem, self.first = held, held.trial(self.first[1])
                    return reached.loss, reached.x
        if (level := (runaway != 0) & (anchor[1] == anchors)).any():
            return self.verdict(x, _messages.plateau(self.name(level), x[level][0]))
        message = _messages.runaway(self.name(runaway != 0))
        return self.verdict(x, message, retry=not descent.is_settled)

    def _unfinished(self, descent: Descent, x: np.ndarray) -> Verdict:
        problem, point = self.problem, descent.point
        if not descent.is_stuck:
            return self.verdict(x, _messages.falling(self._moving(descent)), retry=True)
        slopes = point.slope * point.scale
        steep = np.abs(slopes) >= np.abs(slopes).max() / 10
        beyond = problem.trial(point.x - 1e-3 * point.scale * np.sign(slopes) * steep)[0]
        message = _messages.stuck(self.name(steep), problem.eps, np.isinf(beyond))
        return self.verdict(x, message, retry=self.found - point.loss > 1e-3 * abs(point.loss))

    def _anchor(self, point: Point, anchors: np.ndarray, noise: float) -> Trial | None:
        """Give where the path begins: the start, if the fit has come down from there."""
        problem, (loss, start) = self.problem, self.first
        slopes = problem.gradient(start) * problem.scale(start)
        # An entry that was on its plateau from the start begins where it has an effect.
        for entry in np.flatnonzero(~np.isnan(anchors)):
            axis = np.arange(start.size) == entry
            is_level = problem.trial(np.where(axis, start, point.x))[0] <= point.loss + 16 * noise
            if is_level and abs(slopes[entry]) <= 16 * max(noise, problem.eps * abs(loss)):
                loss, start = problem.trial(np.where(axis, anchors, start))
        # A fit that starts from an earlier result needs another point to come from.
        aside = np.random.default_rng(0).uniform(0.5, 1, start.size)
        aside *= np.where(point.x == 0, point.scale, -point.x)
        for share in (1, -1, 1e-2, 1e-4, 0):
            if noise * problem.eps**-0.25 < loss - point.loss < np.inf:
                return loss, start
            loss, start = problem.trial(point.x + share * aside)
        return None

    def _in_subspace(self, descent: Descent) -> Verdict | Trial:
        """Judge a large problem in the model's directions, and on the line from the start."""
        problem, (point, model, is_settled, is_stuck) = self.problem, descent
        if not (is_settled or is_stuck):
            return self._unfinished(descent, point.x)
        prober = Prober(problem, point, model)
        prober.along_model()
        if prober.lowest[0] < point.loss:
            return prober.lowest
        if is_stuck and model.gain() > max(16 * prober.noise, 1e-4 * abs(point.loss)):
            return self._unfinished(descent, point.x)._replace(retry=True)
        way = (point.x - self.first[1]) * point.movable
        if not way.any():
            way = point.scale * point.movable
        if way.any() and np.isinf(prober.walk(way, 4.0 ** np.arange(-3, 1))):
            line = Loss(
                lambda t: problem.trial(point.x + t * way, point.binding)[0],
                lambda t: (
                    problem.slope(problem.clip(point.x + t * way), point) @ way[:, None]
                ),
                problem.eps,
            )
            moved = np.abs(way / problem.unit)
            one, names = np.ones(1), self.name(moved >= moved.max() / 10)
            bounds = -np.inf * one, np.inf * one
            along = judge(
                line, 0 * one, start=-one, unit=one, name=lambda _: names, bounds=bounds
            )
            if not along.success:
                return self.verdict(point.x, along.message)
        if prober.lowest[0] < point.loss:
            return prober.lowest
        return self.verdict(polish(problem, point, model), _messages.LARGE)
