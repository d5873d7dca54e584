"""The class decorators."""

import contextlib
import enum
import inspect
import types
from collections.abc import Callable
from typing import Any, Literal, TypedDict, TypeVar, Unpack, dataclass_transform, overload

import attrs

from leafwise._classes._methods import add_guards, add_value_methods
from leafwise._classes._register import register_fieldz
from leafwise._classes._registry import keep_opaque
from leafwise._classes._slips import (
    refuse_ignored_specifiers,
    refuse_lost_fields,
    warn_of_dropped_fields,
    warn_of_unused_hooks,
)
from leafwise._core.fields import (
    ROLE,
    FieldType,
    array,
    array_default,
    auto,
    declared_fields,
    declares_array,
    field,
    has_layout,
    has_own_fields,
    inherited_metadata,
    static,
    unshared_default,
)
from leafwise._core.statics import freeze
from leafwise._core.support import annotations_of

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
    if has_own_fields(cls):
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
        refuse_lost_fields(cls)
    refuse_ignored_specifiers(cls, options.get("these"))
    transformer = _transformer(pytree, options.get("field_transformer"))
    if pytree is PyTreeType.NONE and has_layout(cls):
        keep_opaque(cls)
    draft, cls = cls, attrs.define(cls, **{**options, "field_transformer": transformer})
    if pytree is PyTreeType.NONE and has_layout(draft):
        keep_opaque(cls)
    _drop_repeated_slots(cls)
    _redirect_super(draft, cls)
    warn_of_unused_hooks(cls)
    warn_of_dropped_fields(cls)
    add_value_methods(cls)
    if pytree is not PyTreeType.NONE:
        add_guards(cls)
        register_fieldz(cls)
    return cls


def _annotate_new_defaults(cls: type) -> None:
    """Make `name = value` in a subclass change the default, as it seems to."""
    annotations = annotations_of(cls)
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


def _drop_repeated_slots(cls: type) -> None:
    """Remove attrs' copy of a slot that `cls` inherits anyway: cloudpickle can't load it."""
    for name, value in list(vars(cls).items()):
        if inspect.ismemberdescriptor(value):
            inherited = (vars(base)[name] for base in cls.__mro__[1:] if name in vars(base))
            if next(inherited, None) is value:
                type.__delattr__(cls, name)


def _redirect_super(draft: type, cls: type) -> None:
    """Make `super()` work in a method under `jit` or another decorator.

    To add slots, attrs builds `cls` anew, and tells only the undecorated methods of that.
    """
    pending, seen = list(vars(draft).values()), set()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type):
            continue
        seen.add(id(value))
        if type(value) is types.FunctionType:
            cells = dict(
                zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            )
            with contextlib.suppress(KeyError, ValueError):
                if cells["__class__"].cell_contents is draft:
                    cells["__class__"].cell_contents = cls
                    return  # All methods share this cell.
        if isinstance(value, property):
            pending += value.fget, value.fset, value.fdel
        elif isinstance(value, (classmethod, staticmethod)):
            pending.append(value.__func__)
        elif callable(value) or hasattr(type(value), "__get__"):
            own = getattr(value, "__dict__", {})
            pending += own.get("__wrapped__"), own.get("func")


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
    if declares_array(metadata) and not (ROLE in declared.metadata and declared.inherited):
        default = array_default(default, f"The default of {where}")
    if pytree is PyTreeType.STATIC:
        if declares_array(metadata):
            raise TypeError(
                f"{where} is array(), but a pytree='static' class has no leaves. "
                "Use @frozen, and declare the other fields with static()."
            )
        metadata = {**metadata, ROLE: True}
    if default is not attrs.NOTHING and not isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        is_static = metadata.get(ROLE) in (True, FieldType.META)
        is_pytree = pytree is not PyTreeType.NONE
        if is_static and is_pytree and declared.converter is None:
            freeze(default, where)
        if is_pytree or not is_static:
            default = unshared_default(
                default, f"The default of {where}", mutable_too=is_pytree, static=is_static
            )
    if metadata is declared.metadata and default is declared.default:
        return declared
    return declared.evolve(metadata=metadata, default=default)
