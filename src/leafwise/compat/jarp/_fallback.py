"""Run in Python what JAX can't trace."""

import functools
import logging
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, overload

import jax

from leafwise import filter_jit
from leafwise._core.leaves import is_array, is_traced
from leafwise._core.traversal import flatten, partition

P = ParamSpec("P")
R = TypeVar("R")

_REMEMBERED_STATICS = 1024

_logger = logging.getLogger("leafwise")


@overload
def fallback_jit(fun: Callable[P, R], **options: Any) -> Callable[P, R]: ...
@overload
def fallback_jit(**options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def fallback_jit(fun: Any = None, **options: Any) -> Any:
    """Compile `fun` as `filter_jit` does, and run it in Python where it can't be traced.

    ```python
    import jax.numpy as jnp
    from leafwise.compat import jarp

    magnitude = jarp.fallback_jit(lambda x: x if x > 0 else -x)
    assert magnitude(jnp.array(-2.0)) == 2
    ```

    After a `JAXTypeError` or a `JAXIndexError`, it logs a warning on the logger `leafwise`.
    Later calls with the same statics go straight to Python.

    Args:
        fun: A function, a method or a callable instance.
        **options: The options of [`filter_jit`][leafwise.filter_jit].
    """
    if fun is None:
        return functools.partial(fallback_jit, **options)
    return with_fallback(filter_jit(fun, **options), fun, is_array, _REMEMBERED_STATICS)


def with_fallback(
    traced: Callable[..., Any],
    in_python: Callable[P, R],
    is_dynamic: Callable[[Any], bool],
    limit: int,
) -> Callable[P, R]:
    """Give a function that tries `traced`, and remembers `limit` statics for which it fails."""
    untraceable: dict[Hashable, None] = {}
    lock = threading.Lock()
    name = getattr(in_python, "__qualname__", type(in_python).__name__)

    @functools.wraps(in_python, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        known = False
        if untraceable:
            statics, has_tracers = _statics((in_python, args, kwargs), is_dynamic)
            known = statics in untraceable
            # Python can't branch on a tracer, so inside a trace it is the last resort.
            if known and not has_tracers:
                return in_python(*args, **kwargs)
        try:
            return traced(*args, **kwargs)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            if not known:
                # As text: a handler that kept the error would keep the trace alive.
                _logger.warning(f"{name} can't be traced, so it runs in Python: {error}")
        # Read before the call, which may change its arguments.
        statics, _ = _statics((in_python, args, kwargs), is_dynamic)
        result = in_python(*args, **kwargs)
        with lock:
            untraceable[statics] = None
            if len(untraceable) > limit:
                del untraceable[next(iter(untraceable))]
        return result

    return call


def _statics(tree: Any, is_dynamic: Callable[[Any], bool]) -> tuple[Hashable, bool]:
    """Give a key for what is static in `tree`, and whether the rest holds a tracer."""
    leaves, form = flatten(tree)
    kept = [None if is_dynamic(leaf) else _without_closure(leaf) for leaf in leaves]
    return (form, partition(kept)[1]), any(map(is_traced, leaves))


def _without_closure(leaf: Any) -> Any:
    # A closure may hold large arrays.
    return leaf.__code__ if type(leaf) is types.FunctionType else leaf
