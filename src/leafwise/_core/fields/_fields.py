"""Field specifiers, and the metadata through which they declare a layout."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack, cast

import attrs
import numpy as np

from leafwise._core.fields._defaults import array_default, unshared_default
from leafwise._core.fields._layout import Field, FieldType
from leafwise._core.statics import freeze
from leafwise._core.support import is_attrs_class

F = TypeVar("F", bound=Callable[..., Any])

_ROLE = "static"  # JAX's own key, as in `register_dataclass`.
_TRAINABLE = "leafwise.trainable"
_BOUNDS = "leafwise.bounds"
_DOMAIN = "leafwise.domain"
_IS_ARRAY = "leafwise.array"
_INHERITED = (_ROLE, _TRAINABLE, _BOUNDS, _DOMAIN, _IS_ARRAY)
_OVERRIDES = "__leafwise_roles__"


class FieldOptions(TypedDict, total=False):
    """The options of `attrs.field`."""

    default: Any
    factory: Callable[[], Any] | None
    validator: Any
    converter: Any
    repr: bool | Callable[[Any], str]
    hash: bool | None
    init: bool
    metadata: Mapping[Any, Any] | None
    type: Any
    kw_only: bool | None
    eq: bool | Callable[[Any], Any] | None
    order: bool | Callable[[Any], Any] | None
    on_setattr: Any
    alias: str | None


def _keywords_only(specifier: F) -> F:
    """Give a repair in place of Python's error for `static(3)`."""

    @functools.wraps(specifier)
    def checked(*given: Any, **options: Any) -> Any:
        if given:
            call = f"{specifier.__name__}(default={given[0]!r})"
            raise TypeError(f"A field takes only keywords. For a default, write {call}.")
        return specifier(**options)

    return cast("F", checked)


@_keywords_only
def field(
    *, static: FieldType | str | bool | None = None, **options: Unpack[FieldOptions]
) -> Any:
    """Declare a field whose role is given by `static`.

    ```python
    import leafwise as lw

    @lw.define
    class Grid:
        size: int = lw.field(static=True, converter=int)
    ```

    The role is stored in the field's metadata under JAX's own key, `static`.

    Args:
        static: A [`FieldType`][leafwise.tree.FieldType], or a bool. `None` keeps the
            role that the field has in a base class, and otherwise means data.
        **options: Any option of `attrs.field`.
    """
    if static is None:
        return _specifier({}, options)
    role = FieldType(static)  # type: ignore[arg-type]
    # JAX's own functions expect a bool under this key.
    stored = role if role is FieldType.AUTO else role is FieldType.META
    return _specifier({_ROLE: stored}, options)


@_keywords_only
def array(
    *,
    trainable: bool | None = None,
    bounds: tuple[Any, Any] | None = None,
    domain: Any = None,
    **options: Unpack[FieldOptions],
) -> Any:
    """Declare a field that is always a child.

    ```python
    import jax
    import leafwise as lw

    @lw.define
    class Decay:
        rate: jax.Array = lw.array(default=1.0, bounds=(0.0, None))
        offset: jax.Array = lw.array(default=0.0, trainable=False)

    assert isinstance(Decay().rate, jax.Array)
    ```

    Constructor arguments are stored as given. A numeric `default` becomes a new JAX
    array for each instance. Without x64 that has 32 bits, so the constructor refuses a
    float that would become zero or infinite with a `ValueError`, and an integer that
    does not fit with an `OverflowError`. A fit reads a rounded default in full precision.

    Args:
        trainable: If false, `ravel`, `filter_grad` and `leafwise.optimize` leave the
            field's whole subtree out. `None` means true, or what a base class says.
        bounds: `(low, high)` for the field's whole subtree. Each is a number, an
            array that broadcasts to the leaves, or `None` for no limit.
        domain: The valid values, such as `leafwise.domains.simplex`, for fits and for
            `ravel(unconstrained=True)`. A field has bounds or a domain, never both, so
            either one replaces the other from a base class.
        **options: Any option of `attrs.field`.
    """
    metadata: dict[str, Any] = {_ROLE: False, _IS_ARRAY: True}
    if trainable is not None:
        metadata[_TRAINABLE] = bool(trainable)
    if bounds is not None and domain is not None:
        raise TypeError(
            "array() got both bounds= and domain=, which each say what values are valid. "
            "Give one of them, or write a domain that includes the bounds."
        )
    if bounds is not None:
        metadata |= {_BOUNDS: checked_bounds(bounds, "array(bounds=...)"), _DOMAIN: None}
    if domain is not None:
        metadata |= {_BOUNDS: None, _DOMAIN: domain}
    if "default" in options:
        options["default"] = array_default(options["default"], "array(default=...)")
    return _specifier(metadata, options)


@_keywords_only
def static(**options: Unpack[FieldOptions]) -> Any:
    """Declare a field that is always metadata: `jit` compiles once per value.

    ```python
    import jax
    import leafwise as lw

    @lw.define
    class Solver:
        method: str = lw.static(default="newton")

    assert jax.tree.leaves(Solver()) == []
    ```

    Args:
        **options: Any option of `attrs.field`.
    """
    return field(static=FieldType.META, **options)


@_keywords_only
def auto(**options: Unpack[FieldOptions]) -> Any:
    """Declare a field that is a child if [`is_data`][leafwise.tree.is_data] says so.

    ```python
    import jax
    import jax.numpy as jnp
    import leafwise as lw

    @lw.define
    class Boundary:
        value: object = lw.auto()

    assert len(jax.tree.leaves(Boundary("periodic"))) == 0
    assert len(jax.tree.leaves(Boundary(jnp.ones(3)))) == 1
    ```

    An instance that JAX rebuilds keeps the role whatever its new leaves are, and so do its
    copies and pickles. Assigning to the field decides afresh, and so does `attrs.evolve`.
    `copy.replace` works like `attrs.evolve`, or like `leafwise.replace` if that would lose
    a role. In a class from `register_generic` or `register_fieldz`, assigning the very
    object that the field holds changes nothing.

    Args:
        **options: Any option of `attrs.field`.
    """
    return field(static=FieldType.AUTO, **options)


def _specifier(metadata: dict[str, Any], options: FieldOptions) -> Any:
    options["metadata"] = {**(options.get("metadata") or {}), **metadata}
    return attrs.field(**options)  # type: ignore[misc,call-overload,unused-ignore]


def checked_bounds(bounds: Any, where: str) -> tuple[np.ndarray, np.ndarray]:
    """Give `(low, high)` as float arrays, with infinities for `None`."""
    try:
        low, high = bounds
        low = np.array(-np.inf if low is None else low, dtype=float)
        high = np.array(np.inf if high is None else high, dtype=float)
        ordered = np.all(low <= high)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{where} is {bounds!r}. Give (low, high): numbers, arrays or None."
        ) from error
    if not ordered:
        raise ValueError(f"{where} is {bounds!r}, but low must not exceed high.")
    return low, high


def has_own_fields(cls: type) -> bool:
    """Tell whether attrs or `dataclasses` has decorated `cls` itself, not only a base."""
    return is_attrs_class(cls) or "__dataclass_fields__" in vars(cls)


def _owner(cls: type) -> type:
    """Give the nearest class with fields of its own among `cls` and its bases, or `object`."""
    return next(filter(has_own_fields, cls.__mro__), object)


def declared_fields(cls: type) -> tuple[Any, ...]:
    """Give the fields of an attrs class or a dataclass, or none for another class."""
    if is_attrs_class(owner := _owner(cls)):
        return tuple(attrs.fields(owner))
    return () if owner is object else dataclasses.fields(owner)


def _declared_field(cls: type, name: str) -> Any:
    """Find one of `declared_fields(cls)` without a pass over them all, or give `None`."""
    if not is_attrs_class(owner := _owner(cls)):
        return vars(owner).get("__dataclass_fields__", {}).get(name)
    found = getattr(attrs.fields(owner), name, None)
    return found if isinstance(found, attrs.Attribute) else None


def _inherited_metadata(cls: type, name: str) -> dict[str, Any]:
    """Give the role and settings that field `name` has in the bases of `cls`."""
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__[1:-1]):
        declared = _declared_field(base, name)
        if declared is not None and _ROLE in declared.metadata:
            found.pop(_IS_ARRAY, None)
            found |= {k: v for k, v in declared.metadata.items() if k in _INHERITED}
    return found


def resolve_field(cls: type, declared: Any, pytree: str) -> Any:
    """Write a field's final role into its metadata, and fit its default to the role.

    `pytree` is the option of `define`.
    """
    where = f"{cls.__name__}.{declared.name}"
    metadata, default = declared.metadata, declared.default
    if _ROLE not in metadata:
        metadata = {**_inherited_metadata(cls, declared.name), **metadata}
    if _IS_ARRAY in metadata and not (_ROLE in declared.metadata and declared.inherited):
        default = array_default(default, f"The default of {where}")
    if pytree == "static":
        if _IS_ARRAY in metadata:
            raise TypeError(
                f"{where} is array(), but a pytree='static' class has no leaves. "
                "Use @frozen, and declare the other fields with static()."
            )
        metadata = {**metadata, _ROLE: True}
    if default is not attrs.NOTHING and not isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        is_static = metadata.get(_ROLE) in (True, FieldType.META)
        if is_static and pytree != "none" and declared.converter is None:
            freeze(default, where)  # This refuses a JAX array.
        default = unshared_default(default, f"The default of {where}", static=is_static)
    return declared.evolve(metadata=metadata, default=default)


def override_roles(cls: type, roles: Mapping[str, FieldType]) -> None:
    """Give fields other roles than their metadata does.

    Subclasses inherit such a role, unless they declare another.
    """
    overrides = {
        each.name: (_metadata(cls, each).get(_ROLE), roles[each.name])
        for each in declared_fields(cls)
        if each.name in roles
    }
    inherited = getattr(super(cls, cls), _OVERRIDES, {})  # type: ignore[arg-type]
    if overrides or _OVERRIDES in vars(cls):
        type.__setattr__(cls, _OVERRIDES, inherited | overrides)


def _metadata(cls: type, declared: Any) -> dict[str, Any]:
    return {**_inherited_metadata(cls, declared.name), **declared.metadata}


def read_field(cls: type, declared: Any) -> Field:
    """Give the layout entry for one of `declared_fields(cls)`."""
    metadata = _metadata(cls, declared)
    override = getattr(cls, _OVERRIDES, {}).get(declared.name)
    if override and override[0] == metadata.get(_ROLE):
        metadata[_ROLE] = override[1]
    try:
        role = FieldType(metadata.get(_ROLE, False))
    except ValueError as error:
        raise ValueError(f"{cls.__name__}.{declared.name}: {error}") from None
    trainable = metadata.get(_TRAINABLE, True)
    bounds, domain = metadata.get(_BOUNDS), metadata.get(_DOMAIN)
    return Field(declared.name, role, trainable, bounds, domain)
