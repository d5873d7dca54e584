"""Join many arrays into one, and cut it up again.

XLA compiles one kernel per static slice, which takes seconds for a thousand leaves.
So outside of a trace, arrays are cut by `Cuts`; or, on the CPU, small arrays are moved
with NumPy. Inside a trace the slices are static, so that they transpose to one
concatenation.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core import is_jax_array, is_traced, replicated
from leafwise._vectors._cuts import Cuts, slice_at
from leafwise._vectors._slots import Shape

_HOST_BYTES = 1 << 22
_ALIGNMENT = 64
_FEW_KERNELS = 24
_CALL_WIDTH = 1000
_CONCATENATE_WIDTH = 64


@dataclasses.dataclass(frozen=True)
class Buffer:
    """The shapes and dtypes of the arrays that share one vector."""

    shapes: tuple[Shape, ...]
    dtypes: tuple[Any, ...]
    dtype: Any

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each array starts, and then where the last one ends."""
        return (0, *itertools.accumulate(map(math.prod, self.shapes)))

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self.offsets[-1]

    @functools.cached_property
    def is_uniform(self) -> bool:
        """Whether all arrays have the dtype of the vector."""
        return set(self.dtypes) <= {self.dtype}

    @functools.cached_property
    def _is_small(self) -> bool:
        return bool(
            self.size * self.dtype.itemsize <= _HOST_BYTES + 4096 * len(self.shapes)
        )

    @functools.cached_property
    def _is_varied(self) -> bool:
        return len(set(zip(self.shapes, self.dtypes, strict=True))) > _FEW_KERNELS

    @functools.cached_property
    def _has_integers(self) -> bool:
        return any(dtype.kind in "iu" for dtype in self.dtypes)

    @functools.cached_property
    def _spans(self) -> list[tuple[slice, Shape | None]]:
        spans = itertools.starmap(slice, itertools.pairwise(self.offsets))
        return [
            (span, None if len(shape) == 1 else shape)
            for span, shape in zip(spans, self.shapes, strict=True)
        ]

    @functools.cached_property
    def _chunks(self) -> list["Buffer"]:
        pairs = zip(
            _chunked(self.shapes, _CALL_WIDTH),
            _chunked(self.dtypes, _CALL_WIDTH),
            strict=True,
        )
        return [
            Buffer(tuple(shapes), tuple(dtypes), self.dtype) for shapes, dtypes in pairs
        ]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.shapes, self.dtypes, self.dtype))

    def __hash__(self) -> int:
        return self._hash

    def join(self, arrays: Sequence[Any], *, placed: bool, uniform: bool) -> jax.Array:
        """Give the vector of `arrays`.

        `placed` says that one is traced or committed to devices, and `uniform` that all
        are JAX arrays of the vector's dtype.
        """
        if not arrays:
            return jnp.zeros(0, self.dtype)
        if not placed and self._is_small and jax.default_backend() == "cpu":
            return _to_device(self._join_on_host(arrays, uniform))
        if not uniform:
            arrays = [
                array if is_jax_array(array) else _numpy(array, self.dtype)
                for array in arrays
            ]
        if any(map(is_traced, arrays)):
            return concatenate(arrays, self.dtype)
        if placed:
            arrays = _on_common_devices(arrays)
        parts = [
            _concatenate_eagerly(chunk, self.dtype)
            for chunk in _chunked(arrays, _CALL_WIDTH)
        ]
        return parts[0] if len(parts) == 1 else _concatenate_eagerly(parts, self.dtype)

    def _join_on_host(self, arrays: Sequence[Any], uniform: bool) -> np.ndarray:
        if uniform and self.dtype.kind in "iufc":
            try:
                # A join keeps all its buffers open, which is slow once they leave the cache.
                parts = map(b"".join, _chunked(arrays, _CALL_WIDTH))
                return np.frombuffer(b"".join(parts), self.dtype)
            except TypeError:  # One is deleted or on another backend, as NumPy will say.
                pass
        return np.concatenate([_numpy(array, self.dtype) for array in arrays], axis=None)

    def split(self, vector: Any) -> list[jax.Array]:
        """Cut up the last axis of `vector`, and give each array its shape and dtype."""
        if not self.shapes:
            return []
        if is_traced(vector):
            sizes = list(map(math.prod, self.shapes))
            return self._finish(
                jax.lax.split(replicated(vector), sizes, axis=vector.ndim - 1)
            )
        if self._has_integers and vector.dtype != jax.dtypes.canonicalize_dtype(
            vector.dtype
        ):
            return self._split_wide(np.asarray(vector))
        if self._is_varied and self._is_small and vector.ndim == 1:
            if jax.default_backend() == "cpu" and not getattr(vector, "committed", False):
                return self._split_on_host(vector)
        if not is_jax_array(vector):
            vector = _private_copy(vector)
        if len(self._chunks) == 1:
            return _split_eagerly(self, vector, None, self.hidden_offsets())
        vector, starts = jnp.asarray(vector), self.offsets[:-1:_CALL_WIDTH]
        return [
            array
            for chunk, start in zip(self._chunks, starts, strict=True)
            for array in _split_eagerly(chunk, vector, start, chunk.hidden_offsets())
        ]

    def _split_wide(self, vector: np.ndarray) -> list[jax.Array]:
        """Round the integers first: JAX would narrow a 64-bit vector, and lose digits."""
        pieces = []
        for (span, _), shape, dtype in zip(
            self._spans, self.shapes, self.dtypes, strict=True
        ):
            piece = vector[..., span].reshape(vector.shape[:-1] + shape).copy()
            if dtype.kind in "iu":
                limits = np.iinfo(dtype)
                piece = (
                    np.nan_to_num(np.rint(piece.real))
                    .clip(limits.min, limits.max)
                    .astype(dtype)
                )
            pieces.append(piece)
        return self._adopted(pieces)

    def _split_on_host(self, vector: Any) -> list[jax.Array]:
        private = np.array(vector)
        views = [
            private[span] if shape is None else private[span].reshape(shape)
            for span, shape in self._spans
        ]
        return self._adopted(views)

    def _adopted(self, views: list[np.ndarray]) -> list[jax.Array]:
        pairs = zip(self._chunks, _chunked(views, _CALL_WIDTH), strict=True)
        return [array for chunk, part in pairs for array in _adopt(chunk, *part)]

    @functools.cached_property
    def _cuts(self) -> Cuts | None:
        return Cuts(self.offsets) if len(self.shapes) > _FEW_KERNELS else None

    def hidden_offsets(self) -> list[Any] | None:
        """Give what `split_at` needs as an argument of the compiled function."""
        return self._cuts.arguments() if self._cuts else None

    def split_at(self, vector: jax.Array, offsets: list[Any] | None) -> list[jax.Array]:
        """Like `split` in a trace. It is quicker to compile, and slow to transpose."""
        if self._cuts is None:
            return self.split(vector)
        return self._finish(self._cuts.apply(replicated(vector), offsets))

    def _finish(self, pieces: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            _cast(jax.lax.reshape(piece, piece.shape[:-1] + shape), dtype)
            for piece, shape, dtype in zip(pieces, self.shapes, self.dtypes, strict=True)
        ]


def concatenate(arrays: Sequence[Any], dtype: Any) -> jax.Array:
    """Join `arrays` inside a trace, a few at a time, which keeps compile time linear."""
    parts = [
        jax.lax.convert_element_type(replicated(array), dtype).reshape(-1)
        for array in arrays
    ]
    while len(parts) > 1:
        parts = [
            jax.lax.concatenate(chunk, 0) for chunk in _chunked(parts, _CONCATENATE_WIDTH)
        ]
    return parts[0]


def _chunked(items: Any, width: int) -> Iterator[Any]:
    return (items[start : start + width] for start in range(0, len(items), width))


def _on_common_devices(arrays: Sequence[Any]) -> Sequence[Any]:
    """Move arrays to the devices of the most widely spread one: a call has one set."""
    own = [a.sharding if is_jax_array(a) and a.committed else None for a in arrays]
    widest = max(
        dict.fromkeys(filter(None, own)), key=lambda each: each.num_devices, default=None
    )
    if widest is None:
        return arrays
    target = (
        widest.update(spec=jax.P()) if isinstance(widest, jax.NamedSharding) else widest
    )
    return [
        array
        if each is None or each.device_set == widest.device_set
        else jax.device_put(array, target)
        for array, each in zip(arrays, own, strict=True)
    ]


def _private_copy(array: np.ndarray) -> np.ndarray:
    """Copy, since JAX may adopt the memory of a NumPy array and SciPy reuses its vectors."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.nbytes <= _HOST_BYTES:
        return np.array(array, dtype)
    # JAX copies once more unless the memory is aligned.
    memory = np.empty(array.size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start - _ALIGNMENT].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _numpy(array: Any, dtype: Any) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype == jax.dtypes.float0:  # The gradient of an integer.
        return np.zeros(array.shape, dtype)
    return array.astype(dtype, copy=False)


def _cast(array: jax.Array, dtype: Any) -> jax.Array:
    if array.dtype == dtype:
        return array
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        array = array.real
    if not jnp.issubdtype(dtype, jnp.inexact) and jnp.issubdtype(array.dtype, jnp.floating):
        array = jnp.rint(array)
    return array.astype(dtype)


_to_device = jax.jit(lambda array: array)
_concatenate_eagerly = jax.jit(concatenate, static_argnums=1)


@functools.partial(jax.jit, static_argnums=0)
def _split_eagerly(
    buffer: Buffer, vector: jax.Array, start: Any, offsets: Any
) -> list[jax.Array]:
    part = vector if start is None else slice_at(replicated(vector), start, buffer.size)
    return buffer.split_at(part, offsets)


@functools.partial(jax.jit, static_argnums=0)
def _adopt(buffer: Buffer, *views: jax.Array) -> list[jax.Array]:
    return list(map(_cast, views, buffer.dtypes))
