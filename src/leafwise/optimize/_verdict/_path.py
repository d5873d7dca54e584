"""The evidence for a minimum that is flat: a path that converges.

Minimize the loss plus a pull toward the start, and weaken the pull step by step (Tikhonov
regularization). If the loss has a minimum, the moves shrink geometrically. If it only tends
to a limit, they don't.
"""

from typing import NamedTuple

import numpy as np

from leafwise.optimize._verdict._newton import Descent, Trial, descend, lower
from leafwise.optimize._verdict._nonsmooth import settle
from leafwise.optimize._verdict._problem import Point, Problem


class Path(NamedTuple):
    """Where a path ended, and what it showed."""

    end: Trial
    converges: bool
    runaway: np.ndarray | None = None
    """The last move, if the moves did not shrink, with 0 for the entries that hardly moved."""


def follow(problem: Problem, descent: Descent, anchor: Trial, noise: float) -> Path:
    """Follow the path from an `anchor` whose loss is above that of the descent's end."""
    point = descent.point
    # Each entry is pulled equally hard, whether it has moved far or not.
    unit = _distances(problem, point, anchor[1], noise)
    path = _follow(problem, descent, anchor, anchor[1], unit, anchor[0] - point.loss, noise)
    if path.converges and (gap := path.end[0] - point.loss) > 64 * noise:
        # That was another basin, so begin in this one, with a pull too weak to leave it.
        path = _follow(problem, descent, anchor, point.x, unit, gap, noise)
        if path.end[0] - point.loss > max(64 * noise, problem.eps * gap):
            return Path(path.end, False, path.runaway)
    return path


def _distances(
    problem: Problem, point: Point, anchor: np.ndarray, noise: float
) -> np.ndarray:
    """Give how far each entry had to move from the `anchor`. A solver may have leapt further."""

    def is_level(x: np.ndarray) -> bool:
        return problem.trial(x)[0] <= point.loss + 16 * noise

    x, axes = point.x, np.eye(anchor.size, dtype=bool)
    for entries in (point.movable, *axes[point.movable]):
        way = np.where(entries, x - anchor, 0)
        # Bisect for the number of times that the distance can be halved.
        level, risen, count = 0, 1024, 1
        while risen - level > 1 and way.any():
            there = np.where(entries, anchor + way * 0.5**count, x)
            level, risen = (count, risen) if is_level(there) else (level, count)
            count = (level + risen) // 2
        x = np.where(entries, anchor + way * 0.5**level, x)
    # An entry that ends near its anchor must still be free to move on the way. One that has
    # reached a plateau keeps its distance, however short that is beside its size.
    moved = np.abs(x - anchor)
    on_plateau = np.array([is_level(x + (x - anchor) * axis) for axis in axes])
    least = np.where(on_plateau & (moved > 0), np.sqrt(problem.eps), 0.1)
    return np.maximum(moved, least * problem.scale(anchor))


def _follow(
    problem: Problem,
    descent: Descent,
    anchor: Trial,
    x: np.ndarray,
    unit: np.ndarray,
    height: float,
    noise: float,
) -> Path:
    """Weaken a pull that is at first nearly worth `height`, until it is lost in rounding."""
    eps, goal = problem.eps, descent.point.loss
    # Where rounding leaves little range, smaller steps still give enough moves to compare.
    factor = min(100.0, (height / noise) ** (1 / 6))
    shrinkage = 0.75 ** np.log10(np.sqrt(factor))
    (loss, last), energy, moves, resolved = anchor, height, [], 0
    # A loss that goes to zero, as x**4 does, never gets down to its rounding error.
    is_zero = abs(goal) <= max(1e4 * noise, 100 * descent.model.gain()) or descent.is_stuck
    converges = False
    for _ in range(60):
        energy /= factor
        pulled = problem.but(pull=energy / unit**2 / unit.size, anchor=anchor[1], tol=0.0)
        reached = descend(pulled, pulled.loss(x), x, careful=False)
        if not reached.is_settled:
            point = reached.point
            reached = settle(pulled, descend(pulled, point.loss, point.x, careful=True))
        x, error = reached.point.x, max(reached.model.noise, noise)
        drop = loss - (loss := problem.loss(x))
        moves.append((x - last) / unit * (drop > 2 * error))
        last = x
        # A runaway's drops shrink no faster than the pull, so its next one would show too.
        if drop > 64 * error:
            resolved = len(moves) + (drop > 64 * factor * error)
        if not reached.is_settled:
            break
        vanishes = is_zero and drop > 10 * abs(loss) and abs(loss) <= eps * height
        converges = vanishes or energy <= error
        if converges and (not vanishes or descent.is_settled or loss <= goal):
            break
    # Rounding cuts the last moves short, so compare from the last one that it did not.
    lengths = np.abs(moves).max(axis=1)
    resolved = min(resolved, len(moves))
    for before in range(max(resolved - 2, 0), min(resolved, len(moves) - 1)):
        longest = before + 1 + np.argmax(lengths[before + 1 :])
        if lengths[longest] > shrinkage * lengths[before]:
            move = moves[longest]
            return Path((loss, x), False, move * (np.abs(move) > lengths[longest] / 10))
    if is_zero and max(abs(loss), abs(goal)) <= eps * height:
        return Path(lower((loss, x), (goal, descent.point.x)), converges)
    return Path((loss, x), converges)
