"""A tree as one buffer per dtype, so that a `jit` call dispatches few arrays."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import jax
import jax.tree_util as jtu
import numpy as np

from leafwise._core import (
    Form,
    check_narrowing,
    describe,
    dtype_name,
    entries_of,
    flatten,
    freeze,
    is_shaped,
    is_traced,
    thaw,
)
from leafwise._vectors._buffers import Buffer
from leafwise._vectors._plan import unpickle_aux
from leafwise._vectors._slots import array_slot, array_slots

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Packing:
    """Where each leaf of a tree lies in the buffers."""

    form: Form
    slots: tuple[Any, ...]
    """Per leaf: its shape, dtype and PRNG implementation if any, or its static key."""

    @functools.cached_property
    def groups(self) -> dict[str, tuple[list[int], Buffer]]:
        """By the name of each buffer: the positions of its leaves, and its layout."""
        positions: dict[Any, list[int]] = {}
        for index, slot in enumerate(self.slots):
            if type(slot) is tuple:
                positions.setdefault(slot[1], []).append(index)
        return {
            dtype_name(dtype): (
                indices,
                Buffer(
                    tuple(self.slots[i][0] for i in indices), (dtype,) * len(indices), dtype
                ),
            )
            for dtype, indices in positions.items()
        }

    def __repr__(self) -> str:
        return f"<packing of {self.form.treedef}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_aux, (Packed(self, ()),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load the treedef of a `Packed` from release 0.1."""
        vars(self).update(form=state["form"], slots=state["slots"])


# One object per packing lets `jit` compare two of them by identity.
_packing = functools.lru_cache(maxsize=128)(Packing)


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
    entries = (
        entries_of(leaves, form, lambda x: array_slot(x) is not None)
        if None in found
        else None
    )
    slots, placed = [], False
    for index, (leaf, slot) in enumerate(zip(leaves, found, strict=True)):
        if slot is None:
            slots.append(entries and entries[index])
            continue
        placed = placed or slot[2] is not None or (not concrete and is_traced(leaf))
        if isinstance(slot[1], np.dtype):
            if not concrete:
                check_narrowing(leaf, functools.partial(form.leaf_name, index))
            slots.append((slot[0], slot[1], None))
        else:
            data = leaves[index] = jax.random.key_data(leaf)
            slots.append((data.shape, data.dtype, jax.random.key_impl(leaf)))
    packing = _packing(form, tuple(slots))
    return Packed(
        packing,
        [
            buffer.join([leaves[i] for i in indices], placed=placed, uniform=concrete)
            for indices, buffer in packing.groups.values()
        ],
    )


class Packed(Generic[T]):
    """The pytree that [`pack`][leafwise.tree.pack] gives. Its leaves are the buffers."""

    __slots__ = ("_buffers", "_packing")

    def __init__(self, packing: Packing, buffers: Iterable[Any]) -> None:
        self._packing = packing
        self._buffers = tuple(buffers)

    def unpack(self) -> T:
        """Give the tree back. Leading axes of the buffers become those of its arrays."""
        packing = self._packing
        leaves = list(map(thaw, packing.slots))
        for (name, (indices, buffer)), vector in zip(
            packing.groups.items(), self._buffers, strict=True
        ):
            if not is_shaped(vector) or vector.shape[-1:] != (buffer.size,):
                raise ValueError(
                    f"The packed {name} buffer must end in an axis of {buffer.size}, but is "
                    f"{_text(vector)}. Unpack before you change the shapes of leaves."
                )
            for index, leaf in zip(indices, buffer.split(vector), strict=True):
                impl = packing.slots[index][2]
                leaves[index] = (
                    leaf if impl is None else jax.random.wrap_key_data(leaf, impl=impl)
                )
        return packing.form.unflatten(leaves)

    def __repr__(self) -> str:
        buffers = ", ".join(map(_text, self._buffers))
        return f"Packed({len(self._packing.slots)} leaves in [{buffers}])"

    def __getstate__(self) -> dict[str, Any]:
        packing = self._packing
        slots = [slot if type(slot) is tuple else [thaw(slot)] for slot in packing.slots]
        return {
            "tree": packing.form.skeleton(),
            "leaves": slots,
            "buffers": self._buffers,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        slots = tuple(
            freeze(slot[0]) if type(slot) is list else slot for slot in state["leaves"]
        )
        self._packing = _packing(flatten(state["tree"])[1], slots)
        self._buffers = state["buffers"]


def _text(buffer: Any) -> str:
    return describe(buffer) if is_shaped(buffer) else repr(buffer)


def _flatten_with_keys(packed: Packed[Any]) -> tuple[list[Any], Packing]:
    keys = map(jtu.DictKey, packed._packing.groups)
    return list(zip(keys, packed._buffers, strict=True)), packed._packing


jtu.register_pytree_node(
    Packed, lambda packed: (packed._buffers, packed._packing), Packed, _flatten_with_keys
)
