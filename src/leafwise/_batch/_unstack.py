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
from jax.lax import optimization_barrier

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

_ROWS_PER_CALL = 32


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
    columns = [[leaf] * batch.size for leaf in batch.leaves]
    for index, own in batch.axes.items():
        leaf = batch.leaves[index]
        refuse_foreign(leaf, functools.partial(batch.leaf_name, index))
        if is_numpy(leaf) or _gives_members(batch, index):
            columns[index] = list(np.moveaxis(jax.device_get(leaf), own, 0).copy())
        else:
            columns[index] = _rows(replicated(leaf), own % leaf.ndim, batch.size)
    return list(map(batch.rebuilt, zip(*columns, strict=True)))


def _gives_members(batch: Batch, index: int) -> bool:
    """Tell whether the rows of a leaf become enum members, which need no JAX arrays."""
    leaf = batch.leaves[index]
    if leaf.ndim > 1 or leaf.dtype != np.int32 or why_unreadable(leaf):
        return False
    return getattr(batch.parents[index], "__resolve__", False)


def _rows(leaf: Any, axis: int, size: int) -> list[Any]:
    if size <= _ROWS_PER_CALL or (is_traced(leaf) and not BARRIER_HOLDS):
        return list(jnp.unstack(leaf, axis=axis)) if size else []
    if is_traced(leaf):
        split = _differentiable_rows if is_inexact(leaf) else _hidden_rows
        return jax.jit(split, static_argnums=1)(leaf, axis)
    # One program splits block after block. The last two may overlap.
    starts = [*range(0, size - _ROWS_PER_CALL, _ROWS_PER_CALL), size - _ROWS_PER_CALL]
    rows: list[Any] = []
    with jax.transfer_guard_host_to_device("allow"):
        for start in starts:
            rows[start:] = _block(leaf, start, axis)
    return rows


@functools.partial(jax.jit, static_argnums=2)
def _block(leaf: Any, start: Any, axis: int) -> tuple[Any, ...]:
    block = jax.lax.dynamic_slice_in_dim(leaf, start, _ROWS_PER_CALL, axis)
    return jnp.unstack(block, axis=axis)


def _hidden_rows(leaf: Any, axis: int) -> list[Any]:
    offsets = optimization_barrier(list(np.arange(leaf.shape[axis], dtype=np.int32)))
    row = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
    return optimization_barrier([row(leaf, at, axis, keepdims=False) for at in offsets])


_differentiable_rows = jax.custom_jvp(_hidden_rows, nondiff_argnums=(1,))


@_differentiable_rows.defjvp
def _rows_jvp(axis: int, primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
    # This transposes to one join. Hidden slices would add up one whole leaf per row.
    rows = optimization_barrier(list(jnp.unstack(tangents[0], axis=axis)))
    return _differentiable_rows(primals[0], axis), rows
