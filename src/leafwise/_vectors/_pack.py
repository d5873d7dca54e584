"""A tree as one buffer per dtype, so that a `jit` call dispatches few arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from leafwise._core.leaves import describe, dtype_name, is_shaped, is_traced, refuse_lossy
from leafwise._select import settings_of
from leafwise._vectors._buffers import Buffer, is_narrowed
from leafwise._vectors._record import Record, restored, unpickle_aux
from leafwise._vectors._slots import ArraySlot, Flattened

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class PackedLayout:
    """Where each leaf of a tree lies in the buffers. It holds no value of the user's."""

    slots: tuple[Any, ...]
    """The shape, dtype and PRNG implementation of each array, or `None` for a static."""

    @functools.cached_property
    def groups(self) -> dict[str, tuple[list[int], Buffer]]:
        """By the name of each buffer: the positions of its leaves, and their shapes."""
        positions: dict[Any, list[int]] = {}
        for index, slot in enumerate(self.slots):
            if slot is not None:
                positions.setdefault(slot[1], []).append(index)
        groups = {}
        for dtype, indices in positions.items():
            shapes, dtypes, _ = zip(*(self.slots[index] for index in indices), strict=True)
            groups[dtype_name(dtype)] = indices, Buffer(shapes, dtypes, dtype)
        return groups


_layout = functools.lru_cache(maxsize=128)(PackedLayout)


class Packing(Record):
    """The aux data of a `Packed`."""

    layout: PackedLayout

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Packing":
        """Build the packing that a pickle describes."""
        form, statics, slots = restored(state)
        return cls(form, statics, _layout(tuple(slots)))

    def names(self, positions: list[int]) -> Callable[[int], str]:
        """Give the function that spells the path of a buffer's nth leaf, for errors."""
        return lambda n: self.form.leaf_name(positions[n])

    def __repr__(self) -> str:
        return f"<packing of {self.form.treedef}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_aux, (Packed(self, ()),)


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

    JAX arrays come back bit for bit, but never weakly typed, and without their shardings.
    NumPy arrays and Python floats come back as JAX arrays, so in 32 bits unless x64 is on. A
    number that would be lost in 32 bits is refused. That also holds for a pickle of a `Packed`
    that was made under x64, and is loaded without it.
    """
    flattened = Flattened.of(tree, enums=False).refuse_abstract()
    leaves, form, found, statics, concrete = flattened
    slots: list[Any] = [None] * len(leaves)
    placed = not concrete and any(map(is_traced, leaves))
    for index, (leaf, slot) in enumerate(zip(leaves, found, strict=True)):
        if slot is None:
            continue
        shape, dtype, sharding = cast(ArraySlot, slot)
        placed = placed or sharding is not None
        if isinstance(dtype, np.dtype):
            # A JAX array is narrowed only if it was made under x64.
            if not (concrete or isinstance(leaf, jax.Array)) or is_narrowed(dtype):
                refuse_lossy(leaf, functools.partial(form.leaf_name, index))
            slots[index] = shape, dtype, None
        else:  # A typed key goes into the buffer of its data.
            data = leaves[index] = jax.random.key_data(leaf)
            slots[index] = data.shape, data.dtype, jax.random.key_impl(leaf)
    packing = Packing(form, statics, _layout(tuple(slots)))
    buffers = [
        buffer.join([leaves[index] for index in indices], placed=placed, uniform=concrete)
        for indices, buffer in packing.layout.groups.values()
    ]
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
        groups = zip(packing.layout.groups.items(), self._buffers, strict=True)
        for (name, (indices, buffer)), vector in groups:
            if not is_shaped(vector) or vector.shape[-1:] != (buffer.size,):
                raise ValueError(
                    f"The packed {name} buffer must end in an axis of {buffer.size}, but is "
                    f"{_text(vector)}. Unpack before you change the shapes of leaves."
                )
            if vector.dtype == jax.dtypes.float0:  # The gradient of integers.
                vector = np.zeros(vector.shape, buffer.dtype)
            pieces = buffer.split(vector, packing.names(indices))
            for index, leaf in zip(indices, pieces, strict=True):
                impl = packing.layout.slots[index][2]
                leaves[index] = jax.random.wrap_key_data(leaf, impl=impl) if impl else leaf
        return packing.form.unflatten(leaves)

    def __repr__(self) -> str:
        buffers = ", ".join(map(_text, self._buffers))
        return f"Packed({len(self._packing.layout.slots)} leaves in [{buffers}])"

    def __getstate__(self) -> dict[str, Any]:
        # Without x64, JAX narrows the arrays that it loads. It leaves NumPy's alone.
        buffers = [np.asarray(x) if _is_wide(x) else x for x in self._buffers]
        state = self._packing.stored(self._packing.layout.slots)
        return state | {"buffers": tuple(buffers), "wide": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._packing = packing = Packing.restored(state)
        buffers = list(state["buffers"])
        groups = zip(packing.layout.groups.items(), buffers, strict=False)
        for n, ((name, (indices, buffer)), vector) in enumerate(groups):
            if not (_is_wide(buffer) and is_shaped(vector) and vector.dtype.kind in "iu"):
                continue
            if _is_wide(vector):
                buffer.split(vector, packing.names(indices))  # Refuses what would wrap.
                buffers[n] = jnp.asarray(vector)
            # Release 0.1 stored JAX arrays, and at most a list of those that need 64 bits.
            elif "wide" not in state or name in state["wide"]:
                raise ValueError(
                    f"{packing.names(indices)(0)} was packed as {name}, and JAX has loaded "
                    "it in 32 bits. Enable x64 before you load this Packed."
                )
        self._buffers = tuple(buffers)


def zero_untrainable(gradient: Any) -> Any:
    """Zero the `trainable=False` fields inside each `Packed` of a gradient."""

    def zeroed(node: Any) -> Any:
        if type(node) is not Packed:
            return node
        packing, buffers = node._packing, []
        free = np.array([setting.free for setting in settings_of(packing.form, None)])
        groups = packing.layout.groups.values()
        for (indices, buffer), vector in zip(groups, node._buffers, strict=True):
            mask = free[indices].repeat(np.diff(buffer.offsets))
            buffers.append(vector if mask.all() else jnp.where(mask, vector, False))
        return Packed(packing, buffers)

    return jax.tree.map(zeroed, gradient, is_leaf=lambda node: type(node) is Packed)


def _is_wide(array: Any) -> bool:
    return not is_traced(array) and getattr(array, "dtype", "") in (np.int64, np.uint64)


def _text(buffer: Any) -> str:
    return describe(buffer) if is_shaped(buffer) else repr(buffer)


def _flatten_with_keys(packed: Packed[Any]) -> tuple[list[Any], Packing]:
    keys = map(jtu.DictKey, packed._packing.layout.groups)
    return list(zip(keys, packed._buffers, strict=True)), packed._packing


jtu.register_pytree_node(
    Packed, lambda packed: (packed._buffers, packed._packing), Packed, _flatten_with_keys
)
