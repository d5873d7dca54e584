"""Carry a call's plain values, such as a time step, to the code that launches Warp.

Warp can never drop a callback that it has given to XLA, so no callback may hold a value.
The values go with each call instead, as 32-bit words.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import warp as wp

from leafwise.warp import _dtypes
from leafwise.warp._overloads import Parameter

_WORD = np.dtype(np.int32)


@dataclasses.dataclass(frozen=True)
class Carrier:
    """Turns the values of plain parameters into operands of a callback, and back."""

    plain: tuple[Parameter, ...]
    as_array: bool
    """Whether the words are one array, so that new values need no new trace. Reading that
    array from a GPU would stall it, so there each word is a constant of the trace."""

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        """The callback's parameters for the words."""
        if self.as_array:
            return [Parameter("_words_", "", wp.int32, 1)] if self.plain else []
        return [Parameter(f"_word_{n}_", "", wp.int32, None) for n in range(self._length)]

    def pack(self, values: Sequence[np.ndarray]) -> tuple[tuple[int, ...], list[jax.Array]]:
        """Give the constant operands and the array operands for `values`."""
        content = b"".join(value.tobytes() for value in values)
        words = np.frombuffer(content + bytes(-len(content) % _WORD.itemsize), _WORD)
        if self.as_array and self.plain:
            return (), [jax.device_put(words)]
        return tuple(words.tolist()), []

    def unpack(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Give the values as Warp's types, by name, from the arguments of the callback."""
        operands = [given[each.name] for each in self.parameters]
        words = [
            each.numpy() if self.as_array else _WORD.type(each.value) for each in operands
        ]
        return self._decode_cached(b"".join(each.tobytes() for each in words))

    @functools.cached_property
    def _decode_cached(self) -> Callable[[bytes], dict[str, Any]]:
        # Compiled code sends the same few values at every step.
        return functools.lru_cache(maxsize=16)(self._decode)

    def _decode(self, content: bytes) -> dict[str, Any]:
        offset, values = 0, {}
        for each in self.plain:
            numbers = np.frombuffer(content, *_layout(each), offset)
            values[each.name] = each.element(*numbers.tolist())
            offset += numbers.nbytes
        return values

    @property
    def _length(self) -> int:
        size = sum(dtype.itemsize * count for dtype, count in map(_layout, self.plain))
        return math.ceil(size / _WORD.itemsize)


def _layout(parameter: Parameter) -> tuple[np.dtype, int]:
    dtype = _dtypes.jax_dtype(parameter.element, parameter.where)
    return dtype, math.prod(_dtypes.split(parameter.element)[1])
