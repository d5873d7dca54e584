"""Use the same classes with torch: `torch.export`, `torch.compile` and `torch.func`."""

from leafwise._core.support import needs_extra, publish

with needs_extra("torch", "leafwise.torch"):
    import torch as _torch  # noqa: F401

from leafwise.torch._auto import Mixed
from leafwise.torch._convert import to_jax, to_torch
from leafwise.torch._derive import make_flattening_function_for_dataclass
from leafwise.torch._register import (
    register_class_flattening,
    registered,
    unregister_class_flattening,
)
from leafwise.torch._saving import load_node
from leafwise.torch._statics import unpickle_static

__all__ = [
    "make_flattening_function_for_dataclass",
    "register_class_flattening",
    "registered",
    "to_jax",
    "to_torch",
    "unregister_class_flattening",
]

# Saved programs and pickled treespecs also name these here.
publish(__name__, Mixed, load_node, unpickle_static)
