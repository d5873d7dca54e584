"""Refuse a solver's finite differences that are too fine for the leaves' precision.

A solver without a gradient evaluates a point, and then probes it: it moves one entry at a
time by a fixed step. So the vectors alone show it. In a float32 vector, rounding may erase
every step, and the probes are then copies of the point, one per entry.
"""

import array
import gc
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import dtype_name, is_jax_array, is_traced, why_unreadable
from leafwise._vectors._buffers import Buffer, on_cpu

_DEFAULT_STEPS = np.array([1e-8, math.sqrt(np.finfo(float).eps)])
"""Those of SciPy and MINPACK, absolute or relative. They are meant for doubles."""

_JUMP = 1e-3
"""A move beyond this relative size is no probe: SciPy's step for float32 is a third of it."""

_WATCHED_ENTRIES = 128

_BufferExport = type(gc.get_referents(memoryview(b""))[0])
"""What holds on to an object for as long as its memory is shared with NumPy."""


def _is_jump(old: float, new: float) -> bool:
    return abs(new - old) > _JUMP * (1 + abs(old))


class DifferenceWatch:
    """Follows the vectors that one structure unravels."""

    has_gradient = False
    """Whether a gradient may have been taken since the last vector."""

    own: Any = None
    """A weak reference to the vector that `ravel` gave."""

    _given: Any = None
    """A weak reference to the last vector that was looked at."""
    _first: Any = None
    _last: Any = None
    _point: Any = None
    """The vector after the last jump, while those since have probed it entry by entry."""
    _entry, _step = -1, 0.0
    _copies = 0
    """How many arrays in a row were new, and held the same numbers."""
    _has_stalled = False
    """Whether the point before was a JAX array's, and had exactly one copy per entry."""
    _reads_left = 2048
    """How many more JAX vectors to look at."""

    def see(self, vector: Any, buffer: Buffer, name: Callable[[int], str]) -> None:
        """Look at a vector that `buffer` is about to split. `name` spells a leaf's path."""
        has_gradient, self.has_gradient = self.has_gradient, is_traced(vector)
        own, previous = self.own and self.own(), self._given and self._given()
        if type(vector) is not np.ndarray:
            # A function may convert SciPy's vector first. Reading it back is cheap only on a
            # CPU, and even there a loop in JAX should not pay for it for ever.
            is_new = vector is not own and vector is not previous and not self.has_gradient
            if not (is_new and self._reads_left and not vector.committed and on_cpu()):
                return
            self._reads_left -= 1
        # Most calls end at the first entry. NumPy would add a third to a small `unravel`.
        view = memoryview(vector)[:_WATCHED_ENTRIES]
        x = array.array(view.format[-1], view.tobytes())
        last, self._last, self._given = self._last, x, weakref.ref(vector)
        if x == last and vector is previous:
            return
        copies = 0 if has_gradient else self._copies
        self._copies = _count_copies(vector, previous, copies if x == last else 0)
        if x == last:
            entry = 0 if self._are_erased_probes(vector) else None
        elif not last or any(map(_is_jump, last, x)):
            is_stall = type(vector) is np.ndarray and copies == len(x) + 1
            self._has_stalled = is_stall and bool(self._originals(last, vector))
            self._first = self._first or x
            self._point, self._entry, self._step = x, -1, 0.0
            return
        else:
            entry = self._lost_probe(vector, buffer, has_gradient)
        if entry is not None:
            self._first, self._last, self._copies = None, None, 0  # For the next solve.
            raise ValueError(
                "A solver is taking finite differences through unravel, but JAX computes with "
                f"{name(buffer.array_at(entry))} in {dtype_name(_dtype_at(buffer, entry))}, "
                "which loses such small steps. Give it the derivative, as in minimize(loss, "
                "np.asarray(vector, float), jac=jax.grad(loss)); or use leafwise.optimize; or "
                "enable x64 and make the leaves float64. For basinhopping, put jac in "
                "minimizer_kwargs. For dual_annealing, pass no_local_search=True, and for "
                "differential_evolution, polish=False."
            )

    def _lost_probe(self, vector: Any, buffer: Buffer, has_gradient: bool) -> int | None:
        """Give the entry that a small move probes, if its leaf loses that step."""
        x = np.asarray(self._last)
        moved: Any = np.flatnonzero(x != self._point) if self._point else []
        if len(moved) != 1 or moved[0] <= self._entry:
            if len(moved):
                self._point = None  # The solver is closing in, with steps that shrink.
            return None
        entry, dtype = moved[0], _dtype_at(buffer, moved[0])
        start = self._point[entry]
        step, earlier = abs(float(x[entry]) - start), self._step
        self._entry, self._step = entry, step
        if dtype.char in "dD" or not jnp.issubdtype(dtype, jnp.inexact):
            return None
        # The caller's own step shows by coming twice. At zero, the loss rounds it away.
        is_lost = step <= 2 * float(jnp.finfo(dtype).eps) * (abs(start) or 1)
        is_own = is_lost and math.isclose(step, earlier, rel_tol=1e-3)
        # With a gradient, TNC and Newton-CG take a default step to estimate the curvature.
        defaults = start + np.outer(_DEFAULT_STEPS, [1, -1, start, -start])
        if not is_own and (has_gradient or x[entry] not in defaults.astype(x.dtype)):
            return None
        # Rounding alone moves an entry by a few units in its last place. So such a step
        # counts only at a solver's start.
        is_first = type(vector) is np.ndarray and self._point == self._first
        is_clear = step >= 1024 * np.spacing(abs(x[entry]))
        is_probe = is_clear or is_first or self._is_start(self._point, vector)
        return entry if is_probe else None

    def _are_erased_probes(self, vector: Any) -> bool:
        if self._last != self._point or self._copies != len(self._last) + 1:
            return False
        x = np.array(vector)  # All of it: a solver may be moving the entries beyond.
        return (x + 1e-8 == x)[:_WATCHED_ENTRIES].all() and self._is_start(x, vector)

    def _is_start(self, point: Any, vector: Any) -> bool:
        """Tell a solver's start from a vector that the caller's own loop copies.

        `minimize` keeps its start as a NumPy view of the JAX array that it was given.
        `basinhopping` does not, but it goes on to a point of its own, and stalls there too.
        """
        if not (originals := self._originals(point, vector)):
            return self._has_stalled
        if not on_cpu():
            return True  # There are no views to find.
        # This searches the heap, so it comes last. The traceback of an earlier refusal may
        # have left a view as garbage.
        if _has_view(originals):
            gc.collect()
        return _has_view(originals)

    def _originals(self, point: Any, vector: Any) -> list[jax.Array]:
        """Give the JAX arrays besides `vector` that begin with the numbers of `point`."""
        # Later on, any other array with these numbers may be a leaf that `unravel` made.
        arrays = (
            jax.live_arrays() if self._point == self._first else [self.own and self.own()]
        )
        return [
            each
            for each in arrays
            if each is not None and each is not vector and not why_unreadable(each)
            if (each.shape, each.dtype) == (vector.shape, vector.dtype)
            if np.array_equal(np.array(each)[: len(point)], point)
        ]


def _has_view(arrays: list[jax.Array]) -> bool:
    return _BufferExport in map(type, gc.get_referrers(*arrays))


def _dtype_at(buffer: Buffer, entry: int) -> Any:
    return jax.dtypes.canonicalize_dtype(buffer.dtypes[buffer.array_at(entry)])


def _count_copies(vector: Any, previous: Any, count: int) -> int:
    """Add `vector` to a `count` of equal copies. `previous` is `None` once it is freed."""
    if getattr(vector, "base", None) is not None:
        return 0  # A view is no copy.
    # A JAX array that is still alive was the caller's own vector, and no copy either.
    return 1 if is_jax_array(previous) else count + 1
