"""Keep a `functools.cached_property` from holding a tracer past the end of its trace."""

import contextlib
import functools
import inspect
from typing import Any

from leafwise._core.fields import attributes
from leafwise._core.leaves import is_traced
from leafwise._core.support import cached_names
from leafwise._core.traversal import flatten


def guard_cached_properties(cls: type) -> None:
    """Make instances of `cls` cache a value only if it lives as long as their fields do."""
    for name in cached_names(cls):
        found = inspect.getattr_static(cls, name, None)
        if type(found) is functools.cached_property:
            found.__class__ = _CachedProperty


def guard_cached_slots(cls: type) -> None:
    """Do the same for a finished class with slots, where attrs caches in a `__getattr__`."""
    names, compute = cached_names(cls), getattr(cls, "__getattr__", None)
    if names and compute:

        @functools.wraps(compute)
        def __getattr__(self: Any, name: str) -> Any:  # noqa: N807
            value = compute(self, name)
            return _checked(self, name, value) if name in names else value

        type.__setattr__(cls, "__getattr__", __getattr__)


class _CachedProperty(functools.cached_property[Any]):
    def __get__(self, obj: Any, owner: Any = None) -> Any:
        value = super().__get__(obj, owner)
        return value if obj is None else _checked(obj, str(self.attrname), value)


def _checked(obj: Any, name: str, value: Any) -> Any:
    # A new trace appears if `jit` or a loop's body closes over `obj`, and reads it first.
    if (traces := _traces(value)) and not traces <= _traces(attributes(obj)):
        with contextlib.suppress(AttributeError):  # An override may have dropped it.
            object.__delattr__(obj, name)
    return value


def _traces(tree: Any) -> set[int]:
    try:
        leaves = flatten(tree)[0]
    except (TypeError, ValueError, AttributeError):  # It need not be a valid pytree.
        return set()
    # JAX has no public way to a tracer's trace. Without this one, no tracer is cached.
    return {id(getattr(leaf, "_trace", leaf)) for leaf in leaves if is_traced(leaf)}
