"""All that leafwise knows about attrs beyond its public API.

The mark of its classes, the file name of its generated code, the slot of a cached hash,
the class of a field specifier, and the globals of a generated `__init__`.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from leafwise._core._source import with_globals

GENERATED_FILE = "<attrs generated"
"""How the file name of a generated method starts."""

CACHED_HASH = "_attrs_cached_hash"

Specifier: type = type(attrs.field())


def is_attrs_class(cls: type) -> bool:
    """Tell whether attrs has decorated `cls` itself. `attrs.has` also accepts a subclass."""
    return "__attrs_attrs__" in vars(cls)


def caches_hash(cls: type) -> bool:
    """Tell whether instances of `cls` store their hash."""
    return any(
        attrs.inspect(base).hashability.name == "HASHABLE_CACHED"
        for base in cls.__mro__
        if is_attrs_class(base)
    )


class _CachedHash(int):
    """A hash that pickles and copies as `None`, since it holds in one process only."""

    def __reduce__(self) -> tuple[Any, ...]:
        return types.NoneType, ()


def cached(compute: Callable[[Any], int]) -> Callable[[Any], int]:
    """Make a `__hash__` that stores its result where attrs would."""

    def __hash__(self: Any) -> int:  # noqa: N807
        known = getattr(self, CACHED_HASH, None)
        if known is None:
            known = _CachedHash(compute(self))
            object.__setattr__(self, CACHED_HASH, known)
        return known

    return __hash__


def init_name(cls: type) -> str:
    """Give the name under which `cls` holds the initializer that attrs generated."""
    return "__init__" if attrs.inspect(cls).added_init else "__attrs_init__"


def plain_init(init: Any) -> Any:
    """Copy a generated initializer, with globals that a bytecode tracer can follow."""
    namespace = {**init.__globals__, "_cached_setattr_get": _setter}
    # attrs copies the name of the class's module, where a tracer would seek the globals.
    namespace.pop("__name__", None)
    return with_globals(init, namespace)


def setattr_hooks(setter: Any) -> dict[str, tuple[Any, Any, bool]] | None:
    """Give the `on_setattr` hooks that a generated `__setattr__` runs, or `None` for another.

    By name: the field, its hook, and whether the hook is a generator.
    """
    names = getattr(getattr(setter, "__code__", None), "co_freevars", ())
    if "sa_attrs" not in names:
        return None
    entries = setter.__closure__[names.index("sa_attrs")].cell_contents
    # Generators are hooks only after attrs 26.1, whose entries have no third item.
    return {
        name: (field, hook, bool(more) and inspect.isgeneratorfunction(hook))
        for name, (field, hook, *more) in entries.items()
    }


def store(obj: Any, name: str, value: Any) -> None:
    """Call `object.__setattr__`, which a tracer knows only when it is spelt out."""
    object.__setattr__(obj, name, value)


def _setter(obj: Any) -> Callable[[str, Any], None]:
    return lambda name, value: store(obj, name, value)


@contextlib.contextmanager
def with_factory(init: Any, field: str, factory: Callable[[], Any]) -> Iterator[None]:
    """Make a generated initializer call `factory` for the default of `field`."""
    name = f"__attr_factory_{field}"
    previous, init.__globals__[name] = init.__globals__[name], factory
    try:
        yield
    finally:
        init.__globals__[name] = previous
