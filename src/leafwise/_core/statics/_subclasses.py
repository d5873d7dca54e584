"""Read and copy an instance of a subclass of a built-in type, attributes included.

Everything goes through the built-in's own methods. A subclass may override them, or give
each attribute lookup to `__getitem__`, as dicts with attribute access do.
"""

import collections
import contextlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np

SCALARS = (str, bytes, int, float, complex)
_CONTAINERS = (dict, list, tuple, set, frozenset, bytearray, collections.deque)
_BASES = frozenset(
    {*SCALARS, *_CONTAINERS, collections.OrderedDict, collections.defaultdict, np.ndarray}
)
_COPY_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_FACTORY = vars(collections.defaultdict)["default_factory"]
_WRITTEN_IN_C = 1 << 8  # The flag of an immutable type.


def builtin_base(cls: type) -> Any:
    """Give the built-in value type that `cls` is or derives from, or `None`."""
    if cls in _BASES:
        return cls
    return (
        None
        if _BASES.isdisjoint(cls.__mro__)
        else next(filter(_BASES.__contains__, cls.__mro__))
    )


def contents(value: Any, base: Any) -> list[Any]:
    """List what a container holds: a dict's keys and then its values, and any setting."""
    if base is collections.defaultdict:
        return [*contents(value, dict), _FACTORY.__get__(value)]
    if issubclass(base, dict):
        return [*base.keys(value), *base.values(value)]
    if base is collections.deque:
        return [*base.__iter__(value), base.maxlen.__get__(value)]
    return [*base.__iter__(value)]


def own_attributes(value: Any) -> dict[str, Any] | None:
    """Give the attributes that a subclass adds, or `None` if it has no room for any."""
    cls = type(value)
    slots = [
        slot
        for base in cls.__mro__
        if vars(base).get("__slots__")
        for slot in vars(base).values()
        if type(slot) is types.MemberDescriptorType
    ]
    if not (slots or cls.__dictoffset__):
        return None
    stored = _dict_of(value)
    found = {"__dict__": ...} if stored is value else dict(stored or ())
    for slot in slots:
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    return found


def needs_rebuild(cls: type, base: Any) -> bool:
    """Tell whether to copy with `rebuild`, because `cls` gives `deepcopy` no guidance."""
    own = cls.__mro__[: cls.__mro__.index(base)]
    if base is np.ndarray:
        return bool(own)
    if not own or any(
        c.__flags__ & _WRITTEN_IN_C or "__deepcopy__" in vars(c) for c in own
    ):
        return False
    hooked = any(name in vars(c) for c in own for name in _COPY_HOOKS)
    return not hooked or hasattr(cls, "__getattr__")


def rebuild(value: Any, copy: Callable[[Any], Any]) -> Any:
    """Copy `value` without its class's help. `copy` copies a part."""
    cls = type(value)
    base = builtin_base(cls)
    if base is np.ndarray:
        new = np.ndarray.copy(value, "K")
        if np.asarray(value).dtype.hasobject:
            np.asarray(new)[...] = copy(np.asarray(value))
    elif base is tuple or base is frozenset:
        new = base.__new__(cls, map(copy, base.__iter__(value)))
    else:
        new = base.__new__(cls)
        if issubclass(base, dict):
            for key, item in base.items(value):
                base.__setitem__(new, copy(key), copy(item))
            if base is collections.defaultdict:
                _FACTORY.__set__(new, _FACTORY.__get__(value))
        elif base is collections.deque:
            base.__init__(new, map(copy, base.__iter__(value)), base.maxlen.__get__(value))
        else:
            base.__init__(new, map(copy, base.__iter__(value)))
    _copy_attributes(value, new, copy)
    return new


def _copy_attributes(value: Any, new: Any, copy: Callable[[Any], Any]) -> None:
    attributes, stored = own_attributes(value) or {}, _dict_of(value)
    if stored is value:
        del attributes["__dict__"]
        object.__setattr__(new, "__dict__", new)
    elif stored is not None:
        copied = {name: copy(attributes.pop(name)) for name in stored}
        object.__setattr__(new, "__dict__", copied)
    for slot, item in attributes.items():
        object.__setattr__(new, slot, copy(item))


def _dict_of(value: Any) -> Any:
    has_dict = type(value).__dictoffset__
    return object.__getattribute__(value, "__dict__") if has_dict else None
