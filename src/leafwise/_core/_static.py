"""The static key: when two static values may share compiled code.

`freeze` turns a value into an entry for a treedef, and `thaw` turns it back.
Entries are equal only if the values have the same types and contents.
"""

import collections
import copy
import dataclasses
import enum
import struct
import types
from collections.abc import Hashable, Iterable
from typing import Any

import attrs
import numpy as np

from leafwise._core._arrays import describe, is_jax_array
from leafwise._core._nodes import MAX_DEPTH, endless, is_container, is_node, open_node

PLAIN = frozenset({str, int, types.NoneType, types.FunctionType, type})
"""Types whose own `==` is exact, so that their values are their own entries."""

_MAX_RECENT = 4096
_MAX_RECENT_PARTS = 256
_DOUBLES = struct.Struct("dd")


class StaticFieldError(TypeError):
    """A value that must be static holds a JAX array or a tracer."""


class Static:
    """The entry for a value whose own `==` is too loose, or that can be mutated."""

    __slots__ = ("_borrowed", "_hash", "_key", "inert", "shared", "value")

    def __init__(self, value: Any, key: Hashable, scan: "_Scan") -> None:
        self._key = key
        self._hash = hash(key)
        self._borrowed = scan.borrowed
        self.shared = not scan.mutable
        self.inert = not scan.has_data
        self.value = value
        self.value = self.thaw()

    def thaw(self) -> Any:
        """Give the value; a mutable one as a copy that nobody else holds."""
        if self.shared:
            return self.value
        return copy.deepcopy(self.value, dict(self._borrowed))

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


def freeze(value: Any, where: str = "A static value") -> Any:
    """Give the treedef entry for `value`. `where` names it in errors."""
    if type(value) in PLAIN:
        return value
    if (known := recent.get(id(value))) is not None:
        return known
    scan = _Scan(where)
    key = scan.key(value, 0)
    if key is value:
        return value
    entry = Static(value, key, scan)
    if not (scan.mutable or scan.opaque) and scan.parts <= _MAX_RECENT_PARTS:
        if len(recent) >= _MAX_RECENT:
            recent.clear()
        recent[id(value)] = entry
    return entry


def unpickle_static(value: Any) -> Any:
    """Rebuild an entry. Stored treedefs call this as `leafwise.tree.unpickle_static`."""
    return freeze(value)


def thaw(entry: Any) -> Any:
    """Give back the value that `freeze` was given."""
    return entry.thaw() if type(entry) is Static else entry


def compared_fields(cls: type) -> list[tuple[str, Any]] | None:
    """List what a generated `__eq__` compares, as names with their key functions.

    Gives `None` for a class whose `__eq__` is written by hand.
    """
    method = cls.__eq__
    filename = getattr(getattr(method, "__code__", None), "co_filename", "")
    if attrs.has(cls):
        if filename.startswith("<attrs") or hasattr(method, "by_fields"):
            return [(f.name, f.eq_key) for f in attrs.fields(cls) if f.eq]
    elif dataclasses.is_dataclass(cls) and filename == "<string>":
        return [(f.name, None) for f in dataclasses.fields(cls) if f.compare]
    return None


def is_frozen(cls: type) -> bool:
    """Tell whether `cls` is a frozen attrs class or dataclass."""
    for base in cls.__mro__:
        if "__attrs_attrs__" in vars(base):
            return attrs.inspect(base).is_frozen
        if "__dataclass_params__" in vars(base):
            return bool(vars(base)["__dataclass_params__"].frozen)
    return False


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


class _Opaque:
    """Compares by the value's own `==`, which may raise or give no bool."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if type(other) is not _Opaque:
            return False
        if self.value is other.value:
            return True
        try:
            return bool(self.value == other.value)
        except Exception:  # Calling them unequal costs a retrace, never a wrong result.
            return False

    def __hash__(self) -> int:
        try:
            return hash(self.value)
        except TypeError:
            return 0


class _Scan:
    """One pass over a value, which builds its key and notes how to copy it."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.mutable = False
        self.opaque = False
        self.has_data = False  # An auto field would show some part to JAX.
        self.parts = 0
        self.borrowed: dict[int, Any] = {}

    def key(self, value: Any, depth: int) -> Any:
        cls = type(value)
        self.parts += 1
        if cls in PLAIN:
            return value
        if depth > MAX_DEPTH:
            raise endless(self.where)
        if is_jax_array(value):
            raise StaticFieldError(
                f"{self.where} is static() but holds a JAX array {describe(value)}.\n"
                "Static values are compared on every jit call. "
                "Declare it with array(), or auto() if it varies."
            )
        if cls is bool or cls is bytes or value is ...:
            return cls, value
        if issubclass(cls, enum.Enum) and value.name in cls.__members__:
            self.has_data |= is_node(value)
            return Identity(value)
        if issubclass(cls, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            self.has_data = True
            self.mutable |= issubclass(cls, (np.ndarray, np.void))
            mask = np.asarray(getattr(value, "mask", False)).tobytes()
            return cls, value.dtype, value.shape, value.tobytes(), mask
        if issubclass(cls, (float, complex)) and not getattr(value, "__dict__", None):
            return cls, _DOUBLES.pack(value.real, value.imag)
        parts = self._parts(value)
        if parts is None:
            return self._opaque_key(value, depth)
        keys = []
        for part in parts:  # A comprehension would cost a second frame per level.
            keys.append(self.key(part, depth + 1))  # noqa: PERF401
        return cls, frozenset(keys) if cls in (set, frozenset) else tuple(keys)

    def _parts(self, value: Any) -> Iterable[Any] | None:
        """List the contents of a value that is compared by content."""
        cls = type(value)
        if cls is tuple or cls is frozenset:
            return value
        if cls is slice or cls is range:
            return value.start, value.stop, value.step
        attributes = getattr(value, "__dict__", None) or None
        if issubclass(cls, tuple):
            self.has_data |= is_node(value) and not is_container(value)
            return *value, attributes
        if issubclass(cls, (list, set, bytearray, collections.deque)):
            self.mutable = True
            return *value, attributes, getattr(value, "maxlen", None)
        if issubclass(cls, dict):
            self.mutable = True
            factory = getattr(cls, "default_factory", None) and value.default_factory
            own = None if attributes is value else attributes
            return *value, *value.values(), own, factory
        if issubclass(cls, np.ndarray):
            self.mutable = True
            return value.shape, *value.flat
        fields = compared_fields(cls)
        if fields is None or not (is_frozen(cls) or is_node(value)):
            return None
        self.mutable |= not is_frozen(cls)
        # The fields that `==` ignores are not scanned, and may hold anything.
        self.opaque = True
        compared = {name for name, key in fields if key is None}
        every = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
        for name in {field.name for field in every} - compared:
            self._borrow(getattr(value, name, None))
        values = [(getattr(value, name, ...), key) for name, key in fields]
        return [part if key is None else key(part) for part, key in values]

    def _borrow(self, value: Any) -> None:
        self.borrowed[id(value)] = value

    def _opaque_key(self, value: Any, depth: int) -> Any:
        cls = type(value)
        self.opaque = True
        self._borrow(value)
        if is_node(value):
            search = _Scan(self.where)
            for child in open_node(value)[1]:
                search.key(child, depth + 1)
        elif cls.__eq__ is object.__eq__ and cls.__hash__ is object.__hash__:  # type: ignore[comparison-overlap]
            return value
        return cls, _Opaque(value)
