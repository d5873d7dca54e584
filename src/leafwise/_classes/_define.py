"""The class decorators."""

import dataclasses
import enum
import inspect
import re
from collections.abc import Callable
from typing import Any, Literal, TypedDict, TypeVar, Unpack, dataclass_transform, overload

import attrs

from leafwise._classes._methods import add_guards, add_value_methods
from leafwise._classes._register import OPAQUE, register_fieldz
from leafwise._core import (
    ROLE,
    FieldType,
    Specifier,
    array,
    array_default,
    auto,
    declared_fields,
    declares_array,
    field,
    freeze,
    has_layout,
    inherited_metadata,
    static,
    unshared_default,
)

T = TypeVar("T")


class PyTreeType(enum.StrEnum):
    """How a decorated class is registered with JAX."""

    DATA = "data"
    """Each field has its own role."""
    STATIC = "static"
    """Every field is static, so that instances have no leaves."""
    NONE = "none"
    """Not registered: an instance is an opaque leaf."""

    @classmethod
    def _missing_(cls, value: object) -> "PyTreeType":
        raise ValueError(f"pytree={value!r} is unknown. Use 'data', 'static' or 'none'.")


class ClassOptions(TypedDict, total=False):
    """`pytree`, and the options of `attrs.define`."""

    pytree: PyTreeType | Literal["data", "static", "none"]
    these: dict[str, Any] | None
    repr: bool | None
    unsafe_hash: bool | None
    hash: bool | None
    init: bool | None
    slots: bool
    frozen: bool
    weakref_slot: bool
    str: bool
    auto_attribs: bool | None
    kw_only: bool
    cache_hash: bool
    auto_exc: bool
    eq: bool | None
    order: bool | None
    auto_detect: bool
    getstate_setstate: bool | None
    on_setattr: Any
    field_transformer: Callable[[type, list[Any]], Any] | None
    match_args: bool
    force_kw_only: bool


@overload
def define(maybe_cls: type[T], **options: Unpack[ClassOptions]) -> type[T]: ...
@overload
def define(
    maybe_cls: None = None, **options: Unpack[ClassOptions]
) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(field_specifiers=(array, auto, field, static, attrs.field))
def define(maybe_cls: type | None = None, **options: Unpack[ClassOptions]) -> Any:
    """Make an attrs class that is a JAX pytree.

    ```python
    import jax
    import jax.numpy as jnp
    import leafwise as lw

    @lw.define
    class State:
        position: jax.Array
        scheme: str = lw.static(default="euler")

    doubled = jax.tree.map(lambda leaf: 2 * leaf, State(jnp.ones(3)))
    assert doubled == State(jnp.full(3, 2.0))
    ```

    Args:
        maybe_cls: The class, when the decorator is used without parentheses.
        **options: `pytree`, a [`PyTreeType`][leafwise.tree.PyTreeType] or its value,
            and any option of `attrs.define`.
    """
    return _decorator(maybe_cls, {**options})


@overload
def frozen(maybe_cls: type[T], **options: Unpack[ClassOptions]) -> type[T]: ...
@overload
def frozen(
    maybe_cls: None = None, **options: Unpack[ClassOptions]
) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(
    frozen_default=True, field_specifiers=(array, auto, field, static, attrs.field)
)
def frozen(maybe_cls: type | None = None, **options: Unpack[ClassOptions]) -> Any:
    """Make an immutable, hashable pytree class: `define(frozen=True)`."""
    return _decorator(maybe_cls, {"frozen": True, **options})


@overload
def frozen_static(maybe_cls: type[T], **options: Unpack[ClassOptions]) -> type[T]: ...
@overload
def frozen_static(
    maybe_cls: None = None, **options: Unpack[ClassOptions]
) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(
    frozen_default=True, field_specifiers=(array, auto, field, static, attrs.field)
)
def frozen_static(maybe_cls: type | None = None, **options: Unpack[ClassOptions]) -> Any:
    """Make an immutable class with no leaves: `frozen(pytree="static")`."""
    return _decorator(maybe_cls, {"frozen": True, "pytree": "static", **options})


def _decorator(maybe_cls: type | None, options: dict[str, Any]) -> Any:
    pytree = PyTreeType(options.pop("pytree", PyTreeType.DATA))
    if maybe_cls is None:
        return lambda cls: _define(cls, pytree, options)
    return _define(maybe_cls, pytree, options)


def _define(cls: type, pytree: PyTreeType, options: dict[str, Any]) -> type:
    if not isinstance(cls, type):
        raise TypeError(f"Expected a class, got {cls!r}. Give options by keyword.")
    if "__attrs_attrs__" in vars(cls) or "__dataclass_fields__" in vars(cls):
        raise TypeError(
            f"{cls.__name__} already has fields from another decorator. "
            "Remove that one, or use register_fieldz in place of define."
        )
    if pytree is PyTreeType.NONE and has_layout(cls) and not options.get("slots", True):
        raise TypeError(
            f"{cls.__name__} became a pytree with its base class, and JAX can't undo "
            "that. Leave out slots=False, or pytree='none'."
        )
    if options.get("these") is None and options.get("auto_attribs") is not False:
        _annotate_new_defaults(cls)
        _refuse_lost_fields(cls)
    transformer = _transformer(pytree, options.get("field_transformer"))
    if pytree is PyTreeType.NONE:
        setattr(cls, OPAQUE, True)
    cls = attrs.define(cls, **{**options, "field_transformer": transformer})
    add_value_methods(cls)
    if pytree is not PyTreeType.NONE:
        add_guards(cls)
        register_fieldz(cls)
    return cls


def _annotate_new_defaults(cls: type) -> None:
    """Make `name = value` in a subclass change the default, as it seems to."""
    annotations = inspect.get_annotations(cls)
    missing = {
        declared.name: declared.type or Any
        for base in reversed(cls.__bases__)
        for declared in declared_fields(base)
        if declared.name in vars(cls)
        and declared.name not in annotations
        and not inspect.isdatadescriptor(vars(cls)[declared.name])
    }
    if missing:
        cls.__annotations__ = {**missing, **annotations}


def _refuse_lost_fields(cls: type) -> None:
    """Refuse the slips in a class body that attrs would accept."""
    annotations = inspect.get_annotations(cls)
    bare = [
        name
        for name, annotation in annotations.items()
        if type(vars(cls).get(name)) is not Specifier
        and not re.match(r"""['"]?(\w+\.)?ClassVar\b""", str(annotation))
    ]
    for name, value in vars(cls).items():
        where = f"{cls.__name__}.{name}"
        if type(value) is Specifier and name not in annotations and bare:
            raise TypeError(
                f"{where} has no annotation, which would make attrs ignore the field "
                f"{bare[0]!r}. Annotate it: `{name}: object = ...`."
            )
        if type(value) is tuple and Specifier in map(type, value):
            raise TypeError(f"{where} is a tuple of a field specifier. Remove the comma.")
        if type(value) is dataclasses.Field:
            raise TypeError(f"{where} is a dataclasses.field(). Use leafwise.field().")
        if any(value is specifier for specifier in (array, auto, field, static)):
            raise TypeError(f"{where} lacks parentheses. Write {value.__name__}().")


def _transformer(
    pytree: PyTreeType, users: Callable[[type, list[Any]], Any] | None
) -> Callable[[type, list[Any]], list[Any]]:
    def transform(cls: type, fields: list[Any]) -> list[Any]:
        return [_settle(cls, f, pytree) for f in (users(cls, fields) if users else fields)]

    return transform


def _settle(cls: type, declared: Any, pytree: PyTreeType) -> Any:
    """Write a field's final role into its metadata, and fit its default to the role."""
    where = f"{cls.__name__}.{declared.name}"
    metadata, default = declared.metadata, declared.default
    if ROLE not in metadata:
        if inherited := inherited_metadata(cls, declared.name):
            metadata = {**inherited, **metadata}
        if declares_array(metadata):
            default = array_default(default, f"The default of {where}")
    if pytree is PyTreeType.STATIC:
        if declares_array(metadata):
            raise TypeError(
                f"{where} is array(), but a pytree='static' class has no leaves. "
                "Use @frozen, and declare the other fields with static()."
            )
        metadata = {**metadata, ROLE: True}
    if default is not attrs.NOTHING and not isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        if metadata.get(ROLE) not in (True, FieldType.META):
            default = unshared_default(default)
        elif declared.converter is None and pytree is not PyTreeType.NONE:
            freeze(default, where)
    if metadata is declared.metadata and default is declared.default:
        return declared
    return declared.evolve(metadata=metadata, default=default)
