"""Split a batch into its rows.

XLA compiles one kernel for each slice at a known offset, which takes seconds for a few
hundred rows. So the offsets are hidden from it, and all rows share their kernels.
"""

import functools
import operator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._batch._dtypes import is_numpy, refuse_foreign
from leafwise._batch._rule import Batch
from leafwise._core.leaves import (
    BARRIER_HOLDS,
    is_inexact,
    is_traced,
    replicated,
    why_unreadable,
)

T = TypeVar("T")

_FEW_ROWS = 8
_BLOCK = 32


def unstack(tree: T, axis: int = 0) -> list[T]:
    """Split a batch into a list of its rows.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    first, second = tree.unstack({"x": jnp.array([1.0, 2.0]), "unit": "m"})
    assert second == {"x": 2.0, "unit": "m"}
    ```

    Every array must have the axis. Each row gets the same statics, shared numbers and
    single enum members. The rows of a NumPy array are exact NumPy copies.
    """
    batch = Batch(tree, operator.index(axis))
    count = batch.size
    if not count:
        return []
    columns = [[leaf] * count for leaf in batch.leaves]
    blocks = None
    for index, own in batch.axes.items():
        leaf = batch.leaves[index]
        refuse_foreign(leaf, functools.partial(batch.leaf_name, index))
        if is_numpy(leaf) or _gives_members(batch, index):
            columns[index] = list(np.moveaxis(jax.device_get(leaf), own, 0).copy())
            continue
        leaf = replicated(leaf)
        own %= leaf.ndim
        if count <= _FEW_ROWS or (is_traced(leaf) and not BARRIER_HOLDS):
            columns[index] = list(jnp.unstack(leaf, axis=own))
        elif is_traced(leaf):
            columns[index] = _traced_rows(leaf, own)
        else:
            blocks = blocks or _blocks(count)
            columns[index] = _concrete_rows(leaf, own, *blocks)
    return list(map(batch.row, zip(*columns, strict=True)))


def _gives_members(batch: Batch, index: int) -> bool:
    """Tell whether the rows of a leaf become enum members, which need no JAX arrays."""
    leaf = batch.leaves[index]
    if leaf.ndim > 1 or leaf.dtype != np.int32 or why_unreadable(leaf):
        return False
    return getattr(batch.parents[index], "__resolve__", False)


def _blocks(count: int) -> tuple[int, list[jax.Array]]:
    """Give a length for blocks of rows, and their starts. The last two may overlap."""
    length = -(-count // -(-count // _BLOCK))
    starts = [*range(0, count - length, length), count - length]
    return length, jax.device_put(list(np.array(starts, np.int32)))


def _concrete_rows(leaf: Any, axis: int, length: int, starts: list[Any]) -> list[Any]:
    rows = [row for start in starts for row in _block(leaf, start, length, axis)]
    overlap = len(rows) - leaf.shape[axis]
    del rows[len(rows) - length : len(rows) - length + overlap]
    return rows


@functools.partial(jax.jit, static_argnums=(2, 3))
def _block(leaf: Any, start: Any, length: int, axis: int) -> tuple[Any, ...]:
    block = jax.lax.dynamic_slice_in_dim(
        leaf, start, length, axis, allow_negative_indices=False
    )
    return jnp.unstack(block, axis=axis)


@functools.partial(jax.jit, static_argnums=1)
def _traced_rows(leaf: Any, axis: int) -> list[Any]:
    return (_differentiable_rows if is_inexact(leaf) else _hidden_rows)(leaf, axis)


def _hidden_rows(leaf: Any, axis: int) -> list[Any]:
    offsets = jax.lax.optimization_barrier(
        list(np.arange(leaf.shape[axis], dtype=np.int32))
    )
    rows = [
        jax.lax.dynamic_index_in_dim(leaf, at, axis, False, allow_negative_indices=False)
        for at in offsets
    ]
    return jax.lax.optimization_barrier(rows)


_differentiable_rows = jax.custom_jvp(_hidden_rows, nondiff_argnums=(1,))


@_differentiable_rows.defjvp
def _rows_jvp(axis: int, primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
    # This transposes to one join. Hidden slices would add up one whole leaf per row.
    rows = jax.lax.optimization_barrier(list(jnp.unstack(tangents[0], axis=axis)))
    return _differentiable_rows(primals[0], axis), rows
