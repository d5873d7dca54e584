"""Hand a class to JAX, and follow it into its subclasses and into other processes."""

import dataclasses
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.tree_util as jtu

from leafwise._classes._emit import Emitter
from leafwise._classes._pickling import prepare_copies
from leafwise._core.fields import (
    Layout,
    check_buildable,
    has_layout,
    has_own_fields,
    layout_of,
    native_base,
    record_layout,
)

Reader = Callable[[type], Layout]
"""Gives the layout of a registered class, or of a subclass."""

_REGISTRATION = "__leafwise_registration__"
_REPLACED = "__leafwise_replaced__"

_lock = threading.RLock()
_adopted: dict[type, "_Callbacks"] = {}
"""The subclasses that are registered like their parent, and may get a layout of their own."""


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
        layout = layout_of(cls) if self.read else None
        arrival = _Arrival(self.read, layout and detached(layout), cls in _adopted)
        # Only through a closure can dill store a class inside its own attributes.
        return _arrive, (lambda: cls, arrival)


class _Arrival(NamedTuple):
    """What another process needs to register a class."""

    read: Reader | None
    layout: Layout | None
    adopted: bool

    def __set_name__(self, cls: type, name: str) -> None:
        type.__setattr__(cls, name, _arrive(lambda: cls, self))


def detached(layout: Layout) -> Layout:
    """Copy `layout` without its class, so that the class can hold it without a cycle."""
    return dataclasses.replace(layout, cls=object)


def _arrive(find_class: Callable[[], type | None], arrival: _Arrival) -> Any:
    """Register a class that is being loaded, and that may have no attributes yet."""
    cls = find_class()
    if cls is None:  # dill loads the attributes first, and then creates the class.
        return arrival
    read, layout, adopted = arrival
    with _lock:
        if layout is None and has_layout(cls):
            raise TypeError(
                f"{cls.__name__} has pytree='none', but became a pytree with its base class "
                "while it was loaded. Define it in a module that this process can import."
            )
        # A class that comes back to its own process is registered already.
        if layout is not None and (cls in _adopted or not jtu.is_tree_node(cls)):
            callbacks = _install(cls, dataclasses.replace(layout, cls=cls))
            if adopted:
                _adopted[cls] = callbacks
    return _Registration(cls, read)


def register(cls: type, read: Reader) -> None:
    """Register `cls` with the layout that `read` gives, and its future subclasses too."""
    layout = read(cls)
    check_buildable(layout)
    with _lock:
        if cls not in _adopted and jtu.is_tree_node(cls):
            raise ValueError(
                f"{cls.__name__} is already a pytree, and JAX can't register a class "
                "twice. Remove one of the registrations."
            )
        _install(cls, layout)
        if cls is not types.SimpleNamespace:
            type.__setattr__(cls, _REGISTRATION, _Registration(cls, read))
            _watch_subclasses(cls)


def keep_opaque(cls: type) -> None:
    """Keep `cls`, or the class that attrs builds from it, from being adopted."""
    type.__setattr__(cls, _REGISTRATION, _Registration(cls, None))


def _install(cls: type, layout: Layout) -> "_Callbacks":
    callbacks = _adopted.pop(cls, None) or _Callbacks(cls)
    callbacks.reset()
    record_layout(cls, layout)
    prepare_copies(layout)
    return callbacks


def _watch_subclasses(cls: type) -> None:
    own = vars(cls).get("__init_subclass__")

    def __init_subclass__(subclass: type, /, **options: Any) -> None:  # noqa: N807
        if own is None:
            super(cls, subclass).__init_subclass__(**options)  # type: ignore[arg-type]
        else:
            own.__get__(None, subclass)(**options)
        _adopt(subclass)

    type.__setattr__(cls, "__init_subclass__", classmethod(__init_subclass__))
    if isinstance(cls.__subclasses__, types.BuiltinMethodType):
        type.__setattr__(cls, "__subclasses__", classmethod(_subclasses))


def _adopt(cls: type) -> None:
    """Register a subclass like its parent. A decorator may still replace the layout."""
    with _lock:
        parent = next(filter(has_layout, cls.__bases__), None)
        if parent is None or jtu.is_tree_node(cls):
            return
        copied = vars(cls).get(_REGISTRATION)
        if copied and "__slots__" in vars(cls) and has_own_fields(cls):
            _retire(copied.cls, cls)
        # The parent lacks the attribute only while cloudpickle is loading both classes.
        source = copied or vars(parent).get(_REGISTRATION)
        if source is None or source.read is None:
            return
        read = source.read

        def read_late() -> Layout:
            layout = read(cls)
            check_buildable(layout)
            prepare_copies(layout)
            return layout

        _adopted[cls] = _Callbacks(cls)
        record_layout(cls, read_late)
        type.__setattr__(cls, _REGISTRATION, _Registration(cls, read))


def _retire(draft: type, cls: type) -> None:
    """Hide the class statement's own class, from which a decorator made `cls` with slots.

    Python would collect the draft, but it was adopted before the decorator ran, and JAX
    keeps what it has registered.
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


_STUBS: list[types.CodeType] = [
    eval(  # noqa: S307
        compile(
            f"lambda *given: first_call({index}, given)", "<leafwise generated>", "eval"
        )
    ).__code__
    for index in range(3)
]
