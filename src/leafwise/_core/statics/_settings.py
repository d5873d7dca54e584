"""Read a mutable record of settings, such as a plain dataclass or a `SimpleNamespace`.

A treedef holds such an object itself, so after `config.dt = 0.1` its `==` would compare it
with itself, and `jit` would keep the old code. Its key therefore lists what it holds now.
"""

import argparse
import collections
import struct
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np

from leafwise._core.statics._records import check_ignored, compared_fields

# Unlike a static list, such an object may hold anything: a whole data set, or a cycle.
_MAX_PARTS = 1024
_MAX_BYTES = 1 << 16

_EXACT = frozenset({str, bytes, int, bool, types.NoneType})
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_MAPPINGS = (dict, types.MappingProxyType, collections.UserDict, collections.ChainMap)
_DOUBLE = struct.Struct("d")


def settings_key(
    value: Any, opaque: Callable[[Any], Hashable], where: str
) -> tuple[Hashable, ...]:
    """List the keys of the outermost parts of `value`. `opaque` gives one for any object."""
    pending = list(_parts_of(value, _MAX_PARTS, where) or ())
    keys: list[Any] = []
    for part in pending:  # It grows on the way.
        cls = type(part)
        if cls in _EXACT:
            keys += cls, part
        elif cls is float:
            keys += cls, _DOUBLE.pack(part)
        elif cls is np.ndarray and part.nbytes <= _MAX_BYTES and not part.dtype.hasobject:
            keys += cls, (part.dtype, part.shape, part.tobytes())
        elif cls is set and len(part) <= _MAX_PARTS:
            keys += cls, frozenset(part)
        elif (inner := _parts_of(part, _MAX_PARTS - len(pending), where)) is not None:
            keys += cls, len(inner)
            pending += inner
        else:
            keys += cls, opaque(part)
    return tuple(keys)


def _parts_of(value: Any, room: int, where: str) -> Collection[Any] | None:
    """List what the `==` of a container or a record reads, if there is room for that."""
    cls = type(value)
    if cls is list or cls is tuple:
        return value if len(value) <= room else None
    if cls in _NAMESPACES:
        # `==` ignores the order in which the attributes were set.
        value, cls = dict(sorted(vars(value).items(), key=lambda item: item[0])), dict
    if cls in _MAPPINGS:
        return [*value, *value.values()] if 2 * len(value) <= room else None
    fields = compared_fields(cls)
    if fields is None or len(fields) > room:
        return None
    check_ignored(value, dict(fields), where)
    parts = {name: getattr(value, name, ...) for name, key in fields if key is None}
    # Filled while tracing, a cache would make the record differ from itself.
    return [
        part
        for name, part in parts.items()
        if not (type(part) is dict and name.endswith("cache"))
    ]
