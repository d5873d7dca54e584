"""The static key: when two static values may share compiled code.

`freeze` turns a value into an entry for a treedef, and `thaw` turns it back.
Entries are equal only if the values have the same types and contents.
"""

import collections
import copy
from collections.abc import Hashable
from typing import Any

import numpy as np

from leafwise._core.statics._scan import PLAIN, Scan
from leafwise._core.statics._subclasses import rebuild

_MAX_RECENT = 4096
_MAX_RECENT_SIZE = 256
_MAX_RECENT_LOCAL = 4
_SHALLOW_COPIED = frozenset({list, dict, set, np.ndarray})


class Static:
    """The entry for a value whose own `==` is too loose, or that can be mutated."""

    __slots__ = (
        "_borrowed",
        "_flat",
        "_hash",
        "_key",
        "_rebuilt",
        "inert",
        "shared",
        "value",
    )

    def __init__(self, value: Any, key: Hashable, scan: Scan) -> None:
        self._key = key
        self._hash = hash(key)
        self.shared = not scan.mutable
        self.inert = not scan.has_data
        self.value = value
        self._flat = scan.mutable == 1 and type(value) in _SHALLOW_COPIED
        if self._flat:
            self.value = copy.copy(value)
        elif scan.mutable:
            self._borrowed, self._rebuilt = scan.borrowed, scan.rebuilt
            self.value, copies = self._copy()
            self._rebuilt = [copies[id(part)] for part in scan.rebuilt]

    def thaw(self) -> Any:
        """Give the value; a mutable one as a copy that nobody else holds."""
        if self.shared:
            return self.value
        return copy.copy(self.value) if self._flat else self._copy()[0]

    def _copy(self) -> tuple[Any, dict[int, Any]]:
        copies = dict(self._borrowed)
        for part in self._rebuilt:
            if id(part) not in copies:
                copies[id(part)] = rebuild(part, lambda item: copy.deepcopy(item, copies))
        return copy.deepcopy(self.value, copies), copies

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_static, (self.value,)


recent: dict[int, Static] = {}
"""Entries of small immutable values by `id`, which stays valid as each holds its value."""

# A closure may hold arrays that its user has dropped, so few such entries are kept.
_recent_local: collections.deque[int] = collections.deque()


def freeze(value: Any, where: str = "A static value") -> Any:
    """Give the treedef entry for `value`. `where` names it in errors."""
    if type(value) in PLAIN:
        return value
    if (known := recent.get(id(value))) is not None:
        return known
    scan = Scan(where)
    key = scan.key(value, 0)
    if key is value:
        return value
    entry = Static(value, key, scan)
    if not (scan.mutable or scan.opaque) and scan.size <= _MAX_RECENT_SIZE:
        _remember(entry, local=scan.local)
    return entry


def _remember(entry: Static, *, local: bool) -> None:
    if len(recent) >= _MAX_RECENT:
        recent.clear()
    recent[id(entry.value)] = entry
    if local:
        _recent_local.append(id(entry.value))
        if (
            len(_recent_local) > _MAX_RECENT_LOCAL
        ):  # Each thread adds one before it takes one.
            recent.pop(_recent_local.popleft(), None)


def unpickle_static(value: Any) -> Any:
    """Rebuild an entry. Stored treedefs call this as `leafwise.tree.unpickle_static`."""
    return freeze(value)


def thaw(entry: Any) -> Any:
    """Give back the value that `freeze` was given."""
    return entry.thaw() if type(entry) is Static else entry
