"""All that leafwise knows about attrs beyond its public API.

The slot of a cached hash, the class of a field specifier, the hooks in a generated
`__setattr__`, and the generated `__init__`: its globals, and its source in `linecache`.
"""

import contextlib
import itertools
import linecache
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from leafwise._core._source import compile_source

CACHED_HASH = "_attrs_cached_hash"

Specifier: type = type(attrs.field())

_ASSIGNMENT = re.compile(r"^( +)self\.(\w+) = (.+)$")
_RUN_HOOKS = """\
def __setattr__(self, name, value):
    if name in hooks:
        field, hook = hooks[name]
        value = hook(self, field, value)
    store(self, name, value)
"""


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


def generated_init(cls: type) -> Any:
    """Give the initializer that attrs generated for `cls`."""
    return vars(cls)["__init__" if attrs.inspect(cls).added_init else "__attrs_init__"]


def extend_init(
    cls: type,
    lines: Sequence[str],
    names: Mapping[str, Any],
    *,
    bypass_setattr: bool,
    twin: type | None = None,
) -> None:
    """Append `lines` to the initializer that attrs generated for `cls`.

    A validator per field would do the same through the public API, at three times
    the cost per instance. `names` are the globals that the lines use. With
    `bypass_setattr`, the initializer stores fields without the class's `__setattr__`,
    and does so faster if it is given the class's `unfrozen_twin`.
    """
    init = generated_init(cls)
    code = init.__code__
    header, *rest = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :] or [""]
    if not header.startswith("def "):
        return  # Both edits only do earlier or faster what happens anyway.
    body = [*itertools.takewhile(lambda line: line[0].isspace(), rest)]
    if bypass_setattr:
        body = _through_twin(body) if twin else _bypassing(body)
    source = "\n".join(["".join([header, *body]).rstrip(), *lines, ""])
    module = compile_source(source, f"{cls.__module__}.{cls.__qualname__}.__init__")
    # attrs gives each class its own globals, so these names reach nothing else.
    init.__globals__.update(
        names,
        _leafwise_set=object.__setattr__,
        _leafwise_become=vars(object)["__class__"].__set__,
        _leafwise_type=type,
        _leafwise_class=cls,
        _leafwise_twin=twin,
    )
    init.__code__ = next(c for c in module.co_consts if isinstance(c, types.CodeType))


def _bypassing(body: Sequence[str]) -> list[str]:
    return [_ASSIGNMENT.sub(r"\1_leafwise_set(self, '\2', \3)", line) for line in body]


def _through_twin(body: Sequence[str]) -> list[str]:
    """Compute all values, and then store them while the instance is a twin.

    So no user's code sees the twin, and no exception leaves one behind.
    """
    found = {
        n: match[2] for n, line in enumerate(body) if (match := _ASSIGNMENT.match(line))
    }
    end = max(found, default=-1) + 1
    values = [_ASSIGNMENT.sub(r"\1_leafwise_value_\2 = \3", line) for line in body[:end]]
    if not found or any(re.search(r"\bself\b", line) for line in values):
        return _bypassing(body)
    fields = dict.fromkeys(found.values())
    stores = [f"        self.{name} = _leafwise_value_{name}\n" for name in fields]
    return [
        *values,
        "    if _leafwise_type(self) is _leafwise_class:\n",
        "        _leafwise_become(self, _leafwise_twin)\n",
        *stores,
        "        self.__class__ = _leafwise_class\n",
        "    else:\n",
        *_bypassing(stores),
        *body[end:],
    ]


def plain_init(init: Any, names: Mapping[str, Any]) -> Callable[..., None]:
    """Copy a generated initializer for a bytecode tracer, with `names` as further globals."""
    setters = {"_cached_setattr_get": _setter, "_leafwise_set": store}
    namespace = {**init.__globals__, **names, **setters}
    namespace["_leafwise_class"] = None  # A tracer can't follow a change of class.
    # attrs copies the name of the class's module, where a tracer would seek the globals.
    namespace.pop("__name__", None)
    copy = types.FunctionType(init.__code__, namespace, init.__name__, init.__defaults__)
    copy.__kwdefaults__ = init.__kwdefaults__
    return copy


def plain_hooks(setter: Any) -> Callable[..., None] | None:
    """Copy the `__setattr__` that runs attrs' `on_setattr` hooks. Give `None` for another."""
    names = getattr(getattr(setter, "__code__", None), "co_freevars", ())
    if "sa_attrs" not in names:
        return None
    # As a global, because Dynamo can't guard on the closure of a `__setattr__`.
    hooks = setter.__closure__[names.index("sa_attrs")].cell_contents
    namespace: dict[str, Any] = {"hooks": hooks, "store": store}
    exec(compile_source(_RUN_HOOKS, setter.__qualname__), namespace)  # noqa: S102
    return namespace["__setattr__"]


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
