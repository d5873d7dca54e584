"""What `ravel` and `pack` record of each leaf.

A slot holds no value of the user's, so it may be cached. A static leaf has the slot `None`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from leafwise._core.fields import CHILD
from leafwise._core.leaves import is_array, is_inexact, is_jax_array, is_traced
from leafwise._core.traversal import Form, entries_of

Shape: TypeAlias = tuple[int, ...]


class ArraySlot(NamedTuple):
    """An array or a Python float. Of one that `ravel` leaves out, only the shape is kept."""

    shape: Shape
    dtype: Any = None
    sharding: Any = None
    """Set if the array is committed to devices."""


class EnumSlot(NamedTuple):
    """An enum, which `ravel` keeps whole."""

    cls: type


class PackedSlot(NamedTuple):
    """An array in a buffer of `pack`."""

    shape: Shape
    dtype: Any
    key_impl: Any
    """Set if the array is the data of a typed PRNG key."""


Slot: TypeAlias = ArraySlot | EnumSlot | None

_concrete_types: set[type] = set()


def array_slot(leaf: Any) -> ArraySlot | None:
    """Give the slot of an array or a Python float, with the dtype that JAX would give it."""
    if is_jax_array(leaf):
        placed = not is_traced(leaf) and leaf.committed
        return ArraySlot(leaf.shape, leaf.dtype, leaf.sharding if placed else None)
    if is_array(leaf):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))
        return ArraySlot(leaf.shape, dtype)
    if is_inexact(leaf):
        return ArraySlot(
            (), jnp.result_type(complex if isinstance(leaf, complex) else float)
        )
    return None


def array_slots(leaves: Sequence[Any]) -> tuple[list[Any], bool]:
    """Give each leaf's `array_slot`, and whether all are concrete JAX arrays."""
    types = set(map(type, leaves))
    if not types <= _concrete_types:
        for leaf in dict(zip(map(type, leaves), leaves, strict=True)).values():
            if is_jax_array(leaf) and not is_traced(leaf):
                _concrete_types.add(type(leaf))
    # Twice as fast as `array_slot`, whose every step is a call into Python.
    new = tuple.__new__
    slots = [
        new(ArraySlot, (x.aval.shape, x.aval.dtype, x.sharding if x.committed else None))
        if type(x) in _concrete_types
        else array_slot(x)
        for x in leaves
    ]
    return slots, types <= _concrete_types


def statics_of(leaves: list[Any], form: Form, slots: Sequence[Any]) -> dict[int, Any]:
    """Give the static key of each leaf that has no slot, by its position."""
    if None not in slots:
        return {}
    static = {id(leaf) for leaf, slot in zip(leaves, slots, strict=True) if slot is None}
    entries = entries_of(leaves, form, lambda leaf: id(leaf) not in static)
    return {index: entry for index, entry in enumerate(entries) if entry is not CHILD}
