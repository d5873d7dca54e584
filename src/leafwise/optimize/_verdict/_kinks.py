"""Judge a point at which the slope jumps, as that of `abs` does.

Such a point is a minimum if some mean of the gradients around it is zero. Each gradient
that is sampled either cancels the mean so far, or shows a way down along the kink.
"""

import numpy as np
import scipy.optimize

from leafwise.optimize._verdict._quadratic import Quadratic
from leafwise.optimize._verdict._search import Search, Trial

_MAX_GRADIENTS = 150


class Kinks:
    """Samples gradients within a radius, which shrinks from one point to the next."""

    def __init__(self, eps: float) -> None:
        self._radius, self._least = 1e-2, eps**0.62
        self._tolerance = min(eps**0.4, 1e-4)

    def descend(self, search: Search) -> Trial | None:
        """Give the best point found, or `None` if the point is a minimum."""
        point, landscape = search.point, search.landscape
        model = landscape.model(point, relative=True) if landscape.is_dense else None
        steepness = np.abs(point.gradient * point.scale) @ point.movable
        if not steepness:
            return None
        allowed = self._tolerance * min(abs(point.loss), steepness)
        last = max(
            allowed / steepness, self._least * np.abs(point.x / point.scale).max(), 1e-60
        )
        while True:
            radius = max(self._radius, last)
            step = _way_down(search, model, radius, allowed + 1e-2 * radius * steepness)
            best = search.here if step is None else search.along(step)
            if search.gain(best) > allowed or (radius == last and step is not None):
                return best
            if radius == last:
                return None
            self._radius = radius / (10 if radius > 1e-10 else 1000)


def _way_down(
    search: Search, model: Quadratic | None, radius: float, allowed: float
) -> np.ndarray | None:
    """Give a step that still leads down at `radius`, or `None` if no step gains `allowed`."""
    point, landscape = search.point, search.landscape
    # In these coordinates, the step that a gradient asks for is its negative.
    if model is None:
        units = point.scale * point.movable
        units = units / np.sqrt(np.linalg.norm(point.gradient * units))
        basis, bending = None, np.zeros(())
    else:
        stiffness = model.stiffness(np.linalg.norm(model.slopes))
        basis, bending = model.directions / np.sqrt(stiffness), model.curvatures / stiffness

    def whitened(gradient: np.ndarray) -> np.ndarray:
        return gradient * units if basis is None else gradient @ basis

    gradients = [whitened(point.gradient)]
    rounding = landscape.eps**1.5 * (gradients[0] @ gradients[0])
    for _ in range(_MAX_GRADIENTS // 5 if model is None else _MAX_GRADIENTS):
        mean = _shortest_mean(np.array(gradients))
        step = -mean * units if basis is None else basis @ -mean
        share = radius / np.abs(step / point.scale).max(initial=1e-300)
        if mean @ mean <= allowed * radius + rounding or share >= 1:
            return None
        there = np.clip(point.x + share * step, landscape.low, landscape.high)
        # What the smooth part explains of the change is taken out.
        other = whitened(landscape.gradient(there)) + bending * share * mean
        if not other @ mean < 0.5 * (mean @ mean):
            break
        gradients.append(other)
    return step


def _shortest_mean(vectors: np.ndarray) -> np.ndarray:
    reduced = np.linalg.qr(vectors.T, mode="r")
    matrix = np.vstack(
        [reduced / np.abs(reduced).max(initial=1e-300), np.ones(len(vectors))]
    )
    weights = scipy.optimize.nnls(
        matrix, np.eye(len(matrix))[-1], maxiter=50 * len(vectors)
    )[0]
    return weights @ vectors / weights.sum()
