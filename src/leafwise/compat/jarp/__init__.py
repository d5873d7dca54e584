"""Runs a program that was written for `liblaf.jarp` 0.2.1, with only its import changed.

```python
import jax.numpy as jnp
from leafwise.compat import jarp

@jarp.fallback_jit
def positive(x):
    return x[x > 0]  # No trace can hold this shape, so the function runs in Python.

assert positive(jnp.array([-1.0, 2.0])).tolist() == [2.0]
```

`warp`, `to_warp`, `jax_kernel`, `jax_callable` and `struct` are here too. They import Warp
when they are first read.
"""

import importlib
from typing import TYPE_CHECKING, Any

from leafwise import Partial, PyTreeProxy, array, auto, filter_jit, partial, static
from leafwise import __version__ as __version__
from leafwise._core.support import publish
from leafwise.compat.jarp import lax, tree
from leafwise.compat.jarp._fallback import fallback_jit
from leafwise.compat.jarp.lax import cond, first_true_index, fori_loop, switch, while_loop
from leafwise.compat.jarp.tree import Enum, Structure, is_data, ravel, register_fieldz
from leafwise.compat.jarp.tree.attrs import define, field, frozen, frozen_static
from leafwise.compat.jarp.tree.codegen import register_generic

__all__ = [
    "Enum",
    "Partial",
    "PyTreeProxy",
    "Structure",
    "array",
    "auto",
    "cond",
    "define",
    "fallback_jit",
    "field",
    "filter_jit",
    "first_true_index",
    "fori_loop",
    "frozen",
    "frozen_static",
    "is_data",
    "lax",
    "partial",
    "ravel",
    "register_fieldz",
    "register_generic",
    "static",
    "switch",
    "tree",
    "while_loop",
]

if TYPE_CHECKING:
    from leafwise.compat.jarp import warp as warp
    from leafwise.compat.jarp.warp import to_warp as to_warp
    from leafwise.warp import jax_callable as jax_callable
    from leafwise.warp import jax_kernel as jax_kernel
    from leafwise.warp import struct as struct
else:

    def __getattr__(name: str) -> Any:
        if name not in ("warp", "jax_callable", "jax_kernel", "struct", "to_warp"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        warp = importlib.import_module(f"{__name__}.warp")
        return warp if name == "warp" else getattr(warp, name)


publish(__name__)
