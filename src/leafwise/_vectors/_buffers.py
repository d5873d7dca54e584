"""Join many arrays into one, and cut it up again.

One compiled function does each, inside a trace and outside. On the CPU, NumPy joins
small arrays, which spares a compilation.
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

from leafwise._core.leaves import is_jax_array, is_traced, refuse_lossy, replicated
from leafwise._vectors._cuts import FEW_KERNELS, chunked, concatenate, cut, slice_at
from leafwise._vectors._modes import unguarded
from leafwise._vectors._slots import Shape

_HOST_BYTES = 1 << 22
_CALL_WIDTH = 1000
"""The most arrays in one compiled call. Compiling a wider one takes more than linear time."""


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

    @functools.cached_property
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
    def integers(self) -> list[int]:
        """The positions of the arrays of integers or bools."""
        return [n for n, dtype in enumerate(self.dtypes) if dtype.kind in "biu"]

    @unguarded
    def refuse_fractions(self, vector: Any, name: Callable[[int], str]) -> None:
        """Refuse a concrete vector with a number that its integer array would round."""
        if is_traced(vector):
            return
        # A vector that is placed on devices is tested there.
        is_placed = is_jax_array(vector) and vector.committed
        vector = replicated(vector) if is_placed else np.asarray(vector)
        for n in self.integers:
            piece = vector[..., self.offsets[n] : self.offsets[n + 1]]
            try:
                refuse_lossy(piece, str, self.dtypes[n])
            except ValueError:
                raise ValueError(
                    f"{name(n)} is {self.dtypes[n]}, and can't hold the vector's number for it. "
                    "To vary it, make it a float: write 2.0 for 2. To hold it, leave it out "
                    "with free= or trainable=False. Or round those entries yourself."
                ) from None

    @functools.cached_property
    def _is_small(self) -> bool:
        limit = _HOST_BYTES + 4096 * len(self.shapes)
        return bool(self.size * self.dtype.itemsize <= limit)

    @functools.cached_property
    def _needs_all_digits(self) -> bool:
        return any(dtype.kind in "iu" or dtype.char in "dD" for dtype in self.dtypes)

    @functools.cached_property
    def _chunks(self) -> list["Buffer"]:
        parts = chunked(self.shapes, _CALL_WIDTH), chunked(self.dtypes, _CALL_WIDTH)
        return [Buffer(tuple(s), tuple(d), self.dtype) for s, d in zip(*parts, strict=True)]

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
        if not placed and self._is_small and on_cpu():
            return _to_device(self.join_on_host(arrays, uniform))
        arrays = [x if is_jax_array(x) else _numpy(x, self.dtype) for x in arrays]
        if any(map(is_traced, arrays)):
            return concatenate(arrays, self.dtype)
        if placed:
            arrays = _on_common_devices(arrays)
        chunks = chunked(arrays, _CALL_WIDTH)
        parts = [_concatenate_eagerly(chunk, self.dtype) for chunk in chunks]
        return parts[0] if len(parts) == 1 else _concatenate_eagerly(parts, self.dtype)

    def join_on_host(self, arrays: Sequence[Any], uniform: bool = False) -> np.ndarray:
        """Give the vector of concrete `arrays` in NumPy, with all its digits."""
        if uniform and self.dtype.kind in "iufc":
            try:
                # A join keeps all its buffers open, which is slow once they leave the cache.
                parts = map(b"".join, chunked(arrays, _CALL_WIDTH))
                return np.frombuffer(b"".join(parts), self.dtype)
            except TypeError:  # One is deleted or on another backend, as NumPy will say.
                pass
        return np.concatenate([_numpy(array, self.dtype) for array in arrays], axis=None)

    @unguarded
    def split(self, vector: Any, name: Callable[[int], str] = str) -> list[Any]:
        """Cut up the last axis of `vector`, and give each array its shape and dtype.

        `name` spells the path of the nth array, for errors.
        """
        if not self.shapes:
            return []
        if is_traced(vector):
            few = len(self.shapes) <= FEW_KERNELS
            return _split(self, vector) if few else _compiled_split(self, vector)
        if self._needs_all_digits and is_narrowed(vector.dtype):
            return self._split_wide(np.asarray(vector), name)
        if not is_jax_array(vector):
            # Copy, since JAX may adopt the memory, and SciPy reuses its vectors.
            dtype = jax.dtypes.canonicalize_dtype(vector.dtype.newbyteorder("="))
            vector = np.array(vector, dtype)
        if len(self._chunks) == 1:
            return _compiled_split(self, vector)
        vector, starts = jnp.asarray(vector), self.offsets[:-1:_CALL_WIDTH]
        return [
            array
            for chunk, start in zip(self._chunks, starts, strict=True)
            for array in _compiled_split(chunk, vector, start)
        ]

    def _split_wide(self, vector: np.ndarray, name: Callable[[int], str]) -> list[Any]:
        """Cut a 64-bit vector in NumPy, since JAX would narrow it first, and lose digits."""
        pieces = []
        for n, piece in enumerate(np.split(vector, self.offsets[1:-1], axis=-1)):
            dtype = self.dtypes[n]
            piece = piece.reshape(vector.shape[:-1] + self.shapes[n])
            if dtype.kind in "iu":
                narrow = jax.dtypes.canonicalize_dtype(dtype)
                refuse_lossy(piece.real.round(), functools.partial(name, n), narrow)
            with np.errstate(over="ignore"):
                piece = _cast(piece, dtype).copy()
            pieces.append(piece[()] if is_double(dtype) else _to_device(piece))
        return pieces


@functools.cache
def on_cpu() -> bool:
    """Tell whether JAX computes in the host's memory."""
    return jax.default_backend() == "cpu"


def is_narrowed(dtype: Any) -> bool:
    """Tell whether `dtype` needs x64, and that is off."""
    return bool(dtype.itemsize >= 8 and jax.dtypes.canonicalize_dtype(dtype) != dtype)


def is_double(dtype: Any) -> bool:
    """Tell whether `dtype` is a double that only NumPy can hold, since x64 is off."""
    return dtype.char in "dD" and is_narrowed(dtype)


def _split(buffer: Buffer, vector: jax.Array, start: Any = None) -> list[jax.Array]:
    vector = replicated(vector)
    if start is not None:
        vector = slice_at(vector, start, buffer.size)
    dtypes = map(jax.dtypes.canonicalize_dtype, buffer.dtypes)
    return list(map(_cast, cut(vector, buffer.shapes), dtypes))


def _on_common_devices(arrays: Sequence[Any]) -> Sequence[Any]:
    """Move arrays to the devices of the most widely spread one: a call has one mesh."""
    own = [a.sharding if is_jax_array(a) and a.committed else None for a in arrays]
    shardings = dict.fromkeys(filter(None, own))
    widest = max(shardings, key=lambda each: each.num_devices, default=None)
    if widest is None:
        return arrays
    named = isinstance(widest, jax.NamedSharding)
    target = widest.update(spec=jax.P()) if named else widest
    # Meshes with the same devices in another order don't mix either.
    mesh = getattr(widest, "mesh", widest)
    return [
        array
        if each is None or getattr(each, "mesh", each) == mesh
        else jax.device_put(array, target)
        for array, each in zip(arrays, own, strict=True)
    ]


def _numpy(array: Any, dtype: Any) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype == jax.dtypes.float0:  # The gradient of an integer.
        return np.zeros(array.shape, dtype)
    return array.astype(dtype, copy=False)


def _cast(array: Any, dtype: Any) -> Any:
    if array.dtype == dtype:
        return array
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        array = array.real
    if not jnp.issubdtype(dtype, jnp.inexact) and jnp.issubdtype(array.dtype, jnp.floating):
        array = array.round()
    return array.astype(dtype)


_to_device = jax.jit(lambda array: array)
_concatenate_eagerly = jax.jit(concatenate, static_argnums=1)
_compiled_split = jax.jit(_split, static_argnums=0)
