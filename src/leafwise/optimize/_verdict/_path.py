"""The evidence for a minimum that is flat: a path that converges.

Minimize the loss plus a pull toward the start, and weaken the pull step by step (Tikhonov
regularization). If the loss has a minimum, the moves shrink geometrically. If it only tends
to a limit, they don't.
"""

from typing import NamedTuple

import numpy as np

from leafwise.optimize._verdict._newton import Descent, Trial, descend, lower
from leafwise.optimize._verdict._nonsmooth import descend_kinks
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
    on_plateau = np.array([is_level(x + (x - anchor) * axis) for axis in axes]) & (
        moved > 0
    )
    return np.where(on_plateau, moved, np.maximum(moved, problem.scale(anchor) / 10))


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
    (loss, last), energy, moves = anchor, height, []
    converges = is_solved = False
    for _ in range(60):
        energy /= factor
        pull = energy / unit**2 / unit.size
        pulled = problem.but(pull=pull, anchor=anchor[1], tol=0.0)
        x, error, is_solved = _minimize(pulled, x)
        drop = loss - (loss := problem.loss(x))
        if drop > 64 * max(error, noise):
            moves.append((x - last) / unit)
        last = x
        if not is_solved:
            break
        # A loss that goes to zero never gets down to its rounding error.
        vanishes = drop > 10 * abs(loss) and abs(loss) <= eps * height
        converges = vanishes or energy <= max(error, noise)
        if converges and (not vanishes or descent.is_settled or loss <= goal):
            break
    lengths = [np.abs(move).max() for move in moves]
    if len(moves) > 1 and lengths[-1] >= shrinkage * lengths[-2]:
        return Path((loss, x), False, moves[-1] * (np.abs(moves[-1]) > lengths[-1] / 10))
    is_same = abs(loss) <= eps * height and abs(goal) <= eps * height
    end = lower((loss, x), (goal, descent.point.x)) if is_same else (loss, x)
    return Path(end, converges)


def _minimize(pulled: Problem, x: np.ndarray) -> tuple[np.ndarray, float, bool]:
    """Give the minimum near `x`, the error of its loss, and whether it was reached."""
    loss = pulled.loss(x)
    for careful in (False, True):
        descent = descend(pulled, loss, x, careful=careful)
        loss, x = descent.point.loss, descent.point.x
        if descent.is_settled:
            return x, descent.model.noise, True
    if not descent.is_stuck:
        return x, descent.model.noise, False
    if (gain := descent.model.gain()) <= pulled.eps**-0.25 * descent.model.noise:
        return x, gain, True
    (_, x), error = descend_kinks(pulled, descent.point)
    return x, error or descent.model.noise, error is not None
