"""Carry a call's plain values, such as a time step, to the code that launches Warp.

Warp can never drop a callback that it has given to XLA, so no callback may hold a value.
The values go with each call instead, as 32-bit words.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import warp as wp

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
    def _record(self) -> np.dtype:
        return np.dtype([(each.name, each.dtype, each.shape) for each in self.plain])

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        """The callback's parameters for the words."""
        if self.as_array and self.plain:
            return [Parameter("_words_", "", wp.int32, 1)]
        length = math.ceil(self._record.itemsize / _WORD.itemsize)
        return [Parameter(f"_word_{n}_", "", wp.int32, None) for n in range(length)]

    def pack(self, values: Sequence[np.ndarray]) -> tuple[tuple[int, ...], list[jax.Array]]:
        """Give the constant operands and the array operands for `values`."""
        content = b"".join(value.tobytes() for value in values)
        words = np.frombuffer(content + bytes(-len(content) % _WORD.itemsize), _WORD)
        if self.as_array and self.plain:
            return (), [jax.device_put(words)]
        return tuple(words.tolist()), []

    def unpack(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Give the values as Warp's types, by name, from the arguments of the callback."""
        if not self.plain:
            return {}
        operands = [given[each.name] for each in self.parameters]
        words = operands[0].numpy() if self.as_array else [each.value for each in operands]
        row = np.frombuffer(np.array(words, _WORD), self._record, count=1)[0]
        return {p.name: p.element(*row[p.name].ravel().tolist()) for p in self.plain}
