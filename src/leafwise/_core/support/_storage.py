"""Where the instances of a class keep their state."""

import inspect
from functools import cached_property
from typing import Any, Generic

import attrs
import wrapt

from leafwise._core.support._attrs_internals import CACHED_HASH, is_attrs_class

_IMMUTABLE_TYPE = 1 << 8  # The flag of most classes that are written in C.


def native_base(cls: type) -> Any:
    """Give the nearest base of `cls` that is written in C. For most, that is `object`."""
    return next(filter(_is_native, cls.__mro__))


def _is_native(cls: Any) -> bool:
    has_native_new = getattr(vars(cls).get("__new__"), "__self__", None) is cls
    return cls is not Generic and (has_native_new or bool(cls.__flags__ & _IMMUTABLE_TYPE))


def slots_of(cls: type) -> dict[str, Any]:
    """Give the descriptors of the slots that `cls` and its bases declare, by name."""
    bases = [vars(base) for base in reversed(cls.__mro__) if "__slots__" in vars(base)]
    return {
        k: v for base in bases for k, v in base.items() if inspect.ismemberdescriptor(v)
    }


def read_storage(value: Any, slots: dict[str, Any]) -> dict[str, Any]:
    """Give all that `value` has in its `__dict__` and its `slots`, and run none of its code."""
    found: dict[str, Any] = {}
    # A proxy gives the `__dict__` of the object that it wraps, which may have none.
    if type(value).__dictoffset__ and not issubclass(type(value), wrapt.BaseObjectProxy):
        stored = object.__getattribute__(value, "__dict__")
        # Some dicts with attribute access are their own `__dict__`.
        found = {"__dict__": None} if stored is value else dict(stored)
    for name, slot in slots.items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:  # It is not set. `contextlib.suppress` would be slow.
            continue
    return found


def cached_names(cls: type) -> frozenset[str]:
    """Give the names of the `functools.cached_property` values of `cls`."""
    names: set[str] = set()
    for base in reversed(cls.__mro__[:-1]):
        members = vars(base)
        names.update(k for k in members if isinstance(members[k], cached_property))
        if is_attrs_class(base):
            # attrs keeps each in a slot. A field may also take the name over from a base.
            names.update(members.get("__slots__", ()))
            names.difference_update(attrs.fields_dict(base))
        names.difference_update(members.get("__dataclass_fields__", ()))
    return frozenset(names - {CACHED_HASH, "__weakref__", "__dict__"})
