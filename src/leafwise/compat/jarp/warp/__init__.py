"""The names of `liblaf.jarp.warp`. This needs the extra `leafwise[warp]`."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import jax

from leafwise.warp import arrays_to_warp, jax_callable, jax_kernel, struct, types

__all__ = [
    "FfiCallableProtocol",
    "FfiKernelProtocol",
    "jax_callable",
    "jax_kernel",
    "struct",
    "to_warp",
    "types",
]

sys.modules[f"{__name__}.types"] = types  # For importing a name from `warp.types`.


def to_warp(
    array: Any, dtype: Any = None, *, requires_grad: bool | None = None, device: Any = None
) -> Any:
    """Like [`leafwise.warp.to_warp`][], but it also narrows integers whose values fit.

    So NumPy's `int64` indices may become `wp.int32` or `wp.vec4i`.
    """
    return arrays_to_warp(array, dtype, requires_grad, device, narrow=True)


class FfiCallableProtocol(Protocol):
    """The type of what `jax_callable` gives, for annotations."""

    def __call__(
        self, *args: Any, output_dims: Any = None, vmap_method: str | None = None
    ) -> Sequence[jax.Array]:
        """Give the outputs for the inputs `args`."""


class FfiKernelProtocol(Protocol):
    """The type of what `jax_kernel` gives, for annotations."""

    def __call__(
        self,
        *args: Any,
        output_dims: Any = None,
        launch_dims: Any = None,
        vmap_method: str | None = None,
    ) -> Sequence[jax.Array]:
        """Give the outputs for the inputs `args`."""
