"""Cut a vector at offsets that XLA can't see, so that slices of one shape share a kernel.

Each hidden number costs time in every call. So neighbouring small pieces are cut from a
common window of the vector, and the windows share the offsets within them.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Older versions remove the barrier before they choose kernels.
_BARRIER_HOLDS = jax.__version_info__ >= (0, 12)
_FEWEST_PER_WINDOW = 4
_WIDEST_WINDOW = 1024


@dataclasses.dataclass(frozen=True)
class Cuts:
    """Where the pieces of a vector start, and then where the last one ends."""

    offsets: tuple[int, ...]

    @functools.cached_property
    def _width(self) -> int:
        # Near the root of the size, windows and offsets are fewest in sum.
        size = self.offsets[-1]
        return min(1 << math.isqrt(size).bit_length(), size, _WIDEST_WINDOW)

    @functools.cached_property
    def _places(self) -> list[tuple[int | None, int, int]]:
        """Per piece: the start of its window if it has one, its offset there, its size."""
        # Windows overlap by half, so that each small piece lies wholly in one.
        step, last = max(self._width // 2, 1), self.offsets[-1] - self._width
        spans = list(itertools.pairwise(self.offsets))
        windows = [
            min(start - start % step, last) if end - start <= step else None
            for start, end in spans
        ]
        counts = collections.Counter(windows)
        return [
            (None, start, end - start)
            if window is None or counts[window] < _FEWEST_PER_WINDOW
            else (window, start - window, end - start)
            for window, (start, end) in zip(windows, spans, strict=True)
        ]

    @functools.cached_property
    def _windows(self) -> list[int]:
        return sorted({window for window, _, _ in self._places if window is not None})

    @functools.cached_property
    def _numbers(self) -> list[Any]:
        distinct = sorted({*self._windows, *(offset for _, offset, _ in self._places)})
        return list(np.array(distinct, np.int32 if self.offsets[-1] < 2**31 else np.int64))

    @functools.cached_property
    def _numbers_on_device(self) -> list[jax.Array]:
        with jax.ensure_compile_time_eval():
            return jax.device_put(self._numbers)

    def arguments(self) -> list[Any] | None:
        """Give what `apply` needs as an argument of the compiled function."""
        if _BARRIER_HOLDS:
            return None
        # Arrays made under a mesh would tie later calls to it.
        outside_mesh = jax.sharding.get_abstract_mesh().empty
        return self._numbers_on_device if outside_mesh else self._numbers

    def apply(self, vector: jax.Array, arguments: list[Any] | None) -> list[jax.Array]:
        """Cut up the last axis of `vector`, inside a trace."""
        numbers = arguments or jax.lax.optimization_barrier(self._numbers)
        hidden = dict(zip(map(int, self._numbers), numbers, strict=True))

        def cut_windows() -> list[jax.Array]:
            return [slice_at(vector, hidden[start], self._width) for start in self._windows]

        sources: dict[int | None, jax.Array] = {None: vector}
        if self._windows:
            windows = _unfused(cut_windows, numbers[0] >= 0)
            sources.update(zip(self._windows, windows, strict=True))
        return [
            slice_at(sources[window], hidden[offset], size)
            for window, offset, size in self._places
        ]


def _unfused(compute: Callable[[], list[jax.Array]], true: jax.Array) -> list[jax.Array]:
    """Keep XLA from fusing `compute` into each of its users. `true` is a hidden constant."""
    if _BARRIER_HOLDS:
        return list(jax.lax.optimization_barrier(compute()))
    return list(jax.lax.cond(true, compute, lambda: list(map(jnp.zeros_like, compute()))))


def slice_at(vector: jax.Array, start: Any, size: int) -> jax.Array:
    """Give `size` entries of the last axis, from a `start` that may be traced."""
    return jax.lax.dynamic_slice_in_dim(
        vector, start, size, -1, allow_negative_indices=False
    )
