"""The evidence for a minimum that is flat: a path that converges.

Minimize the loss plus a pull toward the start, and weaken the pull step by step (Tikhonov
regularization). If the loss has a minimum, the distance from the start grows by ever
less. If the loss only tends to a limit, it does not.
"""

from typing import Any, NamedTuple

import numpy as np

from leafwise.optimize._verdict._newton import Descent, descend
from leafwise.optimize._verdict._nonsmooth import settle
from leafwise.optimize._verdict._problem import Point, Problem, Trial, lower


class Path(NamedTuple):
    """Where a path ended, and what it showed."""

    end: Trial
    converges: bool
    runaway: np.ndarray
    """The last move if it did not shrink, with 0 for the entries that hardly moved."""


def anchored(problem: Problem, point: Point, anchors: np.ndarray) -> Problem | None:
    """Give the problem whose start begins the path. Its loss is well above that of `point`."""
    (loss, start), noise = problem.trial(problem.start), problem.noise
    slopes = np.abs(problem.gradient(start) * problem.scale(start))
    # An entry that was on its plateau from the start begins where it has an effect.
    for axis in np.eye(start.size, dtype=bool)[~np.isnan(anchors)]:
        is_level = _is_level(problem, point, np.where(axis, start, point.x))
        if is_level and slopes[axis] <= 16 * max(noise, problem.eps * abs(loss)):
            loss, start = problem.trial(np.where(axis, anchors, start))
    # A fit that starts from an earlier result needs another point to come from.
    aside = np.random.default_rng(0).uniform(0.5, 1, start.size)
    aside *= np.where(point.x == 0, point.scale, -point.x)
    for share in (1, -1, 1e-2, 1e-4, 0):
        if noise * problem.eps**-0.25 < loss - point.loss < np.inf:
            return problem.but(start=start, first_loss=loss)
        loss, start = problem.trial(point.x + share * aside)
    return None


def follow(problem: Problem, descent: Descent) -> Path:
    """Follow the path from the start toward the end of the descent."""
    point, noise = descent.point, problem.noise
    # Each entry is pulled equally hard, whether it has moved far or not.
    unit = _distances(problem, point)
    path = _follow(problem, descent, problem.start, unit, problem.first_loss - point.loss)
    if not path.runaway.any() and (gap := path.end[0] - point.loss) > 64 * noise:
        if (further := _still_falling(problem, path.end)).any():
            return Path(path.end, False, further)
        # That was another basin, so begin in this one, with a pull too weak to leave it.
        path = _follow(problem, descent, point.x, unit, gap)
        if path.end[0] - point.loss > max(64 * noise, problem.eps * gap):
            return path._replace(converges=False)
    return path


def _still_falling(problem: Problem, end: Trial) -> np.ndarray:
    """Give the moves of the entries along which the loss keeps falling past a path's end.

    A slope may be lost to rounding before the loss is, as that by Student's degrees is.
    """
    (loss, x), moves = end, np.diag(end[1] - problem.start)
    beyond = [[problem.trial(x + k * move)[0] for move in moves] for k in (0.5, 1)]
    return (np.max(beyond, axis=0) < loss - 4 * problem.noise) @ moves


def _is_level(problem: Problem, point: Point, x: np.ndarray) -> bool:
    return problem.trial(x)[0] <= point.loss + 16 * problem.noise


def _distances(problem: Problem, point: Point) -> np.ndarray:
    """Give how far each entry had to move from the start. A solver may have leapt further."""
    x, start, axes = point.x, problem.start, np.eye(point.x.size, dtype=bool)
    for entries in (point.movable, *axes[point.movable]):
        # Bisect for the number of times that the distance can be halved.
        way, level, risen, count = x - start, 0, 1024, 1
        while risen - level > 1 and way[entries].any():
            there = np.where(entries, start + way / 2.0**count, x)
            if _is_level(problem, point, there):
                level, x = count, there
            else:
                risen = count
            count = (level + risen) // 2
    # An entry that ends near its start must still be free to move on the way. One that has
    # reached a plateau keeps its distance, however short that is beside its size.
    on_plateau = [_is_level(problem, point, x + (x - start) * axis) for axis in axes]
    moved, scale = np.abs(x - start), problem.scale(start)
    has_moved = moved > np.sqrt(problem.eps) * np.where(start, np.abs(start), scale)
    return np.where(on_plateau & has_moved, moved, np.maximum(moved, scale / 10))


def _minimum(problem: Problem, loss: float, x: np.ndarray) -> Descent:
    reached = descend(problem, loss, x, careful=False)
    problem.measure_noise(reached.point)
    if reached.is_settled:
        return reached
    return settle(problem, descend(problem, *reached.point[:2], careful=True))


def _follow(problem: Problem, descent: Descent, x: Any, unit: Any, height: float) -> Path:
    """Weaken a pull that is at first nearly worth `height`, until it is lost in rounding."""
    eps, noise, goal = problem.eps, problem.noise, descent.point.loss
    # Where rounding leaves little range, smaller steps still give enough moves to compare.
    factor = min(100.0, min(height / noise, 1 / eps) ** (1 / 6))
    shrinkage = 0.75 ** np.log10(np.sqrt(factor))
    loss, least, error, distance, growth = problem.first_loss, np.nan, 0.0, 0.0, np.nan
    runaway, shrinks, converges = 0 * x, False, False
    for energy in height / factor ** np.arange(1, 60):
        pulled = problem.but(pull=energy / unit**2 / unit.size, noise=0.0)
        # A runaway begins one move ahead. If Newton's method then stalls, as it may far out
        # in a narrow valley, that does not look like convergence.
        reached = _minimum(pulled, *pulled.trial(x + runaway))
        if runaway.any() and not (
            reached.is_settled and reached.point.loss < pulled.loss(x)
        ):
            reached = _minimum(pulled, *pulled.trial(x))
        move, x = reached.point.x - x, reached.point.x
        drop = loss - (loss := problem.loss(x))
        # The least pulled loss falls with the pull in proportion to the squared distance
        # (the envelope theorem). Unlike a move, this ignores drift in a flat direction.
        fall, least = least - reached.point.loss, reached.point.loss
        doubt = 2 * (error + (error := max(reached.model.noise, pulled.noise)))
        if reached.is_settled and not np.isnan(fall):
            last, before, distance = growth, distance, fall / (energy * (factor - 1))
            growth = distance - before
            doubt = doubt / (energy * (factor - 1)) + np.sqrt(eps) * distance
            # The last comparison that rounding leaves beyond doubt decides.
            if not np.isnan(last) and max(growth, shrinkage * last / 2) > doubt:
                shrinks = growth + doubt / 2 < shrinkage * last
                runaway = move * (not shrinks)
        has_arrived = abs(loss - goal) <= noise and (
            descent.is_settled or abs(goal) <= noise
        )
        # A runaway pays for any pull. Only a minimum that is attained ignores a strong one.
        if has_arrived and energy > noise / np.sqrt(eps):
            shrinks, runaway = True, 0 * x
        converges = reached.is_settled and bool(
            (has_arrived and shrinks) or energy <= error
        )
        # A loss that goes to zero, as x**4 does, never gets down to its rounding error.
        is_zero = descent.is_stuck or abs(goal) <= 100 * descent.model.gain()
        is_zero = abs(goal) <= 1e4 * noise or (is_zero and drop > 10 * abs(loss))
        if max(energy * eps**0.25, abs(loss), abs(goal)) <= eps * height and is_zero:
            (loss, x), converges = lower((loss, x), descent.point[:2]), True
        if converges or not reached.is_settled:
            break
    lengths = np.abs(runaway) / np.minimum(unit, problem.scale(x))
    return Path((loss, x), converges and shrinks, runaway * (lengths > lengths.max() / 10))
