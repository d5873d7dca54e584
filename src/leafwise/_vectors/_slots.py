"""What `ravel` and `pack` record of each leaf, and check before joining them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from leafwise._core import JAX_TYPES, is_array, is_inexact, is_jax_array, is_traced

_concrete_types: set[type] = set()


def array_slot(leaf: Any) -> tuple[Any, ...] | None:
    """Give the shape, dtype and committed sharding of an array or a Python float.

    The dtype is the one JAX would give it. Any other leaf gives `None`.
    """
    if is_jax_array(leaf):
        placed = not is_traced(leaf) and leaf.committed
        return leaf.shape, leaf.dtype, leaf.sharding if placed else None
    if is_array(leaf):
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")), None
    if is_inexact(leaf):
        return (), jnp.result_type(complex if isinstance(leaf, complex) else float), None
    return None


def array_slots(leaves: Sequence[Any]) -> tuple[list[Any], bool]:
    """Give each leaf's `array_slot`, and whether all are concrete JAX arrays."""
    types = set(map(type, leaves))
    if not types <= _concrete_types:
        slots = list(map(array_slot, leaves))
        _concrete_types.update(
            cls for cls in types & JAX_TYPES if not issubclass(cls, jax.core.Tracer)
        )
        return slots, types <= _concrete_types
    return [(x.shape, x.dtype, x.sharding if x.committed else None) for x in leaves], True
