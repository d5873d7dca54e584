"""How two leaves, or two static values, differ."""

from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.fields import attributes
from leafwise._core.leaves import (
    describe,
    is_array,
    is_jax_array,
    is_key,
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


def leaf_differences(a: Any, b: Any, tolerances: tuple[float, float] | None) -> Found:
    """Yield how two leaves differ. Without `rtol` and `atol`, only shapes and dtypes count."""
    if tolerances and type(a) is type(b) and _is_table(a):
        if not a.equals(b):  # Its `==` raises if the labels differ.
            yield "value", f"the {type(a).__name__} has other labels, dtypes or values"
        return
    if not (_is_arraylike(a) or _is_arraylike(b)):
        yield from static_differences(a, b)
        return
    # The values of two libraries' arrays can't be compared, except for JAX and NumPy.
    is_comparable = type(a) is type(b) or (is_numeric(a) and is_numeric(b))
    if not (_is_arraylike(a) and _is_arraylike(b)) or (tolerances and not is_comparable):
        yield "type", type_detail(a, b)
        return
    exact = bool(tolerances) and not (is_shaped(a) or is_shaped(b))
    x, y = _as_array(a, exact=exact), _as_array(b, exact=exact)
    if x.shape != y.shape:
        yield "shape", f"{describe(x)} != {describe(y)}"
    if x.dtype != y.dtype:
        yield "dtype", type_detail(a, b) if exact else f"{describe(x)} != {describe(y)}"
    if tolerances and x.shape == y.shape and a is not b:
        if not isinstance(a, jax.ShapeDtypeStruct) and is_key(a) == is_key(b):
            # Concrete arrays must stay concrete when `jit` compares two instances.
            with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
                detail = _value_detail(x, y, *tolerances)
            if detail:
                yield "value", f"{a!r} != {b!r}" if exact else detail


def _value_detail(a: Any, b: Any, rtol: float, atol: float) -> str | None:
    x, y = _readable(a), _readable(b)
    if np.any(getattr(x, "mask", False) != getattr(y, "mask", False)):
        return "the masks differ"
    same = (x == y) | ((x != x) & (y != y))
    if same.all():
        return None
    if is_key(a):
        return "the keys differ"
    x, y = _subtractable(x), _subtractable(y)
    gap = abs(x - y)
    if (rtol or atol) and "bool" not in str(a.dtype):
        # Unequal integers are 1 apart at least, whatever their floats say.
        same = same | ((gap + (gap == 0) <= atol + rtol * abs(y)) & (gap < np.inf))
    if same.all():
        return None
    if a.shape == ():
        return f"{brief(a)} != {brief(b)}"
    count = int((~same).sum())
    return f"{count} of {np.prod(a.shape)} entries, by up to {gap[~same].max().item():.3g}"


def same_static(a: Any, b: Any) -> bool:
    """Tell whether two values would share compiled code as static fields."""
    try:
        return a is b or bool(freeze(a) == freeze(b))
    except StaticFieldError:
        return False


def static_differences(a: Any, b: Any) -> Found:
    """Yield the difference between two static values, if there is one."""
    if not same_static(a, b):
        is_stale = defined_twice(type(a), type(b))
        yield ("type", type_detail(a, b)) if is_stale else ("static", static_detail(a, b))


def static_detail(a: Any, b: Any) -> str:
    """Word the difference between two static values."""
    ours, theirs = brief(a), brief(b)
    cls: Any = type(a)
    # A plain object prints only its address, so name the attribute that differs.
    if type(a) is type(b) and (ours == theirs or cls.__repr__ is object.__repr__):
        others = attributes(b)
        for name, value in attributes(a).items():
            if not same_static(value, other := others.get(name, value)):
                return f"{cls.__name__}.{name} is {brief(value)} != {brief(other)}"
        if cls.__eq__ is object.__eq__ and not callable(a):
            return (
                f"two {cls.__name__} objects, and the class has no ==. Use one object in "
                "both places, or make the class a frozen dataclass"
            )
    if ours == theirs:
        return f"two objects that are not equal both print as {ours}"
    return f"{ours} != {theirs}"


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
    names = [describe(x) if is_array(x) else type(x).__name__ for x in (a, b)]
    return " != ".join("None" if name == "NoneType" else name for name in names)


def _is_table(value: Any) -> bool:
    cls = type(value)
    return str(cls.__module__).partition(".")[0] == "pandas" and hasattr(cls, "equals")


def _is_arraylike(value: Any) -> bool:
    """Tell numbers and numeric arrays, torch's and abstract ones too, from the rest."""
    is_numpy = isinstance(value, (np.ndarray, np.generic))
    return is_numeric(value) or (is_shaped(value) and not is_numpy)


def _as_array(value: Any, *, exact: bool) -> Any:
    """Give a Python number the dtype that JAX would give it, or its own if `exact`."""
    if is_shaped(value):
        return value
    try:
        with np.errstate(over="ignore"):
            return np.asarray(value, None if exact else jnp.result_type(type(value)))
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
