"""Read and write some rows of a batch."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise._batch._columns import Column, Columns, fused
from leafwise._batch._rule import Batch, Leaves, row_shape, with_axis
from leafwise._core.leaves import describe, is_array, is_traced, replicated, why_unreadable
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
        tree: A batch. Every array must have the axis. Statics, Python and NumPy scalars and
            single enum members are shared by all rows, and stay as they are. A NumPy array,
            also of strings or dates, gives an exact NumPy copy unless `index` is traced.
            An array with explicitly sharded axes is gathered on every device.
        index: An int, a slice, an integer array or list, or a concrete mask. A concrete
            index outside the batch raises `IndexError`. A traced one is clamped. For a
            slice with a traced start, write `start + jnp.arange(length)`.
        axis: The batch axis.
    """
    axis = operator.index(axis)
    batch = Batch(tree, axis)
    at, length = _positions(index, batch)
    compute = fused(_take_leaf, axis, length)
    return Columns([batch]).map(batch.shared.__contains__, compute, [at])


def put(tree: T, index: Index, value: T, axis: int = 0) -> T:
    """Give a copy of a batch in which some rows are replaced.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    batch = {"x": jnp.zeros(3), "unit": "m"}
    assert tree.put(batch, 1, {"x": 5.0, "unit": "m"})["x"].tolist() == [0, 5, 0]
    ```

    Args:
        tree: A batch. Its arrays keep their shapes and dtypes, so a float for an integer
            array is refused. Only NumPy's strings and dates get a wider dtype if they need
            one. A single enum member gets the axis, and so does a shared number for which
            `value` has another. The arrays are copied, except in a compiled loop or in a
            `jit` that donates them.
        index: As in [`take`][leafwise.tree.take]. For a repeated index, the last row wins.
            If the index is traced, either may, and one outside the batch writes nothing.
        value: A tree with the same structure and statics. Each leaf has one row for each
            index, or one row for all of them, or is a scalar.
        axis: The batch axis.
    """
    axis = operator.index(axis)
    batch = Batch(tree, axis, "tree")
    both = Columns([batch, Leaves(value, "value")])
    at, length = _positions(index, batch)
    stays = functools.partial(both.is_shared, axis)
    compute = fused(_put_leaf, axis, length, batch.size)
    return both.map(stays, compute, [_without_repeats(at, batch.size)], keeps_first=True)


def _positions(index: Any, batch: Batch) -> tuple[Any, int | None]:
    """Give the start and the length of a run of rows, or else positions and `None`.

    A run is copied several times faster. Its start is an array, as positions are, so that
    a loop over indices compiles once.
    """
    size = batch.size
    if isinstance(index, slice):
        if any(map(is_traced, (index.start, index.stop, index.step))):
            raise TypeError(
                "A slice can't have traced bounds, since they decide the shape. "
                "Index with start + jnp.arange(length)."
            )
        run = range(size)[index]
        if run.step == 1:
            return np.int32(run.start), len(run)
        return np.arange(run.start, run.stop, run.step, dtype=np.int32), None
    if isinstance(index, (list, range)):
        traced = any(map(is_traced, flatten(index)[0]))
        index = (jnp if traced else np).asarray(index, None if index else int)
    if isinstance(index, bool) or not isinstance(index, int):
        _check_kind(index)
    if why_unreadable(index):
        return index, None
    values = np.asarray(jax.device_get(index))
    if values.dtype == bool:
        if len(values) != size:
            raise IndexError(f"The mask has length {len(values)}, but {batch.size_text()}.")
        values = np.flatnonzero(values)
    elif (wrong := values[(values < -size) | (values >= size)]).size:
        raise IndexError(f"Index {wrong[0]} is outside the batch: {batch.size_text()}.")
    return values.astype(np.int32), None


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


def _without_repeats(at: Any, size: int) -> Any:
    """Move all but the last of equal positions outside the batch. A GPU would pick any."""
    if why_unreadable(at) or at.size < 2:
        return at
    last = at.size - 1 - np.unique(at.ravel()[::-1] % size, return_index=True)[1]
    kept = np.full_like(at, size)
    kept.flat[last] = at.flat[last]
    return kept


def _take_leaf(xp: Any, control: Any, column: Column, axis: int, length: Any) -> Any:
    (at,), (leaf,) = control, column
    if xp is np:
        return np.take(leaf, at if length is None else at + np.arange(length), axis)
    whole = replicated(jnp.asarray(leaf))
    if length is None:
        return _at(whole, at, axis).get(mode="clip")
    return jax.lax.dynamic_slice_in_dim(whole, at, length, axis)


def _put_leaf(xp: Any, control: Any, column: Any, axis: int, length: Any, size: int) -> Any:
    (at,), (leaf, value) = control, column
    array, rows = with_axis(leaf, size, axis, xp), xp.asarray(value)
    if not np.ndim(leaf):  # A shared number is promoted as it gets its axis.
        array = xp.where(True, array, xp.zeros_like(rows, shape=()))
    axis %= array.ndim
    row, lanes = row_shape(array, axis), at.shape if length is None else (length,)
    shape = (*row[:axis], *lanes, *row[axis:])
    if rows.shape == row:
        rows = xp.expand_dims(rows, tuple(range(axis, axis + len(lanes))))
    elif rows.shape not in ((), shape):
        many = f", or {shape} for one row per index" if lanes else ""
        raise ValueError(
            f"the batch has {describe(array)} and the value has {describe(rows)}. "
            f"Give it the shape {row} of a row{many}."
        )
    if xp is np:
        at = at if length is None else at + np.arange(length)
        result, before, kept = array.copy(), (slice(None),) * axis, at < size
        result[(*before, at[kept])] = np.broadcast_to(rows, shape)[(*before, kept)]
        return result
    whole = replicated(array)
    rows = replicated(rows if rows.dtype == array.dtype else rows.astype(array.dtype))
    rows = jnp.broadcast_to(rows, shape)
    if length is None:
        result = _at(whole, at, axis).set(rows, mode="drop")
    else:
        result = jax.lax.dynamic_update_slice_in_dim(whole, rows, at, axis)
    sharding = jax.typeof(array).sharding
    return result if whole is array else jax.sharding.reshard(result, sharding)


def _at(array: jax.Array, positions: Any, axis: int) -> Any:
    # A narrow dtype would overflow as JAX adds the size to a negative position.
    if positions.dtype.itemsize < 4:
        positions = positions.astype(jnp.int32)
    return array.at[(slice(None),) * (axis % array.ndim) + (replicated(positions),)]
