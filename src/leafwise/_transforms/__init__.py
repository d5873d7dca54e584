"""JAX transforms for trees that hold more than arrays."""

from leafwise._transforms._grad import filter_grad, filter_value_and_grad
from leafwise._transforms._jax_internals import is_eager
from leafwise._transforms._jit import filter_jit
from leafwise._transforms._per_function import per_function
from leafwise._transforms._vmap import filter_vmap
from leafwise._transforms._watch import Watch
from leafwise._transforms._write_back import OwnStatics

__all__ = [
    "OwnStatics",
    "Watch",
    "filter_grad",
    "filter_jit",
    "filter_value_and_grad",
    "filter_vmap",
    "is_eager",
    "per_function",
]
