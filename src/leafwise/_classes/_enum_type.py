"""The metaclass of `leafwise.Enum`: checks a definition, and finds members by value."""

import enum
import sys
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._classes._enum_leaves import register_enum, unresolved
from leafwise._core.leaves import describe, is_array, why_unreadable

_INT32 = np.iinfo(np.int32)


class EnumType(enum.EnumType):
    """Takes the class option `resolve`."""

    def __new__(mcs, name: str, bases: tuple[type, ...], body: Any, **options: Any) -> Any:
        resolve = options.pop("resolve", None)
        if any(issubclass(base, enum.Flag) for base in bases):
            raise TypeError(
                f"{name} mixes in enum.Flag, but a leafwise.Enum holds one member, and no "
                "combination such as A | B. Drop enum.Flag and test with .isin(A, B), or "
                "keep each flag in a bool array."
            )
        cls: Any = super().__new__(mcs, name, bases, body, **options)
        if cls._member_type_ is not object:
            raise TypeError(
                f"{name} mixes in {cls._member_type_.__name__}, which can't hold a traced "
                "value. Derive it from leafwise.Enum alone, and read `.value`."
            )
        if resolve is not None:
            cls.__resolve__ = resolve
        for member_name, member in cls.__members__.items():
            if not is_int(member._value_) or not _INT32.min <= member._value_ <= _INT32.max:
                raise ValueError(
                    f"{name}.{member_name} is {member._value_!r}, but its leaf must be an "
                    "int32. Give it a small int, or enum.auto()."
                )
            member._value_ = int(member._value_)
        if cls.__members__:
            register_enum(cls)
        return cls

    def __setattr__(cls, name: str, value: Any) -> None:
        # cloudpickle assigns each alias again when a class comes back from a worker.
        members: dict[str, Any] = vars(cls).get("_member_map_", {})
        if name in members and members[name] is value:
            return
        super().__setattr__(name, value)

    if not TYPE_CHECKING:

        def __call__(cls, value: Any, *args: Any, **options: Any) -> Any:
            if cls.__members__ and not args and not options:
                return _from_value(cls, value)
            # For `Enum("Gear", "LOW HIGH")`, Python takes the caller's module: this one.
            options.setdefault("module", sys._getframe(1).f_globals.get("__name__"))
            return super().__call__(value, *args, **options)


def is_int(value: object) -> bool:
    """Tell whether `value` is a Python or NumPy int, and no bool."""
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


class _Automatic(int):
    """A value from `enum.auto()`, which exceeds all values before its `position`."""

    position: int


def next_value(name: str, start: int, count: int, last_values: list[Any]) -> int:
    """Give one more than the largest value so far, or 0."""
    seen = []
    for position in reversed(range(len(last_values))):
        value = last_values[position]
        if is_int(value):
            seen.append(int(value))
        # Stopping here keeps a definition linear. An alias has another position.
        if getattr(value, "position", None) == position:
            break
    result = _Automatic(max(seen, default=-1) + 1)
    result.position = len(last_values)
    return result


def _from_value(cls: Any, value: Any) -> Any:
    if isinstance(value, cls):
        return value
    if is_array(value) and jnp.issubdtype(value.dtype, jnp.integer):
        if why_unreadable(value):
            return unresolved(cls, value.astype(jnp.int32))
        values = np.asarray(jax.device_get(value))
        if values.ndim and np.isin(values, list(cls._value2member_map_)).all():
            return unresolved(cls, jnp.asarray(value, jnp.int32))
        return _from_value(cls, values.tolist())
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _from_value(cls, value.tolist())
    if type(value) in (list, tuple):
        rows = [_from_value(cls, row)._value_ for row in value]
        return unresolved(cls, jnp.array(rows, jnp.int32))
    # `True` and `1.0` would pass for 1 in the dict.
    member = cls._value2member_map_.get(value) if is_int(value) else None
    if member is None and not isinstance(member := cls._missing_(value), cls):
        valid = ", ".join(f"{member.name}={member.value}" for member in cls)
        hint = f" For a name, use {cls.__name__}[{value!r}]." if type(value) is str else ""
        raise ValueError(
            f"{describe(value) if is_array(value) and value.ndim else repr(value)} is not a "
            f"valid {cls.__name__}. Give one of the ints {valid}, or an array of them.{hint}"
        )
    return member
