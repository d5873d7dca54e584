"""What counts as an array, and how one is named in messages."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Filled as types are met: JAX does not export its concrete classes, and a set
# lookup is several times faster than `isinstance(value, jax.Array)`.
JAX_TYPES: set[type] = set()

BARRIER_HOLDS = jax.__version_info__ >= (0, 12)
"""Older versions remove an `optimization_barrier` before they fuse kernels."""

_SHORT_KINDS = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def is_jax_array(value: object) -> bool:
    """Tell whether `value` is a JAX array, a typed key or a tracer."""
    cls = type(value)
    if cls in JAX_TYPES:
        return True
    # A proxy passes `isinstance` by lying about its class.
    if isinstance(value, jax.Array) and value.__class__ is cls:
        JAX_TYPES.add(cls)
        return True
    return False


def is_array(value: Any) -> bool:
    """Tell whether `value` is a JAX array, or a numeric NumPy array or scalar."""
    if is_jax_array(value):
        return True
    if not issubclass(type(value), (np.ndarray, np.generic)):
        return False
    kind = value.dtype.kind
    # bfloat16 and its relatives have the kind "V".
    return kind in "biufc" or (kind == "V" and jnp.issubdtype(value.dtype, jnp.number))


def is_numeric(value: object) -> bool:
    """Tell whether `value` is an array or a Python number."""
    cls = type(value)
    return cls in (bool, int) or issubclass(cls, (float, complex)) or is_array(value)


def is_inexact(value: Any) -> bool:
    """Tell whether `value` is a real or complex floating-point array or number."""
    if is_array(value):
        return jnp.issubdtype(value.dtype, jnp.inexact)
    return issubclass(type(value), (float, complex))


def is_key(value: Any) -> bool:
    """Tell whether `value` is a typed PRNG key, or an array of them."""
    return is_jax_array(value) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_traced(value: object) -> bool:
    """Tell whether `value` is a tracer, whose contents are unknown."""
    return isinstance(value, jax.core.Tracer)


def is_shaped(value: object) -> bool:
    """Tell whether `value` has a shape and a dtype, as any library's arrays do."""
    return (
        not isinstance(value, (type, dict))  # A dict's `__getattr__` may raise `KeyError`.
        and isinstance(getattr(value, "shape", None), tuple)
        and hasattr(value, "dtype")
    )


def why_unreadable(array: Any) -> str | None:
    """Say in a word why the host can't read `array`, or give `None` if it can."""
    if is_traced(array):
        return "traced"
    if isinstance(array, jax.ShapeDtypeStruct):
        return "abstract"
    if is_jax_array(array):
        if array.is_deleted():
            return "deleted"
        if not (array.is_fully_addressable or array.is_fully_replicated):
            return "distributed"
    return None


def replicated(array: Any) -> Any:
    """Replicate an array with explicitly sharded axes, which JAX would refuse to reshape."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    placed = sharding if is_traced(array) else array.sharding
    return jax.sharding.reshard(array, placed.update(spec=jax.P()))


def dtype_name(dtype: object) -> str:
    """Give the short name of a dtype, such as `f32`."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]
    name = "float0" if dtype is jax.dtypes.float0 else name
    match = re.fullmatch(r"(b?float|u?int|complex)([1-9].*)", name)
    return _SHORT_KINDS[match[1]] + match[2] if match else name


def describe(array: Any) -> str:
    """Give the dtype and shape of an array, such as `f32[100,3]`."""
    return f"{dtype_name(array.dtype)}[{','.join(map(str, array.shape))}]"
