"""One wrapper per user function, so that JAX's caches recognize it on the next call."""

import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_wrappers: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def per_function(function: Any, variant: Any, make: Callable[[Any], T]) -> T:
    """Give `make(function)`, made once for as long as a plain function or class lives.

    `make` gets a weak proxy of the function, or the wrapper would keep it alive.
    """
    if not isinstance(function, (types.FunctionType, type)):
        return make(function)
    known = _wrappers.setdefault(function, {})
    if variant not in known:
        known[variant] = make(weakref.proxy(function))
    return known[variant]
