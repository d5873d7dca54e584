"""Take a value apart by one level, and build one from such parts.

This goes through the built-in base, and not through the class's own hooks. A `__getstate__`
may leave something out, and a dict with attribute access trips `pickle` and `copy`.
"""

import collections
import functools
import gc
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from leafwise._core.statics._buffer import Buffer
from leafwise._core.statics._kinds import (
    KNOWN_BASES,
    MAPPINGS,
    SCALARS,
    Traits,
    traits_of,
)
from leafwise._core.support import CACHED_HASH, read_storage


class Node(NamedTuple):
    """What a value held when it was read, one level deep."""

    value: Any
    traits: Traits
    contents: Sequence[Any]
    attributes: dict[str, Any]

    def rebuild(self, copy: Callable[[Any], Any], made: dict[int, Any]) -> Any:
        """Build the value from a `copy` of each part, and enter it in `made` by its `id`."""
        value, (kind, base, slots, _), held, named = self
        empty = None
        if base is object or (kind == "container" and base is not np.ndarray):
            # It is entered before its parts are copied, since a part may refer back to it.
            empty = made[id(value)] = base.__new__(type(value))
        parts = list(map(copy, held))
        if kind == "constant" and all(map(operator.is_, parts, held)):
            return made.setdefault(id(value), value)
        new = made.setdefault(id(value), _build(type(value), base, parts, empty))
        for name, part in named.items():
            if name in slots:
                slots[name].__set__(new, copy(part))
            elif name == "__dict__":
                object.__setattr__(new, name, new)
            else:
                object.__getattribute__(new, "__dict__")[name] = copy(part)
        return new


def copy_parts(value: Any, copy: Callable[[Any], Any], made: dict[int, Any]) -> Any:
    """Build `value` anew around a `copy` of each part, and enter it in `made` by its `id`."""
    traits = traits_of(type(value))
    # A class with a `__deepcopy__`, such as a data frame, knows which parts it may share.
    has_own_copy = traits.kind != "container" and hasattr(type(value), "__deepcopy__")
    if has_own_copy or traits.base not in KNOWN_BASES:
        return made.setdefault(id(value), deepcopy(value))
    held: Any = contents(value, traits.base)
    return Node(value, traits, held, attributes(value, traits)).rebuild(copy, made)


def contents(value: Any, base: Any) -> Sequence[Any] | str | None:
    """List what `value` holds as an instance of `base`.

    Gives a name for a global object such as `np.tanh`, and `None` if it can't be read.
    """
    if base is object or base is types.SimpleNamespace:
        return ()
    if base not in KNOWN_BASES:
        return _reduced(value, base)
    if base is np.ndarray:
        if type(value) is not base and value is np.ma.masked:
            return "masked"
        array = np.asarray(value)
        return Buffer(array), *(array.ravel().tolist() if array.dtype.hasobject else ())
    if base in MAPPINGS or base is types.MappingProxyType:
        factory = value.default_factory if base is collections.defaultdict else None
        return factory, *itertools.chain.from_iterable(base.items(value))
    if base in SCALARS:
        return base.__getnewargs__(value)  # type: ignore[no-any-return]
    if base is functools.partial:
        return base.func.__get__(value), value.args, value.keywords
    if base is types.MethodType:
        return value.__func__, value.__self__
    if base is collections.deque:
        return value.maxlen, *base.__iter__(value)
    return [*base.__iter__(value)]


def _reduced(value: Any, base: Any) -> Sequence[Any] | str | None:
    """Ask pickle's protocol for state that is kept in C, as that of a random generator is.

    Gives a tuple for the whole state, and a list for what may be only a part of it.
    """
    if base is weakref.ref:
        return (value(),)
    if base.__module__ == "itertools":  # They warn when reduced, or fail, by version.
        return (repr(value),) if base is itertools.count else None
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        # A lock or a view of a dict, say. The garbage collector knows what it refers to,
        # but not how far an iterator has come.
        return None if issubclass(base, Iterator) else gc.get_referents(value)
    if isinstance(reduced, str):
        return reduced
    return *reduced[1:3], *(tuple(items or ()) for items in reduced[3:5])


def attributes(value: Any, traits: Traits) -> dict[str, Any]:
    """Give the attributes of `value`, without those that merely reading it may set."""
    found = read_storage(value, traits.slots)
    if CACHED_HASH in found:
        found[CACHED_HASH] = None
    for name in traits.derived:
        found.pop(name, None)
    if found and traits.base is np.ndarray and isinstance(value, np.ma.MaskedArray):
        # NumPy sets these two when the array is merely printed or sliced.
        found |= {"_fill_value": np.array(value.fill_value), "_sharedmask": False}
    return found


def _build(cls: Any, base: Any, parts: list[Any], empty: Any) -> Any:
    """Undo `contents`. A mutable container is made by filling `empty`."""
    if base is np.ndarray:
        array = parts[0].array(parts[1:])
        return array if cls is base else array.view(cls)
    if base is types.MappingProxyType:
        return base(dict(zip(parts[1::2], parts[2::2], strict=True)))
    if base is functools.partial:
        return base.__new__(cls, parts[0], *parts[1], **parts[2])
    if empty is None:
        return base.__new__(cls, *([parts] if base in (tuple, frozenset) else parts))
    if base in MAPPINGS:
        if base is collections.defaultdict:
            object.__setattr__(empty, "default_factory", parts[0])
        for key, item in zip(parts[1::2], parts[2::2], strict=True):
            base.__setitem__(empty, key, item)
    elif base is collections.deque:
        base.__init__(empty, parts[1:], parts[0])
    elif parts:
        base.__init__(empty, parts)
    return empty
