"""Turn a list of trees into one batched tree, and back."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from leafwise._batch._columns import Column, map_columns
from leafwise._compare import same_static
from leafwise._core import (
    describe,
    flatten_with_paths,
    has_layout,
    is_array,
    path_text,
    replicated,
    steps_of,
    walk,
)

T = TypeVar("T")


def stack(trees: Iterable[T], axis: int = 0) -> T:
    """Stack the numeric leaves of matching trees along a new axis.

    ```python
    from leafwise import tree

    batch = tree.stack([{"x": 1.0, "unit": "m"}, {"x": 2.0, "unit": "m"}])
    assert batch["x"].shape == (2,) and batch["unit"] == "m"
    ```

    Arrays, Python numbers, enums and keys are stacked. All else must be equal. A Python
    int or bool that is equal in all trees stays as it is, unless it is a data field.
    """
    members = list(trees)
    if not members:
        raise ValueError("There is nothing to stack. Give at least one tree.")
    names = [f"trees[{index}]" for index in range(len(members))]
    compute = functools.partial(_stack_leaves, axis)
    declared = functools.cache(lambda: _in_data_fields(members[0]))

    def is_setting(index: int, column: Column) -> bool:
        equal = type(column[0]) in (int, bool) and all(
            same_static(column[0], x) for x in column
        )
        return equal and not declared()[index]

    return map_columns(members, names, compute, is_setting)


def _in_data_fields(tree: Any) -> list[bool]:
    """Tell for each leaf whether it is itself a field of a class of ours."""
    ours = {steps_of(visit.path) for visit in walk(tree) if has_layout(type(visit.value))}
    return [steps_of(path[:-1]) in ours for path in flatten_with_paths(tree)[0]]


def _stack_leaves(axis: int, columns: list[Column]) -> list[Any]:
    # One call per leaf: those of equal shapes share their compilation.
    return [_stack_leaf(axis, column) for column in columns]


@functools.partial(jax.jit, static_argnums=0)
def _stack_leaf(axis: int, column: Column) -> jax.Array:
    for index, leaf in enumerate(column):
        if leaf.shape != column[0].shape:
            raise ValueError(
                f"trees[0] has {describe(column[0])} and trees[{index}] has "
                f"{describe(leaf)}. Pad them to one shape."
            )
    return jnp.stack(column, axis)


def unstack(tree: T, axis: int = 0) -> list[T]:
    """Split a batched tree along an axis of its arrays. Other leaves are repeated.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    first, second = tree.unstack({"x": jnp.array([1.0, 2.0]), "unit": "m"})
    assert second == {"x": 2.0, "unit": "m"}
    ```
    """
    paths, leaves, treedef = flatten_with_paths(tree)
    arrays = [
        (path, leaf) for path, leaf in zip(paths, leaves, strict=True) if is_array(leaf)
    ]
    if not arrays:
        raise ValueError("The tree holds no array, so it has no axis to unstack.")
    first_path, first = arrays[0]
    for path, leaf in arrays:
        if not -leaf.ndim <= axis < leaf.ndim:
            raise ValueError(
                f"{path_text(path)} is {describe(leaf)}, which has no axis {axis}. "
                "Give every array the batch axis."
            )
        if leaf.shape[axis] != first.shape[axis]:
            raise ValueError(
                f"{path_text(first_path)} is {describe(first)} but {path_text(path)} is "
                f"{describe(leaf)}. Their sizes along axis {axis} must agree."
            )
    count = first.shape[axis]
    columns = [
        jnp.unstack(replicated(jnp.asarray(leaf)), axis=axis)
        if is_array(leaf)
        else [leaf] * count
        for leaf in leaves
    ]
    return [treedef.unflatten(row) for row in zip(*columns, strict=True)]
