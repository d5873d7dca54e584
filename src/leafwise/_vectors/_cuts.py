"""Cut a vector into pieces, and join them, so that XLA compiles few kernels.

XLA fuses a slice into each kernel that uses it. With a constant offset in each, no two
layers of a model share a kernel any more, and compiling takes ten times as long. So
many pieces are cut at offsets that XLA can't see.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

T = TypeVar("T")

FEW_KERNELS = 24
"""Up to this many pieces, a kernel for each costs little."""

_GROUP = 16
_LARGE_GROUP = 1 << 15
# Older versions remove a barrier before they fuse kernels.
_BARRIER_HOLDS = jax.__version_info__ >= (0, 12)


def cut(vector: jax.Array, sizes: tuple[int, ...]) -> list[jax.Array]:
    """Cut up the last axis of `vector`, inside a trace."""
    if len(sizes) <= FEW_KERNELS:
        return list(lax.split(vector, sizes, axis=vector.ndim - 1))
    return _cut_at_hidden_offsets(vector, sizes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _cut_at_hidden_offsets(vector: jax.Array, sizes: tuple[int, ...]) -> list[jax.Array]:
    starts = _hidden([0, *itertools.accumulate(sizes[:-1])])
    return [slice_at(vector, *span) for span in zip(starts, sizes, strict=True)]


@_cut_at_hidden_offsets.defjvp
def _cut_with_tangents(
    sizes: tuple[int, ...], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Cut the tangent as the transpose of `join`.

    The transpose of a slice at a hidden offset would add up one whole vector per piece.
    """
    (vector,), (tangent,) = primals, tangents
    groups, axis = chunked(sizes, _GROUP), vector.ndim - 1
    parts = _apart(lax.split(tangent, list(map(sum, groups)), axis))
    pieces = [
        piece
        for part, group in zip(parts, groups, strict=True)
        for piece in lax.split(part, group, axis)
    ]
    return _cut_at_hidden_offsets(vector, sizes), pieces


def join(pieces: Sequence[jax.Array]) -> jax.Array:
    """Concatenate vectors inside a trace. Doing so in groups keeps compile time linear."""
    if len(pieces) > FEW_KERNELS:
        pieces = _apart([lax.concatenate(group, 0) for group in chunked(pieces, _GROUP)])
    return lax.concatenate(pieces, 0)


def _apart(groups: Sequence[jax.Array]) -> list[jax.Array]:
    """Keep XLA from merging the groups again. That costs a copy, so large ones are spared."""
    return [
        lax.optimization_barrier(group) if group.shape[-1] < _LARGE_GROUP else group
        for group in groups
    ]


def _hidden(offsets: list[int]) -> list[jax.Array]:
    """Give the ascending `offsets` as scalars whose values XLA does not know."""
    number = np.int32 if offsets[-1] < 2**31 else np.int64
    if _BARRIER_HOLDS:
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
