"""The class decorators."""

import contextlib
import enum
import inspect
import types
from collections.abc import Callable
from typing import Any, Literal, TypedDict, TypeVar, Unpack, dataclass_transform, overload

import attrs

from leafwise._classes._checks import check_body, check_foreign_parts
from leafwise._classes._methods import add_guards, add_value_methods
from leafwise._classes._register import register_fieldz
from leafwise._classes._registry import keep_opaque
from leafwise._core.fields import (
    TYPECHECKER,
    array,
    auto,
    declared_fields,
    field,
    has_layout,
    has_own_fields,
    resolve_field,
    static,
)
from leafwise._core.support import Specifier, annotations_of, signature_of

T = TypeVar("T")

_TYPING = "typing", "typing_extensions"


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
    """`pytree`, `typechecker`, and the options of `attrs.define`."""

    pytree: PyTreeType | Literal["data", "static", "none"]
    typechecker: Callable[[Any], Any] | None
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

    `==` gives a bool. Arrays are equal if their shapes, dtypes and values are. NaN equals
    NaN, a Python number equals the array that JAX makes of it, and pandas objects compare
    by their `equals`. `eq=` on a field and your own `__eq__` are honoured. A frozen
    instance hashes by its statics, shapes and scalars.

    No instance can spoil the default of another. Each gets its own copy of a JAX array,
    a list, or any other unhashable value; the hashable objects inside are shared.

    A `functools.cached_property` is dropped by flattening and by copies. If a trace that
    closes over the instance reads it first, the traced value is not kept.

    A pickle loads into a class that has since gained a field, which gets its default.
    If that field has none, or if the class has lost a field, loading raises a `ValueError`.
    A class that cloudpickle sent by value loads only in the same release of leafwise.

    If a base's `__init_subclass__` takes keywords, the class has no slots, since attrs
    would have to build it again without them. Python allows only one base with slots, so
    declare mixins that have fields with `slots=False`.

    Args:
        maybe_cls: The class, when the decorator is used without parentheses.
        **options: `pytree`, a [`PyTreeType`][leafwise.tree.PyTreeType] or its value;
            `typechecker`; and any option of `attrs.define`. With a `typechecker` such as
            `beartype`, the constructor and `replace` check the stored values against the
            annotations, through jaxtyping, and all fields share their axis names. Outside
            a static field, an array passes for a Python number. Unflattening, assignment
            and `tree.update` never check. Subclasses inherit it, unless they give `None`.

    Raises:
        TypeError: For what attrs would ignore: a `__post_init__` or `__check_init__` that
            no method calls, or the fields of a dataclass base. At the first flatten, also
            for a default or an annotated float in a subclass without the decorator.
        AttributeError: When an instance with an unset field, or with an attribute that is
            no field, is flattened.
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
        return lambda cls: _define(cls, pytree, {**options})
    return _define(maybe_cls, pytree, options)


def _define(draft: type, pytree: PyTreeType, options: dict[str, Any]) -> type:
    if not isinstance(draft, type):
        raise TypeError(f"Expected a class, got {draft!r}. Give options by keyword.")
    name, these = draft.__name__, options.get("these")
    if has_own_fields(draft):
        raise TypeError(
            f"{name} already has fields from another decorator. "
            "Remove that one, or use register_fieldz in place of define."
        )
    if _takes_keywords(draft) and options.setdefault("slots", False):
        raise TypeError(
            f"A base of {name} takes class keywords, which attrs would lose when it builds "
            f"{name} again with slots. Leave out slots=True."
        )
    if pytree is PyTreeType.NONE and has_layout(draft) and not options.get("slots", True):
        raise TypeError(
            f"{name} became a pytree with its base class, and JAX can't undo that for a "
            "class without slots. Leave out slots=False, or pytree='none'."
        )
    if these is None and options.get("auto_attribs") is not False:
        _annotate_new_defaults(draft)
        check_body(draft)
    for key, value in vars(draft).items():
        if these is not None and type(value) is Specifier and key not in these:
            raise TypeError(f"attrs ignores {name}.{key} beside these=. Move it in there.")
    if "typechecker" in options:
        checker = options.pop("typechecker")
        if not (checker is None or callable(checker)):
            raise TypeError(f"{name} has typechecker={checker!r}. Give one like beartype.")
        setattr(draft, TYPECHECKER, checker)
    users = options.get("field_transformer") or (lambda _, fields: fields)
    options["field_transformer"] = lambda cls, fields: [
        resolve_field(cls, declared, pytree) for declared in users(cls, fields)
    ]
    if opaque := pytree is PyTreeType.NONE and has_layout(draft):
        keep_opaque(draft)
    cls: type = attrs.define(draft, **options)
    if opaque:
        keep_opaque(cls)
    _drop_repeated_slots(cls)
    _redirect_super(draft, cls)
    check_foreign_parts(cls)
    add_value_methods(cls)
    add_guards(cls, is_pytree=pytree is not PyTreeType.NONE)
    return cls if pytree is PyTreeType.NONE else register_fieldz(cls)


def _takes_keywords(cls: type) -> bool:
    """Tell whether the class statement may have given keywords to an `__init_subclass__`."""
    for base in cls.__mro__[1:]:
        hook = getattr(vars(base).get("__init_subclass__"), "__func__", None)
        hook = getattr(hook, "users_hook", hook)
        # The hooks of `Generic` and `Protocol` only pass keywords on.
        if inspect.isfunction(hook) and base.__module__ not in _TYPING:
            if len(signature_of(hook).parameters) > 1:
                return True
    return False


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
        if type(value) is types.FunctionType and value.__closure__:
            with contextlib.suppress(ValueError):  # It has no such cell, or an empty one.
                cell = value.__closure__[value.__code__.co_freevars.index("__class__")]
                if cell.cell_contents is draft:
                    cell.cell_contents = cls
                    return  # All methods share this cell.
        if isinstance(value, property):
            pending += value.fget, value.fset, value.fdel
        elif isinstance(value, (classmethod, staticmethod)):
            pending.append(value.__func__)
        elif callable(value) or hasattr(type(value), "__get__"):
            own = getattr(value, "__dict__", {})
            pending += own.get("__wrapped__"), own.get("func")
