"""The units in which the solver sees the parameters, so that the user's don't matter."""

from collections.abc import Iterable

import numpy as np

from leafwise.optimize._verdict._landscape import Landscape, Point
from leafwise.optimize._verdict._quadratic import inverse
from leafwise.optimize._verdict._squares import Squares

_POPULATION = 32


def sizes(x: np.ndarray, spans: Iterable[slice]) -> np.ndarray:
    """Give each entry's size, or 0. Like entries of a large leaf, such as weights, share one."""
    unit = np.abs(x)
    for span in spans:
        if (
            span.stop - span.start >= _POPULATION
            and (part := unit[span][unit[span] > 0]).size
        ):
            sample = part[:: 1 + part.size // 1000]
            small, large = np.quantile(sample, [0.1, 0.9])
            if large < 300 * small and part.max() < 100 * large:
                unit[span] = np.mean(part)
    return unit


def start_units(landscape: Landscape, x: np.ndarray) -> np.ndarray:
    """Give each entry's size. For a zero, that is the step that changes the loss notably."""
    unit = sizes(x, landscape.objective.call.embedding.spans.values())
    if (known := unit > 0).all():
        return unit
    width = landscape.high - landscape.low
    guess = np.where(np.isfinite(width) & (width > 0), np.minimum(width, 1.0), 1.0)
    point = landscape.point(x, np.where(known, unit, guess))
    if isinstance(landscape, Squares):
        found = np.sqrt(2 * point.loss * inverse(point.curvature))
    elif landscape.is_dense:
        found = _from_curvature(landscape, point, known)
    else:
        found = np.full(x.size, np.median(unit[known]) if known.any() else 0.0)
    found = np.where(np.isfinite(found) & (found > 0), np.minimum(found, width), 0)
    found = _checked(landscape, point, np.where(found > 0, found, guess), known, guess)
    return np.where(known, unit, _balanced(landscape, x, np.where(known, unit, found)))


def _balanced(landscape: Landscape, x: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """Without a Hessian, the verdict's steps can't make up for the solver's bad units."""
    return unit if landscape.is_dense else landscape.balanced(x, unit)


def _from_curvature(landscape: Landscape, point: Point, known: np.ndarray) -> np.ndarray:
    if not np.isfinite(point.gradient).all():
        return np.zeros(known.size)
    bend = np.abs(
        np.diag(landscape.weighted_hessian(point, landscape.objective, np.ones(())))
    )
    slope = np.abs(point.gradient)
    size = np.where(known, slope * point.scale, slope**2 * inverse(bend)).max() or abs(
        point.loss
    )
    return np.where(bend > 0, np.sqrt(size * inverse(bend)), size * inverse(slope))


def _checked(
    landscape: Landscape,
    point: Point,
    unit: np.ndarray,
    known: np.ndarray,
    guess: np.ndarray,
) -> np.ndarray:
    """Drop a vast unit that comes from a slope which only happens to be near zero here."""
    for entry in np.flatnonzero(~known & (unit > 1e3 * guess))[:20]:
        step = np.eye(1, unit.size, entry)[0] * unit[entry]
        before = point.gradient[entry]
        after = landscape.gradient(
            np.clip(point.x + 1e-2 * step, landscape.low, landscape.high)
        )[entry]
        size = abs(point.loss) + np.abs(point.gradient * unit).max()
        if not abs(after - before) * unit[entry] <= size:
            unit[entry] = guess[entry]
    return unit


def restart_units(landscape: Landscape, x: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Give the units for a restart from `x`. An entry that is zero keeps its `first`."""
    unit = sizes(x, landscape.objective.call.embedding.spans.values())
    return _balanced(landscape, x, np.where(unit > 0, unit, first))
