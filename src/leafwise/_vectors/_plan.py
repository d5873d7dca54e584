"""Where each leaf of a tree goes when it is raveled."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import (
    dtype_name,
    is_array,
    is_inexact,
    is_jax_array,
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
from leafwise._vectors._slots import ArraySlot, EnumSlot, Flattened, Shape
from leafwise.domains import Chart, entry_names


@dataclasses.dataclass(frozen=True)
class VectorLayout:
    """The part of a plan that holds no value of the user's, and so is shared."""

    slots: tuple[Any, ...]
    free: tuple[int, ...]
    masks: tuple[tuple[int, bytes], ...] = ()
    """The position and the mask of each leaf of which only some entries are free."""
    unconstrained: bool = False
    charts: dict[int, Chart] = dataclasses.field(default_factory=dict, compare=False)
    """The chart of each leaf that is not in the vector as it is, by its place there."""

    @functools.cached_property
    def held(self) -> tuple[int, ...]:
        """The positions of the leaves that have a slot, and are not wholly free."""
        free = set(self.free).difference(dict(self.masks))
        return tuple(i for i, slot in enumerate(self.slots) if slot and i not in free)

    @functools.cached_property
    def free_slots(self) -> tuple[ArraySlot, ...]:
        """The slots of the leaves in the vector."""
        return tuple(self.slots[index] for index in self.free)

    def free_entries(self, index: int) -> np.ndarray:
        """Give the mask of the free entries of the leaf at position `index`."""
        mask, shape = dict(self.masks).get(index), self.slots[index].shape
        return np.frombuffer(mask, bool).reshape(shape) if mask else np.ones(shape, bool)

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
        shapes = tuple(self.charts.get(n, x).shape for n, x in enumerate(self.free_slots))
        return Buffer(shapes, dtypes, common)


class Plan(Record):
    """The part of a `Structure` that does not change with the tree's arrays."""

    layout: VectorLayout

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Plan":
        """Build the plan that a pickle describes."""
        form, statics, stored = restored(state)
        slots = [x and (EnumSlot(*x) if len(x) == 1 else ArraySlot(*x)) for x in stored]
        layout = VectorLayout(tuple(slots), state["free"], **state.get("charted", {}))
        return cls(form, statics, _with_charts(layout, settings_of(form, None)))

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

    @functools.cached_property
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
        return entry_names(self.settings[index].path, np.ndindex(self.shape(index)))

    def bounds(self, index: int, given: Any = None) -> tuple[Any, ...]:
        """Give an array's bounds in its shape: those `given`, or else those of its fields."""
        return _bounds(self.settings[index], self.shape(index), given)

    def chart(self, index: int, bounds: Any = None) -> Chart:
        """Give the coordinates of an array for a fit, within `bounds` or else its own."""
        setting, free = self.settings[index], self.layout.free_entries(index)
        return Chart(setting.path, free, self.bounds(index, bounds), setting.domain)

    def vector_charts(self) -> Iterator[Chart]:
        """Yield a chart for each leaf in the vector, even if it is there as it is."""
        for n, index in enumerate(self.free):
            path, free = self.settings[index].path, self.layout.free_entries(index)
            yield self.layout.charts.get(n) or Chart(path, free, self.bounds(index))

    def constrain(self, pieces: list[Any], held: Sequence[Any]) -> None:
        """Turn the pieces of a vector into the free leaves, in place."""
        starts = dict(zip(self.layout.held, held, strict=True))
        for n, chart in self.layout.charts.items():
            value = chart.compiled_value if is_jax_array(pieces[n]) else chart.value
            pieces[n] = value(pieces[n], starts.get(self.free[n]))

    @unguarded
    def log_det(self, vector: Any) -> Any:
        """Add up the charts' log determinants, for each vector of a batch."""
        pieces = self.buffer.split(vector, self.name)
        terms = [chart.log_det(pieces[n]) for n, chart in self.layout.charts.items()]
        xp = jnp if any(map(is_jax_array, pieces)) else np
        return sum(terms, xp.zeros(vector.shape[:-1], "f4"))

    def place(self, leaves: list[Any], batch_axes: int) -> None:
        """Give the leaves in the vector their shardings back, in place."""
        for n, sharding in self.layout.shardings.items():
            named = isinstance(sharding, jax.NamedSharding)
            # Batch axes are not split. In a trace, only a mesh can be asked for.
            if named and batch_axes:
                sharding = sharding.update(spec=jax.P(*[None] * batch_axes, *sharding.spec))
            if not is_traced(leaves[n]):
                leaves[n] = jax.device_put(leaves[n], sharding)
            elif named and sharding.mesh.explicit_axes:
                leaves[n] = jax.sharding.reshard(leaves[n], sharding)
            elif named:
                leaves[n] = jax.lax.with_sharding_constraint(leaves[n], sharding)

    def vector(self, tree: Flattened) -> Any:
        """Join the free leaves of a tree that matches this plan."""
        layout, buffer = self.layout, self.buffer
        arrays, slots = tree.leaves, tree.slots
        if len(layout.free) < len(arrays):
            arrays = [arrays[index] for index in layout.free]
            slots = tuple([slots[index] for index in layout.free])
        # JAX arrays that are as they were recorded need no check.
        same = tree.concrete and buffer.is_uniform and slots == layout.free_slots
        if same and not layout.charts and not is_narrowed(buffer.dtype):
            return buffer.join(arrays, placed=bool(layout.shardings), uniform=True)
        return self._checked_vector(list(arrays), slots)

    @unguarded
    def _checked_vector(self, arrays: list[Any], slots: Sequence[Any]) -> Any:
        """Join leaves that need a cast or a chart, and refuse those that would lose digits."""
        buffer = self.buffer
        placed = any(map(is_traced, arrays)) or any(x and x.sharding for x in slots)
        on_host = is_double(buffer.dtype) and not placed
        common = buffer.dtype if on_host else jax.dtypes.canonicalize_dtype(buffer.dtype)
        for n, (array, own) in enumerate(zip(arrays, buffer.dtypes, strict=True)):
            if not isinstance(array, jax.Array) or array.dtype != common:
                # Each number must fit the vector, and the leaf that `unravel` makes of it.
                where = functools.partial(self.name, n)
                refuse_lossy(array, where, common)
                if not is_double(own) and (own != common or is_narrowed(own)):
                    refuse_lossy(array, where)
        for n, chart in self.layout.charts.items():
            # A Python float is judged as the array that it comes back as.
            leaf = arrays[n] if is_array(arrays[n]) else buffer.dtypes[n].type(arrays[n])
            arrays[n] = chart.coordinates(leaf)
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
        # A leaf with a mask is among both, and the free one has all its entries.
        indices = (*self.layout.held, *self.free)
        for index, leaf in zip(indices, (*held, *free), strict=True):
            leaves[index] = leaf
        return self.form.unflatten(leaves)


def plan_for(
    tree: Flattened, selected: Any, inexact_only: bool = False, unconstrained: bool = False
) -> Plan:
    """Give the plan that ravels the `selected` leaves, or by default the trainable ones."""
    # Inside a trace, a static field may hold a closure over a tracer, which must not be kept.
    traced = not tree.concrete and any(map(is_traced, tree.leaves))
    find = _layout if traced else _recent_layout
    left_out = tree.counters()
    if inexact_only:
        left_out |= {i for i, leaf in enumerate(tree.leaves) if not is_inexact(leaf)}
    layout = find(tree.form, tree.slots, selected, left_out, unconstrained)
    return Plan(tree.form, tree.statics, layout)


def _bounds(setting: Setting, shape: Shape, given: Any = None) -> tuple[Any, ...]:
    """Give the lows and highs that keep to all bounds above a leaf, or to those `given`."""
    low, high = np.full(shape, -np.inf), np.full(shape, np.inf)
    for least, most in setting.bounds if given is None else [given]:
        try:
            np.maximum(low, least, out=low)
            np.minimum(high, most, out=high)
        except ValueError:
            raise ValueError(
                f"The bounds of {path_text(setting.path)} have the shapes {least.shape} and "
                f"{most.shape}. They must broadcast to its shape {shape}."
            ) from None
        if np.any(low > high):
            raise ValueError(
                f"The bounds of the fields above {path_text(setting.path)} exclude each "
                "other. Widen one of them."
            )
    return low, high


def _with_charts(layout: VectorLayout, settings: list[Setting]) -> VectorLayout:
    """Give a new layout its charts."""
    masks, unconstrained = dict(layout.masks), layout.unconstrained
    for n, index in enumerate(layout.free):
        setting, slot = settings[index], layout.slots[index]
        domain = setting.domain if unconstrained else None
        if index in masks or domain is not None or (unconstrained and setting.bounds):
            free, bounds = layout.free_entries(index), _bounds(setting, slot.shape)
            if unconstrained and jnp.issubdtype(slot.dtype, jnp.floating):
                # A leaf that was written as its bound has been rounded, and is on the edge.
                with np.errstate(over="ignore"):
                    bounds = tuple(x.astype(slot.dtype).astype(float) for x in bounds)
            layout.charts[n] = Chart(setting.path, free, bounds, domain, unconstrained)
    return layout


def _common_dtype(*dtypes: Any) -> Any:
    # A layout is cached, so it must not depend on JAX's modes at its first use.
    wide = not {"float64", "complex128", "int64", "uint64"}.isdisjoint(map(str, dtypes))
    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(wide):
        return jnp.result_type(*dtypes)


def _layout(
    form: Form, slots: Any, selected: Any, left_out: frozenset[int], unconstrained: bool
) -> VectorLayout:
    settings = settings_of(form, selected)
    free, masks, kept = [], [], list(slots)
    for index, (slot, setting) in enumerate(zip(slots, settings, strict=True)):
        if type(slot) is not ArraySlot:
            continue
        mask = np.True_ if setting.entries is None else setting.entries
        is_key = jnp.issubdtype(slot.dtype, jax.dtypes.extended)
        if not setting.free or index in left_out or is_key or not mask.any():
            # Only the shape of a left-out array is fixed: its dtype and place may change.
            kept[index] = ArraySlot(slot.shape)
            continue
        free.append(index)
        if not mask.all():
            masks.append((index, mask.tobytes()))
    layout = VectorLayout(tuple(kept), tuple(free), tuple(masks), unconstrained)
    return _with_charts(layout, settings)


# Few entries, since each key keeps the static fields of its tree alive.
_recent_layout = functools.lru_cache(maxsize=8)(_layout)
