"""The names of `liblaf.jarp.warp`. This needs the extra `leafwise[warp]`."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import jax

from leafwise.warp import jax_callable, jax_kernel, struct, to_warp, types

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


class FfiCallableProtocol(Protocol):
    """The type of what `jax_callable` gives, for annotations."""

    def __call__(
        self, *args: Any, output_dims: Any = None, vmap_method: str | None = None
    ) -> Sequence[jax.Array]:
        """Give the outputs for the inputs `args`."""
        ...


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
        ...
