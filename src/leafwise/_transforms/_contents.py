"""Read and write what any object holds, as Python stores it and not as JAX sees it."""

import collections
import contextlib
import enum
import functools
import gc
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import jax.tree_util as jtu
import numpy as np
import wrapt

from leafwise._core.fields import attributes, forget_role
from leafwise._core.leaves import Key, is_jax_array, is_node, step_of

ABSENT: Any = object()
"""The value at a key that an object does not have."""

IMMUTABLE = (tuple, types.MethodType, functools.partial)
"""The holders that must be built again in order to hold something else."""

_ATOMS = (str, bytes, int, float, complex, type, enum.Enum, types.ModuleType, np.generic)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SAMPLE = 1 << 20


def is_atom(value: Any) -> bool:
    """Tell whether `value` has no parts that a user's function could change."""
    cls = type(value)
    if value is None or issubclass(cls, _ATOMS) or is_jax_array(value):
        return True
    library = _library(cls)
    return library in ("jax", "jaxlib", "numpy") and not (
        issubclass(cls, np.ndarray) or cls in _GENERATORS or is_node(value)
    )


def _library(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def contents(holder: Any) -> dict[Key, Any]:
    """Give the items or the attributes of `holder`."""
    cls = type(holder)
    if issubclass(cls, (list, tuple, collections.deque)):
        return {jtu.SequenceKey(index): item for index, item in enumerate(holder)}
    if issubclass(cls, dict):
        return {jtu.DictKey(key): item for key, item in dict.items(holder)}
    if cls is types.MethodType:
        found = {"__self__": holder.__self__}
    elif issubclass(cls, functools.partial):
        found = {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    elif issubclass(cls, wrapt.ObjectProxy):
        found = {"__wrapped__": holder.__wrapped__}
    elif str(cls.__module__).startswith("leafwise._vectors."):
        found = {"statics": getattr(holder, "statics", None)}  # The rest is its own notes.
    elif _library(cls) in sys.stdlib_module_names and not _is_record(holder):
        found = {}  # What a logger or a file does to itself is no state of the user's.
    else:
        found = attributes(holder)
        if not is_node(holder):  # A cached property may keep a tracer.
            found.update(getattr(holder, "__dict__", ()))
    return {jtu.GetAttrKey(name): value for name, value in found.items()}


def _is_record(holder: Any) -> bool:
    # A class that `make_dataclass` or a metaclass made may name a standard module.
    cls = type(holder)
    is_own = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls
    return cls.__name__.endswith(("Namespace", "UserDict", "UserList")) or (
        is_own and cls.__module__ != "builtins"
    )


def captured(holder: Any) -> dict[Key, Any]:
    """Give the `contents` of `holder`, or else what a closure, an iterator or a view reads."""
    if type(holder) is types.FunctionType:
        return _closed_over(holder)
    if (found := contents(holder)) or _library(type(holder)) not in (
        "builtins",
        "itertools",
    ):
        return found
    parts = () if type(holder) is types.TracebackType else gc.get_referents(holder)
    return {jtu.SequenceKey(index): part for index, part in enumerate(parts)}


def _closed_over(function: Any) -> dict[Key, Any]:
    if str(function.__globals__.get("__name__")).startswith("jax."):
        return {}
    found = {"__defaults__": function.__defaults__, **(function.__kwdefaults__ or {})}
    names = function.__code__.co_freevars
    for name, cell in zip(names, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not yet assigned.
            found[name] = cell.cell_contents
    return {jtu.GetAttrKey(name): value for name, value in found.items()}


def bulk(holder: Any) -> Any:
    """Copy what `holder` has beside its `contents`, so that `==` shows a change."""
    cls = type(holder)
    if issubclass(cls, np.ndarray):
        array = np.asarray(holder)
        return array.shape, array.flat[:: 1 + array.size // _SAMPLE].tobytes()
    if cls in _GENERATORS:
        return pickle.dumps(holder)
    if issubclass(cls, (set, bytearray)):
        return holder.copy()
    if issubclass(cls, (list, collections.deque)):
        return len(holder)
    return list(holder) if issubclass(cls, collections.OrderedDict) else None


def reader(key: Key) -> Callable[[Any, Any], Any]:
    """Give the function that reads a holder at the step of `key`."""
    return getattr if type(key) is jtu.GetAttrKey else operator.getitem


def writer(key: Key, value: Any) -> Callable[[Any, Any, Any], None]:
    """Give the function of a holder, a step and a value that stores `value` at `key`."""
    if type(key) is jtu.GetAttrKey:
        return _delete_attribute if value is ABSENT else _set_attribute
    return _delete_item if value is ABSENT else operator.setitem


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    # Converters and validators have run on the copy, and must not run twice.
    is_proxy = issubclass(type(holder), wrapt.ObjectProxy)
    (setattr if is_proxy else object.__setattr__)(holder, name, value)
    forget_role(holder, name)


def _delete_attribute(holder: Any, name: str, _: Any) -> None:
    object.__delattr__(holder, name)


def _delete_item(holder: Any, key: Any, _: Any) -> None:
    del holder[key]


def refill(holder: Any, _: Any, source: Any) -> None:
    """Give a container or a NumPy array all the items of `source`, in place of its own."""
    if isinstance(holder, np.ndarray):
        holder[...] = source
        return
    holder.clear()
    (holder.update if isinstance(holder, (dict, set)) else holder.extend)(source)


def restore(holder: Any, before: dict[Key, Any], old_bulk: Any) -> None:
    """Give `holder` back the `contents` and the `bulk` that it had."""
    if isinstance(holder, np.ndarray):
        if holder.size < _SAMPLE and not holder.dtype.hasobject:
            refill(
                holder, None, np.frombuffer(old_bulk[1], holder.dtype).reshape(holder.shape)
            )
    elif type(holder) in _GENERATORS:
        old = pickle.loads(old_bulk)  # noqa: S301
        if type(holder) is np.random.Generator:
            holder.bit_generator.state = old.bit_generator.state
        else:
            holder.__setstate__(old.__getstate__())
    elif isinstance(holder, (set, bytearray)):
        refill(holder, None, old_bulk)
    elif isinstance(holder, dict):
        refill(holder, None, {key.key: item for key, item in before.items()})
    elif isinstance(holder, (list, collections.deque)):
        refill(holder, None, before.values())
    else:
        for key, value in (dict.fromkeys(contents(holder), ABSENT) | before).items():
            writer(key, value)(holder, step_of(key), value)
