"""The bounds of a fit, as two vectors."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.optimize

from leafwise._core.fields import checked_bounds
from leafwise._core.leaves import is_numeric, path_text
from leafwise._core.support import warn
from leafwise._core.traversal import Steps, steps_of
from leafwise._select import covering, prefix_places
from leafwise._vectors import Plan
from leafwise.optimize._coordinates._embedding import Embedding

_AS_SCIPY = "For SciPy's lows and highs, write bounds=scipy.optimize.Bounds(lows, highs)."


def bounds_of(
    params: Any, bounds: Any, plan: Plan, embedding: Embedding, *, by_vector: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Give the lows and highs from `bounds=`, or else from the fields."""
    size = embedding.offsets[-1]
    if isinstance(bounds, scipy.optimize.Bounds):
        if not by_vector:
            return np.full(size, -np.inf), np.full(size, np.inf)
        low, high = checked_bounds((bounds.lb, bounds.ub), "bounds=")
        if not {low.size, high.size} <= {1, size}:
            raise ValueError(f"Bounds must have {size} entries, one per parameter.")
        return low + np.zeros(size), high + np.zeros(size)
    if bounds is None and not any(
        plan.settings[index].bounds for index in embedding.indices
    ):
        return np.full(size, -np.inf), np.full(size, np.inf)
    given: dict[Steps, Any] = {}
    try:
        places = prefix_places(params, bounds, _is_pair, "(low, high) pairs", partial=True)
        for place, pair in places:
            where = f"bounds= at {path_text(place.path)}"
            given[steps_of(place.path)] = checked_bounds(pair, where)
        limits = [
            plan.bounds(index, covering(given, steps_of(plan.settings[index].path)))
            for index in embedding.indices
        ]
    except (TypeError, ValueError) as error:
        error.args = (" ".join([str(error), *_scipy_readings(bounds, size)]),)
        raise
    repeats = [1 + both for both in embedding.is_complex]
    low, high = (
        np.concatenate(
            [pair[side].repeat(n) for pair, n in zip(limits, repeats, strict=True)]
        )
        for side in (0, 1)
    )
    return low, high


def _is_pair(value: Any) -> bool:
    return (
        type(value) in (tuple, list)
        and len(value) == 2
        and all(side is None or is_numeric(side) for side in value)
    )


def _scipy_readings(bounds: Any, size: int) -> Iterator[str]:
    """Say how to pass `bounds` that have one of the forms that SciPy's functions take."""
    if not isinstance(bounds, (tuple, list, np.ndarray)) or getattr(bounds, "ndim", 2) != 2:
        return
    lengths = {len([*each]) if np.iterable(each) else None for each in bounds}
    if len(bounds) == 2 and size in lengths and lengths <= {size, None}:
        yield _AS_SCIPY
    if len(bounds) == size and lengths == {2}:
        yield (
            "For SciPy's pair per entry, write bounds=scipy.optimize.Bounds(*zip(*pairs)), "
            "with ±np.inf for None."
        )


def _as_lows_and_highs(bounds: Any, size: int) -> np.ndarray | None:
    """Read `bounds` as SciPy's `least_squares` would, if it can."""
    if type(bounds) not in (tuple, list) or len(bounds) != 2:
        return None
    for side in bounds:
        if type(side) not in (tuple, list) or len(side) != size:
            return None
        if not all(is_numeric(each) and not np.ndim(each) for each in side):
            return None
    return np.array(bounds, float)


def check_reading(
    bounds: Any, start: np.ndarray, low: np.ndarray, high: np.ndarray
) -> None:
    """Tell of two pairs that would also do as the lows and highs of `least_squares`."""
    other = _as_lows_and_highs(bounds, start.size)
    if other is None or np.array_equal(other, [low, high]):
        return
    if np.all((other[0] <= start) & (start <= other[1])):
        message = (
            f"bounds={bounds!r} is read as one (low, high) pair for each parameter, but "
            f"SciPy would read it as (lows, highs). {_AS_SCIPY} That also states the "
            f"present reading: Bounds({low.tolist()}, {high.tolist()})."
        )
        if not np.all((low <= start) & (start <= high)):
            raise ValueError(f"The start is outside its bounds. {message}")
        warn(message)


def start_within(
    start: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    eps: float,
    name: Callable[[np.ndarray], str],
) -> np.ndarray:
    """Give the start, after checking that it is finite and within the bounds."""
    if not np.isfinite(start).all():
        raise ValueError(
            f"{name(~np.isfinite(start))} is not finite at the start. Give it a value."
        )
    # A start that was written as its bound may have been rounded past it.
    inside = np.clip(start, low, high)
    outside = np.abs(inside - start) > eps * np.abs(start)
    if outside.any():
        at = np.argmax(outside)
        raise ValueError(
            f"{name(outside)} starts at {start[at]:g}, outside its bounds "
            f"[{low[at]:g}, {high[at]:g}]. Move the start, or widen them."
        )
    return inside
