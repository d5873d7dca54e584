"""Join many arrays into one, and cut it up again.

One compiled function does each, inside a trace and outside. Only on the CPU, NumPy moves
small arrays where that spares a compilation.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import check_narrowing, is_jax_array, is_traced, replicated
from leafwise._vectors._cuts import FEW_KERNELS, chunked, concatenate, cut, slice_at
from leafwise._vectors._modes import unguarded
from leafwise._vectors._slots import Shape

_HOST_BYTES = 1 << 22
_ALIGNMENT = 64
_CALL_WIDTH = 1000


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

    def array_at(self, entry: int) -> int:
        """Give the position of the array that holds this entry of the vector."""
        return bisect.bisect_right(self.offsets, entry) - 1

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
        return len(set(zip(self.shapes, self.dtypes, strict=True))) > FEW_KERNELS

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
            chunked(self.shapes, _CALL_WIDTH),
            chunked(self.dtypes, _CALL_WIDTH),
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

    @unguarded
    def join(self, arrays: Sequence[Any], *, placed: bool, uniform: bool) -> jax.Array:
        """Give the vector of `arrays`.

        `placed` says that one is traced or committed to devices, and `uniform` that all
        are JAX arrays of the vector's dtype.
        """
        if not arrays:
            return jnp.zeros(0, self.dtype)
        if not placed and self._is_small and _on_cpu():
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
            for chunk in chunked(arrays, _CALL_WIDTH)
        ]
        return parts[0] if len(parts) == 1 else _concatenate_eagerly(parts, self.dtype)

    def _join_on_host(self, arrays: Sequence[Any], uniform: bool) -> np.ndarray:
        if uniform and self.dtype.kind in "iufc":
            try:
                # A join keeps all its buffers open, which is slow once they leave the cache.
                parts = map(b"".join, chunked(arrays, _CALL_WIDTH))
                return np.frombuffer(b"".join(parts), self.dtype)
            except TypeError:  # One is deleted or on another backend, as NumPy will say.
                pass
        return np.concatenate([_numpy(array, self.dtype) for array in arrays], axis=None)

    @unguarded
    def split(
        self, vector: Any, name: Callable[[int], str] = "Array {}".format
    ) -> list[jax.Array]:
        """Cut up the last axis of `vector`, and give each array its shape and dtype.

        `name` spells the path of the nth array, for errors.
        """
        if not self.shapes:
            return []
        if is_traced(vector):
            few = len(self.shapes) <= FEW_KERNELS
            return _split(self, vector) if few else _compiled_split(self, vector)
        if self._has_integers and is_narrowed(vector.dtype):
            return self._split_wide(np.asarray(vector), name)
        if self._is_varied and self._is_small and vector.ndim == 1:
            if _on_cpu() and not getattr(vector, "committed", False):
                return self._split_on_host(vector)
        if not is_jax_array(vector):
            vector = _private_copy(vector)
        if len(self._chunks) == 1:
            return _compiled_split(self, vector)
        vector, starts = jnp.asarray(vector), self.offsets[:-1:_CALL_WIDTH]
        return [
            array
            for chunk, start in zip(self._chunks, starts, strict=True)
            for array in _compiled_split(chunk, vector, start)
        ]

    def _split_wide(
        self, vector: np.ndarray, name: Callable[[int], str]
    ) -> list[jax.Array]:
        """Round the integers first: JAX would narrow a 64-bit vector, and lose digits."""
        pieces = []
        for n, (span, _) in enumerate(self._spans):
            piece = vector[..., span].reshape(vector.shape[:-1] + self.shapes[n]).copy()
            if (dtype := self.dtypes[n]).kind in "iu":
                if piece.dtype != dtype:
                    limits = np.iinfo(dtype)
                    piece = np.nan_to_num(np.rint(piece.real)).clip(limits.min, limits.max)
                    with np.errstate(invalid="ignore"):
                        piece = piece.astype(dtype)
                check_narrowing(piece, functools.partial(name, n))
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
        pairs = zip(self._chunks, chunked(views, _CALL_WIDTH), strict=True)
        return [array for chunk, part in pairs for array in _adopt(chunk, *part)]


@functools.cache
def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_narrowed(dtype: Any) -> bool:
    """Tell whether `dtype` needs x64, and that is off."""
    return bool(dtype.itemsize >= 8 and jax.dtypes.canonicalize_dtype(dtype) != dtype)


def _split(buffer: Buffer, vector: jax.Array, start: Any = None) -> list[jax.Array]:
    vector = replicated(vector)
    if start is not None:
        vector = slice_at(vector, start, buffer.size)
    return list(map(_cast, cut(vector, buffer.shapes), buffer.dtypes))


def _on_common_devices(arrays: Sequence[Any]) -> Sequence[Any]:
    """Move arrays to the devices of the most widely spread one: a call has one mesh."""
    own = [a.sharding if is_jax_array(a) and a.committed else None for a in arrays]
    widest = max(
        dict.fromkeys(filter(None, own)), key=lambda each: each.num_devices, default=None
    )
    if widest is None:
        return arrays
    target = (
        widest.update(spec=jax.P()) if isinstance(widest, jax.NamedSharding) else widest
    )
    # Meshes with the same devices in another order don't mix either.
    mesh = getattr(widest, "mesh", widest)
    return [
        array
        if each is None or getattr(each, "mesh", each) == mesh
        else jax.device_put(array, target)
        for array, each in zip(arrays, own, strict=True)
    ]


def _private_copy(array: np.ndarray) -> np.ndarray:
    """Copy, since JAX may adopt the memory of a NumPy array and SciPy reuses its vectors."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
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
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if array.dtype == dtype:
        return array
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        array = array.real
    if not jnp.issubdtype(dtype, jnp.inexact) and jnp.issubdtype(array.dtype, jnp.floating):
        array = jnp.rint(array)
    return array.astype(dtype)


_to_device = jax.jit(lambda array: array)
_concatenate_eagerly = jax.jit(concatenate, static_argnums=1)
_compiled_split = jax.jit(_split, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _adopt(buffer: Buffer, *views: jax.Array) -> list[jax.Array]:
    return list(map(_cast, views, buffer.dtypes))
