"""Descent where slopes jump, as that of `abs` does.

BFGS with a weak Wolfe line search converges at kinks too (Lewis and Overton, 2013). The point
is stationary if some mean of the gradients around it is zero.
"""

import collections
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize

from leafwise.optimize._verdict._limits import inverse
from leafwise.optimize._verdict._model import rounding
from leafwise.optimize._verdict._newton import Descent
from leafwise.optimize._verdict._problem import Point, Problem, Trial

Sample = tuple[np.ndarray, float, np.ndarray]
"""A point in units of the scale, its loss and its gradient."""
_loss = operator.itemgetter(1)


def settle(problem: Problem, descent: Descent) -> Descent:
    """Go on where Newton's method is stuck. The noise of the result is the error of its loss."""
    point, model = descent.point, descent.model
    if not descent.is_stuck:
        return descent
    extent = max(abs(point.loss), abs(problem.first_loss - point.loss))
    error: Any = max(model.gain(), model.noise)
    # A gain near the noise is rounding, unless a steep slope has made both exceed the loss.
    if not error < min(problem.eps**-0.25 * max(model.noise, problem.noise), extent):
        found, error = _descend(problem, point, extent)
        point = problem.point(*found)
    noise = rounding(point.x, point.scale, point.loss, point.slope, 0, problem.eps)
    model = model._replace(noise=max(noise, error or 0))
    return Descent(point, model, error is not None, error is None)


def _descend(problem: Problem, point: Point, extent: float) -> tuple[Trial, Any]:
    """Give the lowest point found and, if it is stationary, the error of its loss."""
    size, eps, evaluate = point.x.size, problem.eps, _penalized(problem, point)
    samples: collections.deque[Sample] = collections.deque(maxlen=10 * size + 100)

    def sample(z: np.ndarray) -> Sample:
        samples.append(evaluate(z))
        return samples[-1]

    # BFGS can't start on a kink.
    offset = eps**0.25 * np.random.default_rng(0).uniform(-1, 1, size)
    offset *= problem.low < problem.high
    here = min((sample(point.x / point.scale + s * offset) for s in (1, -1)), key=_loss)
    metric, mark = np.eye(size) * 100 * eps**0.25 / np.abs(here[2]).sum(), np.inf
    for number in range(100 * size + 200):
        if not (there := _line_search(sample, here, -metric @ here[2])):
            break
        step, change = there[0] - here[0], there[2] - here[2]
        image, bend, here = metric @ change, step @ change, there
        metric += np.outer(step, step * (1 + change @ image / bend) - image) / bend
        metric -= np.outer(image, step) / bend
        if number % (size + 10) == 0:
            if mark - here[1] <= eps**0.75 * np.abs(here[2]).sum():
                break
            mark = here[1]
    best = problem.trial(min(samples, key=_loss)[0] * point.scale)
    best = best if problem.gains(best, point) else point[:2]
    # Near a pole the slopes cancel too, but they are out of all proportion to the loss.
    steepness = np.abs(here[2]) @ np.abs(here[0]) + min(np.abs(here[2]).sum(), abs(best[0]))
    noise = problem.noise + eps * abs(best[0])
    error = np.sqrt(eps) * min(steepness, extent) + 16 * noise
    # A gradient counts if its tangent plane passes through the point, within the error.
    places, losses, slopes = map(np.array, zip(*samples, strict=True))
    near = slopes[np.abs(here[1] - losses - np.vecdot(slopes, here[0] - places)) <= error]
    if not (near.size and abs(best[0] - here[1]) <= error):
        return best, None
    sizes = np.maximum(np.abs(near).max(axis=0), 100 * error * eps**-0.25)
    return best, error if _shortest_mean(near * inverse(sizes)) <= eps**0.25 else None


def _penalized(problem: Problem, point: Point) -> Callable[[np.ndarray], Sample]:
    """Turn the limits into more kinks, by an exact penalty (Han and Mangasarian, 1979)."""
    scale, constraints = point.scale, problem.constraints
    steepness = np.abs(point.gradient * scale).sum()
    if constraints:
        weights = inverse(np.linalg.norm(constraints.normals(point.x) * scale, axis=1))
        weights = 10 * np.maximum(steepness * weights, np.abs(point.multipliers))

    def evaluate(z: np.ndarray) -> Sample:
        x = problem.clip(z * scale)
        outside = (z * scale - x) / scale * (problem.low < problem.high)
        loss, gradient = problem.loss(x), problem.gradient(x)
        if constraints:
            gaps = constraints.gaps(x)
            signs = weights * np.sign(gaps) * (constraints.is_equality | (gaps < 0))
            loss, gradient = loss + signs @ gaps, gradient + signs @ constraints.normals(x)
        gradient = np.where(problem.low < problem.high, gradient * scale, 0)
        gradient = np.where(outside, steepness * np.sign(outside), gradient)
        loss += steepness * np.abs(outside).sum()
        return z, (loss if np.isfinite(loss + gradient.sum()) else np.inf), gradient

    return evaluate


def _line_search(sample: Callable[..., Sample], here: Sample, way: Any) -> Sample | None:
    """Find a lower point at which the slope has lessened, by doubling and bisection."""
    slope, short, long, length = here[2] @ way, 0.0, np.inf, 1.0
    for _ in range(40 if slope < 0 else 0):
        there = sample(here[0] + length * way)
        if not there[1] < here[1] + 1e-4 * length * slope:
            long = length
        elif there[2] @ way < slope / 2:
            short = length
        else:
            return there
        length = min(2 * length, (short + long) / 2)
    return None


def _shortest_mean(vectors: np.ndarray) -> float:
    """Give the distance of their convex hull from zero, by non-negative least squares."""
    matrix = np.vstack([vectors.T, np.ones(len(vectors))])
    target = np.eye(len(matrix))[-1]
    weights = scipy.optimize.nnls(matrix, target, maxiter=100 * len(vectors))[0]
    return float(np.abs(weights @ vectors).max() / weights.sum())
