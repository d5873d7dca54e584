"""Enums whose value is a leaf."""

import copy
import copyreg
import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise._batch import select as tree_select
from leafwise._batch import where as tree_where
from leafwise._classes._enum_leaves import UNKNOWN, register_enum, unresolved
from leafwise._core import describe, is_array, is_shaped, is_traced, warn, why_unreadable

T = TypeVar("T")

_INT32 = np.iinfo(np.int32)
_SHOWN_LANES = 64
_MIRRORED: dict[Any, Any] = {
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.gt: operator.lt,
    operator.ge: operator.le,
}
_NO_COMBINATIONS = (
    "a leafwise.Enum holds one member, and no combination such as A | B. Drop enum.Flag "
    "and test with .isin(A, B), or keep each flag in a bool array."
)


class _EnumType(enum.EnumType):
    def __new__(
        mcs,
        name: str,
        bases: tuple[type, ...],
        body: Any,
        *,
        resolve: bool | None = None,
        compare: Literal["bool", "array"] | None = None,
        **options: Any,
    ) -> "_EnumType":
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
            if (
                not _is_int(member._value_)
                or not _INT32.min <= member._value_ <= _INT32.max
            ):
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


def _is_int(value: object) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def _from_value(cls: Any, value: Any) -> Any:
    if isinstance(value, cls):
        return value
    members = {member.value: member for member in cls}
    wrong = value
    if _is_int(value):
        if value in members:
            return members[value]
    elif is_array(value) and jnp.issubdtype(value.dtype, jnp.integer):
        if why_unreadable(value):
            return unresolved(cls, value.astype(jnp.int32))
        values = np.asarray(value)
        invalid = values[~np.isin(values, list(members))]
        if not invalid.size:
            if value.ndim == 0:
                return members[values.item()]
            return unresolved(cls, jnp.asarray(value, jnp.int32))
        wrong = invalid[0].item()
    if issubclass(cls, enum.Flag) and _is_int(wrong):
        raise ValueError(f"{wrong} is no member of {cls.__name__}: {_NO_COMBINATIONS}")
    valid = ", ".join(f"{member.name}={member.value}" for member in cls)
    by_name = f" For a name, write {cls.__name__}[{value!r}]." if type(value) is str else ""
    raise ValueError(
        f"{describe(wrong) if is_array(wrong) and wrong.ndim else repr(wrong)} is not a valid "
        f"{cls.__name__}. Give one of the ints {valid}, or an array of them.{by_name}"
    )


class Enum(enum.Enum, metaclass=_EnumType):
    """An enum that is a pytree, with its value as an `int32` leaf.

    ```python
    import enum
    import jax
    import jax.numpy as jnp
    import leafwise as lw

    class Phase(lw.Enum):
        RUNNING = enum.auto()
        DONE = enum.auto()

    check = jax.jit(lambda error: Phase.where(error < 1e-6, Phase.DONE, Phase.RUNNING))
    assert check(0.0) is Phase.DONE
    assert check(jnp.array([0.0, 1.0])).tolist() == [Phase.DONE, Phase.RUNNING]
    ```

    A concrete scalar resolves to the member, which waits for its value. With
    `class Phase(Enum, resolve=False)` it does not. A traced, batched or unresolved enum
    is an instance named `"<unknown>"`, whose `value` is the array.

    Members are ordered by value. Comparing two members gives a Python bool. With
    `class Phase(Enum, compare="array")` it gives a NumPy bool, on which `~` and
    `.astype` work as they do on a traced comparison.
    """

    # NumPy must leave `array == member` to `__eq__` below.
    __array_ufunc__ = None
    __resolve__ = True
    __compare__ = "bool"

    @staticmethod
    def _generate_next_value_(
        name: str, start: int, count: int, last_values: list[Any]
    ) -> int:
        return max((int(value) for value in last_values if _is_int(value)), default=-1) + 1

    if TYPE_CHECKING:
        _value_: Any

        @property
        def value(self) -> Any:
            """An int for a member, and otherwise the leaf."""

    @classmethod
    def where(cls, condition: ArrayLike, x: Self, y: Self) -> Self:
        """Give `x` where `condition` holds, and `y` elsewhere."""
        return tree_where(condition, cls._own(x), cls._own(y))

    @classmethod
    def select(
        cls, condlist: Sequence[ArrayLike], choicelist: Sequence[Self], default: Self
    ) -> Self:
        """Give the first choice whose condition holds, or else `default`."""
        return tree_select(condlist, list(map(cls._own, choicelist)), cls._own(default))

    def isin(self, *members: Self | Iterable[Self]) -> Any:
        """Tell whether this is one of `members`, given one by one or in a collection."""
        found = self != self
        for given in members:
            single = isinstance(given, enum.Enum) or not isinstance(given, Iterable)
            for member in [given] if single else given:
                found = found | (self == self._own(member))
        return found

    def switch(self, branches: Mapping[Self, Callable[..., T]], *operands: Any) -> T:
        """Call the branch for this value with `operands`. Every member needs one."""
        cls = type(self)
        for member in branches:
            self._own(member)
        if missing := [member.name for member in cls if member not in branches]:
            raise ValueError(
                f"switch has no branch for {cls.__name__}.{f', {cls.__name__}.'.join(missing)}. "
                "Give every member one."
            )
        if self._name_ is not UNKNOWN:
            return branches[self](*operands)
        if np.ndim(self._value_):
            raise TypeError(
                f"switch takes one {cls.__name__}, not a batch {describe(self._value_)}. "
                "Use jax.vmap, or tree.select."
            )
        index = jnp.argmax(jnp.array([member.value for member in cls]) == self._value_)
        return jax.lax.switch(index, [branches[member] for member in cls], *operands)

    def tolist(self) -> Any:
        """Give the members of a batch in nested lists, or the member of a scalar."""

        def members(values: Any) -> Any:
            return (
                list(map(members, values)) if type(values) is list else type(self)(values)
            )

        return members(np.asarray(self._value_).tolist())

    @classmethod
    def _own(cls, value: Any) -> Self:
        if not isinstance(value, cls):
            raise TypeError(
                f"Expected a {cls.__name__}, got {value!r}. "
                f"For an int or an array, write {cls.__name__}(value)."
            )
        return value

    def _batch(self) -> Any:
        if not getattr(self._value_, "ndim", 0):
            raise TypeError(f"{self!r} is one {type(self).__name__}, not a batch.")
        return self._value_

    def __getitem__(self, index: Any) -> Self:
        if type(index) is int and not -len(self) <= index < len(self):  # JAX would clamp.
            raise IndexError(f"Index {index} is outside a batch of {len(self)}.")
        leaf = self._batch()[index]
        return jax.tree.map(lambda _: leaf, self)

    def __len__(self) -> int:
        return len(self._batch())

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def _compare(self, other: Any, compare: Callable[[Any, Any], Any]) -> Any:
        if type(other) is type(self):
            result = compare(self._value_, other._value_)
            as_array = type(result) is bool and self.__compare__ == "array"
            return np.bool_(result) if as_array else result
        if is_shaped(other):
            return _MIRRORED.get(compare, compare)(other, self._value_)
        if type(other) is int and self._name_ is UNKNOWN:
            # A member never equals an int, and its traced twin must not either.
            raise TypeError(
                f"Compare {self!r} with a member, or its `.value` with {other}."
            )
        return NotImplemented

    def __eq__(self, other: object) -> Any:
        return self._compare(other, operator.eq)

    def __ne__(self, other: object) -> Any:
        return self._compare(other, operator.ne)

    def __lt__(self, other: Self | ArrayLike) -> Any:
        return self._compare(other, operator.lt)

    def __le__(self, other: Self | ArrayLike) -> Any:
        return self._compare(other, operator.le)

    def __gt__(self, other: Self | ArrayLike) -> Any:
        return self._compare(other, operator.gt)

    def __ge__(self, other: Self | ArrayLike) -> Any:
        return self._compare(other, operator.ge)

    def __hash__(self) -> int:
        if self._name_ is UNKNOWN:
            raise TypeError(
                f"{self!r} is no member, so it has no hash. Use .isin(), .switch() or .tolist()."
            )
        return hash(self._name_)

    def __bool__(self) -> bool:
        if is_traced(self._value_) or np.ndim(self._value_) > 0:
            raise TypeError(
                f"{self!r} has no truth value. Compare it with a member, and branch "
                "with .switch() or tree.where."
            )
        return True

    def __repr__(self) -> str:
        cls, value = type(self), self._value_
        if self._name_ is not UNKNOWN:
            return f"{cls.__name__}.{self._name_}"
        if not is_shaped(value):
            return f"{cls.__name__}({value!r})"
        reason = why_unreadable(value)
        if reason or value.dtype != np.int32:
            return f"{cls.__name__}({describe(value)}{f' <{reason}>' if reason else ''})"
        if value.size > _SHOWN_LANES:
            return f"{cls.__name__}({describe(value)})"
        names = {member.value: member.name for member in cls}

        def lanes(values: Any) -> str:
            if type(values) is list:
                return f"[{', '.join(map(lanes, values))}]"
            return names.get(values, str(values))

        return f"{cls.__name__}({lanes(np.asarray(value).tolist())})"

    __str__ = __repr__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._name_ is not UNKNOWN:
            return getattr, (type(self), self._name_)
        return copyreg._reconstructor, (type(self), object, None), {"value": self._value_}  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_value_=state["value"], _name_=UNKNOWN)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        if self._name_ is not UNKNOWN:
            return self
        return unresolved(type(self), copy.deepcopy(self._value_, memo))
