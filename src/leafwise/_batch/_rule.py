"""The one rule for which leaves carry a batch axis.

In a batch, every array has the axis. The other leaves are shared by all rows: statics,
Python and NumPy scalars, and single enums. A shared number or enum gets the axis where rows
may come to differ in it.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from leafwise._batch._sparse import check_sparse, mend_shapes
from leafwise._core.fields import has_layout
from leafwise._core.leaves import (
    describe,
    is_array,
    is_jax_array,
    is_key,
    is_shaped,
    is_traced,
)
from leafwise._core.traversal import Path, Steps, flatten, steps_of

_REPAIR = (
    "Give every array the batch axis, as tree.stack and filter_vmap do, or leave the "
    "shared arrays out."
)
_WAS_SHARED = (
    " If it was a shared Python number, a call such as unravel or unpack has made an "
    "ordinary array of it. Restore it with .item(), or make it static."
)


class Leaves:
    """A flattened tree, and what its nodes say about each leaf."""

    def __init__(self, tree: Any, name: str = "") -> None:
        self.leaves, self.form = flatten(tree)
        self.name = name

    @functools.cached_property
    def parents(self) -> list[Any]:
        """For each leaf, the class of the node that holds it. The root has `None`."""
        return _parents(self.form.treedef, None)

    @functools.cached_property
    def steps(self) -> list[Steps]:
        """For each leaf, the last step of its path."""
        return [steps_of(path[-1:]) for path in self.form.paths()]

    def is_enum(self, index: int) -> bool:
        """Tell whether a leaf is the value of an enum."""
        return isinstance(self.parents[index], enum.EnumType)

    def is_declared(self, index: int) -> bool:
        """Tell whether a leaf is surely data: a field of our classes, or the whole tree."""
        return self.parents[index] is None or has_layout(self.parents[index])

    def rebuilt(self, leaves: Sequence[Any], axes: Sequence[Any] = ()) -> Any:
        """Build a tree of this form from other leaves. `axes` has the new axis of each."""
        tree = self.form.unflatten(leaves)
        mend_shapes(tree, self.form, self.leaves)
        if axes:
            check_sparse(tree, self.form, axes)
        return tree


def _parents(treedef: Any, parent: type | None) -> list[Any]:
    if (node := treedef.node_data()) is None:
        return [parent]
    return [cls for child in treedef.children() for cls in _parents(child, node[0])]


class Batch(Leaves):
    """A flattened tree whose arrays were checked to agree along their batch axes."""

    def __init__(
        self,
        tree: Any,
        axis: int | Sequence[int | None],
        name: str = "",
        spell: Callable[[Path], str] = jtu.keystr,
        repair: str = _REPAIR,
    ) -> None:
        """Take one axis for all leaves, or one for each. Errors say `name + spell(path)`."""
        super().__init__(tree, name)
        self._spell = spell
        axes = [axis] * len(self.leaves) if isinstance(axis, int) else axis
        check_sparse(tree, self.form, axes)
        self.axes: dict[int, int] = {}
        """The batch axis of each leaf that has one, by the leaf's position."""
        for index, (leaf, own) in enumerate(zip(self.leaves, axes, strict=True)):
            shape = shape_of(leaf)
            if own is None or not (shape or self._needs_axis(index)):
                continue
            if not -len(shape) <= own < len(shape):
                raise ValueError(
                    f"{self.leaf_name(index)} is {describe(leaf)}, which has no axis {own}. "
                    f"{repair}{_WAS_SHARED * (not shape and not is_key(leaf))}"
                )
            self.axes[index] = own
            if shape[own] != self.size:
                raise ValueError(
                    f"{self.leaf_name(index)} is {describe(leaf)}, but {self.size_text()}. "
                    f"Their sizes must agree. {repair}"
                )
        self.shared = {n for n, own in enumerate(axes) if own is not None} - set(self.axes)

    @functools.cached_property
    def size(self) -> int:
        """The number of rows."""
        for index, axis in self.axes.items():
            return self.leaves[index].shape[axis]
        raise ValueError(
            f"{self.name or 'The tree'} holds no array with a batch axis, so it has no "
            "rows. Make a batch of single trees with tree.stack."
        )

    def size_text(self) -> str:
        """Say for an error which leaf gives the number of rows."""
        first, axis = next(iter(self.axes.items()))
        return f"{self.leaf_name(first)} has {self.size} rows along axis {axis}"

    def leaf_name(self, index: int) -> str:
        """Spell one leaf's path for an error."""
        return self.name + self._spell(self.form.paths()[index]) or "the root"

    def _needs_axis(self, index: int) -> bool:
        """Tell a scalar that the rows can't share."""
        leaf = self.leaves[index]
        # One key would give all rows the same draws. A typed JAX scalar shows a single row,
        # but a trace makes one of a NumPy scalar.
        is_single = is_jax_array(leaf) and not is_traced(leaf) and is_typed_scalar(leaf)
        return is_key(leaf) or (is_single and not self.is_enum(index))


def shape_of(leaf: Any) -> tuple[int, ...]:
    """Give the shape of any library's array. Unlike `np.shape`, it converts nothing."""
    return leaf.shape if is_jax_array(leaf) or is_shaped(leaf) else ()


def is_axis(axis: Any) -> bool:
    """Tell an axis from `None`, a bool, and a tree of axes."""
    return type(axis) is int or isinstance(axis, np.integer)


def is_inner(axis: int | None) -> bool:
    """Tell whether `axis` is one that a scalar can't get."""
    return axis not in (0, -1, None)


def is_typed_scalar(leaf: Any) -> bool:
    """Tell a scalar array from what `jax.jit` or a loop makes of a Python number."""
    if not is_array(leaf) or leaf.ndim or leaf.dtype == bool:
        return False
    return not (is_jax_array(leaf) and jax.typeof(leaf).weak_type)


def with_axis(leaf: Any, size: int, axis: int, xp: Any = jnp) -> Any:
    """Give a leaf of a batch as an array, with a shared one repeated for each row."""
    array = xp.asarray(leaf)
    if not array.ndim and is_inner(axis):
        raise ValueError(
            f"a scalar can't get an axis {axis}. It stays shared only if it is equal in all "
            "trees, which jax.jit or a loop hides. Broadcast it to the batch axes in each "
            "tree, make it static, or use filter_jit."
        )
    return array if array.ndim else xp.broadcast_to(array, (size,))


def row_shape(leaf: Any, axis: int) -> tuple[int, ...]:
    """Give the shape of one row of a batched leaf."""
    shape = np.shape(leaf)
    return shape[:axis] + shape[axis:][1:]
