"""Read and write what any object holds, as Python stores it and not as JAX sees it."""

import collections
import contextlib
import enum
import functools
import gc
import types
from collections.abc import ItemsView, ValuesView
from typing import Any

import numpy as np
import wrapt

from leafwise._core.fields import forget_role
from leafwise._core.leaves import is_jax_array

ABSENT: Any = object()
"""The value at a step that an object does not have."""

WHOLE: Any = object()
"""The step that stands for all the items of a container."""

COLLECTIONS = (list, tuple, dict, collections.deque)
"""The classes whose steps are indices or keys. Any other object's are attribute names."""

_ATOMS = (str, bytes, int, float, complex, type, enum.Enum, types.ModuleType, np.generic)
_VIEWS = (ValuesView, ItemsView, map, filter, zip, enumerate, reversed, BaseException)
_KEPT_IN_C = {
    wrapt.ObjectProxy: ("__wrapped__",),
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}


def is_atom(value: Any) -> bool:
    """Tell whether `value` has no parts that a user's function could change."""
    return value is None or issubclass(type(value), _ATOMS) or is_jax_array(value)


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
    found = dict(vars(holder)) if cls.__dictoffset__ else {}
    for base in cls.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                # Not `getattr`, which would compute a slotted class's cached property.
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(holder)
    return found


def variables(function: Any) -> dict[str, Any]:
    """Give what a Python function closes over, and the globals that its code names."""
    scope, codes = function.__globals__, [function.__code__]
    if str(scope.get("__name__")).startswith("jax."):  # JAX looks after its own tracers.
        return {"__wrapped__": vars(function).get("__wrapped__")}
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is types.CodeType]
    named = {name: scope.get(name) for code in codes for name in code.co_names}
    # The functions of other modules would lead to half the process.
    found = {
        name: value
        for name, value in named.items()
        if type(value) is not types.FunctionType or value.__globals__ is scope
    }
    for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not yet assigned.
            found[name] = cell.cell_contents
    return found | {
        "__defaults__": function.__defaults__,
        **(function.__kwdefaults__ or {}),
    }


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
