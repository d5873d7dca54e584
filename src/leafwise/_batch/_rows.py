"""Read and write some rows of a batch."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise._batch._columns import Column, map_columns, rebuild
from leafwise._batch._dtypes import check_assignment
from leafwise._batch._rule import Batch, row_shape, stays_shared, with_axis
from leafwise._core.leaves import (
    describe,
    is_array,
    is_key,
    is_traced,
    replicated,
    why_unreadable,
)
from leafwise._core.traversal import flatten
from leafwise._text import brief

T = TypeVar("T")
Index: TypeAlias = ArrayLike | slice | Sequence[int]


def take(tree: T, index: Index, axis: int = 0) -> T:
    """Give one row of a batch, or a batch of some rows.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    batch = {"x": jnp.array([1.0, 2.0, 3.0]), "unit": "m"}
    assert tree.take(batch, -1) == {"x": 3.0, "unit": "m"}
    assert tree.take(batch, batch["x"] > 1)["x"].tolist() == [2, 3]
    ```

    Args:
        tree: A batch. Every array must have the axis. Statics, Python numbers and single
            enum members are shared by all rows, and stay as they are.
        index: An int, a slice, an integer array or list, or a concrete mask. A concrete
            index outside the batch raises `IndexError`. A traced one is clamped.
        axis: The batch axis.
    """
    axis = operator.index(axis)
    batch = Batch(tree, axis)
    compute = functools.partial(_take_leaves, axis, *_positions(index, batch))
    arrays = {position: batch.leaves[position] for position in batch.axes}
    return rebuild(batch.form, batch.leaves, arrays, compute)


def put(tree: T, index: Index, value: T, axis: int = 0) -> T:
    """Give a copy of a batch in which some rows are replaced.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    batch = {"x": jnp.zeros(3), "unit": "m"}
    assert tree.put(batch, 1, {"x": 5.0, "unit": "m"})["x"].tolist() == [0, 5, 0]
    ```

    Args:
        tree: A batch. Its arrays keep their shapes and dtypes. A single enum member gets
            the axis, and so does a Python number for which `value` has another.
        index: As in [`take`][leafwise.tree.take]. A traced index outside the batch
            writes nothing.
        value: A tree with the same structure and statics. Each leaf has one row for each
            index, or one row for all of them, or is a scalar.
        axis: The batch axis.
    """
    axis = operator.index(axis)
    batch = Batch(tree, axis)
    compute = functools.partial(_put_leaves, axis, batch.size, *_positions(index, batch))
    return map_columns(
        [tree, value], ["tree", "value"], compute, stays_shared, check_assignment
    )


def _positions(index: Any, batch: Batch) -> tuple[int | None, Any]:
    """Give the length and start of a run of rows, or `None` and an array of positions.

    The start is an array too, so that a loop over slices compiles once.
    """
    size = batch.size
    if isinstance(index, slice):
        if any(map(is_traced, (index.start, index.stop, index.step))):
            raise TypeError(
                "A slice can't have traced bounds, since they decide the shape. "
                "Index with start + jnp.arange(length)."
            )
        start, stop, step = index.indices(size)
        if step == 1:
            return max(stop - start, 0), jax.device_put(np.int32(start))
        index = np.arange(start, stop, step)
    elif isinstance(index, (list, range)):
        traced = any(map(is_traced, flatten(index)[0]))
        index = (jnp if traced else np).asarray(index, None if index else int)
    elif isinstance(index, int):
        if not -size <= index < size:
            raise _outside(index, batch)
        index = np.asarray(index)
    _check_kind(index)
    if why_unreadable(index):
        return None, index
    values = np.asarray(jax.device_get(index))
    if values.dtype == bool:
        if len(values) != size:
            raise IndexError(f"The mask has {len(values)} entries, but {_rows(batch)}.")
        values = np.flatnonzero(values)
    elif (wrong := values[(values < -size) | (values >= size)]).size:
        raise _outside(wrong[0], batch)
    return None, jax.device_put(values.astype(np.int32))


def _check_kind(index: Any) -> None:
    is_mask = is_array(index) and index.dtype == bool and index.ndim == 1
    if is_mask and is_traced(index):
        raise TypeError(
            "A traced mask selects an unknown number of rows. Keep the shape with "
            "tree.where(mask, new, old, axis=0), or use jnp.flatnonzero(mask, size=...)."
        )
    is_integer = is_array(index) and jnp.issubdtype(index.dtype, jnp.integer)
    if not (is_mask or is_integer) or isinstance(index, np.ma.MaskedArray):
        repair = " For the tuple that jnp.nonzero(mask) gives, write jnp.flatnonzero(mask)."
        raise TypeError(
            "An index is an int, a slice, an integer array or list, or a mask with one "
            f"axis, but got {brief(index)}.{repair * isinstance(index, tuple)}"
        )


def _outside(index: Any, batch: Batch) -> IndexError:
    return IndexError(f"Index {index} is outside the batch: {_rows(batch)}.")


def _rows(batch: Batch) -> str:
    first, axis = next(iter(batch.axes.items()))
    return f"{batch.leaf_name(first)} has {batch.size} rows along axis {axis}"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _take_leaves(axis: int, length: int | None, at: Any, leaves: list[Any]) -> list[Any]:
    arrays = [replicated(jnp.asarray(leaf)) for leaf in leaves]
    if length is not None:
        return [jax.lax.dynamic_slice_in_dim(array, at, length, axis) for array in arrays]
    return [_at(array, at, axis).get(mode="clip") for array in arrays]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _put_leaves(
    axis: int, size: int, length: int | None, at: Any, columns: list[Column]
) -> list[Any]:
    results = []
    for leaf, value in columns:
        array = with_axis(leaf, size, axis)
        if not np.ndim(leaf) and not is_key(array):
            array = jnp.where(True, array, jnp.zeros_like(value, shape=()))  # Promotes.
        rows = _as_rows(value, array, at.shape if length is None else (length,), axis)
        whole = replicated(array)
        if length is None:
            result = _at(whole, at, axis).set(rows, mode="drop")
        else:
            result = jax.lax.dynamic_update_slice_in_dim(whole, rows, at, axis)
        if whole is not array:
            result = jax.sharding.reshard(result, jax.typeof(array).sharding)
        results.append(result)
    return results


def _at(array: jax.Array, positions: Any, axis: int) -> Any:
    # A narrow dtype would overflow as JAX adds the size to a negative position.
    if positions.dtype.itemsize < 4:
        positions = positions.astype(jnp.int32)
    return array.at[(slice(None),) * (axis % array.ndim) + (replicated(positions),)]


def _as_rows(value: Any, array: jax.Array, lanes: tuple[int, ...], axis: int) -> jax.Array:
    """Give `value` the dtype of `array`, and the shape of the rows that it replaces."""
    axis %= array.ndim
    rows, row = replicated(jnp.asarray(value)), row_shape(array, axis)
    shape = (*row[:axis], *lanes, *row[axis:])
    if rows.shape == row:
        rows = jnp.expand_dims(rows, range(axis, axis + len(lanes)))
    elif rows.shape not in ((), shape):
        many = f", or {shape} for one row per index" if lanes else ""
        raise ValueError(
            f"the batch has {describe(array)} and the value has {describe(rows)}. "
            f"Give it the shape {row} of a row{many}."
        )
    if rows.dtype != array.dtype:
        rows = rows.astype(array.dtype)
    return jnp.broadcast_to(rows, shape)
