"""A function that is called with NumPy leaves, so that nothing is traced or compiled."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_key
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._function import Function


class Differenced(Function):
    """Has only finite differences, of this `order`. Some inputs arrive in other `dtypes`."""

    def __init__(self, call: Call, order: int, dtypes: Mapping[int, Any]) -> None:
        super().__init__(call)
        self.order, self._has_scalars = order, not any(self.coordinates.free.real_shapes)
        # These are copies, since the caller may fill the arrays with the next data.
        for index, array in self.inputs.items():
            if not is_key(array):
                self.inputs[index] = np.array(array, dtypes.get(index), subok=True)[()]
        self._learn(call.outputs(self.lane(0)._at(self.coordinates.start)[0], np))
        self._is_real = self._outputs.is_complex == (False,)

    def _at(self, x: np.ndarray) -> tuple[Any, Any]:
        pieces = (
            x if self._has_scalars else [a[()] for a in self.coordinates.free.arrays(x)]
        )
        # If the function does use JAX, single precision would swallow the steps.
        with jax.enable_x64(True):
            return self._call(pieces, self.inputs.values())

    def _compute(self, x: np.ndarray, _: bool) -> tuple[np.ndarray, Any]:
        try:
            result = self._at(x)[0]
        except (ArithmeticError, ValueError) as error:  # As from `math.log`.
            if self.trouble is None:
                raise
            return self._undefined(f"{type(error).__name__}: {error}")
        if type(result) is np.ndarray and result.dtype == float and self._is_real:
            value = result.flatten()  # This is the usual case, and much quicker.
        else:
            value = self._outputs.vector(self.call.outputs(result, np).values())
        if value.size != self.size:
            raise ValueError(
                f"The function gave {self.size} residuals at the start, and {value.size} "
                "later. Return the same points each time, with np.where for a mask."
            )
        return value.reshape(()) if self.call.scalar else value, None

    def aux(self, x: np.ndarray) -> Any:
        """Give the auxiliary result."""
        return self._at(x)[1]
