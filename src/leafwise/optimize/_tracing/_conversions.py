"""Make JAX forget how it converted a NumPy array.

JAX remembers each conversion by the array's identity, whatever the x64 mode, for as long
as a cached trace holds the result. After a fit in double precision, a `jit` or `scan` that
closes over `y` would thus make `jnp.ones(3) - y` fail. No public function clears that
table but `jax.clear_caches`. It holds the result by a weak reference, so we report the
result as dead. If JAX drops the table, this does nothing.
"""

import weakref
from typing import Any

import numpy as np


def forget_conversion(constant: Any) -> weakref.ref[Any] | None:
    """Make JAX convert the source of a trace's `constant` anew when it next meets it.

    If the conversion may have narrowed the source, this gives a weak reference to it.
    """
    if isinstance(constant, np.ndarray) and type(constant) is not np.ndarray:
        for reference in weakref.getweakrefs(constant):
            if reference.__callback__ is not None:
                reference.__callback__(reference)
        if constant.dtype.name in ("float32", "complex64", "int32", "uint32"):
            return weakref.ref(constant)
    return None
