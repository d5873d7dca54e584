"""Bounds that no SciPy solver misreads. Importing SciPy is slow, so load this on demand."""

from typing import Any

import numpy as np
import scipy.optimize


class Bounds(scipy.optimize.Bounds):  # type: ignore[misc]
    """SciPy's `Bounds`, which also unpacks as `low, high`."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        # SciPy's constructor refuses an empty vector.
        self.lb, self.ub, self.keep_feasible = low, high, np.zeros(low.shape, bool)

    def __getitem__(self, side: int) -> np.ndarray:
        return (self.lb, self.ub)[side]

    def __len__(self) -> int:
        # The solvers that want one pair per entry ask for the length first. With two
        # entries, they would take the lows for the first pair.
        raise TypeError("For one pair per entry, write list(zip(*structure.bounds())).")

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return scipy.optimize.Bounds, (self.lb, self.ub)
