"""`freeze` turns a static value into an entry for a treedef, and `thaw` turns it back.

Two entries are equal only if everything that their values hold is the same.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from leafwise._core.leaves import describe, is_jax_array, is_node, open_node
from leafwise._core.statics._buffer import Buffer, is_read_only
from leafwise._core.statics._contents import Node
from leafwise._core.statics._kinds import traits_of
from leafwise._core.statics._records import compared_fields, is_frozen
from leafwise._core.statics._scan import (
    ATOMS,
    MAX_SIZE,
    PLAIN,
    SMALL,
    Identity,
    Scan,
    StaticFieldError,
    atom_key,
    own_key,
)

_MAX_RECENT = 4096
_EMPTY = Scan(None, "")
_COPIED = {"constant", "container"}
_CHANGING, _RECORDS = {"container", "record"}, {"frozen", "record"}


class Static:
    """The entry for a value whose own `==` is too loose, or that can change."""

    __slots__ = ("_copy", "_key", "_kinds", "_lent", "_nodes", "inert", "shared", "value")

    def __init__(
        self, value: Any, key: Hashable, scan: Scan = _EMPTY, copy: Any = None
    ) -> None:
        """`copy` makes the value anew, for a mutable one that needed no scan."""
        self.value, self._key, self._kinds, self._copy = value, key, scan.kinds, copy
        self.inert = not scan.has_data  # An auto field keeps all of it static.
        self.shared = not copy and scan.kinds.isdisjoint(_CHANGING)  # It thaws as itself.
        self._nodes = _EMPTY.nodes if self.shared else scan.nodes
        # A record or an object thaws as itself, so a trace gets its arrays and no copies.
        self._lent = scan.writable if scan.writable and scan.kinds - _COPIED else ()

    def thaw(self) -> Any:
        """Give the value as it was when it was frozen."""
        if self._copy or self.shared:
            return self._copy() if self._copy else self.value
        # Compiled code hands the first caller's record to each caller with an equal one.
        is_changed = self._kinds & _RECORDS and self._has_changed()
        kinds = _COPIED | _RECORDS if is_changed else _COPIED
        return _restore(self.value, self._nodes, {}, kinds)

    def _has_changed(self) -> bool:
        try:
            return Scan(self.value, "").key != self._key
        except (StaticFieldError, ValueError):
            return True

    def __eq__(self, other: object) -> bool:
        if type(other) is not Static or self._key != other._key:
            return False
        # A trace shares memory with a float32 array. If that has changed since, compiling
        # the trace again, as `grad` does, would give its new values to an equal static.
        return not (self._lent or other._lent) or all(
            Buffer(node.value) == node.contents[0] for node in (*self._lent, *other._lent)
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        # JAX prints two unequal entries side by side, and both may show the same object.
        is_old = "object" in self._kinds and self._has_changed()
        return repr(self.thaw()) + (" (before it was changed)" if is_old else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_static, (self.thaw(),)


recent: dict[int, Static] = {}
"""Entries of small immutable values by `id`, which stays valid as each holds its value."""


def freeze(value: Any, where: str = "A static value") -> Any:
    """Give the treedef entry for `value`. `where` names it in errors."""
    cls = type(value)
    if cls in PLAIN:
        return value
    if (known := recent.get(id(value))) is not None:
        return known
    # The most common statics have no parts to visit, and a scan would take ten times as long.
    items = value if cls is tuple or cls is list else (value,)
    if cls is dict:
        items = *value, *value.values()
    if len(items) <= SMALL and ATOMS.issuperset(map(type, items)):
        key = atom_key(value)
        if cls is list or cls is dict:
            return Static(value, key, copy=value.copy().copy)
        return _remembered(Static(value, key), len(key) <= 16 * SMALL)
    if cls is np.ndarray and not value.dtype.hasobject:
        if value.nbytes <= MAX_SIZE or is_read_only(value):
            return Static(value, buffer := Buffer(value), copy=buffer.array)
    if traits_of(cls).kind == "opaque" and type(own := own_key(value)) is not Identity:
        return value if own is value else Static(value, own)
    scan = Scan(value, where)
    if scan.root is value:
        return value
    if scan.has_arrays:
        _refuse_arrays(value, scan.nodes, where)
    return _remembered(Static(value, scan.key, scan), scan.is_constant)


def _remembered(entry: Static, is_constant: bool) -> Static:
    if is_constant:
        if len(recent) >= _MAX_RECENT:
            recent.clear()
        recent[id(entry.value)] = entry
    return entry


def thaw(entry: Any) -> Any:
    """Give back the value that `freeze` was given."""
    return entry.thaw() if type(entry) is Static else entry


def unpickle_static(value: Any) -> Any:
    """Rebuild an entry. Stored treedefs call this as `leafwise.tree.unpickle_static`."""
    return freeze(value)


def _restore(
    value: Any, nodes: dict[int, Node], made: dict[int, Any], kinds: set[str]
) -> Any:
    """Build the parts of `value` that are of these `kinds` from what they held."""
    node = nodes.get(id(value))
    if node is None or node.traits.kind not in kinds:
        return value
    if id(value) not in made:
        node.rebuild(lambda part: _restore(part, nodes, made, kinds), made)
    return made[id(value)]


def _refuse_arrays(root: Any, nodes: dict[int, Node], where: str) -> None:
    """Refuse a JAX array that was surely meant as data: in a container, a tree or a constant.

    Inside any other object, an array counts by identity, as one in a closure does.
    """
    pending, seen = [root], set()
    for value in pending:
        if is_jax_array(value):
            if root is not value and not (is_node(root) or is_frozen(type(root))):
                raise StaticFieldError(
                    f"{where} is static, but holds a JAX array {describe(value)}: JAX does "
                    f"not look into a {type(root).__name__}.\nKeep the arrays in a plain "
                    "list, tuple or dict, or in a leafwise class, and not in a static() field."
                )
            raise StaticFieldError(
                f"{where} is static() but holds a JAX array {describe(value)}.\n"
                "Static values are compared on every jit call. "
                "Declare it with array(), or auto() if it varies."
            )
        if id(value) in seen or (node := nodes.get(id(value))) is None:
            continue
        seen.add(id(value))
        if node.traits.base in (tuple, frozenset) or node.traits.kind == "container":
            pending += node.contents
        elif is_frozen(type(value)) or is_node(value):
            if (fields := compared_fields(type(value))) is not None:
                pending += [node.attributes.get(name) for name, key in fields if not key]
            elif is_node(value):
                pending += open_node(value)[1]
