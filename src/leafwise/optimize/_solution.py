"""What a solver hands on, for the result and its errors."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult


@dataclasses.dataclass(frozen=True)
class Solution:
    """The end of one fit, or of a batch, in which each array has a leading axis.

    A *lane* is `()` for a single fit, and `(i,)` for one fit of a batch.

    Attributes:
        fields: SciPy's fields, in the user's units, with the verdict.
        objective: What was minimized.
        mapping: The function from `x` to the values, unless they are `x` itself.
        values: The entries of the varying leaves.
        slopes: Gives their derivatives by `x`, or `None` if they are `x` itself.
        scale: The size of each entry of `x`.
        linearizations: Gives the residuals and the Jacobian at `x`, for a batch in chunks.
        others: The other leaves of a batch, with its axis, by position.
    """

    fields: OptimizeResult
    objective: Any
    mapping: Any
    values: np.ndarray
    slopes: Callable[[], np.ndarray | None]
    scale: np.ndarray
    linearizations: Callable[[], Iterable[Any]]
    others: dict[int, Any]

    @property
    def coordinates(self) -> Any:
        """The maps between the tree and `x`."""
        return self.objective.function.coordinates
