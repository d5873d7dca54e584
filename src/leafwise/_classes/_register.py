"""Register classes with JAX."""

import dataclasses
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs
import jax.tree_util as jtu

from leafwise._classes._emit import Emitter
from leafwise._classes._pickling import prepare_pickles
from leafwise._core import (
    Layout,
    Specifier,
    check_buildable,
    declared_fields,
    has_layout,
    is_data,
    layout_of,
    listed_layout,
    read_field,
    record_layout,
    suggestion,
)

ClassT = TypeVar("ClassT", bound=type)
Reader = Callable[[type], Layout]

OPAQUE = "__leafwise_opaque__"
"""A class attribute that keeps a subclass from being registered like its parent."""

_lock = threading.RLock()
_adopted: dict[type, "_Callbacks"] = {}
_readers: dict[type, Reader] = {}


def register_generic(
    cls: ClassT,
    data_fields: Iterable[str] = (),
    meta_fields: Iterable[str] = (),
    auto_fields: Iterable[str] = (),
    *,
    filter_spec: Callable[[Any], bool] = is_data,
    bypass_setattr: bool | None = None,
) -> ClassT:
    """Make any class a pytree, by listing its attributes. Returns the class.

    ```python
    import jax
    import leafwise as lw

    class Spring:
        def __init__(self, length, unit):
            self.length, self.unit = length, unit

    lw.register_generic(Spring, data_fields=["length"], meta_fields=["unit"])
    assert jax.tree.leaves(Spring(2.0, "m")) == [2.0]
    ```

    Args:
        cls: The class. Unflatten does not run its `__init__`.
        data_fields: The attributes that are always children.
        meta_fields: The attributes that are always static.
        auto_fields: The attributes that are children if `filter_spec(value)`.
        filter_spec: Decides for the auto fields. Any function but `is_data` decides
            for the value as a whole.
        bypass_setattr: Unflatten goes past a custom `__setattr__`, unless this is
            `False`. That `__setattr__` must then accept any object as a leaf.
    """
    layout = listed_layout(
        cls, data_fields, meta_fields, auto_fields, filter_spec, bypass_setattr
    )
    register(cls, lambda target: dataclasses.replace(layout, cls=target))
    return cls


def register_fieldz(
    cls: ClassT,
    data_fields: Iterable[str] | None = None,
    meta_fields: Iterable[str] | None = None,
    auto_fields: Iterable[str] | None = None,
    *,
    filter_spec: Callable[[Any], bool] = is_data,
    bypass_setattr: bool | None = None,
) -> ClassT:
    """Make an attrs class or a dataclass a pytree, by its metadata. Returns the class.

    ```python
    import dataclasses
    import jax
    import leafwise as lw

    @lw.register_fieldz
    @dataclasses.dataclass
    class Spring:
        length: float
        unit: str = dataclasses.field(metadata={"static": True})

    assert jax.tree.leaves(Spring(2.0, "m")) == [2.0]
    ```

    A field's `metadata["static"]` is `True`, `False` or `"auto"`. A field that one of the
    three lists names takes that role instead: `register_fieldz(cls, meta_fields=["unit"])`
    suits a class that you can't edit. The other options are those of
    [`register_generic`][leafwise.tree.register_generic].
    """
    lists = [
        () if names is None else names for names in (data_fields, meta_fields, auto_fields)
    ]
    options = listed_layout(cls, lists[0], lists[1], lists[2], filter_spec, bypass_setattr)
    if not (attrs.has(cls) or dataclasses.is_dataclass(cls)):
        raise TypeError(
            f"{cls.__name__} is neither an attrs class nor a dataclass. Put "
            "@register_fieldz above that decorator, or use register_generic."
        )
    roles = {field.name: field.type for field in options.fields}
    names = [each.name for each in declared_fields(cls)]
    for name, role in roles.items():
        if name not in names:
            raise ValueError(
                f"{role}_fields lists {name!r}, which is no field of {cls.__name__}. "
                f"{suggestion(name, names)}"
            )

    def read(target: type) -> Layout:
        _refuse_unread_fields(target)
        declared = [read_field(target, each) for each in declared_fields(target)]
        fields = tuple(
            dataclasses.replace(f, type=roles.get(f.name, f.type)) for f in declared
        )
        return dataclasses.replace(options, cls=target, fields=fields)

    register(cls, read)
    return cls


def _refuse_unread_fields(cls: type) -> None:
    defaults = {each.name: each.default for each in declared_fields(cls)}
    if not {"__attrs_attrs__", "__dataclass_fields__"} & vars(cls).keys():
        for name in defaults.keys() & vars(cls).keys():
            if not hasattr(type(vars(cls)[name]), "__set__"):
                raise TypeError(
                    f"{cls.__name__}.{name} looks like a new default, but the constructor "
                    f"ignores it. Decorate {cls.__name__} as its base class is."
                )
    for name, value in [*vars(cls).items(), *defaults.items()]:
        if type(value) is Specifier:
            raise TypeError(
                f"{cls.__name__}.{name} is a field specifier that no attrs decorator has "
                f"read. Decorate {cls.__name__} with @leafwise.define, or give a "
                "dataclass field metadata={'static': ...}."
            )


def register(cls: type, read: Reader) -> None:
    """Register `cls` with the layout that `read` gives, and its future subclasses too."""
    layout = read(cls)
    check_buildable(layout)
    with _lock:
        if cls in _adopted:
            _adopted.pop(cls).reset()
        elif jtu.is_tree_node(cls):
            raise ValueError(
                f"{cls.__name__} is already a pytree, and JAX can't register a class "
                "twice. Remove one of the registrations."
            )
        else:
            _Callbacks(cls)
        record_layout(cls, layout)
        _readers[cls] = read
    prepare_pickles(layout)
    _watch_subclasses(cls)


def _watch_subclasses(cls: type) -> None:
    if cls is types.SimpleNamespace:
        return
    own = vars(cls).get("__init_subclass__")

    def __init_subclass__(subclass: type, /, **options: Any) -> None:  # noqa: N807
        if own is None:
            super(cls, subclass).__init_subclass__(**options)  # type: ignore[arg-type]
        else:
            own.__get__(None, subclass)(**options)
        _adopt(subclass)

    type.__setattr__(cls, "__init_subclass__", classmethod(__init_subclass__))


def _adopt(cls: type) -> None:
    """Register a subclass like its parent. A decorator may still replace the layout."""
    with _lock:
        parent = next(filter(has_layout, cls.__bases__), None)
        if parent is None or OPAQUE in vars(cls) or jtu.is_tree_node(cls):
            return
        read = _readers[cls] = _readers[parent]

        def read_late() -> Layout:
            layout = read(cls)
            check_buildable(layout)
            prepare_pickles(layout)
            return layout

        _adopted[cls] = _Callbacks(cls)
        record_layout(cls, read_late)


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
    eval(f"lambda *arguments: first_call({index}, arguments)").__code__  # noqa: S307
    for index in range(3)
]
