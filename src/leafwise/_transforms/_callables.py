"""Take a callable apart, and keep one wrapper per function, which JAX's caches recognize."""

import functools
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax.numpy as jnp

from leafwise._core.leaves import is_node
from leafwise._core.statics import freeze, is_frozen, thaw
from leafwise._core.traversal import Wrapper

T = TypeVar("T")

_FEW = 8
"""How many variants are remembered for one object."""

_tables: dict[int, tuple[weakref.ref[Any], Callable[[Hashable], list[Any]]]] = {}


def take_apart(fun: Any) -> tuple[Any, Any]:
    """Give the function and the owner of `fun`. The owner is passed like an argument.

    A pytree's method has both. A callable pytree or frozen record is only an owner, and
    anything else only a function.
    """
    if type(fun) is types.MethodType:
        return (fun.__func__, fun.__self__) if is_node(fun.__self__) else (fun, None)
    return (None, fun) if is_node(fun) or is_frozen(type(fun)) else (fun, None)


def unwrapped(fun: Any) -> Any:
    """Give what `fun` is below its decorators, such as `jax.jit`."""
    # A bound method and a proxy pass on the attributes of what they hold.
    while not issubclass(type(fun), types.MethodType | Wrapper):
        if "__wrapped__" not in getattr(fun, "__dict__", ()):
            break
        fun = fun.__wrapped__
    return fun


def state_of(fun: Any) -> Any:
    """Give the object that `fun` is, or is bound to. A function has none."""
    if type(fun := unwrapped(fun)) is types.MethodType:
        return fun.__self__
    is_function = isinstance(fun, types.FunctionType | type | jnp.ufunc)
    return None if is_function and not issubclass(type(fun), Wrapper) else fun


def is_model(fun: Any) -> bool:
    """Tell whether `fun` is a pytree with state, or a method of one."""
    return is_node(fun) and take_apart(fun)[1] is not None and state_of(fun) is not None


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


def note_recipe(function: Any, transform: Callable[..., Any], **options: Any) -> Any:
    """Record that `function` is `transform(function.__wrapped__, **options)`."""
    function._made_by = transform, function.__wrapped__, options
    return function


def per_function(function: Any, variant: Hashable, make: Callable[[Any], T]) -> T:
    """Give `make(function)`, made once for as long as a function or class lives.

    `make` gets a weak stand-in, or its result would keep the function alive. Any other
    callable may have changed since it was last seen, so nothing is remembered for it.
    """
    if state_of(function) is not None:
        return make(function)
    transform, inner, options = getattr(function, "__dict__", {}).get(
        "_made_by", [None] * 3
    )
    try:
        stand_in, settings = weakref.proxy(function), freeze(options)
    except TypeError:  # It has no weak references, or its options can't be compared.
        return make(function)
    # A decorator on top has copied the recipe, but wraps something else.
    if transform is None or inner is not function.__wrapped__:
        return remembered(function, variant, lambda: make(stand_in))
    key = variant, transform, settings
    return per_function(inner, key, lambda inner: make(transform(inner, **thaw(settings))))
