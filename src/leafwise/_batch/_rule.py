"""The one rule for which leaves carry a batch axis.

In a batch, every array has the axis. The other leaves are shared by all rows: statics,
Python numbers and single enums. A shared number or enum gets the axis where rows may
come to differ in it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from leafwise._compare import same_static
from leafwise._core.fields import has_layout
from leafwise._core.leaves import (
    check_narrowing,
    describe,
    dtype_name,
    is_array,
    is_enum,
    is_jax_array,
    is_key,
    is_shaped,
)
from leafwise._core.support import warn
from leafwise._core.traversal import Path, flatten, flatten_with_paths, steps_of, walk

_REPAIR = (
    "Give every array the batch axis, as tree.stack and filter_vmap do, or leave the "
    "shared arrays out."
)
_WAS_SHARED = (
    " If it was a shared Python number, a call such as unravel, unpack or jax.device_get has "
    "made an ordinary array of it. Restore it with .item(), or make it static."
)


class Batch:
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
        self.leaves, self.form = flatten(tree)
        self._name = name
        self._spell = spell
        self._repair = repair
        self._tree = tree
        axes = [axis] * len(self.leaves) if isinstance(axis, int) else axis
        asked = {index: each for index, each in enumerate(axes) if each is not None}
        self.axes = {index: each for index, each in asked.items() if self._has_axis(index)}
        """The batch axis of each leaf that has one, by the leaf's position."""
        self._check_arrays()
        self._shared = sorted(asked.keys() - self.axes.keys())
        for index in self._shared:
            self._check_shared(index, asked[index])

    @property
    def shared_numbers(self) -> list[Any]:
        """The shared leaves that `jax.jit` or a loop has made of Python numbers."""
        numbers = (index for index in self._shared if is_array(self.leaves[index]))
        return [self.leaves[index] for index in numbers if self.enums[index] is None]

    @property
    def size(self) -> int:
        """The number of rows."""
        for index, axis in self.axes.items():
            return self.leaves[index].shape[axis]
        raise ValueError(
            f"{self._name or 'The tree'} holds no array with a batch axis, so it has no "
            "rows. Make a batch of single trees with tree.stack."
        )

    @functools.cached_property
    def enums(self) -> list[type | None]:
        """For each leaf, the class of the enum whose value it is."""
        parts = flatten(self._tree, is_enum)[0]
        return [
            type(part) if is_enum(part) else None
            for part in parts
            for _ in jtu.tree_leaves(part)
        ]

    def leaf_name(self, index: int) -> str:
        """Spell one leaf's path for an error."""
        return self._name + self._spell(self.form.paths()[index]) or "the root"

    def _has_axis(self, index: int) -> bool:
        leaf = self.leaves[index]
        if not is_array(leaf):
            return False
        return bool(leaf.ndim) or (
            not _was_python_number(leaf) and self.enums[index] is None
        )

    def _check_arrays(self) -> None:
        first = next(iter(self.axes), 0)
        for index, axis in self.axes.items():
            leaf = self.leaves[index]
            check_narrowing(leaf, functools.partial(self.leaf_name, index))
            if not -leaf.ndim <= axis < leaf.ndim:
                is_number = not leaf.ndim and not is_key(leaf)
                raise ValueError(
                    f"{self.leaf_name(index)} is {describe(leaf)}, which has no axis "
                    f"{axis}. {self._repair}{_WAS_SHARED * is_number}"
                )
            if leaf.shape[axis] != self.size:
                raise ValueError(
                    f"{self.leaf_name(first)} is {describe(self.leaves[first])} but "
                    f"{self.leaf_name(index)} is {describe(leaf)}. Their sizes along axis "
                    f"{axis} must agree. {self._repair}"
                )

    def _check_shared(self, index: int, axis: int) -> None:
        leaf = self.leaves[index]
        if self.axes and is_shaped(leaf) and leaf.shape[axis:][:1] == (self.size,):
            warn(
                f"{self.leaf_name(index)} is a {type(leaf).__name__} that JAX can't hold, "
                "so every row gets all of it. If it has one entry per row, convert it to "
                "a JAX array or a leafwise.Enum."
            )


def is_axis(axis: Any) -> bool:
    """Tell an axis from `None`, a bool, and a tree of axes."""
    return type(axis) is int or isinstance(axis, np.integer)


def _was_python_number(leaf: Any) -> bool:
    """Tell whether this is what `jax.jit` or a loop makes of a Python number."""
    if not is_jax_array(leaf) or leaf.ndim:
        return False
    return bool(jax.typeof(leaf).weak_type or leaf.dtype == bool)


def lacks_the_axis(leaf: Any) -> bool:
    """Tell a scalar array that rows can't share, unless it is the value of an enum."""
    return is_array(leaf) and not leaf.ndim and not _was_python_number(leaf)


def stays_shared(_: int, column: Sequence[Any]) -> bool:
    """Tell whether some trees share the same Python number, which then needs no axis."""
    first = column[0]
    if is_array(first):
        return _was_python_number(first) and all(leaf is first for leaf in column)
    return all(not is_array(leaf) and same_static(leaf, first) for leaf in column)


def with_axis(leaf: Any, size: int, axis: int) -> jax.Array:
    """Give a numeric leaf of a batch as an array, with a shared one repeated per row."""
    array = jnp.asarray(leaf)
    if array.ndim:
        return array
    if axis not in (0, -1):
        raise ValueError(
            f"a single {dtype_name(array.dtype)} can't get an axis {axis}. Broadcast it "
            "to the batch axes, or make it static."
        )
    return jnp.broadcast_to(array, (size,))


def row_shape(leaf: jax.Array, axis: int) -> tuple[int, ...]:
    """Give the shape of one row of a batched leaf."""
    return leaf.shape[:axis] + leaf.shape[axis:][1:]


def setting_test(tree: Any) -> Callable[[int, Sequence[Any]], bool]:
    """Give a test of whether a leaf stays as it is when rows like `tree` form a batch.

    Such a setting is a Python int or bool that is equal in all trees, and no data field.
    """
    declared: list[bool] = []

    def is_setting(index: int, column: Sequence[Any]) -> bool:
        if type(column[0]) not in (int, bool) or not stays_shared(index, column):
            return False
        if not declared:
            declared.extend(_declared_as_data(tree))
        return not declared[index]

    return is_setting


def _declared_as_data(tree: Any) -> list[bool]:
    """Tell for each leaf whether it is a field of a class of ours, or the whole tree."""
    ours = {steps_of(visit.path) for visit in walk(tree) if has_layout(type(visit.value))}
    return [not path or steps_of(path[:-1]) in ours for path in flatten_with_paths(tree)[0]]
