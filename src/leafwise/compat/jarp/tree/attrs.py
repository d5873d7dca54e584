"""The class decorators and fields, with jarp's spellings of their options."""

import enum
from typing import Any, dataclass_transform

import attrs

from leafwise import tree
from leafwise.compat.jarp.tree._filters import knowing_is_data
from leafwise.tree import array, auto, static

__all__ = [
    "FieldType",
    "PyTreeType",
    "array",
    "auto",
    "define",
    "field",
    "frozen",
    "frozen_static",
    "register_fieldz",
    "static",
]


class FieldType(enum.StrEnum):
    """The role of a field. Its name may be given in either case."""

    DATA = "data"
    META = "meta"
    AUTO = "auto"

    @classmethod
    def _missing_(cls, value: Any) -> "FieldType":
        return cls[tree.FieldType(value.lower() if isinstance(value, str) else value).name]


class PyTreeType(enum.StrEnum):
    """How a class is registered. `True` and `None` stand for `DATA`, and `False` for `NONE`."""

    DATA = "data"
    STATIC = "static"
    NONE = "none"

    @classmethod
    def _missing_(cls, value: Any) -> "PyTreeType":
        if value is None or isinstance(value, bool):
            return cls.NONE if value is False else cls.DATA
        return cls[tree.PyTreeType(value.lower() if isinstance(value, str) else value).name]


def field(*, static: Any = None, **options: Any) -> Any:
    """Declare a field, as [`leafwise.field`][leafwise.tree.field] does."""
    return tree.field(static=None if static is None else FieldType(static).value, **options)


@dataclass_transform(field_specifiers=(array, auto, field, static, attrs.field))
def define(maybe_cls: Any = None, *, pytree: Any = None, **options: Any) -> Any:
    """Make a pytree class, as [`leafwise.define`][leafwise.tree.define] does."""
    return tree.define(maybe_cls, **_spelled(pytree), **options)


@dataclass_transform(
    frozen_default=True, field_specifiers=(array, auto, field, static, attrs.field)
)
def frozen(maybe_cls: Any = None, *, pytree: Any = None, **options: Any) -> Any:
    """Make an immutable pytree class."""
    return tree.frozen(maybe_cls, **_spelled(pytree), **options)


@dataclass_transform(
    frozen_default=True, field_specifiers=(array, auto, field, static, attrs.field)
)
def frozen_static(maybe_cls: Any = None, *, pytree: Any = None, **options: Any) -> Any:
    """Make an immutable class with no leaves."""
    return tree.frozen_static(maybe_cls, **_spelled(pytree), **options)


register_fieldz = knowing_is_data(tree.register_fieldz, __name__)


def _spelled(pytree: Any) -> dict[str, Any]:
    return {} if pytree is None else {"pytree": PyTreeType(pytree).value}
