"""Read a static value into a key. Equal keys mean the same types and contents."""

import collections
import enum
import functools
import numbers
import pathlib
import struct
import sys
import types
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import (
    MAX_DEPTH,
    describe,
    endless,
    is_container,
    is_jax_array,
    is_node,
    open_node,
)
from leafwise._core.statics._records import (
    check_ignored,
    compared_fields,
    field_names,
    is_frozen,
)
from leafwise._core.statics._settings import settings_key
from leafwise._core.statics._subclasses import (
    SCALARS,
    builtin_base,
    contents,
    needs_rebuild,
    own_attributes,
)

PLAIN = frozenset({str, int, types.NoneType, types.FunctionType, type})
"""Types whose own `==` is exact, so that their values are their own entries."""

_DOUBLES = struct.Struct("dd")
_BYTES_PER_PART = 64
_CALL_PARTIAL = functools.partial.__call__
_CONSTANTS = (
    *(type, types.ModuleType, enum.Enum, np.dtype, numbers.Number, pathlib.PurePath),
    *(jax.custom_jvp, jax.custom_vjp),  # Such as `jax.nn.relu`.
)


class StaticFieldError(TypeError):
    """A value that must be static holds a JAX array or a tracer."""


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


class Scan:
    """One pass over a value, which builds its key and notes how to copy it."""

    mutable = 0
    """How many parts can change. If any can, the value must be copied."""
    opaque = False
    """The key may change although nothing is copied, so it must not be remembered."""
    has_data = False
    """An auto field would show some part to JAX."""
    local = False
    """It holds a function or class that no module does, and with it any closed-over array."""
    size = 0
    """Roughly the number of parts."""

    def __init__(self, where: str) -> None:
        self._where = where
        self.borrowed: dict[int, Any] = {}
        """By `id`: the parts that a copy shares with the value."""
        self.rebuilt: list[Any] = []
        """The parts that `deepcopy` can't be trusted with, innermost first."""
        self._unread: list[Any] = []  # The parts with state that the key does not show.
        self._open_scalars: set[int] = set()

    def key(self, value: Any, depth: int) -> Any:
        """Give the key of `value`, which is nested `depth` levels deep."""
        cls = type(value)
        self.size += 1
        if cls in PLAIN:
            if cls is str:
                self.size += len(value) // _BYTES_PER_PART
            elif cls is not int and value is not None:
                self.local = self.local or _is_local(value)
            return value
        if cls is bool or value is ...:
            return cls, value
        if cls is float:
            return cls, _DOUBLES.pack(value, 0.0)
        if depth > MAX_DEPTH:
            raise endless(self._where)
        if cls is tuple:
            parts: Iterable[Any] | None = value
        elif is_jax_array(value):
            raise StaticFieldError(
                f"{self._where} is static() but holds a JAX array {describe(value)}.\n"
                "Static values are compared on every jit call. "
                "Declare it with array(), or auto() if it varies."
            )
        elif issubclass(cls, enum.Enum):
            if value.name not in cls.__members__:
                return self._opaque_key(value, depth)
            self.has_data |= is_node(value)
            return Identity(value)
        elif issubclass(cls, (np.ndarray, np.generic)):
            return self._numpy_key(value, depth)
        elif base := builtin_base(cls):
            try:
                return self._builtin_key(value, base, depth)
            except StaticFieldError:
                if is_node(value):
                    raise
                raise StaticFieldError(
                    f"{self._where} is static, but holds a JAX array: JAX does not look into a "
                    f"{cls.__name__}.\nKeep the arrays in a plain list, tuple or dict, and not "
                    "in a static() field."
                ) from None
        elif (parts := self._parts(value)) is None:
            return self._partial_key(value, depth) or self._opaque_key(value, depth)
        keys = []
        for part in parts or ():  # A comprehension would cost a second frame per level.
            keys.append(self.key(part, depth + 1))  # noqa: PERF401
        return cls, tuple(keys)

    def _numpy_key(self, value: Any, depth: int) -> Any:
        cls, array = type(value), np.asarray(value)
        if cls is not np.ndarray and issubclass(cls, np.ndarray) and value is np.ma.masked:
            self.borrowed[id(value)] = value
            return Identity(value)
        self.mutable += issubclass(cls, (np.ndarray, np.void))
        self.size += array.nbytes // _BYTES_PER_PART
        if array.dtype.hasobject:
            items = self.key(tuple(array.ravel().tolist()), depth + 1)
        else:
            self.has_data, items = True, array.tobytes()
        base = np.ndarray if issubclass(cls, np.ndarray) else cls
        return cls, array.dtype, array.shape, items, self._added_key(value, base, depth)

    def _builtin_key(self, value: Any, base: Any, depth: int) -> Any:
        cls = type(value)
        if base is float or base is complex:
            items: Any = _DOUBLES.pack(base.real.__get__(value), base.imag.__get__(value))
        elif base in SCALARS:
            (items,) = base.__getnewargs__(value)
            self.size += sys.getsizeof(items) // _BYTES_PER_PART
        else:
            self.mutable += base is not tuple and base is not frozenset
            self.has_data |= base is tuple and is_node(value) and not is_container(value)
            keys = []
            for part in contents(value, base):
                keys.append(self.key(part, depth + 1))  # noqa: PERF401
            # Counted, because two NaNs in a set have one key.
            unordered = base is set or base is frozenset
            items = frozenset(collections.Counter(keys).items()) if unordered else (*keys,)
        if cls is base:
            return cls, items
        if base not in SCALARS:
            return cls, items, self._added_key(value, base, depth)
        # Such constants are tested with `is`, and may refer to each other.
        self.borrowed[id(value)] = value
        if id(value) in self._open_scalars:
            return Identity(value)
        self._open_scalars.add(id(value))
        added = self._added_key(value, base, depth)
        self._open_scalars.remove(id(value))
        return cls, items, added

    def _added_key(self, value: Any, base: Any, depth: int) -> Any:
        """Give the key of the attributes that a subclass adds to `base`."""
        cls = type(value)
        if cls is base:
            return None
        attributes, key = own_attributes(value), None
        if attributes is not None:
            self.opaque = True
            if base is np.ndarray and issubclass(cls, np.ma.MaskedArray):
                # NumPy sets these two when the array is merely printed or sliced.
                attributes |= {"_fill_value": value.fill_value, "_sharedmask": None}
            if attributes:
                key = self.key(
                    {n: attributes[n] for n in sorted(attributes, key=str)}, depth + 1
                )
        if base not in SCALARS and needs_rebuild(cls, base):
            self.rebuilt.append(value)
        return key

    def _parts(self, value: Any) -> Iterable[Any] | None:
        """List the contents of a slice, a range or a record."""
        cls = type(value)
        if cls is slice or cls is range:
            return value.start, value.stop, value.step
        fields = compared_fields(cls)
        if fields is None or not (is_frozen(cls) or is_node(value)):
            return None
        self.mutable += not is_frozen(cls)
        self.opaque = True
        compared = dict(fields)
        check_ignored(value, compared, self._where)
        for name in field_names(cls):
            if name not in compared or compared[name] is not None:
                self._borrow(getattr(value, name, None))
                self._unread.append(value)
        values = [(getattr(value, name, ...), key) for name, key in fields]
        return [part if key is None else key(part) for part, key in values]

    def _partial_key(self, value: Any, depth: int) -> Any:
        """Give a key for a `functools.partial` that binds only constants, else `None`.

        Any other keeps its identity: its function may write to a list that it binds.
        """
        cls = type(value)
        if not issubclass(cls, functools.partial) or cls.__call__ is not _CALL_PARTIAL:
            return None
        search = Scan(self._where)
        named = *value.keywords.items(), *vars(value).items()
        try:
            key = search.key(
                (value.func, value.args, len(value.keywords), named), depth + 1
            )
        except (StaticFieldError, ValueError):
            return None
        if search.mutable or not all(map(_is_constant, search._unread)):
            return None
        self._borrow(value)
        return cls, key

    def _opaque_key(self, value: Any, depth: int) -> Any:
        cls = type(value)
        self._borrow(value)
        self._unread.append(value)
        if is_node(value):
            search = Scan(self._where)
            for child in open_node(value)[1]:
                search.key(child, depth + 1)
        elif cls.__eq__ is object.__eq__ and cls.__hash__ is object.__hash__:  # type: ignore[comparison-overlap]
            return value
        return cls, settings_key(value, _Opaque, self._where), _Opaque(value)

    def _borrow(self, value: Any) -> None:
        self.opaque = True
        self.borrowed[id(value)] = value


def _is_local(value: Any) -> bool:
    module = sys.modules.get(value.__module__)
    return module is None or vars(module).get(value.__name__) is not value


def _is_constant(value: Any) -> bool:
    """Tell whether `value` has no state that changes: a dtype, say, or `jnp.tanh`."""
    if issubclass(type(value), _CONSTANTS):
        return True
    if not callable(value) or is_node(value) or hasattr(type(value), "__getattr__"):
        return False
    owner = getattr(value, "__self__", None)
    return hasattr(value, "__name__") and (owner is None or type(owner) is types.ModuleType)
