"""The methods that `define` puts in place of attrs' own, which know no arrays."""

import types
from typing import Any

import attrs

from leafwise._compare import instance_eq, instance_hash
from leafwise._core import (
    PLAIN,
    FieldType,
    cached,
    extend_init,
    forget_role,
    freeze,
    pins,
    read_field,
    unfrozen_twin,
)
from leafwise._text import instance_repr, treescope_repr

STATIC_CHECK = "_leafwise_check"
"""The global through which a generated initializer checks a static value."""

_SCALARS = PLAIN | {bool, float, complex, bytes}


def add_value_methods(cls: Any) -> None:
    """Replace the `==`, `hash` and `repr` that attrs generated. A user's own stay."""
    made = attrs.inspect(cls)
    if made.added_eq:
        cls.__eq__ = instance_eq
        if made.hashability.name == "HASHABLE":
            cls.__hash__ = instance_hash
        elif made.hashability.name == "HASHABLE_CACHED":
            cls.__hash__ = cached(instance_hash)
    if made.added_repr:
        cls.__repr__ = instance_repr
    if not hasattr(cls, "__treescope_repr__"):
        cls.__treescope_repr__ = treescope_repr


def add_guards(cls: type) -> None:
    """Check static fields at construction, and let assignment reset an auto role.

    Flatten checks static fields too, but an exception there leaks stack depth in jaxlib.
    """
    roles = {each: read_field(cls, each).type for each in attrs.fields(cls)}
    lines = []
    for declared, role in roles.items():
        if role is FieldType.META and (
            declared.init or declared.default is not attrs.NOTHING
        ):
            value, where = f"self.{declared.name}", f"{cls.__name__}.{declared.name}"
            lines += [
                f"    if {value}.__class__ is not _leafwise_str:",
                f"        if _leafwise_type({value}) not in _leafwise_scalars:",
                f"            {STATIC_CHECK}({value}, {where!r})",
            ]
    bypass = False
    if FieldType.AUTO in roles.values() and not attrs.inspect(cls).is_frozen:
        bypass = _reset_roles_on_assignment(cls) is object.__setattr__
    if lines or bypass:
        names = {
            "_leafwise_type": type,
            "_leafwise_str": str,
            "_leafwise_scalars": _SCALARS,
            STATIC_CHECK: freeze,
        }
        twin = unfrozen_twin(cls) if bypass else None
        extend_init(cls, lines, names, bypass_setattr=bypass, twin=twin)


def plain_setattr(cls: type) -> Any:
    """Give what the `__setattr__` that `add_guards` put on `cls` wraps, or `None`."""
    return getattr(vars(cls).get("__setattr__"), "without_roles", None)


def _reset_roles_on_assignment(cls: Any) -> Any:
    """Wrap the `__setattr__` of `cls`, and give the one that was wrapped."""
    store = cls.__setattr__
    if isinstance(store, types.FunctionType):
        store = vars(store).get("without_roles", store)

    def __setattr__(self: Any, name: str, value: Any) -> None:  # noqa: N807
        store(self, name, value)
        if pins:
            forget_role(self, name)

    vars(__setattr__)["without_roles"] = store
    cls.__setattr__ = __setattr__
    return store
