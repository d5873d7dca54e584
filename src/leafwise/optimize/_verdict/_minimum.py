"""The one test of whether a point is a minimum. What the solver said plays no part.

Newton's method first takes the point as far down as it goes. A success then needs evidence:
curvature that the loss confirms or, for a flat minimum or a kink, a path that converges.
Finding no fault is not evidence.
"""

from typing import Any

import numpy as np

from leafwise.optimize._verdict import _messages
from leafwise.optimize._verdict._messages import Verdict, failure
from leafwise.optimize._verdict._newton import Descent, descend, polish
from leafwise.optimize._verdict._nonsmooth import settle
from leafwise.optimize._verdict._path import anchored, follow
from leafwise.optimize._verdict._probes import Prober, pole_on_bound
from leafwise.optimize._verdict._problem import Loss, Problem, Squares, Trial, lower
from leafwise.optimize._verdict._subspace import flat_part

_MAX_ROUNDS = 8
"""How often the test goes on from a lower point that it has found."""


@np.errstate(all="ignore")
def judge(problem: Problem, x: np.ndarray) -> Verdict:
    """Judge the point `x` at which a solver ended. It need not be finite or feasible."""
    found = given = problem.trial(x if np.isfinite(x).all() else problem.start)
    if np.isnan(first_loss := problem.first_loss):
        first_loss = problem.loss(problem.clip(problem.start))
    problem = problem.but(first_loss=first_loss)
    # A start that breaks the constraints may well be lower.
    if not found[0] < (np.inf if problem.constraints else problem.first_loss):
        found = given = lower(found, problem.trial(problem.start))
    if np.isinf(found[0]):
        if problem.constraints and np.isfinite(problem.loss(x := found[1])):
            facts = problem.constraints.worst(x)
            return failure(problem, x, _messages.INFEASIBLE, **facts)._replace(retry=True)
        return failure(problem, found[1], _messages.NOT_FINITE)
    for number in range(_MAX_ROUNDS):
        descent = descend(problem, *found, careful=number > 0)
        if isinstance(outcome := _examine(problem, descent, number), Verdict):
            if outcome.success and np.any(blind := problem.blind):
                held = failure(problem, outcome.x, _messages.HELD, blind)
                return outcome._replace(message=held.message)
            # A solver can't help where Newton's method has been stuck all along.
            has_gained = given[0] - descent.point.loss > 1e-3 * abs(descent.point.loss)
            may_help = has_gained or problem.is_large or not descent.is_stuck
            return outcome._replace(retry=outcome.retry and may_help)
        found = outcome
    return _unfinished(problem, descent._replace(is_stuck=False), found[1])


def _examine(problem: Problem, descent: Descent, number: int) -> Verdict | Trial:
    """Give a verdict, or a point to go on from. The cheapest evidence comes first."""
    point = descent.point
    if (far := ~(np.abs(point.x / problem.unit) < 1e60)).any():
        return failure(problem, point.x, _messages.RUNAWAY, far)
    if (undefined := ~np.isfinite(point.slope)).any():
        return failure(problem, point.x, _messages.NO_SLOPE, undefined)
    if (steep := pole_on_bound(problem, point)).any():
        return failure(problem, point.x, _messages.POLE, steep)
    if problem.is_large:
        return _in_subspace(problem, descent)
    if confirmed := _by_curvature(problem, descent, np.sqrt(problem.eps)):
        return confirmed
    prober, unit = Prober(problem, descent), problem.unit
    anchors = prober.along_axes()
    if prober.stairs.any():
        return failure(problem, point.x, _messages.JUMP, prober.stairs)
    if np.all(problem.low == problem.high) and not point.gradient.any():
        return failure(problem, point.x, _messages.NO_EFFECT)
    if not number or (problem.unit < unit / 16).any():
        # Gauss and Newton's Hessian, or the units, may be all that is wrong.
        return prober.lowest
    prober.along_model()
    settled = settle(problem, descent)
    noise = max(problem.noise, settled.model.noise)
    if settled.is_stuck and (confirmed := _by_curvature(problem, descent, 1e-4)):
        return confirmed
    lowest = lower(settled.point[:2], prober.lowest)
    if settled.is_settled and lowest[0] < settled.point.loss - 16 * noise:
        return lowest
    # Where Newton's method is stuck, small gains could go on for ever, unless they settled.
    is_notable = lowest[0] < point.loss - max(1e-4 * abs(lowest[0]), 16 * noise)
    spare = 1 if settled.is_settled else 3
    if descent.is_stuck and is_notable and number < _MAX_ROUNDS - spare:
        return lowest
    if (steep := prober.pole()).any():
        return failure(problem, settled.point.x, _messages.POLE, steep)
    outcome = _by_path(problem, settled, anchors, noise)
    # A jump stops the path too, which then tells nothing about what runs away. But a runaway
    # may make a jump of its own, as a sigmoid that grows ever steeper does.
    is_near = np.all(np.abs(point.x) < 10 * problem.scale(problem.start))
    if (
        isinstance(outcome, Verdict)
        and not outcome.success
        and is_near
        and prober.meets_jump()
    ):
        jump = failure(problem, outcome.x, _messages.JUMP, point.movable)
        return outcome._replace(message=jump.message)
    return outcome


def _by_curvature(problem: Problem, descent: Descent, share: float) -> Verdict | None:
    """Give a success if little is left to gain, and the loss confirms its curvature.

    No step can gain the last `share` of a loss that has fewer digits than its dtype.
    """
    point, model, is_settled, is_stuck = descent
    if is_stuck:
        length = np.abs(model.step(model.newton()) / point.scale).max()
        is_slight = model.gain() <= share * abs(point.loss) and length <= np.sqrt(share)
        is_settled = is_slight or length <= np.sqrt(problem.eps)

    def rise(step: np.ndarray) -> float:
        # After a long step, the way back onto a constraint may lead to another branch.
        if problem.constraints and np.abs(step / point.scale).max() > 0.5:
            return np.inf
        return problem.trial(point.x + step, point.binding)[0] - point.loss

    def rises(steps: np.ndarray) -> Any:
        if isinstance(problem.objective, Squares):  # These have no constraints.
            return problem.objective.value(problem.clip(point.x + steps)) - point.loss
        return [*map(rise, steps)]

    # A bent valley is quadratic only nearby, so try a lower level too.
    levels = model.level(problem.eps), 64 * (model.noise + model.gain())
    if not (is_settled and any(model.is_confirmed(rises, level) for level in levels)):
        return None
    inverse = model.directions / model.curvatures @ model.directions.T
    return Verdict(polish(problem, point, model), True, _messages.CURVED, False, inverse)


def _by_path(
    problem: Problem, descent: Descent, anchors: np.ndarray, noise: float
) -> Verdict | Trial:
    """Give a success if the path converges, and otherwise name what runs away."""
    point, fall = descent.point, problem.first_loss - descent.point.loss
    grown = np.abs(point.x) > 10 * problem.scale(problem.start)
    # A straight valley leads so far out that its slope is lost in the rounding of `x`.
    is_lost = abs(problem.first_loss) < fall < noise * problem.eps**-0.25
    # Or that rounding leaves too few digits of the first loss for a path to prove anything.
    if grown.any() and (is_lost or noise > 1e-4 * max(abs(problem.first_loss), fall)):
        return failure(problem, point.x, _messages.RUNAWAY, grown)
    if not (begun := anchored(problem.but(noise=noise), point, anchors)):
        if not descent.is_settled:
            return _unfinished(problem, descent, point.x)
        if fall > noise * problem.eps**-0.25 and np.any(problem.low == problem.high):
            # The entries that have reached a bound leave the others without effect.
            return Verdict(point.x, True, _messages.FLAT)
        # Rounding rules the loss. If that has fallen nonetheless, it is into a pole.
        text = _messages.POLE if fall > noise else _messages.NO_EFFECT
        return failure(problem, point.x, text, point.slope * point.x)
    end, converges, runaway = follow(begun, descent)
    x = end[1] if (is_lower := end[0] < point.loss - 64 * noise) else point.x
    if converges:
        slight = np.sqrt(problem.eps) * (begun.first_loss - end[0])
        # A much lower end is another point, which may be a saddle.
        is_other = is_lower and end[0] < point.loss - slight
        return end if is_other else Verdict(x, True, _messages.FLAT)
    # Before Newton's method has settled, only what has grown far counts as running away.
    if not runaway[descent.is_settled | (np.abs(x) > 10 * begun.scale(begun.start))].any():
        return _unfinished(problem, descent, x)
    # A parameter that runs toward a bound has its minimum there.
    bound = np.where(runaway > 0, problem.high, problem.low)
    if (stopped := (runaway != 0) & np.isfinite(bound)).any():
        problem.hold(stopped, bound)
        if np.isfinite((found := problem.trial(x))[0]):
            reached = descend(problem, *found, careful=False).point
            if reached.loss <= min(point.loss, end[0]) + 16 * noise:
                return reached[:2]
    if (level := (runaway != 0) & (begun.start == problem.clip(anchors))).any():
        return failure(problem, x, _messages.PLATEAU, level)
    verdict = failure(problem, x, _messages.RUNAWAY, runaway)
    return verdict._replace(retry=not descent.is_settled)


def _unfinished(problem: Problem, descent: Descent, x: np.ndarray) -> Verdict:
    """Give the failure of a descent that found no end, or whose slope leads nowhere."""
    point, model = descent.point, descent.model
    text, blame = _messages.FALLING, model.step(model.newton()) / point.scale
    if descent.is_stuck:
        blame = point.slope * point.scale
        beyond = point.x - 1e-3 * point.scale * blame / np.abs(blame).max()
        text = _messages.EDGE if np.isinf(problem.trial(beyond)[0]) else _messages.STUCK
    return failure(problem, x, text, blame)._replace(retry=True)


def _in_subspace(problem: Problem, descent: Descent) -> Verdict | Trial:
    """Judge a large problem in the model's directions, and on lines from the start."""
    point, model, is_settled, is_stuck = descent
    if not (is_settled or is_stuck):
        return _unfinished(problem, descent, point.x)
    prober = Prober(problem, descent)
    prober.along_model()
    if prober.lowest[0] < point.loss:
        return prober.lowest
    if is_stuck and model.gain() > max(16 * prober.noise, 1e-4 * abs(point.loss)):
        return _unfinished(problem, descent, point.x)
    moved = (point.x - problem.start) * point.movable
    whole = moved if moved.any() else point.scale * point.movable
    # All entries may run away together. Single ones that do have the least curvature.
    nudged = problem.clip(point.x + np.sqrt(problem.eps) * whole)
    bends = np.abs((problem.gradient(nudged) - point.gradient) * point.scale**2 / moved)
    singles = [moved * (np.arange(moved.size) == each) for each in bends.argsort()[:8]]
    single: Any = sum(way for way in singles if way.any() and np.isinf(prober.walk(way)))
    # So may a few together, unless they are redundant and the way back is level too.
    few = flat_part(problem, point, model, moved)
    for way in (whole, single, few * (few.any() and prober.walk(-few) < np.inf)):
        if np.any(way) and np.isinf(prober.walk(way)):
            if not (verdict := _on_line(problem, descent, way)).success:
                return verdict._replace(x=point.x, retry=False)
    if prober.lowest[0] < point.loss:
        return prober.lowest
    return Verdict(polish(problem, point, model), True, _messages.LARGE)


def _on_line(problem: Problem, descent: Descent, way: np.ndarray) -> Verdict:
    """Judge the loss on the line that leads along `way` to the end of the descent."""
    point, one, moved = descent.point, np.ones(1), np.abs(way / problem.unit)
    line = Loss(
        lambda t: problem.trial(point.x + t * way, point.binding)[0],
        lambda t: problem.slope(problem.clip(point.x + t * way), point) @ way[:, None],
        problem.eps,
    )
    names = problem.name(moved >= moved.max() / 10)
    return judge(Problem(line, -one, one, lambda _: names), 0 * one)
