"""Refuse a solver's finite differences that are too fine for the leaves' precision.

A solver without a gradient evaluates a point, and then moves one entry at a time by a
fixed step. So the vectors alone show it.
"""

import array
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import dtype_name, is_traced
from leafwise._vectors._buffers import Buffer, on_cpu

_DEFAULT_STEPS = np.array([1e-8, math.sqrt(np.finfo(float).eps)])
"""Those of SciPy and MINPACK, absolute or relative. They are meant for doubles."""

_JUMP = 1e-3
"""A move beyond this relative size is no probe: SciPy's step for float32 is a third of it."""

_WATCHED_ENTRIES = 1024


def _is_jump(old: Any, new: Any) -> Any:
    return abs(new - old) > _JUMP * (1 + abs(old))


class DifferenceWatch:
    """Follows the vectors that one structure unravels."""

    def __init__(self) -> None:
        self._first: Any = None
        self._last: Any = None
        self._point: Any = None
        """The vector after the last jump, while those since have probed it entry by entry."""
        self._entry, self._step = -1, 0.0
        self._reads_left = 1 + _WATCHED_ENTRIES
        """How many more JAX vectors to look at: enough for a point, and a probe per entry."""
        self.has_gradient = False
        """Whether a gradient may have been taken since the last vector."""

    def see(self, vector: Any, buffer: Buffer, name: Callable[[int], str]) -> None:
        """Look at a vector that `buffer` is about to split. `name` spells a leaf's path."""
        has_gradient, self.has_gradient = self.has_gradient, is_traced(vector)
        is_numpy = type(vector) is np.ndarray
        if not is_numpy:
            # A function may convert SciPy's vector first. Reading it back is cheap only on a
            # CPU, and even there a loop in JAX should not pay for it for ever.
            if (
                not self._reads_left
                or self.has_gradient
                or vector.committed
                or not on_cpu()
            ):
                return
            self._reads_left -= 1
        # Most calls end at the first entry. NumPy would add a third to a small `unravel`.
        view = memoryview(vector)[:_WATCHED_ENTRIES]
        seen = array.array(view.format[-1], view.tobytes())
        last, self._last = self._last, seen
        is_jump = not last or _is_jump(last[0], seen[0])
        if not is_jump:
            if last.tobytes() == seen.tobytes():
                return
            x = np.asarray(seen)
            with np.errstate(all="ignore"):
                is_jump = _is_jump(np.asarray(last), x).any()
        if is_jump:
            self._first = self._first or seen
            self._point, self._entry, self._step = seen, -1, 0.0
            return
        moved: Any = [] if self._point is None else np.flatnonzero(x != self._point)
        if len(moved) == 1 and moved[0] > self._entry:
            n = buffer.array_at(moved[0])
            dtype = jax.dtypes.canonicalize_dtype(buffer.dtypes[n])
            if self._is_lost_probe(x, moved[0], dtype, has_gradient, is_numpy):
                self._last = None  # The next solve starts afresh.
                raise ValueError(
                    "A solver is taking finite differences through unravel, but JAX computes "
                    f"with {name(n)} in {dtype_name(dtype)}, which loses such small steps. "
                    "Give it the exact derivative, as in jac=jax.grad(loss); or use "
                    "leafwise.optimize; or enable x64 and make the leaves float64. For "
                    "differential_evolution, pass polish=False."
                )
        elif len(moved):
            self._point = None  # The solver is closing in, with steps that shrink.

    def _is_lost_probe(
        self, x: np.ndarray, entry: int, dtype: Any, has_gradient: bool, is_numpy: bool
    ) -> bool:
        start = float(self._point[entry])
        step, earlier = abs(float(x[entry]) - start), self._step
        self._entry, self._step = entry, step
        if dtype.char in "dD" or not jnp.issubdtype(dtype, jnp.inexact):
            return False
        # Rounding alone moves an entry by a few units in its last place. So such a step
        # counts only in a NumPy vector, at the first point.
        if step < 1024 * np.spacing(abs(x[entry])):
            if not is_numpy or self._point != self._first:
                return False
        # The caller's own step shows by coming twice. At zero, the loss rounds it away.
        is_lost = step <= 2 * float(jnp.finfo(dtype).eps) * (abs(start) or 1)
        if is_lost and math.isclose(step, earlier, rel_tol=1e-3):
            return True
        # With a gradient, TNC and Newton-CG take a default step to estimate the curvature.
        defaults = start + np.outer(_DEFAULT_STEPS, [1, -1, start, -start])
        return not has_gradient and x[entry] in defaults.astype(x.dtype)
