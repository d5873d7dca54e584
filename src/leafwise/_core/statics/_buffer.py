"""The memory of a NumPy array, as a part of a key."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from leafwise._core.support import forget_source

_SMALL = 1 << 16  # In bytes. Reading this much costs about as much as a jitted call.


def is_read_only(array: Any) -> bool:
    """Tell whether neither `array` nor the owner of its memory is writable."""
    while issubclass(type(array), np.ndarray) and not array.flags.writeable:
        array = array.base
    return array is None or type(array) is bytes


class Buffer:
    """A copy of an array's bytes, or the array itself if it is a large read-only table.

    The items of an array of objects are not in here, but beside it.
    """

    __slots__ = ("_bytes", "_form", "_table")

    def __init__(self, array: Any) -> None:
        self._form = array.shape, array.dtype
        self._table: Any = None
        self._bytes = b""
        if array.dtype.hasobject:
            return
        if array.nbytes > _SMALL and is_read_only(array):
            self._table = array
        else:
            self._bytes = array.tobytes()
            # If the array has changed, the trace that follows must not see its old values.
            forget_source(array)

    def array(self, objects: Iterable[Any] = ()) -> Any:
        """Give the array as it was."""
        shape, dtype = self._form
        if dtype.hasobject:
            return np.fromiter(objects, dtype).reshape(shape)
        if self._table is not None:
            return self._table
        return np.ndarray(shape, dtype, self._bytes).copy()

    def __eq__(self, other: object) -> bool:
        if type(other) is not Buffer or self._form != other._form:
            return False
        ours, theirs = self._table, other._table
        # A table that was made writable may have changed since it was read.
        if not (is_read_only(ours) and is_read_only(theirs)):
            return False
        if ours is not None and theirs is not None:
            if ours is theirs or ours.__array_interface__ == theirs.__array_interface__:
                return True
        return self._read() == other._read()

    def _read(self) -> bytes:
        return self._bytes if self._table is None else self._table.tobytes()

    def __hash__(self) -> int:
        is_small = 0 < len(self._bytes) <= _SMALL
        return hash(self._bytes if is_small else self._form[0])
