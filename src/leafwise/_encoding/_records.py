"""Which classes are stored field by field."""

import dataclasses

import attrs

from leafwise._core.fields import declared_fields, has_layout, is_plain_class
from leafwise._core.statics import is_frozen


def field_names(cls: type) -> list[str] | None:
    """List the fields of an attrs class, a dataclass or a named tuple, else `None`."""
    if issubclass(cls, tuple):
        return list(cls._fields) if hasattr(cls, "_fields") else None
    is_record = attrs.has(cls) or dataclasses.is_dataclass(cls)
    return [field.name for field in declared_fields(cls)] if is_record else None


def record_fields(cls: type) -> list[str] | None:
    """Like `field_names`, but only for a named tuple, or a frozen or registered class."""
    is_value = (is_frozen(cls) or has_layout(cls)) and is_plain_class(cls)
    return field_names(cls) if is_value or issubclass(cls, tuple) else None
