"""What attrs and `dataclasses` generated for a class."""

import dataclasses
from typing import Any

import attrs

from leafwise._core.support import is_attrs_class, is_generated


def is_by_fields(method: Any) -> bool:
    """Tell whether attrs, `dataclasses` or leafwise made this `__eq__` or `__hash__`."""
    origin = getattr(getattr(method, "__code__", None), "co_qualname", "")
    return (
        origin.startswith("__create_fn__.")
        or hasattr(method, "by_fields")
        or is_generated(method)
    )


def compared_fields(cls: type) -> list[tuple[str, Any]] | None:
    """List what a generated `__eq__` compares, as names with their key functions.

    Gives `None` for a class whose `__eq__` is written by hand.
    """
    if attrs.has(cls) and is_by_fields(cls.__eq__):
        return [(f.name, f.eq_key) for f in attrs.fields(cls) if f.eq]
    if dataclasses.is_dataclass(cls) and is_by_fields(cls.__eq__):
        return [(f.name, None) for f in dataclasses.fields(cls) if f.compare]
    return None


def is_frozen(cls: type) -> bool:
    """Tell whether `cls` is a frozen attrs class or dataclass."""
    for base in cls.__mro__:
        if is_attrs_class(base):
            return attrs.inspect(base).is_frozen
        if "__dataclass_params__" in vars(base):
            return bool(vars(base)["__dataclass_params__"].frozen)
    return False
