"""A function that is called with NumPy leaves, so that nothing is traced or compiled."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_key
from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._function import Function


class Differenced(Function):
    """Has only finite differences, of this `order`. Some inputs arrive in other `dtypes`."""

    def __init__(
        self, call: Call, coordinates: Coordinates, order: int, dtypes: Mapping[int, Any]
    ) -> None:
        super().__init__(call, coordinates)
        # These are copies, since the caller may fill the arrays with the next data.
        self.order, self.inputs = (
            order,
            {
                i: a if is_key(a) else np.array(a, dtypes.get(i), subok=True)[()]
                for i, a in self.inputs.items()
            },
        )
        self._learn(self._at(coordinates.start, first=True)[0])

    def _at(self, x: np.ndarray, *, first: bool = False) -> tuple[Any, Any]:
        pieces = [piece[()] for piece in self.coordinates.free.arrays(x)]
        inputs = (self.lane(0) if first else self).inputs
        # If the function does use JAX, single precision would swallow the steps.
        with jax.enable_x64(True):
            return self._call(pieces, inputs.values(), np)

    def _compute(self, x: np.ndarray, _: bool) -> tuple[np.ndarray, Any]:
        try:
            value = self._outputs.vector(self._at(x)[0].values())
        except (ArithmeticError, ValueError) as error:  # As from `math.log`.
            if self.trouble is None:
                raise
            return self._undefined(f"{type(error).__name__}: {error}")
        if value.size != self.size:
            raise ValueError(
                f"The function gave {self.size} residuals at the start, and {value.size} "
                "later. Return the same points each time, with np.where for a mask."
            )
        return value.reshape(()) if self.call.scalar else value, None

    def aux(self, x: np.ndarray) -> Any:
        """Give the auxiliary result."""
        return self._at(x)[1]
