"""Move trees between JAX and NVIDIA Warp, and call Warp from `jit`.

This needs the extra `leafwise[warp]`.
"""

from leafwise._core.support import needs_extra, publish

with needs_extra("warp", "leafwise.warp"):
    import warp  # noqa: F401

from leafwise.warp import types
from leafwise.warp._convert import arrays_to_warp as arrays_to_warp  # For `compat`.
from leafwise.warp._convert import to_jax, to_warp
from leafwise.warp._struct import struct
from leafwise.warp._wrappers import jax_callable, jax_kernel

__all__ = ["jax_callable", "jax_kernel", "struct", "to_jax", "to_warp", "types"]

publish(__name__)
