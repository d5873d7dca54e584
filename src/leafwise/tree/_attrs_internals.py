"""All that leafwise knows about attrs beyond its public API.

Three things: the slot of a cached hash, the class of a field specifier, and the
source of the generated `__init__`, which attrs keeps in `linecache`.
"""

import itertools
import linecache
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from leafwise.tree._source import compile_source

CACHED_HASH = "_attrs_cached_hash"

Specifier: type = type(attrs.field())

_ASSIGNMENT = re.compile(r"^( +)self\.(\w+) = (.+)$")


def caches_hash(cls: type) -> bool:
    """Tell whether instances of `cls` store their hash."""
    return any(
        attrs.inspect(base).hashability.name == "HASHABLE_CACHED"
        for base in cls.__mro__
        if "__attrs_attrs__" in vars(base)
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


def extend_init(
    cls: type, lines: Sequence[str], names: Mapping[str, Any], *, bypass_setattr: bool
) -> None:
    """Append `lines` to the initializer that attrs generated for `cls`.

    A validator per field would do the same through the public API, at three times
    the cost per instance. `names` are the globals that the lines use. With
    `bypass_setattr`, the initializer stores fields without the class's `__setattr__`.
    """
    init = vars(cls)["__init__" if attrs.inspect(cls).added_init else "__attrs_init__"]
    code = init.__code__
    header, *rest = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :] or [""]
    if not header.startswith("def "):
        return  # Both edits only do earlier or faster what happens anyway.
    body = [*itertools.takewhile(lambda line: line[0].isspace(), rest)]
    if bypass_setattr:
        body = [_ASSIGNMENT.sub(r"\1_leafwise_set(self, '\2', \3)", line) for line in body]
    source = "\n".join(["".join([header, *body]).rstrip(), *lines, ""])
    module = compile_source(source, f"{cls.__module__}.{cls.__qualname__}.__init__")
    # attrs gives each class its own globals, so these names reach nothing else.
    init.__globals__.update(names, _leafwise_set=object.__setattr__)
    init.__code__ = next(c for c in module.co_consts if isinstance(c, types.CodeType))
