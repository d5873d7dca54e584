"""Read and write what any object holds, as Python stores it and not as JAX sees it."""

import collections
import contextlib
import enum
import functools
import gc
import operator
import types
from collections.abc import Callable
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
_VIEWS = (type({}.values()), type({}.items()), type(iter([])), map, filter, zip, enumerate)


def is_atom(value: Any) -> bool:
    """Tell whether `value` has no parts that a user's function could change."""
    return value is None or issubclass(type(value), _ATOMS) or is_jax_array(value)


def contents(holder: Any) -> dict[Any, Any]:
    """Give the items or the attributes of `holder`, by their steps."""
    cls = type(holder)
    if issubclass(cls, COLLECTIONS):
        return dict(holder.items() if issubclass(cls, dict) else enumerate(holder))
    if issubclass(cls, wrapt.ObjectProxy):
        return {"__wrapped__": holder.__wrapped__}
    if cls is types.MethodType:
        return {"__self__": holder.__self__, "__func__": holder.__func__}
    if issubclass(cls, functools.partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if issubclass(cls, _VIEWS):  # Only the garbage collector sees what these hold.
        return {f"<part {i}>": x for i, x in enumerate(gc.get_referents(holder))}
    found = dict(vars(holder)) if cls.__dictoffset__ else {}
    if issubclass(cls, BaseException):
        found["args"] = holder.args
    for base in cls.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                # Not `getattr`, which would compute a slotted class's cached property.
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(holder)
    return found


def variables(function: Any, *, with_globals: bool) -> dict[str, Any]:
    """Give what a Python function closes over, and the globals that its code names."""
    scope, code = function.__globals__, function.__code__
    if str(scope.get("__name__")).startswith("jax."):  # JAX looks after its own tracers.
        return {}
    found = {"__defaults__": function.__defaults__, **(function.__kwdefaults__ or {})}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not yet assigned.
            found[name] = cell.cell_contents
    codes = [code] if with_globals else []
    for each in codes:
        codes += [inner for inner in each.co_consts if type(inner) is types.CodeType]
        for name in scope.keys() & each.co_names:
            # Functions of other modules would lead to half the process.
            if (
                type(value := scope[name]) is not types.FunctionType
                or value.__globals__ is scope
            ):
                found[name] = value
    return found


def reader(holder: Any) -> Callable[[Any, Any], Any]:
    """Give the function that reads an object like `holder` at a step."""
    return operator.getitem if issubclass(type(holder), COLLECTIONS) else getattr


def writer(holder: Any, step: Any, value: Any) -> Callable[[Any, Any, Any], None]:
    """Give the function of a holder, a step and a value that makes such a change."""
    if step is WHOLE:
        return _refill
    if issubclass(type(holder), COLLECTIONS):
        return operator.setitem
    if issubclass(type(holder), wrapt.ObjectProxy):
        return setattr
    return _delete_attribute if value is ABSENT else _set_attribute


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    # Converters and validators have run on the copy, and must not run twice.
    object.__setattr__(holder, name, value)
    forget_role(holder, name)


def _delete_attribute(holder: Any, name: str, _: Any) -> None:
    with contextlib.suppress(AttributeError):  # A cached property may never have been read.
        object.__delattr__(holder, name)


def _refill(holder: Any, _: Any, items: Any) -> None:
    if isinstance(holder, np.ndarray):
        holder[...] = items
    else:
        holder.clear()
        (holder.update if isinstance(holder, (dict, set)) else holder.extend)(items)


def items_of(holder: Any, found: dict[Any, Any]) -> Any:
    """Give what to write at `WHOLE`, so that `holder` has the contents `found`."""
    if isinstance(holder, COLLECTIONS):
        return found if isinstance(holder, dict) else list(found.values())
    return holder.copy()
