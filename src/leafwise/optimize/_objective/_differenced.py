"""A function that is called with NumPy leaves, so that nothing is traced or compiled."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_key
from leafwise.optimize._modes import x64_is_on
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._internals import forget_all_conversions


class Differenced(Function):
    """Has only finite differences, of this `order`. Some inputs arrive in other `dtypes`."""

    def __init__(self, call: Call, order: int, dtypes: Mapping[int, Any]) -> None:
        super().__init__(call)
        self.order, self._has_scalars = order, not any(self.coordinates.free.real_shapes)
        # These are copies, since the caller may fill the arrays with the next data.
        for index, array in self.inputs.items():
            if not is_key(array):
                self.inputs[index] = np.array(array, dtypes.get(index), subok=True)[()]
        self._learn(call.outputs(self._first_result(), np))
        self._is_real = self._outputs.is_complex == (False,)

    def _first_result(self) -> Any:
        """Call the function at the start, and choose JAX's mode in case that it uses JAX."""
        self._x64, start = x64_is_on(), self.coordinates.start
        # Whatever JAX computes from the parameters begins with a transfer.
        with contextlib.suppress(Exception), jax.transfer_guard("disallow_explicit"):
            return self.lane(0)._at(start)[0]
        # Single precision inside the function could swallow the steps, unseen.
        forget_all_conversions()
        try:
            self._x64 = True
            return self.lane(0)._at(start)[0]
        except Exception:  # Any other cause than doubles comes again.
            self._x64 = x64_is_on()
        finally:
            forget_all_conversions()
        return self.lane(0)._at(start)[0]

    def _at(self, x: np.ndarray) -> tuple[Any, Any]:
        pieces = (
            x if self._has_scalars else [a[()] for a in self.coordinates.free.arrays(x)]
        )
        with jax.enable_x64(self._x64):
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
