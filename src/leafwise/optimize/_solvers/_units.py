"""The units in which a solver sees the parameters, so that the user's don't matter."""

from typing import Any

import numpy as np
import scipy.sparse.linalg

from leafwise.optimize._coordinates import MAX_DENSE
from leafwise.optimize._objective import Objective, Squares

# A leaf with this many entries of like size, such as weights, is a sample of one size.
_POPULATION = 32


def sizes(objective: Objective, x: np.ndarray) -> np.ndarray:
    """Give each entry's size, or 0. Like entries of a large leaf share one."""
    unit = np.abs(x)
    for span in objective.function.coordinates.free.spans.values():
        if unit[span].size >= _POPULATION and (part := unit[span][unit[span] > 0]).size:
            small, large = np.quantile(part[:: 1 + part.size // 1000], [0.1, 0.9])
            if large < 300 * small and part.max() < 100 * large:
                unit[span] = np.mean(part)
    return unit


def units_at(objective: Objective, x: np.ndarray, known: Any = None) -> np.ndarray:
    """Give each entry's size. A zero takes a `known` one, or a step that changes the loss."""
    unit = sizes(objective, x)
    is_large = x.size > MAX_DENSE and not isinstance(objective, Squares)
    if not unit.all():
        if known is None and is_large:  # One gradient for each zero would cost too much.
            known = np.median(unit[unit > 0]) if unit.any() else 1.0
        known = _of_zeros(objective, x, unit) if known is None else known
        unit = np.where(unit, unit, known)
    return _balanced(objective, x, unit) if is_large and not objective.constraints else unit


def _of_zeros(objective: Objective, x: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """Give each zero the step along which the loss bends as much as it changes otherwise."""
    zeros, width = np.flatnonzero(unit == 0), objective.high - objective.low
    guess = np.where(unit, unit, np.where(width > 0, np.minimum(width, 1.0), 1.0))
    gradient, loss = objective.gradient(x), abs(objective.value(x))

    def bend(entry: np.intp, step: float) -> float:
        """Give the second derivative, by a difference of gradients within the bounds."""
        other, low, high = x.copy(), objective.low[entry], objective.high[entry]
        other[entry] = step if high >= step else max(-step, low)
        return abs((objective.gradient(other)[entry] - gradient[entry]) / other[entry])

    if isinstance(objective, Squares):  # The Gauss-Newton Hessian has this diagonal.
        norm = scipy.sparse.linalg.norm if objective.is_sparse else np.linalg.norm
        found = np.sqrt(2 * loss) / norm(objective.linearized(x)[2], axis=0)
    else:
        bends, slopes = np.zeros(x.size), np.abs(gradient)
        bends[zeros] = [bend(entry, objective.eps**0.5 * guess[entry]) for entry in zeros]
        # A Newton step along an entry lowers the loss by about slope**2 / bend.
        changes = np.where(bends > 0, slopes**2 / bends, slopes * unit)
        size = np.fmax.reduce(changes) or loss
        found = np.where(bends > 0, np.sqrt(size / bends), size / slopes)
    is_found = np.isfinite(found) & (found * width > 0) & (unit == 0)
    found = np.where(is_found, np.minimum(found, width), guess)
    # A vast unit may come from a slope that only happens to be near zero here.
    size = loss + np.abs(gradient * found).max()
    for entry in np.flatnonzero(found > 1e3 * guess)[:20]:
        if not bend(entry, 1e-2 * found[entry]) * found[entry] ** 2 <= 1e2 * size:
            found[entry] = guess[entry]
    return found


def _balanced(objective: Objective, x: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Give units in which the Hessian's rows are of like size, if the `given` are far off.

    Products with random signs measure all rows at once (Bradley and Murray, 2011).
    """
    signs = np.random.default_rng(0).integers(2, size=(6, x.size), dtype=np.int8) * 2 - 1
    here, step, units = objective.gradient(x), np.sqrt(objective.eps), given
    for number in range(8):
        points = np.clip(x + step * units * signs, objective.low, objective.high)
        rows = sum(np.abs(objective.gradient(each) - here) for each in points) * units
        if not (bends := (rows > 0) & np.isfinite(rows)).any():
            return given
        # A row of zeros may only have been lost to rounding.
        excess = np.where(np.isfinite(rows), rows / np.median(rows[bends]), 1)
        if not number and np.all((excess > 0.02) & (excess < 50)):
            return given
        units = units / np.sqrt(np.maximum(excess, 1e-8))
    return np.where(bends, units, given)
