"""Notice a solver that takes finite differences too fine for the leaves' precision."""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import dtype_name, is_traced
from leafwise._core.support import warn
from leafwise._vectors._buffers import Buffer

# The steps that SciPy and MINPACK take in double precision, absolute or relative.
_USUAL_STEPS = (1e-8, math.sqrt(np.finfo(float).eps))
_LARGEST_STEP = 1e-6
_WATCHED_ENTRIES = 32
_WATCHED_CALLS = 8
# The others take no differences, or fit their step to the dtype of the loss.
_FIXED_STEP_METHODS = ("cg", "bfgs", "l-bfgs-b", "tnc", "slsqp")


class DifferenceWatch:
    """Looks at the vectors that one structure unravels, and warns once."""

    __slots__ = ("_base", "_calls", "_probed", "_told")

    def __init__(self) -> None:
        self._base: list[float] = []
        self._probed: int | None = None
        self._calls = 0
        self._told = False

    def see(self, vector: Any, buffer: Buffer, name: Callable[[int], str]) -> None:
        """Look at a vector that `buffer` is about to split. `name` spells a leaf's path."""
        if self._told:
            return
        entry = None
        if type(vector) is np.ndarray and vector.dtype.char == "d" and vector.ndim == 1:
            entry = self._lost_entry(vector[:_WATCHED_ENTRIES].tolist(), buffer)
        elif self._calls < _WATCHED_CALLS or is_traced(vector):
            # JAX has rounded the vector already, or hides its values.
            self._calls += 1
            entry = _entry_lost_by_minimize(vector.size, buffer)
        if entry is not None:
            self._told = True
            n = buffer.array_at(entry)
            warn(
                "A solver takes finite differences through unravel, but its steps are lost "
                f"in the rounding of {name(n)} to "
                f"{dtype_name(buffer.dtypes[n])}, so it will stop at or near its start. Give it "
                "the exact derivative, as with jac=jax.grad(loss); or use "
                "leafwise.optimize; or enable x64 and make the leaves float64."
            )

    def _lost_entry(self, x: list[float], buffer: Buffer) -> int | None:
        """Give the entry in which `x` probes the last point, if that step is lost."""
        base = self._base or x
        # Most calls repeat the point or move all of it, which is quick to see.
        plain = x == base or (len(x) > 1 and x[0] != base[0] and x[1] != base[1])
        moved = [] if plain else [n for n in range(len(x)) if x[n] != base[n]]
        if len(moved) == 1:
            [entry] = moved
            start = base[entry]
            step, scale = abs(x[entry] - start), max(abs(start), 1.0)
            if step <= _LARGEST_STEP * scale:
                if not _is_lost(step, start, buffer.dtypes[buffer.array_at(entry)]):
                    return None
                # A line search takes tiny steps too, but not these, nor along two axes.
                usual = any(
                    math.isclose(step, each * factor, rel_tol=1e-3)
                    for each in _USUAL_STEPS
                    for factor in (1, abs(start))
                )
                second, self._probed = self._probed not in (None, entry), entry
                return entry if usual or second else None
        self._base, self._probed = x, None
        return None


def _entry_lost_by_minimize(size: int, buffer: Buffer) -> int | None:
    """Give an entry whose step is lost, if SciPy's `minimize` is calling without a `jac`."""
    minimize = getattr(sys.modules.get("scipy.optimize"), "minimize", None)
    code = getattr(minimize, "__code__", None)
    frame: FrameType | None = sys._getframe() if code else None
    while frame and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        return None
    given = frame.f_locals
    start, method = np.asarray(given["x0"]), str(given["method"]).lower()
    if given["jac"] is not None or method not in _FIXED_STEP_METHODS:
        return None
    if start.shape != (size,) or start.dtype != np.float64:
        return None
    step = np.broadcast_to((given["options"] or {}).get("eps", _USUAL_STEPS[1]), size)
    for entry in range(min(size, _WATCHED_ENTRIES)):
        if _is_lost(step[entry], start[entry], buffer.dtypes[buffer.array_at(entry)]):
            return entry
    return None


def _is_lost(step: float, start: float, dtype: Any) -> bool:
    """Tell whether rounding hides `step`. At zero, it is the function's value that does."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return False
    eps = float(jnp.finfo(jax.dtypes.canonicalize_dtype(dtype)).eps)
    return bool(abs(step) <= 2 * eps * (abs(start) or 1.0))
