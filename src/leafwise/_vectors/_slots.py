"""What `ravel` and `pack` record of each leaf.

A slot holds no value of the user's, so it may be cached. A static leaf has the slot `None`.
"""

from typing import Any, NamedTuple, TypeAlias

import jax
from jax.dtypes import canonicalize_dtype

from leafwise._core.leaves import is_array, is_enum, is_inexact, is_jax_array, is_traced
from leafwise._core.traversal import Form, entries_of, flatten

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


Slot: TypeAlias = ArraySlot | EnumSlot | None

_concrete_types: set[type] = set()


def array_slot(leaf: Any, doubles: bool = False) -> ArraySlot | None:
    """Give the slot of an array or a Python float, with the dtype that JAX would give it.

    With `doubles`, a NumPy array of doubles keeps its dtype.
    """
    if is_jax_array(leaf):
        placed = not is_traced(leaf) and leaf.committed
        return ArraySlot(leaf.shape, leaf.dtype, leaf.sharding if placed else None)
    if is_array(leaf):
        dtype = leaf.dtype.newbyteorder("=")
        is_kept = doubles and dtype.char in "dD"
        return ArraySlot(leaf.shape, dtype if is_kept else canonicalize_dtype(dtype))
    if is_inexact(leaf):
        kind = complex if isinstance(leaf, complex) else float
        return ArraySlot((), canonicalize_dtype(kind))
    return None


class Flattened(NamedTuple):
    """A tree's leaves, and what a plan or a packing needs to know of them."""

    leaves: list[Any]
    form: Form
    slots: tuple[Slot, ...]
    statics: dict[int, Any]
    """The static key of each leaf that has no slot, by its position."""
    concrete: bool
    """Whether every leaf is a concrete JAX array."""

    @classmethod
    def of(cls, tree: Any, *, doubles: bool = False, enums: bool = True) -> "Flattened":
        """Flatten `tree`, and keep `enums` whole. `doubles` is as in `array_slot`."""
        leaves, form = flatten(tree, is_enum if enums else None)
        types = set(map(type, leaves))
        if not types <= _concrete_types:
            arrays = [x for x in leaves if is_jax_array(x) and not is_traced(x)]
            _concrete_types.update(map(type, arrays))
        # Twice as fast as `array_slot`, whose every step is a call into Python.
        new = tuple.__new__
        slots = tuple([
            new(ArraySlot, (x.aval.shape, x.aval.dtype, x.sharding if x.committed else None))
            if type(x) in _concrete_types
            else array_slot(x, doubles) or (EnumSlot(type(x)) if is_enum(x) else None)
            for x in leaves
        ])  # fmt: skip
        if types <= _concrete_types or None not in slots:
            return cls(leaves, form, slots, {}, types <= _concrete_types)
        entries = entries_of(leaves, form, lambda x: bool(array_slot(x)) or is_enum(x))
        statics = {i: entry for i, entry in enumerate(entries) if slots[i] is None}
        return cls(leaves, form, slots, statics, False)

    def counters(self) -> frozenset[int]:
        """Give the positions of the arrays that `jit` may have made of a Python int or bool."""
        scalars = [i for i, slot in enumerate(self.slots) if slot and not slot[0]]
        return frozenset(i for i in scalars if is_python_integer(self.leaves[i]))

    def refuse_abstract(self) -> "Flattened":
        """Refuse a tree from `jax.eval_shape`, whose leaves would all count as static."""
        for index in self.statics:
            if type(self.leaves[index]) is jax.ShapeDtypeStruct:
                raise TypeError(
                    f"{self.form.leaf_name(index)} is a ShapeDtypeStruct, which has no "
                    "values. Pass the real tree, or make this call inside jax.eval_shape."
                )
        return self


def is_python_integer(leaf: Any) -> bool:
    """Tell whether a scalar is a JAX array that may have been a Python int or bool."""
    kind = getattr(leaf.dtype, "kind", None) if is_jax_array(leaf) else None
    return kind == "b" or (kind == "i" and jax.typeof(leaf).weak_type)
