"""Register classes with JAX."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from leafwise._classes._registry import detached, register
from leafwise._classes._slips import warn_of_undecorated_fields
from leafwise._core.fields import (
    Layout,
    declared_fields,
    has_own_fields,
    listed_layout,
    overriding_roles,
    read_field,
)
from leafwise._core.leaves import is_data
from leafwise._core.support import Specifier, is_attrs_class
from leafwise._core.traversal import suggestion

ClassT = TypeVar("ClassT", bound=type)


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
    register(cls, functools.partial(_read_listed, detached(layout)))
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
    with overriding_roles(cls, roles):
        register(cls, functools.partial(_read_declared, detached(options)))
    return cls


def _read_listed(layout: Layout, cls: type) -> Layout:
    return dataclasses.replace(layout, cls=cls)


def _read_declared(options: Layout, cls: type) -> Layout:
    _refuse_unread_fields(cls)
    fields = tuple(read_field(cls, each) for each in declared_fields(cls))
    return dataclasses.replace(options, cls=cls, fields=fields)


def _refuse_unread_fields(cls: type) -> None:
    defaults = {each.name: each.default for each in declared_fields(cls)}
    if not has_own_fields(cls):
        warn_of_undecorated_fields(cls, defaults)
        for name in defaults.keys() & vars(cls).keys():
            if not hasattr(type(vars(cls)[name]), "__set__"):
                raise TypeError(
                    f"{cls.__name__}.{name} looks like a new default, but the constructor "
                    f"ignores it. Decorate {cls.__name__} as its base class is."
                )
    # attrs leaves the specifier of a field that a transformer has renamed or removed.
    transformed = is_attrs_class(cls) and attrs.inspect(cls).field_transformer is not None
    for name, value in [*({} if transformed else vars(cls)).items(), *defaults.items()]:
        if type(value) is Specifier:
            raise TypeError(
                f"{cls.__name__}.{name} is a field specifier that no attrs decorator has "
                f"read. Decorate {cls.__name__} with @leafwise.define, or give a "
                "dataclass field metadata={'static': ...}."
            )
