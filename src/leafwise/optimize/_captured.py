"""The data that a function reads from outside its arguments.

Compiled code is reused from one fit to the next, and holds such data as constants. A
user who rebinds `y` in a notebook and fits again must not get the old fit.
"""

import contextlib
import dis
import functools
import gc
import hashlib
import itertools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from leafwise._classes import Partial
from leafwise._core import (
    Identity,
    attributes,
    flatten,
    freeze,
    is_array,
    is_inexact,
    is_jax_array,
    is_plain_class,
    is_traced,
)
from leafwise._transforms import per_function

_MAX_LEVELS = 6
_MAX_REMEMBERED = 256
_SCALARS = (bool, int, float, complex, str)

_contents: dict[int, tuple[weakref.ref[Any], Any]] = {}
"""By `id`: each NumPy array that a function has captured, and what it held then."""


def is_argument(leaf: Any) -> bool:
    """Tell whether a leaf of `args`, or of a callable pytree, is traced."""
    return is_array(leaf) or is_inexact(leaf)


class Captured:
    """A key that changes when the data behind a function or its opaque arguments do."""

    def __init__(self, function: Any, args: Any) -> None:
        self._roots = function, args
        plain = type(function) is types.FunctionType
        anchor = function if plain else type(function)
        self._aliases: dict[Any, Any] = per_function(anchor, Captured, lambda _: {})
        found = self._read()
        self.key = self._aliases.get(found, found)

    def note_own_changes(self) -> None:
        """After a trace, excuse what the function itself changed, such as a counter."""
        if (found := self._read()) != self.key:
            if len(self._aliases) >= 16:
                self._aliases.clear()
            self._aliases[found] = self.key

    def _read(self) -> tuple[Any, ...]:
        function, args = self._roots
        seen = {id(leaf): leaf for leaf in flatten(function)[0] if is_argument(leaf)}
        home = getattr(getattr(function, "func", function), "__module__", None)
        roots = [function, *itertools.filterfalse(is_argument, flatten(args)[0])]
        return tuple(key for root in roots for key in _keys(root, home, seen, 0))


def _array_key(array: Any) -> Any:
    contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    key = array.dtype, array.shape, hashlib.sha256(contents.data).digest()
    if isinstance(array, np.ndarray):
        # For as long as any trace holds it, JAX reuses its first conversion of an array,
        # although the contents or the x64 mode have changed.
        state = key, jax.dtypes.canonicalize_dtype(array.dtype)
        reference, earlier = _contents.get(id(array), (None, state))
        if earlier != state and reference is not None and reference() is array:
            jax.clear_caches()
            gc.collect()
        if len(_contents) >= _MAX_REMEMBERED:
            del _contents[next(iter(_contents))]
        _contents[id(array)] = weakref.ref(array), state
    return key


def _keys(value: Any, home: str | None, seen: dict[int, Any], level: int) -> Iterator[Any]:
    if id(value) in seen:
        return
    if is_jax_array(value):
        if not is_traced(value):
            yield Identity(value)
    elif is_array(value):
        yield _array_key(value)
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
    # It may be no sound tree.
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        parts = [leaf for leaf in flatten(value)[0] if leaf is not value]
    if not parts and is_plain_class(type(value)):
        parts = list(attributes(value).values())
    if callable(value) and isinstance(type(value).__call__, types.FunctionType):
        parts.append(type(value).__call__)
    return parts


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
