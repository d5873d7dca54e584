"""Read `bounds=`: a prefix tree of pairs, or SciPy's `Bounds` on the vector."""

from typing import Any

import numpy as np
import scipy.optimize

from leafwise._core.fields import checked_bounds
from leafwise._core.leaves import is_numeric, path_text
from leafwise._core.traversal import Steps, steps_of
from leafwise._select import prefix_places

_AS_SCIPY = "For SciPy's lows and highs, write bounds=scipy.optimize.Bounds(lows, highs)."


def pairs_by_place(params: Any, bounds: Any) -> dict[Steps, Any]:
    """Give the `(low, high)` pairs of a prefix tree."""
    if isinstance(bounds, scipy.optimize.Bounds):
        return {(): checked_bounds((None, None), "bounds=")}  # It replaces those of fields.
    places = prefix_places(params, bounds, _is_pair, "(low, high) pairs", partial=True)
    return {
        steps_of(place.path): checked_bounds(pair, f"bounds= at {path_text(place.path)}")
        for place, pair in places
    }


def _is_pair(value: Any) -> bool:
    is_two = type(value) in (tuple, list) and len(value) == 2
    return is_two and all(side is None or is_numeric(side) for side in value)


def vector_bounds(bounds: scipy.optimize.Bounds, size: int) -> np.ndarray:
    """Give the lows and the highs of SciPy's `Bounds`, as two rows."""
    low, high = checked_bounds((bounds.lb, bounds.ub), "bounds=")
    if not {low.size, high.size} <= {1, size}:
        raise ValueError(f"Bounds must have {size} entries, one per parameter.")
    return np.array([low + np.zeros(size), high + np.zeros(size)])


def scipy_forms(bounds: Any) -> str:
    """Say how to pass SciPy's forms of bounds, if `bounds` may be one of them."""
    is_sequence = isinstance(bounds, (tuple, list)) or getattr(bounds, "ndim", 0) == 2
    as_pairs = "For a pair per entry, write Bounds(*zip(*pairs)), with ±np.inf for None."
    return (
        f" {_AS_SCIPY} {as_pairs}" if is_sequence and any(map(np.iterable, bounds)) else ""
    )


def refuse_two_readings(bounds: Any, start: np.ndarray, limits: np.ndarray) -> None:
    """Refuse two pairs that would also do as the lows and highs of `least_squares`."""
    if start.size != 2 or type(bounds) not in (tuple, list) or len(bounds) != 2:
        return
    if not all(_is_pair(pair) and all(map(np.isscalar, pair)) for pair in bounds):
        return
    other = np.array(bounds, float)
    if np.any(other != limits) and np.all((other[0] <= start) & (start <= other[1])):
        raise ValueError(
            f"bounds={bounds!r} could be one (low, high) pair for each parameter, or SciPy's "
            f"(lows, highs). {_AS_SCIPY} For the pairs, write Bounds{tuple(limits.tolist())}."
        )
