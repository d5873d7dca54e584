"""Which classes are stored field by field."""

import dataclasses

import attrs

from leafwise._core.fields import has_layout, is_plain_class
from leafwise._core.statics import is_frozen


def record_fields(cls: type) -> list[str] | None:
    """List the fields of a frozen or registered attrs class or dataclass, else `None`."""
    if not ((is_frozen(cls) or has_layout(cls)) and is_plain_class(cls)):
        return None
    if attrs.has(cls):
        return [field.name for field in attrs.fields(cls)]
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return None


def tuple_fields(cls: type) -> list[str] | None:
    """List the fields of a named tuple class, else `None`."""
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None
