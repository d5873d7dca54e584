"""Where each leaf of a tree goes when it is raveled."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core import (
    CHILD,
    Form,
    Steps,
    check_exact,
    dtype_name,
    entries_of,
    flatten,
    is_enum,
    is_traced,
    path_text,
    thaw,
)
from leafwise._select import Setting, settings_of
from leafwise._vectors._buffers import Buffer
from leafwise._vectors._slots import array_slot, array_slots

_WIDE = ("float64", "complex128", "int64", "uint64")


@dataclasses.dataclass(frozen=True)
class Flattened:
    """A tree's leaves, with enums kept whole, and what a plan needs to know of them."""

    leaves: list[Any]
    form: Form
    slots: tuple[Any, ...]
    """Per leaf: its `array_slot`, the class of an enum in a tuple, or its static key."""
    concrete: bool
    """Whether every leaf is a concrete JAX array."""

    @classmethod
    def of(cls, tree: Any) -> "Flattened":
        """Flatten `tree`."""
        leaves, form = flatten(tree, is_enum)
        slots, concrete = array_slots(leaves)
        if not concrete and None in slots:
            entries = entries_of(
                leaves, form, lambda x: is_enum(x) or array_slot(x) is not None
            )
            slots = [
                slot or ((type(leaf),) if entry is CHILD else entry)
                for leaf, slot, entry in zip(leaves, slots, entries, strict=True)
            ]
        return cls(leaves, form, tuple(slots), concrete)


def is_array_slot(slot: Any) -> bool:
    """Tell an array's slot from an enum's or a static leaf's."""
    return type(slot) is tuple and len(slot) == 3


@dataclasses.dataclass(frozen=True)
class Plan:
    """The part of a `Structure` that does not change with the tree's values."""

    form: Form
    slots: tuple[Any, ...]
    free: tuple[int, ...]
    """The positions of the leaves that are in the vector."""

    @functools.cached_property
    def held(self) -> tuple[int, ...]:
        """The positions of the arrays, keys and enums that are left out."""
        free = set(self.free)
        return tuple(
            i for i, slot in enumerate(self.slots) if type(slot) is tuple and i not in free
        )

    @functools.cached_property
    def settings(self) -> list[Setting]:
        """The path and bounds of every leaf."""
        return settings_of(self.form, None)

    @functools.cached_property
    def buffer(self) -> Buffer:
        """The layout of the vector."""
        shapes = tuple(self.slots[index][0] for index in self.free)
        dtypes = tuple(self.slots[index][1] for index in self.free)
        return Buffer(shapes, dtypes, self._common_dtype(dtypes))

    @functools.cached_property
    def shardings(self) -> dict[int, Any]:
        """The sharding of each committed leaf, by its place among those in the vector."""
        placed = ((n, self.slots[index][2]) for n, index in enumerate(self.free))
        return {n: sharding for n, sharding in placed if sharding is not None}

    @functools.cached_property
    def _free_slots(self) -> tuple[Any, ...]:
        return tuple(self.slots[index] for index in self.free)

    @functools.cached_property
    def _is_uniform(self) -> bool:
        return set(self.buffer.dtypes) <= {self.buffer.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load the treedef of a `Structure` from release 0.1."""
        vars(self).update(form=state["form"], slots=state["slots"], free=state["free"])

    def _common_dtype(self, dtypes: Sequence[Any]) -> Any:
        common = dtypes[0] if dtypes else np.dtype(np.float32)
        # A plan is cached, so it must not depend on JAX's modes at its first use.
        wide = any(dtype.name in _WIDE for dtype in set(dtypes))
        for dtype in dict.fromkeys(dtypes):
            try:
                with jax.numpy_dtype_promotion("standard"), jax.enable_x64(wide):
                    common = jnp.result_type(common, dtype)
            except ValueError as error:
                path = self.settings[self.free[dtypes.index(dtype)]].path
                raise TypeError(
                    f"{path_text(path)} is {dtype_name(dtype)}, which shares no dtype with "
                    f"{dtype_name(common)}. Cast one of them, or leave it out with free=."
                ) from error
        return common

    def names(self, index: int) -> list[str]:
        """Name each element of the array at position `index`."""
        path = jax.tree_util.keystr(self.settings[index].path)
        places = np.ndindex(self.slots[index][0])
        return [f"{path}[{','.join(map(str, at))}]" if at else path for at in places]

    def bounds(
        self, index: int, given: tuple[Any, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give an array's bounds in its shape: those `given`, or else those of its fields."""
        (path, _, declared), shape = self.settings[index], self.slots[index][0]
        low, high = np.full(shape, -np.inf), np.full(shape, np.inf)
        for least, most in declared if given is None else [given]:
            try:
                np.maximum(low, least, out=low)
                np.minimum(high, most, out=high)
            except ValueError:
                raise ValueError(
                    f"The bounds of {path_text(path)} have the shapes {least.shape} and "
                    f"{most.shape}. They must broadcast to its shape {shape}."
                ) from None
            if np.any(low > high):
                raise ValueError(
                    f"The bounds of the fields above {path_text(path)} exclude each other. "
                    "Widen one of them."
                )
        return low, high

    def placed(self, leaves: list[Any], batch_axes: int) -> list[Any]:
        """Give the leaves in the vector their shardings back, in place."""
        for n, sharding in self.shardings.items():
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

    def vector(self, tree: Flattened) -> jax.Array:
        """Join the free leaves of a tree that matches this plan."""
        leaves, dtype = tree.leaves, self.buffer.dtype
        arrays = leaves if len(self.free) == len(leaves) else [leaves[i] for i in self.free]
        slots = (
            tree.slots if arrays is leaves else tuple([tree.slots[i] for i in self.free])
        )
        if tree.concrete and self._is_uniform and slots == self._free_slots:
            return self.buffer.join(arrays, placed=bool(self.shardings), uniform=True)
        placed = False
        for index, array in zip(self.free, arrays, strict=True):
            slot = tree.slots[index]
            own = slot[1] if is_array_slot(slot) else dtype
            if own != dtype or not isinstance(array, jax.Array):
                check_exact(
                    array, (own, dtype), functools.partial(self.form.leaf_name, index)
                )
            placed = (
                placed or is_traced(array) or (is_array_slot(slot) and slot[2] is not None)
            )
        return self.buffer.join(arrays, placed=placed, uniform=False)

    def tree(self, free: Sequence[Any], held: Sequence[Any]) -> Any:
        """Rebuild the tree from the leaves in the vector and those left out."""
        if len(free) == len(self.slots):
            return self.form.unflatten(free)
        leaves = list(map(thaw, self.slots))
        for index, leaf in zip((*self.free, *self.held), (*free, *held), strict=True):
            leaves[index] = leaf
        return self.form.unflatten(leaves)


def unpickle_aux(node: Any) -> Any:
    """Give a node's aux data. Stored treedefs call this as `leafwise.tree.unpickle_aux`."""
    return jax.tree_util.flatten_one_level(node)[1]


def plan_for(
    tree: Flattened, selected: frozenset[Steps] | None, *, inexact_only: bool = False
) -> Plan:
    """Give the plan that ravels the `selected` leaves, or by default the trainable ones."""
    return _cached_plan(tree.form, tree.slots, selected, inexact_only)


@functools.lru_cache(maxsize=128)
def _cached_plan(
    form: Form,
    slots: tuple[Any, ...],
    selected: frozenset[Steps] | None,
    inexact_only: bool,
) -> Plan:
    def is_wanted(slot: Any) -> bool:
        if not is_array_slot(slot) or jnp.issubdtype(slot[1], jax.dtypes.extended):
            return False
        return not inexact_only or jnp.issubdtype(slot[1], jnp.inexact)

    settings = settings_of(form, selected)
    free = [i for i, slot in enumerate(slots) if settings[i].free and is_wanted(slot)]
    # Only the shape of a left-out array is fixed: its dtype and place may change.
    kept = set(free)
    slots = tuple(
        (slot[0], None, None) if is_array_slot(slot) and i not in kept else slot
        for i, slot in enumerate(slots)
    )
    return Plan(form, slots, tuple(free))
