"""The data that a function reads from outside its arguments.

Compiled code is reused from one fit to the next, and holds such data as constants. A
user who rebinds `y` in a notebook and fits again must not get the old fit.
"""

import contextlib
import dis
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from leafwise.tree._arrays import is_array, is_inexact, is_jax_array, is_traced
from leafwise.tree._flatten import flatten
from leafwise.tree._instances import attributes, is_plain_class
from leafwise.tree._partial import Partial
from leafwise.tree._static import Identity, freeze

_MAX_LEVELS = 6
_SCALARS = (bool, int, float, complex, str)


def captured(function: Any) -> tuple[Any, ...]:
    """Give a key that changes when the arrays or numbers that `function` reads do."""
    # The arrays of a callable that is a pytree are arguments already.
    seen = {
        id(leaf): leaf
        for leaf in flatten(function)[0]
        if is_array(leaf) or is_inexact(leaf)
    }
    inner = getattr(function, "func", function)
    return tuple(_keys(function, getattr(inner, "__module__", None), seen, 0))


def _keys(value: Any, home: str | None, seen: dict[int, Any], level: int) -> Iterator[Any]:
    if id(value) in seen:
        return
    if is_jax_array(value):
        if not is_traced(value):
            yield Identity(value)
    elif is_array(value):
        contents = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        yield value.dtype, value.shape, hashlib.sha256(contents.data).digest()
    elif type(value) in _SCALARS:
        yield freeze(value)
    elif level < _MAX_LEVELS:
        seen[id(value)] = value
        if isinstance(value, types.FunctionType) and level:
            yield Identity(value.__code__)
        for part in _parts(value, home):
            yield from _keys(part, home, seen, level + 1)


def _parts(value: Any, home: str | None) -> list[Any]:
    if isinstance(value, types.FunctionType):
        return list(_read_by(value)) if value.__module__ == home else []
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, (functools.partial, Partial)):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (type, types.ModuleType)):
        return []
    parts = []
    with contextlib.suppress(
        TypeError, ValueError, AttributeError
    ):  # It may be no sound tree.
        parts = [leaf for leaf in flatten(value)[0] if leaf is not value]
    if not parts and is_plain_class(type(value)):
        parts = list(attributes(value).values())
    if callable(value) and isinstance(type(value).__call__, types.FunctionType):
        parts.append(type(value).__call__)
    # Ints and strings in a container are often a log that the function itself keeps.
    return [part for part in parts if type(part) not in (int, str)]


def _read_by(function: types.FunctionType) -> Iterator[Any]:
    """Yield the globals and closure variables that `function` reads and does not assign."""
    code = function.__code__
    steps = list(_instructions(code))
    assigned = {
        step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }
    for name in dict.fromkeys(
        step.argval for step in steps if step.opname == "LOAD_GLOBAL"
    ):
        if name in function.__globals__ and name not in assigned:
            yield function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not yet bound.
            if name not in assigned:
                yield cell.cell_contents
    yield function.__defaults__, function.__kwdefaults__


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
