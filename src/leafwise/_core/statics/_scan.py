"""Read everything that a value holds into a key.

The key is a table with one row for each distinct part, in which a part refers to another by
its number. So the key is flat, shared parts are read once, and cycles end.
"""

import collections
import marshal
import sys
import types
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from leafwise._core.leaves import MAX_DEPTH, is_node
from leafwise._core.statics._buffer import Buffer, is_read_only
from leafwise._core.statics._contents import Node, attributes, contents
from leafwise._core.statics._kinds import KNOWN_BASES, traits_of

PLAIN = frozenset({str, int, types.NoneType, types.FunctionType, type})
"""Types whose own `==` is exact, so that their values are their own entries."""

MAX_SIZE = 1_000_000
"""The most values in one static. Each KiB of a writable array counts as one."""

ATOMS = frozenset({str, bytes, int, bool, float, complex, types.NoneType})

SMALL = 256
"""The most values in a static whose key is remembered."""

_REPAIR = (
    "Keep that part outside the static, or give the class that holds it an __eq__ and "
    "a __hash__ of your own, which say what compiled code depends on."
)


class StaticFieldError(TypeError):
    """A value that must be static holds a JAX array, a tracer or a running generator."""


class Identity:
    """An entry that compares and hashes by the identity of its value."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__} at {id(self.value):#x}>"


class _OwnEq:
    """Takes a value at its word. Its hash of now shows a change, which `is` would not."""

    def __init__(self, value: Any) -> None:
        self._value, self._hash = value, hash(value)

    def __eq__(self, other: object) -> bool:
        if type(other) is not _OwnEq or self._hash != other._hash:
            return False
        ours, theirs = self._value, other._value
        try:
            return ours is theirs or (type(ours) is type(theirs) and bool(ours == theirs))
        except Exception:  # Calling them unequal costs a retrace, never a wrong result.
            return False

    def __hash__(self) -> int:
        return self._hash


def own_key(value: Any) -> Hashable:
    """Give the key that goes by the value's own `==`, or by identity if it has no hash."""
    cls = type(value)
    if cls.__eq__ is object.__eq__ and cls.__hash__ is object.__hash__:  # type: ignore[comparison-overlap]
        return value
    try:
        return _OwnEq(value)
    except Exception:  # It may hold an array, say.
        return Identity(value)


def atom_key(value: Any) -> bytes:
    """Give the key of one of the `ATOMS`, or of a sequence of them.

    It shows types and bits: 2 is not 2.0, 0.0 is not -0.0, and NaN is NaN.
    """
    return marshal.dumps(value, 2)  # Later versions note which equal items are one object.


class Scan:
    """One pass over a value. `where` names it in errors."""

    is_constant = True
    """The value is small, can't change, and holds no closure: its key may be remembered."""
    has_arrays = False
    has_data = False
    """An auto field might show some part to JAX."""
    _size = 0
    _is_reduced = False

    def __init__(self, value: Any, where: str) -> None:
        self._where = where
        self.nodes: dict[int, Node] = {}  # It holds each value, so that no `id` is reused.
        self.writable: list[Node] = []  # The NumPy arrays that can change in place.
        self._known: dict[int, Hashable] = {}
        self._labels: dict[int, int] = {}
        self._rows: dict[Any, int] = {}
        self._objects: list[tuple[Node, bool]] = []
        self.root = self._key(value, 0)
        # Objects come back as they are, so what lies inside them is not among these.
        self.kinds = {node.traits.kind for node in self.nodes.values()}
        # The list grows as it is read, so a long chain of objects needs no recursion.
        for node, is_reduced in self._objects:
            self._is_reduced = is_reduced or node.traits.base not in KNOWN_BASES
            # A reduction may make new objects each time, so their identity means nothing.
            # It is all that there is to go by if their own state can't be read whole.
            is_read = type(node.contents) is tuple and (node.contents or node.attributes)
            # Before Python 3.12 a slice has no hash, and would go by identity.
            is_new = (is_reduced or node.traits.base is slice) and is_read
            self._row(node, 0, None if is_new else own_key(node.value))
        self.key = self.root, *self._rows
        self.is_constant &= self._size <= SMALL and self.kinds <= {"constant"}

    def _keys(self, values: Sequence[Any], depth: int) -> Any:
        self._grow(len(values))
        if ATOMS.issuperset(map(type, values)):
            return self._atom_key(values)
        keys = []
        for value in values:  # A comprehension would cost another frame for each level.
            keys.append(self._key(value, depth))  # noqa: PERF401
        return tuple(keys)

    def _atom_key(self, value: Any) -> bytes:
        key = atom_key(value)
        if len(key) > 16 * SMALL:
            self.is_constant = False
        return key

    def _key(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in ATOMS or value is ...:
            return self._atom_key(value)
        if cls in PLAIN or cls is Buffer:
            self.is_constant = self.is_constant and cls in PLAIN and _is_global(value)
            return value
        if id(value) in self.nodes:
            return self._known.get(id(value)) or self._label(value)
        traits = traits_of(cls)
        kind = traits.kind
        self.is_constant &= kind in ("constant", "scalar", "enum")
        if kind == "jax":
            self.has_arrays = True
            return Identity(value)
        if kind == "opaque" and type(key := own_key(value)) is not Identity:
            return key
        if kind == "scalar":
            self.has_data = True
            return cls, value.dtype, self._atom_key(value.tobytes())
        if kind == "enum" and _is_constant_member(value):
            self.has_data |= is_node(value)
            return Identity(value)
        if is_writable := traits.base is np.ndarray and not is_read_only(value):
            self._grow(value.nbytes >> 10)
        held = contents(value, traits.base)
        if held is None:
            raise StaticFieldError(
                f"{self._where} is static, but holds a {cls.__name__}, whose position can't "
                f"be read. Compiled code would repeat the items that it first drew. {_REPAIR}"
            )
        if isinstance(held, str):
            return own_key(value)
        node = self.nodes[id(value)] = Node(value, traits, held, attributes(value, traits))
        if is_writable:
            self.writable.append(node)
        if kind == "object" or kind == "opaque":
            self._objects.append((node, self._is_reduced))
            return self._label(value)
        if depth > MAX_DEPTH:
            raise ValueError(
                f"{self._where} nests deeper than {MAX_DEPTH} levels. {_REPAIR}"
            )
        key = self._known[id(value)] = self._row(node, depth + 1, None)
        return key

    def _label(self, value: Any) -> Hashable:
        """Refer to a value that has no row yet: an object, or the start of a cycle."""
        return None, self._labels.setdefault(id(value), len(self._labels))

    def _row(self, node: Node, depth: int, own: Hashable) -> Hashable:
        """Add the row of `node`, unless an equal one is there, and refer to it."""
        value, traits, held, named = node
        items: Hashable = None
        if traits.base is set or traits.base is frozenset:
            # Sorted, so that rows get the same numbers. Counted, as two NaNs have one key.
            self._grow(len(held))
            keys = [self._key(item, depth) for item in sorted(held, key=hash)]
            items = frozenset(collections.Counter(keys).items())
        elif held:
            items = self._keys(held, depth)
        added = (tuple(named), self._keys([*named.values()], depth)) if named else None
        row = type(value), own, items, added, self._labels.get(id(value))
        return (self._rows.setdefault(row, len(self._rows)),)

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_SIZE:
            raise ValueError(
                f"{self._where} is static, and holds over {MAX_SIZE:,} values, or a GiB of "
                "writable arrays, which each call would have to read. Make a table a "
                f"read-only NumPy array, with .setflags(write=False). {_REPAIR}"
            )


def _is_constant_member(value: Any) -> bool:
    """Tell a member of an enum from a batch, a traced one, or one whose value can change."""
    if is_node(value):
        return type(value).__members__.get(value._name_) is value
    return type(value._value_).__hash__ is not None


def _is_global(value: Any) -> bool:
    """Tell whether a module holds this function or class, and so all that it closes over."""
    module = sys.modules.get(value.__module__)
    return module is not None and vars(module).get(value.__name__) is value
