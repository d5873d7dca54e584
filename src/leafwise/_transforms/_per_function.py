"""One wrapper per user function, so that JAX's caches recognize it on the next call."""

import functools
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax.numpy as jnp

from leafwise._core.statics import StaticFieldError, freeze, thaw
from leafwise._core.traversal import Wrapper
from leafwise._transforms._transformed import Transformed

T = TypeVar("T")

_FEW = 8
"""How many variants are remembered for one object."""

_tables: dict[int, tuple[weakref.ref[Any], Callable[[Hashable], list[Any]]]] = {}
_recipes: "weakref.WeakKeyDictionary[Any, tuple[Any, dict[str, Any]]]" = (
    weakref.WeakKeyDictionary()
)


def remembered(anchor: Any, variant: Hashable, make: Callable[[], T]) -> T:
    """Give `make()`, made once for as long as the very object `anchor` lives.

    Neither the result nor `variant` may refer to `anchor`, or it would live for good.
    """
    key = id(anchor)
    if key not in _tables:
        try:
            # The default keeps the table reachable while the interpreter shuts down.
            watcher = weakref.ref(anchor, lambda _, tables=_tables: tables.pop(key, None))  # type: ignore[misc]
        except TypeError:
            return make()
        _tables.setdefault(key, (watcher, functools.lru_cache(_FEW)(lambda _: [])))
    slot = _tables[key][1](variant)
    if not slot:
        slot.append(make())
    return slot[0]


def note_recipe(function: T, transform: Callable[..., Any], **options: Any) -> T:
    """Record that `function` is `transform(function.__wrapped__, **options)`."""
    _recipes[function] = transform, options
    return function


def per_function(function: Any, variant: Hashable, make: Callable[[Any], T]) -> T:
    """Give `make(function)`, made once for as long as a function or class lives.

    `make` gets a weak stand-in, or its result would keep the function alive. Any other
    callable may have changed since it was last seen, so nothing is remembered for it.
    """
    if not is_function(function):
        return make(function)
    if (
        issubclass(type(function), (types.FunctionType, Transformed))
        and function in _recipes
    ):
        transform, options = _recipes[function]
        try:
            settings = freeze(options)
        except StaticFieldError:
            return make(function)
        return per_function(
            function.__wrapped__,
            (variant, transform, settings),
            lambda inner: make(transform(inner, **thaw(settings))),
        )
    try:
        stand_in = weakref.proxy(function)
    except TypeError:
        return make(function)
    return remembered(function, variant, lambda: make(stand_in))


def is_function(value: Any) -> bool:
    """Tell a function, also under a decorator such as `jax.jit`, from an object with state."""
    if issubclass(type(value), (types.FunctionType, type, jnp.ufunc)):
        return True
    if issubclass(type(value), (types.MethodType, Wrapper)):
        return False
    # Only an attribute of its own counts: a bound method passes on that of its function.
    return "__wrapped__" in getattr(value, "__dict__", ()) and is_function(
        value.__wrapped__
    )
