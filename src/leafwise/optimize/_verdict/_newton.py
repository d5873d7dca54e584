"""Newton's method, which takes a point as far down as its quadratic model leads."""

from typing import Any, NamedTuple

import numpy as np

from leafwise.optimize._verdict._model import Model, dense_model
from leafwise.optimize._verdict._problem import Point, Problem, Trial
from leafwise.optimize._verdict._subspace import subspace_model


class Descent(NamedTuple):
    """Where Newton's method ended, and why. If neither flag is set, the loss still falls."""

    point: Point
    model: Model
    is_settled: bool = False
    """Whether nothing is left to gain."""
    is_stuck: bool = False
    """Whether no step gains what the model promises."""


def descend(problem: Problem, loss: float, x: np.ndarray, *, careful: bool) -> Descent:
    """Take Newton's steps from `x` until they gain nothing."""
    model: Any = None
    face, gain, radius = b"", np.inf, 1.0
    halvings = misses = 0
    for left in range(3 if problem.is_large else 30, -1, -1):
        point = problem.point(loss, x)
        last_face, face = face, point.movable.tobytes() + bytes(point.binding)
        if problem.is_large:
            model = subspace_model(problem, point)
        elif model and face == last_face and _serves(problem, point, model, gain):
            model = model.at(point.slope)
        else:
            model = dense_model(problem, point, careful)
        gain, step = model.gain(), np.abs(model.step(model.newton()))
        # A loss that goes to zero, as x**4 does, never gets down to its rounding error.
        vanishes = halvings >= 8 and problem.pull is None
        vanishes = vanishes and bool(np.all(step <= np.sqrt(problem.eps) * point.scale))
        if gain <= model.noise < np.inf or vanishes:
            return Descent(point, model, is_settled=True)
        if misses == 4 or not left or not np.abs(x / problem.unit).max() < 1e60:
            break
        (loss, x), radius = _search(problem, point, model, min(1.0, 8 * radius))
        if not loss < point.loss:
            return Descent(point, model, is_stuck=True)
        # At a kink, steps go on gaining a little, but never what the model promises.
        misses = misses + 1 if radius < problem.eps**0.25 else 0
        halvings = halvings + 1 if abs(loss) < abs(point.loss) / 2 else 0
    return Descent(point, model, is_stuck=not halvings and not problem.is_large)


def _serves(problem: Problem, point: Point, model: Model, last_gain: float) -> bool:
    """Tell whether the last Hessian still converges quickly (the chord method)."""
    model, eps = model.at(point.slope), problem.eps
    gain, step = model.gain(), np.abs(model.step(model.newton()))
    # The old noise is too high for a loss that has since fallen by many orders. That no
    # longer matters once the step changes only the last digits.
    is_current = gain > model.noise or model.noise < eps**0.75 * abs(point.loss)
    is_current = is_current or np.all(step <= eps**0.75 * np.abs(point.x))
    return bool(gain < last_gain / 1000 and is_current)


def _search(
    problem: Problem, point: Point, model: Model, radius: float
) -> tuple[Trial, float]:
    """Shrink the trust region until a step gains a fair share of what it promises."""
    for _ in range(40):
        z = model.newton(radius)
        gains = model.gains(z)
        # In a flat direction, the slope is rounding and would only make the point drift.
        z = np.where(gains > model.noise / (2 * z.size), z, 0)
        if not (promised := gains.sum()) > model.noise:
            break
        step, enough = model.step(z), point.loss - max(promised / 100, model.noise / 2)
        best = problem.trial(point.x + step, point.binding)
        if enough <= best[0] < np.inf:
            best = _corrected(problem, point, model, z, best)
        if best[0] < enough:
            # A quartic or an exponential falls further than its model says.
            if point.loss - best[0] > promised * (1.1 if np.abs(z).max() < 1 else 0.9):
                best = extend(problem, point, step, best)
            is_as_promised = abs((point.loss - best[0]) / promised - 1) < 0.1
            if is_as_promised or problem.gains(best, point):
                return best, radius
        radius = np.abs(z).max() / 4
    return point[:2], radius


def _corrected(problem: Problem, point: Point, model: Model, z: Any, trial: Trial) -> Trial:
    """Step back down to the floor of a valley that bends (a second-order correction)."""
    stiff = model.curvatures > 16 * (np.abs(model.curvatures) @ z**2) / (z @ z)
    for _ in range(3 if stiff.any() else 0):
        back = model.at(problem.slope(trial[1], point)).newton() * stiff
        other = problem.trial(trial[1] + model.step(np.nan_to_num(back)), point.binding)
        if not other[0] - point.loss < (trial[0] - point.loss) / 2:
            break
        trial = other
        if trial[0] < point.loss:
            break
    return trial


def extend(problem: Problem, point: Point, step: np.ndarray, best: Trial) -> Trial:
    """Double a `step` that led to `best`, for as long as the loss falls."""
    for power in range(1, 12):
        other = problem.trial(point.x + 2**power * step, point.binding)
        if not other[0] < best[0]:
            break
        best = other
    return best


def polish(problem: Problem, point: Point, model: Model) -> np.ndarray:
    """Take the last steps to a confirmed minimum. Slopes still guide where the loss is level."""
    x, last = point.x, np.inf
    for _ in range(1 if problem.is_large else 12):
        step = model.step(model.newton())
        length = np.abs(step / point.scale).max()
        if not 0 < length < last / 2:
            break
        loss, there = problem.trial(x + step, point.binding)
        if not loss <= point.loss + model.noise:
            break
        x, last = there, length
        if length <= np.sqrt(problem.eps):
            break
        model = model.at(problem.slope(x, point))
    return x
