"""Where each leaf of a tree goes when it is raveled."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import (
    dtype_name,
    is_traced,
    path_text,
    refuse_lossy,
)
from leafwise._core.traversal import Form
from leafwise._select import Setting, settings_of
from leafwise._vectors._buffers import Buffer, is_double, is_narrowed
from leafwise._vectors._differences import DifferenceWatch
from leafwise._vectors._modes import unguarded
from leafwise._vectors._record import Record, restored
from leafwise._vectors._slots import ArraySlot, EnumSlot, Flattened, Shape, Slot
from leafwise.domains._chart import Chart


@dataclasses.dataclass(frozen=True)
class VectorLayout:
    """The part of a plan that holds no value of the user's, and so is shared."""

    slots: tuple[Any, ...]
    free: tuple[int, ...]
    masks: tuple[tuple[int, bytes], ...] = ()
    """The position and the mask of each leaf of which only some entries are free."""

    @functools.cached_property
    def held(self) -> tuple[int, ...]:
        """The positions of the leaves that have a slot, but are not free."""
        free = set(self.free)
        return tuple(i for i, slot in enumerate(self.slots) if slot and i not in free)

    @functools.cached_property
    def free_slots(self) -> tuple[ArraySlot, ...]:
        """The slots of the leaves in the vector."""
        return tuple(self.slots[index] for index in self.free)

    @functools.cached_property
    def shardings(self) -> dict[int, Any]:
        """The sharding of each committed leaf, by its place among those in the vector."""
        slots = enumerate(self.free_slots)
        return {n: slot.sharding for n, slot in slots if slot.sharding is not None}

    @functools.cached_property
    def buffer(self) -> Buffer:
        """The shapes and dtypes in the vector."""
        dtypes = tuple(slot.dtype for slot in self.free_slots)
        common = _common_dtype(*set(dtypes)) if dtypes else np.dtype(np.float32)
        return Buffer(tuple(slot.shape for slot in self.free_slots), dtypes, common)


class Plan(Record):
    """The part of a `Structure` that does not change with the tree's arrays."""

    layout: VectorLayout

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Plan":
        """Build the plan that a pickle describes."""
        form, statics, stored = restored(state)
        slots = [x and (EnumSlot(*x) if len(x) == 1 else ArraySlot(*x)) for x in stored]
        return cls(form, statics, VectorLayout(tuple(slots), state["free"]))

    @property
    def free(self) -> tuple[int, ...]:
        """The positions of the leaves that are in the vector."""
        return self.layout.free

    @functools.cached_property
    def settings(self) -> list[Setting]:
        """The path and bounds of every leaf."""
        return settings_of(self.form, None)

    @functools.cached_property
    def watch(self) -> DifferenceWatch:
        """What `unravel` remembers of the vectors that it was given."""
        return DifferenceWatch()

    @property
    def buffer(self) -> Buffer:
        """The shapes and dtypes in the vector."""
        try:
            return self.layout.buffer
        except ValueError:
            last = {slot.dtype: n for n, slot in enumerate(self.layout.free_slots)}
            found = ", ".join(f"{self.name(n)} is {dtype_name(d)}" for d, n in last.items())
            raise TypeError(
                f"The leaves share no dtype: {found}. Cast one, or leave it out with free=."
            ) from None

    def shape(self, index: int) -> Shape:
        """Give the shape of the array at position `index`."""
        return self.layout.slots[index].shape

    def names(self, index: int) -> list[str]:
        """Name each element of the array at position `index`."""
        path = jax.tree_util.keystr(self.settings[index].path)
        places = np.ndindex(self.shape(index))
        return [f"{path}[{','.join(map(str, at))}]" if at else path for at in places]

    def bounds(
        self, index: int, given: tuple[Any, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give an array's bounds in its shape: those `given`, or else those of its fields."""
        setting, shape = self.settings[index], self.shape(index)
        low, high = np.full(shape, -np.inf), np.full(shape, np.inf)
        where = path_text(setting.path)
        for least, most in setting.bounds if given is None else [given]:
            try:
                np.maximum(low, least, out=low)
                np.minimum(high, most, out=high)
            except ValueError:
                raise ValueError(
                    f"The bounds of {where} have the shapes {least.shape} and "
                    f"{most.shape}. They must broadcast to its shape {shape}."
                ) from None
            if np.any(low > high):
                raise ValueError(
                    f"The bounds of the fields above {where} exclude each other. "
                    "Widen one of them."
                )
        return low, high

    def chart(self, index: int, bounds: tuple[Any, Any] | None = None) -> Chart:
        """Give the coordinates of an array for a fit, within `bounds` or else its own."""
        setting, shape = self.settings[index], self.shape(index)
        mask = dict(self.layout.masks).get(index)
        free = np.frombuffer(mask, bool).reshape(shape) if mask else np.ones(shape, bool)
        path = jax.tree_util.keystr(setting.path)
        return Chart(path, free, self.bounds(index, bounds), setting.domain)

    def placed(self, leaves: list[Any], batch_axes: int) -> list[Any]:
        """Give the leaves in the vector their shardings back, in place."""
        for n, sharding in self.layout.shardings.items():
            named = isinstance(sharding, jax.NamedSharding)
            if named and batch_axes:
                sharding = sharding.update(spec=jax.P(*[None] * batch_axes, *sharding.spec))
            if not is_traced(leaves[n]):
                leaves[n] = jax.device_put(leaves[n], sharding)
            elif named and sharding.mesh.explicit_axes:
                leaves[n] = jax.sharding.reshard(leaves[n], sharding)
            elif named:
                leaves[n] = jax.lax.with_sharding_constraint(leaves[n], sharding)
        return leaves

    def vector(self, tree: Flattened) -> Any:
        """Join the free leaves of a tree that matches this plan."""
        layout, buffer = self.layout, self.buffer
        arrays, slots = tree.leaves, tree.slots
        if len(layout.free) < len(arrays):
            arrays = [arrays[index] for index in layout.free]
            slots = tuple([slots[index] for index in layout.free])
        same = tree.concrete and buffer.is_uniform and slots == layout.free_slots
        if same and not is_narrowed(buffer.dtype):
            return buffer.join(arrays, placed=bool(layout.shardings), uniform=True)
        return self._checked_vector(arrays, slots)

    @unguarded
    def _checked_vector(self, arrays: list[Any], slots: Sequence[Slot]) -> Any:
        buffer = self.buffer
        placed = any(map(is_traced, arrays)) or any(slot and slot[2] for slot in slots)
        on_host = is_double(buffer.dtype) and not placed
        common = buffer.dtype if on_host else jax.dtypes.canonicalize_dtype(buffer.dtype)
        for n, (array, own) in enumerate(zip(arrays, buffer.dtypes, strict=True)):
            if not isinstance(array, jax.Array) or array.dtype != common:
                # Each number must fit the vector, and the leaf that `unravel` makes of it.
                where = functools.partial(self.name, n)
                refuse_lossy(array, where, common)
                if not is_double(own) and (own != common or is_narrowed(own)):
                    refuse_lossy(array, where)
        if on_host:
            return buffer.join_on_host(arrays)
        return buffer.join(arrays, placed=placed, uniform=False)

    def name(self, n: int) -> str:
        """Spell the path of the nth leaf in the vector. This is slow, and meant for errors."""
        return self.form.leaf_name(self.free[n])

    def tree(self, free: Sequence[Any], held: Sequence[Any]) -> Any:
        """Rebuild the tree from the leaves in the vector and those left out."""
        if len(free) == len(self.layout.slots):
            return self.form.unflatten(free)
        leaves = self.static_leaves()
        for index, leaf in zip(
            (*self.free, *self.layout.held), (*free, *held), strict=True
        ):
            leaves[index] = leaf
        return self.form.unflatten(leaves)


def plan_for(tree: Flattened, selected: Hashable, *, inexact_only: bool = False) -> Plan:
    """Give the plan that ravels the `selected` leaves, or by default the trainable ones."""
    # Inside a trace, a static field may hold a closure over a tracer, which must not be kept.
    traced = not tree.concrete and any(map(is_traced, tree.leaves))
    find = _layout if traced else _recent_layout
    layout = find(tree.form, tree.slots, selected, inexact_only, tree.counters())
    return Plan(tree.form, tree.statics, layout)


def _common_dtype(*dtypes: Any) -> Any:
    # A layout is cached, so it must not depend on JAX's modes at its first use.
    wide = not {"float64", "complex128", "int64", "uint64"}.isdisjoint(map(str, dtypes))
    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(wide):
        return jnp.result_type(*dtypes)


def _layout(
    form: Form, slots: Any, selected: Any, inexact_only: bool, counters: frozenset[int]
) -> VectorLayout:
    def is_wanted(slot: Slot) -> bool:
        if type(slot) is not ArraySlot or jnp.issubdtype(slot.dtype, jax.dtypes.extended):
            return False
        return not inexact_only or jnp.issubdtype(slot.dtype, jnp.inexact)

    settings = settings_of(form, selected)
    free = [i for i, slot in enumerate(slots) if settings[i].free and is_wanted(slot)]
    kept = set(free) - counters
    # Only the shape of a left-out array is fixed: its dtype and place may change.
    slots = tuple(
        ArraySlot(slot.shape) if type(slot) is ArraySlot and i not in kept else slot
        for i, slot in enumerate(slots)
    )
    free = sorted(kept)
    entries = {i: settings[i].entries for i in free}
    masks = tuple((i, mask.tobytes()) for i, mask in entries.items() if mask is not None)
    return VectorLayout(slots, tuple(free), masks)


# Few entries, since each key keeps the static fields of its tree alive.
_recent_layout = functools.lru_cache(maxsize=8)(_layout)
