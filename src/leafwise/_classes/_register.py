"""Register classes with JAX."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from leafwise._classes._checks import check_unread_fields
from leafwise._classes._pickling import carry_roles
from leafwise._classes._registry import register
from leafwise._core.fields import (
    Field,
    FieldType,
    Layout,
    check_buildable,
    declared_fields,
    listed_layout,
    read_field,
)
from leafwise._core.leaves import is_data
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
        cls: The class. Unflatten does not run its `__init__`. It keeps its own `==` and
            `repr`. Its subclasses are registered like it, until they get a call of their
            own. A subclass of `dict`, `list` or a like built-in is refused.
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
    register(cls, functools.partial(_read, layout.fields, filter_spec, bypass_setattr), {})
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
    data, meta, auto = (names or () for names in (data_fields, meta_fields, auto_fields))
    listed = listed_layout(cls, data, meta, auto, filter_spec, bypass_setattr)
    if not (attrs.has(cls) or dataclasses.is_dataclass(cls)):
        raise TypeError(
            f"{cls.__name__} is neither an attrs class nor a dataclass. Put "
            "@register_fieldz above that decorator, or use register_generic."
        )
    roles = {field.name: field.type for field in listed.fields}
    names = [each.name for each in declared_fields(cls)]
    for name, role in roles.items():
        if name not in names:
            raise ValueError(
                f"{role}_fields lists {name!r}, which is no field of {cls.__name__}. "
                f"{suggestion(name, names)}"
            )
    register(cls, functools.partial(_read, None, filter_spec, bypass_setattr), roles)
    return cls


def _read(
    fields: tuple[Field, ...] | None,
    filter_spec: Any,
    bypass_setattr: bool | None,
    cls: type,
) -> Layout:
    """Make the layout of `cls` from `fields`, or else from those that it declares."""
    if fields is None:
        check_unread_fields(cls)
        fields = tuple(read_field(cls, each) for each in declared_fields(cls))
    layout = Layout(cls, fields, filter_spec, bypass_setattr)
    check_buildable(layout)
    if layout.names(FieldType.AUTO):
        carry_roles(cls)
    return layout
