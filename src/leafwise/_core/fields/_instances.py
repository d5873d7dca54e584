"""Build and inspect instances without running their `__init__` or `__setattr__`."""

import types
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from leafwise._core.fields._layout import Layout
from leafwise._core.statics import is_frozen
from leafwise._core.support import (
    CACHED_HASH,
    cached_names,
    caches_hash,
    native_base,
    read_storage,
    slots_of,
)

# Python's and attrs' own bookkeeping, which no user would miss.
_DISPOSABLE = frozenset({"__orig_class__", "__weakref__", "__dict__", CACHED_HASH})


def is_plain_class(cls: type) -> bool:
    """Tell whether attributes are all the state that instances of `cls` have."""
    base = native_base(cls)
    return base in (object, types.SimpleNamespace) or issubclass(base, BaseException)


def descriptor_of(cls: type, name: str) -> Any:
    """Give the slot or property that stores attribute `name`, or `None`."""
    for base in cls.__mro__:
        if name in vars(base):
            found = vars(base)[name]
            return found if hasattr(type(found), "__set__") else None
    return None


def slot_names(cls: type) -> list[str]:
    """List the slots of `cls` that hold state, as opposed to caches."""
    return sorted(slots_of(cls).keys() - disposable_names(cls))


def disposable_names(cls: type) -> frozenset[str]:
    """Give the attributes that a round trip may drop: caches and bookkeeping."""
    return _DISPOSABLE | cached_names(cls)


def attributes(obj: Any) -> dict[str, Any]:
    """Give the state that `obj` stores in its slots and its `__dict__`, without caches."""
    found, disposable = read_storage(obj, slots_of(type(obj))), disposable_names(type(obj))
    return {name: value for name, value in found.items() if name not in disposable}


def build(cls: type, values: Mapping[str, Any]) -> Any:
    """Make an instance of `cls` that holds `values`."""
    obj = native_base(cls).__new__(cls)
    if caches_hash(cls):
        object.__setattr__(obj, CACHED_HASH, None)
    for name, value in values.items():
        object.__setattr__(obj, name, value)
    return obj


def check_buildable(layout: Layout) -> None:
    """Refuse a class whose instances can't be rebuilt from its fields."""
    cls = layout.cls
    if not is_plain_class(cls):
        raise TypeError(
            f"{cls.__name__} derives from the built-in {native_base(cls).__name__}, whose "
            "contents a round trip would drop. Keep them in a field, or write the "
            "callbacks yourself with jax.tree_util.register_pytree_with_keys."
        )
    if layout.bypass_setattr is False and is_frozen(cls):
        raise TypeError(
            f"{cls.__name__} is frozen, so it can't be rebuilt through its __setattr__. "
            "Leave out bypass_setattr=False."
        )
    # A `__setattr__` of the user's own may store a field anywhere.
    for field in () if layout.bypass_setattr is False else layout.fields:
        descriptor = descriptor_of(cls, field.name)
        is_read_only = isinstance(descriptor, property) and descriptor.fset is None
        if is_read_only or (descriptor is None and not cls.__dictoffset__):
            raise TypeError(
                f"{cls.__name__} has no slot {field.name!r}, or only a read-only property, so "
                "it can't be restored. List the attribute that stores the value instead."
            )


def refuse_unset(obj: Any, names: Collection[str], error: AttributeError) -> NoReturn:
    """Name the field whose absence raised `error`."""
    for name in names:
        if not hasattr(obj, name):
            raise AttributeError(
                f"{type(obj).__name__}.{name} is not set, so the instance can't be "
                "flattened. Give the field a default, or set it in __attrs_post_init__."
            ) from error
    raise error
