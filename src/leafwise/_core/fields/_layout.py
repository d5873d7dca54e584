"""The layout record: which field of a class has which role."""

import dataclasses
import enum
from collections.abc import Callable, Iterable
from typing import Any

from leafwise._core.leaves import Role, is_data, role_of


class FieldType(enum.StrEnum):
    """The role of a field, for `field(static=...)`.

    `True` and `"static"` stand for `META`, and `False` for `DATA`.
    """

    DATA = "data"
    """Always a child."""
    META = "meta"
    """Always metadata."""
    AUTO = "auto"
    """A child if `is_data(value)`, otherwise metadata."""

    @classmethod
    def _missing_(cls, value: object) -> "FieldType":
        if value is True or value == "static":
            return cls.META
        if value is False or value is None:
            return cls.DATA
        raise ValueError(
            f"{value!r} is not a field role. Use True, False or 'auto' for `static`."
        )


@dataclasses.dataclass(frozen=True, slots=True)
class Field:
    """One attribute of a registered class."""

    name: str
    type: FieldType
    trainable: bool = True
    bounds: tuple[Any, Any] | None = None
    domain: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Layout:
    """The fields of a registered class, in the order of its children."""

    cls: type
    fields: tuple[Field, ...]
    filter_spec: Callable[[Any], bool] = is_data
    bypass_setattr: bool | None = None

    def role_of(self, value: Any) -> Role:
        """Decide the role of a value that is assigned to an auto field."""
        if self.filter_spec is is_data:
            return role_of(value)
        return bool(self.filter_spec(value))

    def names(self, kind: FieldType) -> list[str]:
        """List the fields that have one role."""
        return [field.name for field in self.fields if field.type is kind]


def listed_layout(
    cls: type,
    data_fields: Iterable[str],
    meta_fields: Iterable[str],
    auto_fields: Iterable[str],
    filter_spec: Callable[[Any], bool],
    bypass_setattr: bool | None,
) -> Layout:
    """Make a layout from three lists of names, after checking them."""
    if not isinstance(cls, type):
        raise TypeError(f"Expected a class, got {cls!r}. Pass type(obj), not obj.")
    if not callable(filter_spec):
        raise TypeError(f"filter_spec must be a function of a value, got {filter_spec!r}.")
    fields: dict[str, Field] = {}
    for kind, names in zip(FieldType, (data_fields, meta_fields, auto_fields), strict=True):
        for name in names:
            if isinstance(names, str) or not isinstance(name, str):
                raise TypeError(
                    f"{kind}_fields of {cls.__name__} is {names!r}. Give a list of attribute "
                    "names, also for one string."
                )
            if name in fields:
                raise ValueError(
                    f"{cls.__name__}.{name} is listed in {fields[name].type}_fields and "
                    f"again in {kind}_fields. List each field once."
                )
            fields[name] = Field(name, kind)
    return Layout(cls, tuple(fields.values()), filter_spec, bypass_setattr)


# A subclass is registered before its decorator has run, so its layout is read late.
_layouts: dict[type, Layout | Callable[[type], Layout]] = {}


def layout_of(cls: type) -> Layout | None:
    """Give the layout of a class that leafwise registered, or `None`."""
    layout = _layouts.get(cls)
    if callable(layout):
        layout = _layouts[cls] = layout(cls)
    return layout


def has_layout(cls: type) -> bool:
    """Tell whether leafwise registered `cls`, without reading its layout."""
    return cls in _layouts


def record_layout(cls: type, read: Callable[[type], Layout]) -> None:
    """Record the function that gives the layout of `cls` on first use."""
    _layouts[cls] = read
