"""Judge a point at which a slope jumps, as that of `abs` does.

Such a point is a minimum if some mean of the gradients around it is zero, or is balanced by
the normals of the constraints. Each sample either cancels more of the mean, or shows a way down.
"""

import numpy as np
import scipy.optimize

from leafwise.optimize._verdict._search import Search, Trial, lowest

_MAX_SAMPLES = 150


class Kinks:
    """Samples slopes within a relative radius, which shrinks from one point to the next."""

    def __init__(self, eps: float) -> None:
        self._radius, self._least = 1e-2, eps**0.62
        self._tolerance = min(eps**0.4, 1e-4)

    def descend(self, search: Search) -> Trial | None:
        """Give the best point found, or `None` if the point is a minimum."""
        point = search.point
        steepness = np.abs(point.gradient * point.scale) @ point.movable
        if not steepness:
            return None
        samples, size = _Samples(search), np.abs(point.x / point.scale).max()
        allowed = self._tolerance * min(abs(point.loss), steepness)
        last = max(allowed / steepness, self._least * size, 1e-60)
        while True:
            radius = max(self._radius, last)
            step = samples.way_down(radius, allowed + 1e-2 * radius * steepness)
            best = search.here
            if step is not None:
                near = step * radius / np.abs(step / point.scale).max()
                best = lowest([search.along(step), search.along(near)])
            if search.gain(best) > allowed:
                return best
            if radius == last:
                break
            self._radius = radius / (10 if radius > 1e-10 else 100)
        if step is not None and not search.gain(best) and (radius := 1e-4 * size) > last:
            # With no step left to take, slopes that cancel a little further out will do.
            step = samples.way_down(radius, allowed + 1e-2 * radius * steepness)
        return None if step is None else best


class _Samples:
    """Slopes around a point, in coordinates where each asks for its own negative as a step."""

    def __init__(self, search: Search) -> None:
        self._point, self._landscape = point, landscape = search.point, search.landscape
        self._basis, self._bending = None, np.zeros(())
        self._units = point.scale * point.movable
        self._units /= np.sqrt(np.linalg.norm(point.gradient * self._units))
        if landscape.is_dense:
            model = landscape.model(point, relative=True)
            stiffness = model.stiffness(np.linalg.norm(model.slopes))
            self._basis = model.directions / np.sqrt(stiffness)
            self._bending = model.curvatures / stiffness

    def _whitened(self, slopes: np.ndarray) -> np.ndarray:
        return slopes * self._units if self._basis is None else slopes @ self._basis

    def way_down(self, radius: float, allowed: float) -> np.ndarray | None:
        """Give a step that still leads down at `radius`, or `None` if none gains `allowed`."""
        point, landscape = self._point, self._landscape
        gradients = [self._whitened(point.gradient)]
        walls: list[np.ndarray] = []
        least = allowed * radius + landscape.eps**1.5 * (gradients[0] @ gradients[0])
        for _ in range(_MAX_SAMPLES if landscape.is_dense else _MAX_SAMPLES // 5):
            mean = _shortest_mean(gradients, walls)
            step = -mean * self._units if self._basis is None else self._basis @ -mean
            share = radius / np.abs(step / point.scale).max(initial=1e-300)
            if mean @ mean <= least or share >= 1:
                return None
            there = np.clip(point.x + share * step, landscape.low, landscape.high)
            slope = landscape.gradient(there)
            if self._jumps(there, slope):
                break
            # What the smooth part explains of the change is taken out.
            other = self._whitened(slope) + self._bending * share * mean
            in_the_way = self._walls(there)
            if not (in_the_way or other @ mean < 0.5 * (mean @ mean)):
                break
            gradients.append(other)
            walls += in_the_way
        return step

    def _jumps(self, there: np.ndarray, slope: np.ndarray) -> bool:
        """Tell whether the loss is far higher `there` than slopes explain, as behind a penalty."""
        point = self._point
        explained = (np.abs(point.gradient) + np.abs(slope)) @ np.abs(there - point.x)
        return not self._landscape.loss(there) - point.loss <= 100 * (
            explained + point.noise
        )

    def _walls(self, there: np.ndarray) -> list[np.ndarray]:
        """Give the outward normals, at `there`, of kinked constraints that block the step."""
        point, constraints = self._point, self._landscape.constraints
        if constraints is None or not any(
            o.survey.kinked for o in self._landscape.objectives[1:]
        ):
            return []
        normals = constraints.normals(there)[point.binding]
        normals = np.concatenate(
            [normals, -normals[constraints.is_equality[point.binding]]]
        )
        step = (there - point.x) / point.scale
        slants = (
            normals * point.scale @ step / np.linalg.norm(normals * point.scale, axis=1)
        )
        return list(self._whitened(-normals[slants < -1e-2 * np.linalg.norm(step)]))


def _shortest_mean(vectors: list[np.ndarray], rays: list[np.ndarray]) -> np.ndarray:
    """Give the shortest sum of a weighted mean of `vectors` and positive multiples of `rays`."""
    size = np.abs(vectors).max(initial=1e-300)
    columns = np.array([*vectors, *(ray * size / np.abs(ray).max() for ray in rays)])
    counted = np.arange(len(columns)) < len(vectors)
    matrix = np.vstack([np.linalg.qr(columns.T, mode="r") / size, counted])
    weights = scipy.optimize.nnls(
        matrix, np.eye(len(matrix))[-1], maxiter=50 * len(columns)
    )[0]
    return weights @ columns / (weights @ counted)
