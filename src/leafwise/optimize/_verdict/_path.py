"""The evidence for a minimum that is flat: a path that converges.

Minimize the loss plus a pull toward the start, and weaken the pull step by step (Tikhonov
regularization). If the loss has a minimum, the moves shrink geometrically. If it only tends
to a limit, they don't.
"""

from typing import NamedTuple

import numpy as np

from leafwise.optimize._verdict._newton import Descent, descend
from leafwise.optimize._verdict._nonsmooth import settle
from leafwise.optimize._verdict._problem import Point, Problem, Trial, lower


class Path(NamedTuple):
    """Where a path ended, and what it showed."""

    end: Trial
    converges: bool
    runaway: np.ndarray
    """The last move if the moves did not shrink, with 0 for the entries that hardly moved."""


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
            return problem.but(start=start, first_loss=loss, tol=0.0)
        loss, start = problem.trial(point.x + share * aside)
    return None


def follow(problem: Problem, descent: Descent) -> Path:
    """Follow the path from the start toward the end of the descent."""
    point, noise = descent.point, problem.noise
    # Each entry is pulled equally hard, whether it has moved far or not.
    unit = _distances(problem, point)
    path = _follow(problem, descent, problem.start, unit, problem.first_loss - point.loss)
    if path.converges and (gap := path.end[0] - point.loss) > 64 * noise:
        # That was another basin, so begin in this one, with a pull too weak to leave it.
        path = _follow(problem, descent, point.x, unit, gap)
        if path.end[0] - point.loss > max(64 * noise, problem.eps * gap):
            return path._replace(converges=False)
    return path


def _is_level(problem: Problem, point: Point, x: np.ndarray) -> bool:
    return problem.trial(x)[0] <= point.loss + 16 * problem.noise


def _distances(problem: Problem, point: Point) -> np.ndarray:
    """Give how far each entry had to move from the start. A solver may have leapt further."""
    x, start, axes = point.x, problem.start, np.eye(point.x.size, dtype=bool)
    for entries in (point.movable, *axes[point.movable]):
        # Bisect for the number of times that the distance can be halved.
        way, level, risen, count = x - start, 0, 1024, 1
        while risen - level > 1 and way[entries].any():
            if _is_level(
                problem, point, there := np.where(entries, start + way / 2.0**count, x)
            ):
                level, x = count, there
            else:
                risen = count
            count = (level + risen) // 2
    # An entry that ends near its start must still be free to move on the way. One that has
    # reached a plateau keeps its distance, however short that is beside its size.
    on_plateau = [_is_level(problem, point, x + (x - start) * axis) for axis in axes]
    least = np.where(on_plateau & (x != start), np.sqrt(problem.eps), 0.1)
    return np.maximum(np.abs(x - start), least * problem.scale(start))


def _minimum(problem: Problem, loss: float, x: np.ndarray) -> Descent:
    reached = descend(problem, loss, x, careful=False)
    if reached.is_settled:
        return reached
    return settle(problem, descend(problem, *reached.point[:2], careful=True))


def _follow(
    problem: Problem, descent: Descent, x: np.ndarray, unit: np.ndarray, height: float
) -> Path:
    """Weaken a pull that is at first nearly worth `height`, until it is lost in rounding."""
    eps, noise, goal = problem.eps, problem.noise, descent.point.loss
    # Where rounding leaves little range, smaller steps still give enough moves to compare.
    factor = min(100.0, (height / noise) ** (1 / 6))
    shrinkage = 0.75 ** np.log10(np.sqrt(factor))
    loss, last, energy, resolved = problem.first_loss, problem.start, height, 0
    # A loss that goes to zero, as x**4 does, never gets down to its rounding error.
    is_zero = abs(goal) <= max(1e4 * noise, 100 * descent.model.gain()) or descent.is_stuck
    moves, lengths, converges = [], [], False
    for _ in range(60):
        energy /= factor
        pulled = problem.but(pull=energy / unit**2 / unit.size, noise=0.0)
        begin = pulled.loss(x), x
        if len(moves) > 1 and lengths[-1] > shrinkage * lengths[-2]:
            # Begin one move ahead. If Newton's method then stalls, as it may far out in a
            # narrow valley, that does not look like convergence.
            reached = _minimum(pulled, *pulled.trial(x + moves[-1] * unit))
            if not (
                reached.is_settled and reached.point.loss <= begin[0] + reached.model.noise
            ):
                reached = _minimum(pulled, *begin)
        else:
            reached = _minimum(pulled, *begin)
        x, error = reached.point.x, max(reached.model.noise, noise)
        drop = loss - (loss := problem.loss(x))
        moves.append((x - last) / unit * (drop > 2 * error))
        lengths.append(np.abs(moves[-1]).max())
        last = x
        # A runaway's drops shrink no faster than the pull, so its next one would show too.
        if drop > 64 * error:
            resolved = len(moves) + (drop > 64 * factor * error)
        vanishes = is_zero and drop > 10 * abs(loss) and abs(loss) <= eps * height
        converges = reached.is_settled and (vanishes or energy <= error)
        if (
            not reached.is_settled
            or converges
            and (not vanishes or descent.is_settled or loss <= goal)
        ):
            break
    # Rounding cuts the last moves short, so compare from the last one that it did not.
    resolved = min(resolved, len(moves))
    for before in range(max(resolved - 2, 0), min(resolved, len(moves) - 1)):
        longest = before + 1 + np.argmax(lengths[before + 1 :])
        if lengths[longest] > shrinkage * lengths[before]:
            move = moves[longest]
            return Path((loss, x), False, move * (np.abs(move) > lengths[longest] / 10))
    if is_zero and max(abs(loss), abs(goal)) <= eps * height:
        loss, x = lower((loss, x), descent.point[:2])
    return Path((loss, x), converges, 0 * x)
