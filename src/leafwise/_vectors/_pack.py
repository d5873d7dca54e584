"""A tree as one buffer per dtype, so that a `jit` call dispatches few arrays."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import jax
import jax.tree_util as jtu
import numpy as np

from leafwise._core.leaves import (
    check_narrowing,
    describe,
    dtype_name,
    is_jax_array,
    is_shaped,
    is_traced,
    why_unreadable,
)
from leafwise._core.support import warn
from leafwise._core.traversal import flatten
from leafwise._vectors._buffers import Buffer, is_narrowed
from leafwise._vectors._record import Record, restored, unpickle_aux
from leafwise._vectors._slots import PackedSlot, array_slots, statics_of

T = TypeVar("T")

_WIDE_INTEGERS = {"i64": np.int32, "u64": np.uint32}
"""The buffers that JAX narrows without x64, and what it makes of them."""


@dataclasses.dataclass(frozen=True)
class PackedLayout:
    """Where each leaf of a tree lies in the buffers. It holds no value of the user's."""

    slots: tuple[PackedSlot | None, ...]

    @functools.cached_property
    def groups(self) -> dict[str, tuple[list[int], Buffer]]:
        """By the name of each buffer: the positions of its leaves, and their shapes."""
        shapes: dict[Any, dict[int, Any]] = {}
        for index, slot in enumerate(self.slots):
            if slot is not None:
                shapes.setdefault(slot.dtype, {})[index] = slot.shape
        return {
            dtype_name(dtype): (
                list(group),
                Buffer(tuple(group.values()), (dtype,) * len(group), dtype),
            )
            for dtype, group in shapes.items()
        }

    @functools.cached_property
    def key_impls(self) -> dict[int, Any]:
        """The implementation of each typed PRNG key, by its position."""
        slots = enumerate(self.slots)
        return {i: slot.key_impl for i, slot in slots if slot and slot.key_impl is not None}


@functools.lru_cache(maxsize=128)
def _layout(slots: tuple[Any, ...]) -> PackedLayout:
    return PackedLayout(tuple(slot and PackedSlot(*slot) for slot in slots))


class Packing(Record):
    """The aux data of a `Packed`."""

    layout: PackedLayout

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Packing":
        """Build the packing that a pickle describes."""
        form, statics, slots = restored(state)
        return cls(form, statics, _layout(tuple(slots)))

    def name(self, positions: list[int], n: int) -> str:
        """Spell the path of the nth leaf of a buffer. This is slow, and meant for errors."""
        return self.form.leaf_name(positions[n])

    def __repr__(self) -> str:
        return f"<packing of {self.form.treedef}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_aux, (Packed(self, ()),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load the treedef of a `Packed` from release 0.1."""
        vars(self).update(vars(self.restored(state)))


def pack(tree: T) -> "Packed[T]":
    """Join the arrays of `tree` into one buffer per dtype.

    ```python
    import jax
    import jax.numpy as jnp
    import leafwise as lw

    @jax.jit
    def step(packed):
        state = packed.unpack()
        return lw.pack([leaf + 1 for leaf in state])

    packed = step(lw.pack([jnp.zeros(3)] * 100))
    assert len(jax.tree.leaves(packed)) == 1
    assert packed.unpack()[99].tolist() == [1, 1, 1]
    ```

    Arrays, Python floats, enums and keys go into the buffers. As in `ravel`, Python ints
    and bools, strings and other objects are static.
    """
    leaves, form = flatten(tree)
    found, concrete = array_slots(leaves)
    statics = {} if concrete else statics_of(leaves, form, found)
    slots: list[Any] = []
    placed = False
    for index, (leaf, slot) in enumerate(zip(leaves, found, strict=True)):
        if slot is None:
            slots.append(None)
            continue
        shape, dtype, sharding = slot
        placed = placed or sharding is not None or (not concrete and is_traced(leaf))
        if isinstance(dtype, np.dtype):
            if not concrete:
                check_narrowing(leaf, functools.partial(form.leaf_name, index))
            slots.append((shape, dtype, None))
        else:
            data = leaves[index] = jax.random.key_data(leaf)
            slots.append((data.shape, data.dtype, jax.random.key_impl(leaf)))
    packing = Packing(form, statics, _layout(tuple(slots)))
    buffers = []
    for indices, buffer in packing.layout.groups.values():
        arrays = [leaves[index] for index in indices]
        if is_narrowed(buffer.dtype):  # JAX arrays that were made under x64.
            for n, array in enumerate(arrays):
                check_narrowing(
                    np.asarray(array), functools.partial(packing.name, indices, n)
                )
        buffers.append(buffer.join(arrays, placed=placed, uniform=concrete))
    return Packed(packing, buffers)


class Packed(Generic[T]):
    """The pytree that [`pack`][leafwise.tree.pack] gives. Its leaves are the buffers."""

    __slots__ = ("_buffers", "_packing")

    def __init__(self, packing: Packing, buffers: Iterable[Any]) -> None:
        self._packing = packing
        self._buffers = tuple(buffers)

    def unpack(self) -> T:
        """Give the tree back. Leading axes of the buffers become those of its arrays."""
        packing = self._packing
        leaves = packing.static_leaves()
        for (name, (indices, buffer)), vector in zip(
            packing.layout.groups.items(), self._buffers, strict=True
        ):
            if not is_shaped(vector) or vector.shape[-1:] != (buffer.size,):
                raise ValueError(
                    f"The packed {name} buffer must end in an axis of {buffer.size}, but is "
                    f"{_text(vector)}. Unpack before you change the shapes of leaves."
                )
            if vector.dtype == jax.dtypes.float0:  # The gradient of integers.
                vector = np.zeros(vector.shape, buffer.dtype)
            pieces = buffer.split(vector, functools.partial(packing.name, indices))
            for index, leaf in zip(indices, pieces, strict=True):
                leaves[index] = leaf
        for index, impl in packing.layout.key_impls.items():
            leaves[index] = jax.random.wrap_key_data(leaves[index], impl=impl)
        return packing.form.unflatten(leaves)

    def __repr__(self) -> str:
        buffers = ", ".join(map(_text, self._buffers))
        return f"Packed({len(self._packing.layout.slots)} leaves in [{buffers}])"

    def __getstate__(self) -> dict[str, Any]:
        packing = self._packing
        state = packing.stored(packing.layout.slots)
        return state | {"buffers": self._buffers, "wide": self._wide_leaves()}

    def _wide_leaves(self) -> dict[str, int]:
        """By buffer, give the first leaf with an integer that needs 64 bits."""
        found = {}
        groups = self._packing.layout.groups.items()
        for (name, (_, buffer)), vector in zip(groups, self._buffers, strict=False):
            if (
                name in _WIDE_INTEGERS
                and is_jax_array(vector)
                and not why_unreadable(vector)
            ):
                values = np.asarray(vector)
                lost = np.argwhere(values != values.astype(_WIDE_INTEGERS[name]))
                if values.dtype == buffer.dtype and lost.size:
                    found[name] = buffer.array_at(lost[0, -1])
        return found

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._packing = packing = Packing.restored(state)
        self._buffers = state["buffers"]
        # JAX narrows the arrays that it loads without x64, before they arrive here.
        groups = packing.layout.groups.items()
        for (name, (indices, _)), vector in zip(groups, self._buffers, strict=False):
            if name not in _WIDE_INTEGERS or not is_jax_array(vector):
                continue
            if vector.dtype != _WIDE_INTEGERS[name]:
                continue
            repair = "Enable x64 before you load this Packed."
            if "wide" not in state:  # Release 0.1 did not record it.
                warn(
                    f"{packing.name(indices, 0)} was packed as {name}, and is loaded in 32 "
                    f"bits. Any larger integer in its buffer has wrapped around. {repair}"
                )
            elif name in state["wide"]:
                path = packing.name(indices, state["wide"][name])
                raise ValueError(f"{path} holds an integer that needs 64 bits. {repair}")


def _text(buffer: Any) -> str:
    return describe(buffer) if is_shaped(buffer) else repr(buffer)


def _flatten_with_keys(packed: Packed[Any]) -> tuple[list[Any], Packing]:
    keys = map(jtu.DictKey, packed._packing.layout.groups)
    return list(zip(keys, packed._buffers, strict=True)), packed._packing


jtu.register_pytree_node(
    Packed, lambda packed: (packed._buffers, packed._packing), Packed, _flatten_with_keys
)
