"""Warp arrays as pytrees without leaves."""

import types

import jax.tree_util as jtu
import wrapt

from leafwise._core.statics import Identity


def register_warp_on_import() -> None:
    """Register `warp.array` now if Warp is loaded, and otherwise when it is."""
    wrapt.register_post_import_hook(_register, "warp")


def _register(warp: types.ModuleType) -> None:
    # An exception here would break `import warp`, and the name may be another module's.
    cls = getattr(warp, "array", None)
    if isinstance(cls, type) and not jtu.is_tree_node(cls):
        jtu.register_pytree_with_keys(
            cls, lambda array: ((), Identity(array)), lambda handle, _: handle.value
        )
