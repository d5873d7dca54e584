"""The metaclass of `leafwise.Enum`: checks a definition, and finds members by value."""

import enum
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._classes._enum_leaves import register_enum, unresolved
from leafwise._core.leaves import describe, is_array, why_unreadable
from leafwise._core.support import warn

_INT32 = np.iinfo(np.int32)
_NO_COMBINATIONS = (
    "a leafwise.Enum holds one member, and no combination such as A | B. Drop enum.Flag "
    "and test with .isin(A, B), or keep each flag in a bool array."
)


class EnumType(enum.EnumType):
    """Takes the class options `resolve` and `compare`."""

    def __new__(
        mcs,
        name: str,
        bases: tuple[type, ...],
        body: Any,
        *,
        resolve: bool | None = None,
        compare: Literal["bool", "array"] | None = None,
        **options: Any,
    ) -> "EnumType":
        if compare not in (None, "bool", "array"):
            raise ValueError(f'{name} has compare={compare!r}. Give "bool" or "array".')
        cls: Any = super().__new__(mcs, name, bases, body, **options)
        if cls._member_type_ is not object:
            raise TypeError(
                f"{name} mixes in {cls._member_type_.__name__}, which can't hold a traced "
                "value. Derive it from leafwise.Enum alone, and read `.value`."
            )
        if resolve is not None:
            cls.__resolve__ = resolve
        if compare is not None:
            cls.__compare__ = compare
        for member_name, member in cls.__members__.items():
            if not is_int(member._value_) or not _INT32.min <= member._value_ <= _INT32.max:
                raise ValueError(
                    f"{name}.{member_name} is {member._value_!r}, but its leaf must be an "
                    "int32. Give it a small int, or enum.auto()."
                )
            member._value_ = int(member._value_)
        if issubclass(cls, enum.Flag):
            _check_flag(cls)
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
            if args or options or not cls.__members__:
                return super().__call__(value, *args, **options)
            return _from_value(cls, value)


def _check_flag(cls: Any) -> None:
    problem = f"{cls.__name__} mixes in enum.Flag, but {_NO_COMBINATIONS}"
    # A Flag hides its zero and its composite members, so those would never resolve.
    if any(member not in list(cls) for member in cls.__members__.values()):
        raise TypeError(problem)
    if cls.__members__:
        warn(problem)


def is_int(value: object) -> bool:
    """Tell whether `value` is a Python or NumPy int, and no bool."""
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def _from_value(cls: Any, value: Any) -> Any:
    if isinstance(value, cls):
        return value
    members = {member.value: member for member in cls}
    wrong = value
    if is_int(value):
        if value in members:
            return members[value]
    elif is_array(value) and jnp.issubdtype(value.dtype, jnp.integer):
        if why_unreadable(value):
            return unresolved(cls, value.astype(jnp.int32))
        values = np.asarray(jax.device_get(value))
        invalid = values[~np.isin(values, list(members))]
        if not invalid.size:
            if value.ndim == 0:
                return members[values.item()]
            return unresolved(cls, jnp.asarray(value, jnp.int32))
        wrong = invalid[0].item()
    if issubclass(cls, enum.Flag) and is_int(wrong):
        raise ValueError(f"{wrong} is no member of {cls.__name__}: {_NO_COMBINATIONS}")
    valid = ", ".join(f"{member.name}={member.value}" for member in cls)
    hint = f" For a name, write {cls.__name__}[{value!r}]." if type(value) is str else ""
    if type(value) in (list, tuple) and any(isinstance(each, cls) for each in value):
        hint = " For a batch of members, use tree.stack."
    raise ValueError(
        f"{describe(wrong) if is_array(wrong) and wrong.ndim else repr(wrong)} is not a valid "
        f"{cls.__name__}. Give one of the ints {valid}, or an array of them.{hint}"
    )
