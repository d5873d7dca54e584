"""Enums whose value is a leaf."""

import copy
import copyreg
import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise._batch import select as tree_select
from leafwise._batch import take, unstack
from leafwise._batch import where as tree_where
from leafwise._classes._enum_leaves import UNKNOWN, unresolved
from leafwise._classes._enum_tables import ABSENT, lookup, switch
from leafwise._classes._enum_type import EnumType, is_int
from leafwise._core.leaves import (
    describe,
    is_array,
    is_jax_array,
    is_shaped,
    is_traced,
    why_unreadable,
)

T = TypeVar("T")

_SHOWN_LANES = 64
_MIRRORED: dict[Any, Any] = {
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.gt: operator.lt,
    operator.ge: operator.le,
}


def _is_int_array(index: Any) -> bool:
    return is_array(index) and jnp.issubdtype(index.dtype, jnp.integer)


class Enum(enum.Enum, metaclass=EnumType):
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
        return max((int(value) for value in last_values if is_int(value)), default=-1) + 1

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

    def lookup(self, table: Mapping[Self, Any], default: Any = ABSENT) -> Any:
        """Give the entry of `table` for this value, which may be traced or a batch.

        ```python
        import jax.numpy as jnp
        import leafwise as lw

        Gear = lw.Enum("Gear", "PARK LOW HIGH")
        speed = Gear(jnp.array([2, 0, 1])).lookup({Gear.LOW: 1, Gear.HIGH: 5}, default=0)
        assert speed.tolist() == [5, 0, 1]
        ```

        The entries are numbers, arrays or trees with the same structure and statics.
        Their numbers become arrays of a common shape and dtype, behind the axes of a
        batch. Without `default`, every member needs an entry.
        """
        return lookup(self, table, default)

    def switch(
        self,
        branches: Mapping[Self, Callable[..., T]],
        *operands: Any,
        default: Callable[..., T] | None = None,
    ) -> T:
        """Call the branch for this value with `operands`, or else `default`.

        Without `default`, every member needs a branch. For a batch, use it under `vmap`.
        """
        return switch(self, branches, operands, ABSENT if default is None else default)

    def tolist(self) -> Any:
        """Give the members of a batch in nested lists, or the member of a scalar."""

        def members(values: Any) -> Any:
            return (
                list(map(members, values)) if type(values) is list else type(self)(values)
            )

        return members(np.asarray(jax.device_get(self._value_)).tolist())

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
        if is_int(index) and not -len(self) <= index < len(self):  # JAX would clamp.
            raise IndexError(f"Index {index} is outside a batch of {len(self)}.")
        picks_rows = is_int(index) or type(index) is slice or _is_int_array(index)
        if picks_rows and is_jax_array(self._batch()):
            return take(self, index)
        leaf = self._batch()[index]
        return jax.tree.map(lambda _: leaf, self)

    def __len__(self) -> int:
        return len(self._batch())

    def __iter__(self) -> Iterator[Self]:
        if is_jax_array(self._batch()):
            return iter(unstack(self))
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
            raise self._refusal(
                "is no member, so it has no hash. Use .lookup(), .isin(), .switch() or "
                ".tolist()."
            )
        return hash(self._name_)

    def __bool__(self) -> bool:
        if is_traced(self._value_) or np.ndim(self._value_) > 0:
            raise self._refusal(
                "has no truth value. Compare it with a member, and branch with .switch() "
                "or tree.where."
            )
        return True

    def _refusal(self, reason: str) -> TypeError:
        # JAX's own error tells a caller that the code may work without tracing.
        error = jax.errors.JAXTypeError if is_traced(self._value_) else TypeError
        return error(f"{self!r} {reason}")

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
