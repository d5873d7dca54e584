"""What `==` reads of an attrs instance or a dataclass, and what it ignores."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Container
from typing import Any

import attrs

from leafwise._core.leaves import describe, is_enum, is_jax_array, is_node, open_node
from leafwise._core.support import is_attrs_class, is_generated, signature_of, warn

_MAX_SEARCHED = 256  # An ignored field may be a large cache, or have a cycle.

_reported: weakref.WeakValueDictionary[tuple[int, type, str], Any] = (
    weakref.WeakValueDictionary()
)


def compared_fields(cls: type) -> list[tuple[str, Any]] | None:
    """List what a generated `__eq__` compares, as names with their key functions.

    Gives `None` for a class whose `__eq__` is written by hand.
    """
    method = cls.__eq__
    origin = getattr(getattr(method, "__code__", None), "co_qualname", "")
    if attrs.has(cls):
        if is_generated(method) or hasattr(method, "by_fields"):
            return [(f.name, f.eq_key) for f in attrs.fields(cls) if f.eq]
    elif dataclasses.is_dataclass(cls) and origin.startswith("__create_fn__."):
        return [(f.name, None) for f in dataclasses.fields(cls) if f.compare]
    return None


def is_frozen(cls: type) -> bool:
    """Tell whether `cls` is a frozen attrs class or dataclass."""
    for base in cls.__mro__:
        if is_attrs_class(base):
            return attrs.inspect(base).is_frozen
        if "__dataclass_params__" in vars(base):
            return bool(vars(base)["__dataclass_params__"].frozen)
    return False


def field_names(cls: type) -> list[str]:
    """List the fields of an attrs class or a dataclass."""
    fields = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
    return [field.name for field in fields]


def check_ignored(record: Any, compared: Container[str], where: str) -> None:
    """Warn, once for each, of a JAX array in a field that a static's `==` ignores."""
    for name in field_names(type(record)):
        if name not in compared:
            _check_field(record, name, compared, where)


def _check_field(record: Any, name: str, compared: Container[str], where: str) -> None:
    cls = type(record)
    array = _array_in(getattr(record, name, None))
    if array is None or (id(array), cls, name) in _reported:
        return
    if array is not getattr(record, name) or not _follows_from(cls, compared):
        warn(
            f"{where} is static, and its {cls.__name__}.{name} holds a JAX array "
            f"{describe(array)} but is left out of comparisons. A jitted function that reads "
            "this array keeps using the first one that it saw. Move the array to a data field."
        )
    _reported[id(array), cls, name] = array


def _follows_from(cls: type, compared: Container[str]) -> bool:
    """Tell whether the other fields are derived: `==` reads all that an instance is given."""
    parameters = signature_of(cls).parameters
    return is_frozen(cls) and all(p in compared or f"_{p}" in compared for p in parameters)


def _array_in(root: Any) -> Any:
    pending = collections.deque([root])
    for _ in range(_MAX_SEARCHED):
        if not pending:
            break
        value = pending.popleft()
        if is_jax_array(value):
            return value
        pending += itertools.islice(_parts_of(value), _MAX_SEARCHED)
    return None


def _parts_of(value: Any) -> Any:
    cls = type(value)
    if attrs.has(cls) or dataclasses.is_dataclass(cls):
        return [getattr(value, name, None) for name in field_names(cls)]
    if issubclass(cls, dict):
        return dict.values(value)
    if issubclass(cls, (list, tuple, collections.deque)):
        return value
    return open_node(value)[1] if is_node(value) and not is_enum(value) else ()
