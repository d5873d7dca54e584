"""Move trees between JAX and NVIDIA Warp, and call Warp from `jit`.

This needs the extra `leafwise[warp]`.

**What Warp asks of your code.**

- Define a kernel in a file, since Warp reads its source.
- A kernel must not write to an input that `in_out_argnames` does not list. Its indices are not
  checked against the sizes of its arrays.
- Define a `jax_callable` function once, not in a loop, and pass its data as arguments. Warp keeps
  each kernel or function that JAX has traced until the process ends, with what it closes over. It
  also keeps a small record for each new set of shapes and, with CUDA, for each new plain value.
- Warp has one tape per process, so don't use Warp from Python while a backward pass is running.
  Wait with `jax.block_until_ready`.
- Warp has no complex arrays, and JAX has no structs. To use a struct under `jit`, fill it from
  arrays inside a `jax_callable` function.

A Warp array is an opaque handle to JAX, so `jit` does not see its contents change, and `to_jax`
refuses to run under `jit`. Under `shard_map`, a kernel runs on each shard.

**Gradients** are first derivatives in reverse mode, for float arrays. These raise:

- `jvp`, and second derivatives.
- A gradient through `in_out_argnames`, or through a kernel with `enable_backward=False`.
- A launch with a float array that has no gradient array. Allocate with `requires_grad=True`, or
  with `wp.empty_like` of an input.
- A float output that no launch or `wp.copy` writes.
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
