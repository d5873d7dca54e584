"""Hand a class to JAX, and follow it into its subclasses and into other processes."""

import dataclasses
import sys
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.tree_util as jtu

from leafwise._classes._cached import guard_cached_properties, guard_cached_slots
from leafwise._classes._emit import Emitter
from leafwise._classes._flax import register_with_flax
from leafwise._classes._pickling import check_fields_on_load
from leafwise._core.fields import (
    FieldType,
    Layout,
    has_layout,
    has_own_fields,
    layout_of,
    override_roles,
    record_layout,
)
from leafwise._core.support import is_attrs_class, native_base

Reader = Callable[[type], Layout]
"""Gives the layout of a registered class, or of a subclass."""

_REGISTRATION = "__leafwise_registration__"
# cloudpickle loads attributes in sorted order, so the capital puts this before the others.
_RELEASE = "__Leafwise_release__"
_REPLACED = "__leafwise_replaced__"

_lock = threading.RLock()
_provisional: dict[type, "_Callbacks"] = {}
"""The classes that are registered like their parent, and may get a layout of their own."""


def register(cls: type, read: Reader, roles: Mapping[str, FieldType]) -> None:
    """Register `cls` and its subclasses by `read`. `roles` overrides what fields declare."""
    with _lock:
        if cls not in _provisional and jtu.is_tree_node(cls):
            raise ValueError(
                f"{cls.__name__} is already a pytree, and JAX can't register a class twice. "
                "Remove one of the registrations."
            )
        override_roles(cls, roles)
        layout = read(cls)
        _install(cls, lambda _: layout)
        del _provisional[cls]
        if cls is not types.SimpleNamespace:
            _equip(cls, read)
            guard_cached_slots(cls)
            _watch_subclasses(cls)


def keep_opaque(cls: type) -> None:
    """Keep `cls`, or the class that attrs builds from it, from being registered."""
    type.__setattr__(cls, _REGISTRATION, _Registration(cls, None))


def _install(cls: type, read: Reader) -> None:
    """Register `cls` provisionally. Its layout is read on first use, when it is complete."""
    if cls not in _provisional:
        _provisional[cls] = _Callbacks(cls)
        register_with_flax(cls)
    _provisional[cls].reset()
    record_layout(cls, read)


def _equip(cls: type, read: Reader) -> None:
    type.__setattr__(cls, _RELEASE, ReleaseCheck())
    type.__setattr__(cls, _REGISTRATION, _Registration(cls, read))
    guard_cached_properties(cls)
    if is_attrs_class(cls):
        check_fields_on_load(cls)


def _watch_subclasses(cls: type) -> None:
    own = vars(cls).get("__init_subclass__")

    def __init_subclass__(subclass: type, /, **options: Any) -> None:  # noqa: N807
        if own is None:
            super(cls, subclass).__init_subclass__(**options)  # type: ignore[arg-type]
        else:
            own.__get__(None, subclass)(**options)
        _register_like_parent(subclass)

    vars(__init_subclass__)["users_hook"] = getattr(own, "__func__", own)
    type.__setattr__(cls, "__init_subclass__", classmethod(__init_subclass__))
    if isinstance(cls.__subclasses__, types.BuiltinMethodType):
        type.__setattr__(cls, "__subclasses__", classmethod(_subclasses))
    existing = _subclasses(cls)
    for subclass in existing:
        _register_like_parent(subclass)
        existing += _subclasses(subclass)


def _register_like_parent(cls: type) -> None:
    with _lock:
        parent = next(filter(has_layout, cls.__bases__), None)
        if parent is None or jtu.is_tree_node(cls):
            return
        # To add slots, a decorator builds the class again, with the attributes of the first.
        copied = vars(cls).get(_REGISTRATION)
        if copied and copied.cls is not cls and has_own_fields(cls):
            _retire(copied.cls, cls)
        # The parent lacks the attribute only while cloudpickle is loading both classes.
        source = copied or vars(parent).get(_REGISTRATION)
        if source is not None and source.read is not None:
            _install(cls, source.read)
            _equip(cls, source.read)


def _retire(draft: type, cls: type) -> None:
    """Hide the class statement's own class, from which a decorator made `cls` with slots.

    Python would collect the draft, but it was registered before the decorator ran, and
    JAX keeps what it has registered.
    """
    type.__setattr__(draft, _REPLACED, draft)
    if all(has_layout(base) or base.__module__ == "typing" for base in draft.__bases__):
        return

    # Another base lists the draft among its subclasses, so the draft has to work.
    def __new__(target: type, /, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
        if target is draft:
            return cls(*args, **kwargs)
        return native_base(target).__new__(target)  # type: ignore[call-overload]

    type.__setattr__(draft, "__new__", staticmethod(__new__))


def _subclasses(cls: type) -> list[type]:
    """List the immediate subclasses, without the drafts that a decorator has replaced."""
    listed: list[type] = type.__subclasses__(cls)
    return [each for each in listed if vars(each).get(_REPLACED) is not each]


@dataclasses.dataclass(frozen=True, eq=False)
class _Registration:
    """A class attribute that says how the class was registered. No `read` means not at all.

    cloudpickle sends a class from `__main__` as its attributes, and runs no decorator in
    the other process. Loading this attribute registers the class there.
    """

    cls: type
    read: Reader | None

    def __reduce__(self) -> tuple[Any, ...]:
        cls = self.cls
        # Only through a closure can dill store a class inside its own attributes.
        return _load_registration, (lambda: cls, self.read)


class _Pending(NamedTuple):
    """Waits for the class, since dill loads the attributes first and then creates it."""

    read: Reader | None

    def __set_name__(self, cls: type, name: str) -> None:
        type.__setattr__(cls, name, _load_registration(lambda: cls, self.read))


def _load_registration(find_class: Callable[[], type | None], read: Reader | None) -> Any:
    cls = find_class()
    if cls is None:
        return _Pending(read)
    with _lock:
        if read is None and has_layout(cls):
            raise TypeError(
                f"{cls.__name__} has pytree='none', but became a pytree with its base class "
                "while it was loaded. Define it in a module that this process can import."
            )
        # A class that comes back to its own process is registered already.
        if read is not None and (cls in _provisional or not jtu.is_tree_node(cls)):
            _install(cls, read)
    return _Registration(cls, read)


class ReleaseCheck:
    """Refuses a class that another release sent by value, with that release's internals.

    Every release must be able to load it, so its name and its module never change.
    """

    def __init__(self, sent: str | None = None) -> None:
        if sent and sent != (version := sys.modules["leafwise"].__version__):
            raise ImportError(
                f"This pickle holds a class that leafwise {sent} defined, and this process has "
                f"{version}. Install the same release in both, or define the class in a "
                "module that both can import."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return ReleaseCheck, (sys.modules["leafwise"].__version__,)


class _Callbacks:
    """The functions that JAX holds for a class, which compile themselves on first use.

    Each starts as a stub and then takes over the generated code, so that later calls
    pass through no wrapper, and a class that is never flattened costs no compilation.
    """

    _NAMES = ("flatten", "unflatten", "flatten_with_keys")

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._namespace: dict[str, Any] = {"first_call": self._first_call}
        self._functions = [types.FunctionType(stub, self._namespace) for stub in _STUBS]
        jtu.register_pytree_node(cls, *self._functions)

    def reset(self) -> None:
        for function, stub in zip(self._functions, _STUBS, strict=True):
            function.__code__ = stub

    def _first_call(self, index: int, arguments: tuple[Any, ...]) -> Any:
        with _lock:
            layout = layout_of(self._cls)
            if layout is not None and self._functions[index].__code__ is _STUBS[index]:
                Emitter(layout).run(self._namespace)
                for function, name in zip(self._functions, self._NAMES, strict=True):
                    function.__code__ = self._namespace[name].__code__
        return self._functions[index](*arguments)


_STUB = "lambda *given: first_call({}, given)"
_STUBS: list[types.CodeType] = [
    eval(compile(_STUB.format(index), "<leafwise generated>", "eval")).__code__  # noqa: S307
    for index in range(3)
]
