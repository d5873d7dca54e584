"""Bounds as a domain."""

from typing import Any

import numpy as np

from leafwise.domains._arrays import like, namespace


class Interval:
    """The logit between two bounds, and the logarithm of the distance from a single one."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high = low, high
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        self._has_two, self._has_one = has_low & has_high, has_low ^ has_high
        # Each formula has harmless numbers at the entries that it is not for.
        self._ends = np.where(self._has_two, low, 0), np.where(self._has_two, high, 1)
        self._end = np.where(has_low, low, np.where(has_high, high, 0))
        self._sign = np.where(has_low, 1, -1)

    def _by_kind(self, x: Any, between: Any, beyond: Any, otherwise: Any) -> Any:
        """Apply `between(x, low, high)` or `beyond(x, end, sign)` to each bounded entry."""
        xp = namespace(x)
        for mask, function, constants in (
            (self._has_two, between, self._ends),
            (self._has_one, beyond, (self._end, self._sign)),
        ):
            numbers = [like(x, _compact(each)) for each in constants]
            if mask.all():
                return function(x, *numbers)
            if mask.any():
                own = function(xp.where(mask, x, 0.5), *numbers)
                otherwise = xp.where(mask, own, otherwise)
        return otherwise

    def constrain(self, x: Any) -> Any:
        xp = namespace(x)

        def between(x: Any, low: Any, high: Any) -> Any:
            # Measured from the nearer bound, the value can't be rounded past it.
            odds = xp.exp(xp.where(x > 0, -x, x))
            distance = (high - low) * (odds / (1 + odds))
            return xp.where(x > 0, high - distance, low + distance)

        return self._by_kind(x, between, lambda x, end, sign: end + sign * xp.exp(x), x)

    def unconstrain(self, value: Any) -> Any:
        log = namespace(value).log
        return self._by_kind(
            value,
            lambda value, low, high: log(value - low) - log(high - value),
            lambda value, end, sign: log(sign * (value - end)),
            value,
        )

    def log_det(self, x: Any) -> Any:
        xp = namespace(x)
        return self._by_kind(
            x,
            lambda x, low, high: xp.log(high - low) - 2 * xp.logaddexp(x / 2, -x / 2),
            lambda x, end, sign: x,
            xp.zeros_like(x),
        )

    def faults(self, value: np.ndarray, tolerance: float) -> dict[str, Any]:
        return {
            "is below its lower bound": value < self.low,
            "is above its upper bound": value > self.high,
        }

    def __repr__(self) -> str:
        return "its bounds"


def _compact(array: np.ndarray) -> np.ndarray:
    """Give one number for an array of equal ones, so that no program holds the array."""
    return np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array
