"""Make JAX forget that it has converted a NumPy array.

JAX remembers each conversion by the array's identity, whatever the x64 mode, for as long as a
cached trace holds the result. A double that changes in place would thus keep its old values,
also in a new trace. No public function clears that table but `jax.clear_caches`, which drops
all compiled code. If JAX drops the table, these functions do nothing.
"""

import contextlib
import weakref
from typing import Any

import jax
import numpy as np


def forget_conversion(constant: Any) -> None:
    """Make JAX convert the source of a trace's `constant` anew when it next meets it."""
    if isinstance(constant, np.ndarray) and type(constant) is not np.ndarray:
        # The table holds the result by a weak reference, so we report the result as dead.
        for reference in weakref.getweakrefs(constant):
            if reference.__callback__ is not None:
                reference.__callback__(reference)


def forget_source(array: Any) -> None:
    """Make JAX convert `array` anew when it next meets it."""
    # The table refers to the source weakly too, so the slow step runs once after a trace.
    if weakref.getweakrefcount(array):
        with contextlib.suppress(TypeError):  # JAX takes no strings, say.
            traced: Any = jax.make_jaxpr(lambda: array)()
            # The result is a constant of the trace, or a literal if it is a scalar.
            (result,) = traced.consts or [traced.jaxpr.outvars[0].val]
            forget_conversion(result)
