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
from leafwise._classes._enum_type import EnumType, is_int, next_value
from leafwise._core.leaves import describe, is_array, is_shaped, is_traced, why_unreadable

T = TypeVar("T")

_SHOWN_ROWS = 64
_NEVER_EQUAL = enum.Enum, int, float, str, type(None)


def _is_int_array(value: Any) -> bool:
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.integer)


def _on_host(index: Any) -> Any:
    """Give an index that NumPy can check. A traced one counts as zeros."""
    return np.zeros(index.shape, index.dtype) if is_traced(index) else jax.device_get(index)


def _nested(function: Callable[[Any], Any], rows: Any) -> Any:
    if type(rows) is list:
        return [_nested(function, row) for row in rows]
    return function(rows)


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
    is an instance whose `value` is the array. It can't be a dict key.

    Members are ordered by value. A comparison gives a NumPy bool or an array, so `~` and
    `&` mean the same in and out of `jit`. A member never equals a Python int, and
    comparing a traced enum with one is refused.

    `Phase(x)` takes a valid int, a list or an array of them, or a tracer. Any other
    concrete value goes to `_missing_`. A traced value can't be checked.

    `enum.auto()` starts at 0, and then gives one more than the largest value so far.
    Each value must fit an `int32`. Mixing in `enum.Flag`, `int` or `str` is refused.
    Each flatten gives a new array, so change a member with `tree.update`, and not with
    `equinox.tree_at`, which goes by the identity of leaves.
    """

    # NumPy must leave `array == member` to `__eq__` below.
    __array_ufunc__ = None
    __resolve__ = True

    _generate_next_value_ = staticmethod(next_value)

    if TYPE_CHECKING:
        _value_: Any
        _value2member_map_: dict[Any, Self]

        @property
        def value(self) -> Any:
            """An int for a member, and otherwise the leaf."""

    # Unlike `property`, this lets an enum have a member of the same name.
    @enum.property
    def name(self) -> str:
        """The member's name, or `"<unknown>"` for a batch. A traced scalar refuses."""
        value = self._value_
        if self._name_ is not UNKNOWN or not _is_int_array(value) or value.ndim:
            return self._name_
        if is_traced(value):
            raise self._refusal("has no name yet. Compare it with a member instead.")
        member = None if why_unreadable(value) else self._value2member_map_.get(int(value))
        return UNKNOWN if member is None else member._name_

    @enum.property
    def shape(self) -> tuple[int, ...]:
        """The shape of a batch, or `()`."""
        return tuple(getattr(self._value_, "shape", ()))

    @enum.property
    def ndim(self) -> int:
        """The number of batch axes."""
        return getattr(self._value_, "ndim", 0)

    @classmethod
    def where(
        cls, condition: ArrayLike, x: Self, y: Self, *, axis: int | None = None
    ) -> Self:
        """Give `x` where `condition` holds, and `y` elsewhere, as `tree.where` does."""
        return tree_where(condition, cls._own(x), cls._own(y), axis=axis)

    @classmethod
    def select(
        cls,
        condlist: Sequence[ArrayLike],
        choicelist: Sequence[Self],
        default: Self,
        *,
        axis: int | None = None,
    ) -> Self:
        """Give the first choice whose condition holds, or else `default`."""
        choices = list(map(cls._own, choicelist))
        return tree_select(condlist, choices, cls._own(default), axis=axis)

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
        batch. Each entry is the value for one row, except that this batch itself stands
        for the row's own member, as in `phases.lookup(successors, default=phases)`.

        Without `default`, every member needs an entry, and a traced value that belongs
        to no member gets the first member's.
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
        A branch works on copies of the operands, in and out of `jit`, so it must return
        what it changes.
        """
        return switch(self, branches, operands, ABSENT if default is None else default)

    def tolist(self) -> Any:
        """Give the members of a batch in nested lists, or the member of a scalar."""
        return _nested(type(self), np.asarray(jax.device_get(self._value_)).tolist())

    @classmethod
    def _own(cls, value: Any) -> Self:
        if not isinstance(value, cls):
            raise TypeError(
                f"Expected a {cls.__name__}, got {value!r}. "
                f"For an int or an array, write {cls.__name__}(value)."
            )
        return value

    def _batch(self) -> Any:
        if not self.ndim:
            raise TypeError(f"{self!r} is one {type(self).__name__}, not a batch.")
        return self._value_

    def __getitem__(self, index: Any) -> Self:
        values = self._batch()
        # JAX would clamp an index that is out of range, so NumPy tries it first.
        np.broadcast_to(0, values.shape)[jax.tree.map(_on_host, index)]
        if is_int(index) or type(index) is slice or _is_int_array(index):
            return take(self, index)
        leaf = values[np.array(index) if type(index) is list else index]
        return jax.tree.map(lambda _: leaf, self)

    def __len__(self) -> int:
        return len(self._batch())

    def __iter__(self) -> Iterator[Self]:
        self._batch()
        return iter(unstack(self))

    def _compare(self, other: Any, compare: Callable[[Any, Any], Any]) -> Any:
        cls, value = type(self), self._value_
        if type(other) is cls:
            result = compare(value, other._value_)
            if type(result) is not bool:
                return result
            # `~True` is -2, which is true. Dynamo can't trace `np.bool_(result)`.
            return np.True_ if result else np.False_
        if is_shaped(other):
            if other.dtype == object:  # NumPy and pandas hold members as objects.
                return compare(self, cls(other.tolist()))
            return compare(value, other)
        if type(other) in (list, tuple) and self.ndim:
            return compare(self, cls(other))
        if type(other) is int and self._name_ is UNKNOWN:
            # A member never equals an int, and its traced twin must not either.
            raise TypeError(
                f"Compare {self!r} with a member, or its `.value` with {other}."
            )
        if compare in (operator.eq, operator.ne) and isinstance(other, _NEVER_EQUAL):
            return np.bool_(compare is operator.ne)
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
        if reason or value.dtype != np.int32 or value.size > _SHOWN_ROWS:
            return f"{cls.__name__}({describe(value)}{f' <{reason}>' if reason else ''})"
        names = {member.value: member.name for member in cls}
        rows = _nested(lambda row: names.get(row, row), np.asarray(value).tolist())
        return f"{cls.__name__}({rows})".replace("'", "")

    __str__ = __repr__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._name_ is not UNKNOWN:
            return getattr, (type(self), self._name_)
        return copyreg._reconstructor, (type(self), object, None), {"value": self._value_}  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_value_=state["value"], _name_=UNKNOWN)

    def __deepcopy__(self, memo: Any) -> Self:
        if self._name_ is not UNKNOWN:
            return self
        return unresolved(type(self), copy.deepcopy(self._value_, memo))
