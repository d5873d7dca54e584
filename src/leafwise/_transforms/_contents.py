"""Read and write what any object holds, as Python stores it and not as JAX sees it."""

import collections
import contextlib
import functools
import gc
import types
from collections.abc import ItemsView, ValuesView
from typing import Any

import numpy as np
import wrapt

from leafwise._core.fields import forget_role
from leafwise._core.support import read_storage, slots_of

ABSENT: Any = object()
"""The value at a step that an object does not have."""

WHOLE: Any = object()
"""The step that stands for all the items of a container."""

COLLECTIONS = (list, tuple, dict, collections.deque)
"""The classes whose steps are indices or keys. Any other object's are attribute names."""

_VIEWS = (ValuesView, ItemsView, map, filter, zip, enumerate, reversed, BaseException)
_KEPT_IN_C = {
    wrapt.ObjectProxy: ("__wrapped__",),
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}


def contents(holder: Any) -> dict[Any, Any]:
    """Give the items or the attributes of `holder`, by their steps."""
    cls = type(holder)  # Not `isinstance`, to which a proxy is what it wraps.
    if issubclass(cls, COLLECTIONS):
        return dict(holder.items() if issubclass(cls, dict) else enumerate(holder))
    for base, names in _KEPT_IN_C.items():
        if issubclass(cls, base):
            return {name: getattr(holder, name) for name in names}
    # Only the garbage collector sees what a view, an iterator or an error keeps in C.
    if issubclass(cls, _VIEWS) or cls is type(iter([])):
        return {f"<part {i}>": x for i, x in enumerate(gc.get_referents(holder))}
    return read_storage(holder, slots_of(cls))


def read(step: Any, holders: list[Any]) -> Any:
    """Give what the only one of `holders` has at `step`."""
    (holder,) = holders
    return holder[step] if issubclass(type(holder), COLLECTIONS) else getattr(holder, step)


def write(holder: Any, step: Any, value: Any) -> None:
    """Make `value` what `holder` has at `step`."""
    if step is WHOLE and isinstance(holder, np.ndarray):
        holder[...] = value
    elif step is WHOLE:
        holder.clear()
        (holder.update if isinstance(holder, (dict, set)) else holder.extend)(value)
    elif issubclass(type(holder), COLLECTIONS):
        holder[step] = value
    elif issubclass(type(holder), wrapt.ObjectProxy):
        setattr(holder, step, value)
    elif value is ABSENT:
        with contextlib.suppress(AttributeError):  # A cached property may be unread.
            object.__delattr__(holder, step)
    else:  # Converters and validators have run on the copy, and must not run twice.
        object.__setattr__(holder, step, value)
        forget_role(holder, step)
