"""How two leaves, or two static values, differ."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import (
    describe,
    is_array,
    is_jax_array,
    is_key,
    is_node,
    is_numeric,
    is_shaped,
    why_unreadable,
)
from leafwise._core.statics import StaticFieldError, freeze
from leafwise._text import brief

Kind = Literal["type", "structure", "static", "shape", "dtype", "value"]
Found = Iterator[tuple[Kind, str]]


class UnreadableError(Exception):
    """An array's values are out of reach. The caller knows the path."""


@dataclasses.dataclass(frozen=True)
class LeafComparison:
    """How closely to compare two leaves."""

    rtol: float = 0.0
    atol: float = 0.0
    leaves: Literal["values", "types", "ignore"] = "values"
    """How much of the leaves counts: all, the shapes and dtypes, or nothing."""

    def leaf_differences(self, a: Any, b: Any) -> Found:
        """Yield the kind and the detail of each way in which two leaves differ."""
        if self.leaves == "ignore":
            return
        if self.leaves == "values" and type(a) is type(b) and _is_table(a):
            if not a.equals(b):  # Its `==` raises if the labels differ.
                yield "value", f"the {type(a).__name__} has other labels, dtypes or values"
            return
        both_python = not (is_shaped(a) or is_shaped(b))
        if not (_is_arraylike(a) and _is_arraylike(b)):
            if not (_is_arraylike(a) or _is_arraylike(b)):
                yield from static_differences(a, b)
            elif a is not b:
                yield "type", type_detail(a, b)
            return
        if self.leaves == "values" and type(a) is not type(b):
            if not (is_numeric(a) and is_numeric(b)):
                yield "type", type_detail(a, b)
                return
        exact = both_python and self.leaves == "values"
        x, y = _as_array(a, exact=exact), _as_array(b, exact=exact)
        if x.shape != y.shape:
            yield "shape", f"{describe(x)} != {describe(y)}"
        if x.dtype != y.dtype:
            yield (
                "dtype",
                type_detail(a, b) if exact else f"{describe(x)} != {describe(y)}",
            )
        if self.leaves == "values" and x.shape == y.shape and a is not b:
            if not isinstance(a, jax.ShapeDtypeStruct) and is_key(a) == is_key(b):
                # Concrete arrays must stay concrete when `jit` compares two instances.
                with jax.ensure_compile_time_eval():
                    detail = self._value_detail(x, y)
                if detail:
                    yield "value", f"{a!r} != {b!r}" if both_python else detail

    def _value_detail(self, a: Any, b: Any) -> str | None:
        x, y = _readable(a), _readable(b)
        if np.any(getattr(x, "mask", False) != getattr(y, "mask", False)):
            return "the masks differ"
        with np.errstate(all="ignore"):
            same = (x == y) | ((x != x) & (y != y))
            if same.all():
                return None
            x, y = _subtractable(x), _subtractable(y)
            gap = abs(x - y)
            if (self.rtol or self.atol) and not is_key(a) and "bool" not in str(a.dtype):
                # Unequal integers are 1 apart at least, whatever their floats say.
                apart = gap + (gap == 0)
                same = same | ((apart <= self.atol + self.rtol * abs(y)) & (gap < np.inf))
                if same.all():
                    return None
            if is_key(a):
                return "the keys differ"
            if a.shape == ():
                return f"{brief(a)} != {brief(b)}"
            count, total = int((~same).sum()), int(np.prod(a.shape))
            return f"{count} of {total} entries, by up to {gap[~same].max().item():.3g}"


def same_static(a: Any, b: Any) -> bool:
    """Tell whether two values would share compiled code as static fields."""
    if a is b:
        return True
    try:
        return bool(freeze(a) == freeze(b))
    except StaticFieldError:
        return False


def static_differences(a: Any, b: Any) -> Found:
    """Yield the difference between two static values, if there is one."""
    if not same_static(a, b):
        ours, theirs = brief(a), brief(b)
        if defined_twice(type(a), type(b)):
            yield "type", type_detail(a, b)
        elif ours == theirs:
            yield "static", f"two objects that are not equal both print as {ours}"
        else:
            yield "static", f"{ours} != {theirs}"


def defined_twice(ours: type, theirs: type) -> bool:
    """Tell whether two classes are distinct although they have one name."""
    names = [(cls.__module__, cls.__qualname__) for cls in (ours, theirs)]
    return ours is not theirs and names[0] == names[1]


def type_detail(a: Any, b: Any) -> str:
    """Word a difference in type."""
    if defined_twice(type(a), type(b)):
        return (
            f"the class {type(a).__name__} was defined twice, as when a notebook cell "
            "runs again. Rebuild the older instance"
        )
    names = [
        describe(x) if is_array(x) and not is_node(x) else type(x).__name__ for x in (a, b)
    ]
    return " != ".join("None" if name == "NoneType" else name for name in names)


def _is_table(value: Any) -> bool:
    cls = type(value)
    return str(cls.__module__).partition(".")[0] == "pandas" and hasattr(cls, "equals")


def _is_arraylike(value: Any) -> bool:
    """Tell numbers and numeric arrays, torch's and abstract ones too, from the rest."""
    return is_numeric(value) or (
        is_shaped(value) and not isinstance(value, (np.ndarray, np.generic))
    )


def _as_array(value: Any, *, exact: bool) -> Any:
    """Give a Python number the dtype that JAX would give it, or its own if `exact`."""
    if is_shaped(value):
        return value
    if exact:
        return np.asarray(value)
    try:
        with np.errstate(over="ignore"):
            return np.asarray(value, jnp.result_type(type(value)))
    except (OverflowError, TypeError):
        return np.asarray(value)


def _readable(array: Any) -> Any:
    if reason := why_unreadable(array):
        raise UnreadableError(reason)
    if is_key(array):
        array = jax.random.key_data(array)
    return np.asarray(array) if is_jax_array(array) else array


def _subtractable(array: Any) -> Any:
    """Widen, so that a difference neither wraps around nor overflows."""
    if isinstance(array, (np.ndarray, np.generic)):
        return np.asarray(array, complex if array.dtype.kind == "c" else float)
    return array * 1.0
