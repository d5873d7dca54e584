"""`==` and `hash` for instances that hold arrays.

`jax.jit(instance)` shares compiled code between equal instances, so equality here
means "would behave alike": it takes dtypes and the types of statics into account.
"""

from typing import Any

import attrs
import jax.tree_util as jtu
import numpy as np

from leafwise._compare._diff import Comparison
from leafwise._core.fields import FieldType, current_role, read_field
from leafwise._core.leaves import (
    Role,
    is_enum,
    is_key,
    is_node,
    is_numeric,
    is_shaped,
    is_traced,
    role_of,
    step_of,
    why_unreadable,
)
from leafwise._core.statics import StaticFieldError, compared_fields, freeze
from leafwise._core.traversal import Part, parts_of

_HASHED_LEVELS = 8


def instance_eq(self: Any, other: Any) -> bool:
    """Compare by fields: statics strictly, and arrays by shape, dtype and values."""
    if other.__class__ is not self.__class__:
        return NotImplemented
    return self is other or equal_parts(_field_parts(self), _field_parts(other), self)


instance_eq.by_fields = True  # type: ignore[attr-defined]


def instance_hash(self: Any) -> int:
    """Hash the statics, the shapes, and the values of scalars."""
    skipped = {field.name for field in attrs.fields(type(self)) if field.hash is False}
    parts = [part for part in _field_parts(self) if part.key.name not in skipped]
    return hash((type(self), hash_parts(parts)))


def equal_parts(ours: list[Part], theirs: list[Part], root: Any) -> bool:
    """Compare the parts of `root` with those of another instance of its class."""
    return next(_EQUALITY.between(ours, theirs, root), None) is None


def hash_parts(parts: list[Part], level: int = 0) -> int:
    """Hash so that parts which `equal_parts` accepts hash alike."""
    return hash(frozenset((step_of(part.key), _hash(part, level)) for part in parts))


def _hash(part: Part, level: int) -> int:
    value = part.value
    if part.role is not False and is_node(value):
        if is_enum(value):
            return _hash(Part(None, value.value, True), level)
        parts = _parts(value, part.role) if level < _HASHED_LEVELS else None
        return hash_parts(parts or [], level + 1)
    cls: Any = type(value)
    if cls.__eq__ is object.__eq__ and not callable(value) and not is_shaped(value):
        return id(value)  # Its key changes with its contents, and a hash must not.
    if part.role is False or not (is_numeric(value) or is_shaped(value)):
        try:
            return hash(freeze(value))
        except StaticFieldError:
            return 0
    if is_traced(value):
        return id(value)
    shape = tuple(getattr(value, "shape", ()))
    if shape or not is_numeric(value) or is_key(value) or why_unreadable(value):
        return hash(shape)
    with np.errstate(all="ignore"):
        # In single precision, because 0.1 equals the array that JAX makes of it.
        number = complex(np.asarray(value).astype(np.complex64))
    return hash(number) if number == number else 0


def _field_parts(obj: Any) -> list[Part]:
    cls = type(obj)
    parts = []
    for declared in attrs.fields(cls):
        if not declared.eq:
            continue
        value = getattr(obj, declared.name, attrs.NOTHING)
        kind = read_field(cls, declared).type
        role: Role = kind is FieldType.DATA
        if declared.eq_key is not None:
            value, role = declared.eq_key(value), True
        elif kind is FieldType.AUTO:
            role = current_role(obj, declared.name, value, role_of)
        parts.append(Part(jtu.GetAttrKey(declared.name), value, role))
    return parts


def _parts(node: Any, role: Role) -> list[Part] | None:
    """Open a nested node, unless it is an attrs class that chose another `==`."""
    cls = type(node)
    if not attrs.has(cls):
        return parts_of(node, role)
    return None if compared_fields(cls) is None else _field_parts(node)


_EQUALITY = Comparison(parts=_parts)
