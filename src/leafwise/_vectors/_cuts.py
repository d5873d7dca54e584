"""Cut a vector into pieces, and join them, so that XLA compiles few kernels.

XLA fuses a slice into each kernel that uses it. With a constant offset in each, no two
layers of a model share a kernel any more, and compiling takes ten times as long. So
many pieces are cut at offsets that XLA can't see. They are joined in groups, since one
long concatenation is slow to compile too.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from leafwise._core.leaves import BARRIER_HOLDS, replicated
from leafwise._vectors._slots import Shape

T = TypeVar("T")

FEW_KERNELS = 24
"""Up to this many pieces, a kernel for each costs little."""

_WIDTHS = (*range(16, 25), *range(15, 11, -1))  # The first wins a tie.
_LARGE_GROUP = 1 << 15


def cut(vector: jax.Array, shapes: tuple[Shape, ...]) -> list[jax.Array]:
    """Cut the last axis of `vector` into pieces of these `shapes`, inside a trace."""
    if len(shapes) <= FEW_KERNELS:
        return _cut_plainly(vector, shapes)
    return _cut_at_hidden_offsets(vector, shapes)


def _cut_plainly(vector: jax.Array, shapes: tuple[Shape, ...]) -> list[jax.Array]:
    pieces = lax.split(vector, list(map(math.prod, shapes)), axis=vector.ndim - 1)
    return list(map(_shaped, pieces, shapes))


def _shaped(piece: jax.Array, shape: Shape) -> jax.Array:
    return piece if len(shape) == 1 else lax.reshape(piece, piece.shape[:-1] + shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _cut_at_hidden_offsets(vector: jax.Array, shapes: tuple[Shape, ...]) -> list[jax.Array]:
    starts = _hidden([0, *itertools.accumulate(map(math.prod, shapes[:-1]))])
    return [
        _shaped(slice_at(vector, start, math.prod(shape)), shape)
        for start, shape in zip(starts, shapes, strict=True)
    ]


@_cut_at_hidden_offsets.defjvp
def _cut_with_tangents(
    shapes: tuple[Shape, ...], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Cut the tangent as the transpose of `concatenate`.

    The transpose of a slice at a hidden offset would add up one whole vector per piece.
    """
    (vector,), (tangent,) = primals, tangents
    groups = chunked(shapes, _group_width(shapes))
    sizes = [sum(map(math.prod, group)) for group in groups]
    parts = map(_cut_group, lax.split(tangent, sizes, vector.ndim - 1), groups)
    return _cut_at_hidden_offsets(vector, shapes), list(itertools.chain(*parts))


def concatenate(arrays: Sequence[Any], dtype: Any) -> jax.Array:
    """Join `arrays` into one vector of `dtype`, inside a trace."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if len(arrays) <= FEW_KERNELS:
        return _join_plainly(arrays, dtype)
    groups = chunked(arrays, _group_width(tuple(map(np.shape, arrays))))
    return lax.concatenate([_join_group(group, dtype) for group in groups], 0)


def _join_plainly(arrays: Sequence[Any], dtype: Any) -> jax.Array:
    flat = [lax.convert_element_type(replicated(x), dtype).reshape(-1) for x in arrays]
    return lax.concatenate(flat, 0)


def _group_width(shapes: tuple[Shape, ...]) -> int:
    """Choose how many pieces to join at a time, so that the groups repeat as layers do.

    Equal groups are traced once, and share one kernel.
    """
    return min(_WIDTHS, key=lambda width: sum(map(len, set(chunked(shapes, width)))))


@functools.partial(jax.jit, static_argnums=1)
def _cut_group(part: jax.Array, shapes: tuple[Shape, ...]) -> list[jax.Array]:
    return _cut_plainly(_apart(part), shapes)


@functools.partial(jax.jit, static_argnums=1)
def _join_group(arrays: Sequence[jax.Array], dtype: Any) -> jax.Array:
    return _apart(_join_plainly(arrays, dtype))


def _apart(group: jax.Array) -> jax.Array:
    """Keep XLA from merging the groups again. That costs a copy, so large ones are spared."""
    return lax.optimization_barrier(group) if group.shape[-1] < _LARGE_GROUP else group


def _hidden(offsets: list[int]) -> list[jax.Array]:
    """Give the ascending `offsets` as scalars whose values XLA does not know."""
    number = np.int32 if offsets[-1] < 2**31 else np.int64
    if BARRIER_HOLDS:
        return lax.optimization_barrier(list(map(number, offsets)))
    # A conditional hides them too, but each result is slow to compile. So close offsets
    # are written as sums of two digits, of which there are fewer.
    base = math.isqrt(offsets[-1]) + 1 if offsets[-1] < len(offsets) ** 2 // 4 else 1
    sums = [(offset - offset % base, offset % base) for offset in offsets]
    digits = {digit: number(digit) for pair in sums for digit in pair}
    hidden = lax.cond(
        lax.optimization_barrier(True),
        lambda: digits,
        lambda: dict.fromkeys(digits, number(0)),
    )
    return [lax.add(hidden[high], hidden[low]) for high, low in sums]


def slice_at(vector: jax.Array, start: Any, size: int) -> jax.Array:
    """Give `size` entries of the last axis, from a `start` that may be traced."""
    return lax.dynamic_slice_in_dim(vector, start, size, -1, allow_negative_indices=False)


def chunked(items: Sequence[T], width: int) -> list[Sequence[T]]:
    """Cut `items` into runs of `width`, and a shorter last one."""
    return [items[start : start + width] for start in range(0, len(items), width)]
