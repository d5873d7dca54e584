"""What a solver hands on, for the result and its errors."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise.optimize._coordinates import Coordinates


@dataclasses.dataclass(frozen=True)
class Solution:
    """The end of one fit, or of a batch, in which each array has a leading axis.

    A *lane* is `()` for a single fit, and `(i,)` for one fit of a batch.

    Attributes:
        fields: SciPy's fields, in the user's units, with the verdict.
        values: The entries of the varying leaves.
        slopes: Gives their derivatives by `x`, or `None` if they are `x` itself.
        scale: The size of each entry of `x`.
        objective: Gives the objective of a lane.
        linearizations: Gives the residuals and the Jacobian at `x`, for a batch in chunks.
        others: The other leaves of a batch, with its axis, by position.
        jac: The scheme of finite differences, if the function is not traced.
    """

    fields: OptimizeResult
    coordinates: Coordinates
    values: np.ndarray
    slopes: Callable[[], np.ndarray | None]
    scale: np.ndarray
    objective: Callable[..., Any]
    is_double: bool
    linearizations: Callable[[], Iterable[Any]] = tuple
    others: dict[int, Any] = dataclasses.field(default_factory=dict)
    jac: str | None = None

    @property
    def is_squares(self) -> bool:
        """Whether this is a least-squares fit."""
        return "cost" in self.fields
