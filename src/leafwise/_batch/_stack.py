"""Join trees into one batch."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from leafwise._batch._columns import Column, map_columns
from leafwise._batch._rule import Batch, row_shape, setting_test, stays_shared, with_axis
from leafwise._core.leaves import describe, is_array
from leafwise._core.traversal import flatten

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
    With an `axis` that a scalar can't get, such as 1, so does any equal Python number.
    """
    members, names = _named(trees, "stack")
    axis = operator.index(axis)
    join = functools.partial(_stack_leaf, axis)
    # A number can't get an inner axis, so there the rows go on sharing it.
    is_inner = axis not in (0, -1) and any(map(is_array, flatten(members[0])[0]))
    stays = stays_shared if is_inner else setting_test(members[0])
    # One call per leaf: those of equal shapes share their compilation.
    return map_columns(members, names, lambda columns: list(map(join, columns)), stays)


def concatenate(trees: Iterable[T], axis: int = 0) -> T:
    """Join batches along the axis that they have.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    old, new = {"x": jnp.zeros(2), "unit": "m"}, {"x": jnp.ones(1), "unit": "m"}
    assert tree.concatenate([old, new])["x"].tolist() == [0, 0, 1]
    ```

    Statics must be equal. A Python number stays if it is the same in all batches. Any
    other number, and a single enum member, is repeated for each row of its batch.
    """
    members, names = _named(trees, "concatenate")
    axis = operator.index(axis)
    sizes = [
        Batch(each, axis, name).size for each, name in zip(members, names, strict=True)
    ]
    join = functools.partial(_concatenate_leaf, axis, tuple(sizes))
    return map_columns(
        members, names, lambda columns: list(map(join, columns)), stays_shared
    )


def _named(trees: Iterable[T], verb: str) -> tuple[list[T], list[str]]:
    members = list(trees)
    if not members:
        raise ValueError(f"There is nothing to {verb}. Give at least one tree.")
    return members, [f"trees[{index}]" for index in range(len(members))]


@functools.partial(jax.jit, static_argnums=0)
def _stack_leaf(axis: int, column: Column) -> jax.Array:
    leaves = list(map(jnp.asarray, column))
    _check_rows(leaves, [leaf.shape for leaf in leaves])
    if not leaves[0].ndim and axis not in (0, -1):
        raise ValueError(
            f"a scalar can't get an axis {axis}. Only an equal Python number stays shared, "
            "and jax.jit or a loop hides whether two are equal. Broadcast it to the batch "
            "axes in each tree, make it static, or use filter_jit."
        )
    return jnp.stack(leaves, axis)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _concatenate_leaf(axis: int, sizes: tuple[int, ...], column: Column) -> jax.Array:
    leaves = [with_axis(leaf, size, axis) for leaf, size in zip(column, sizes, strict=True)]
    _check_rows(leaves, [row_shape(leaf, axis) for leaf in leaves])
    return jnp.concatenate(leaves, axis)


def _check_rows(leaves: list[Any], row_shapes: list[tuple[int, ...]]) -> None:
    for index, shape in enumerate(row_shapes):
        if shape != row_shapes[0]:
            raise ValueError(
                f"trees[0] has {describe(leaves[0])} and trees[{index}] has "
                f"{describe(leaves[index])}. Pad their rows to one shape."
            )
