"""JAX transforms for trees that hold more than arrays."""

from leafwise._transforms._grad import filter_grad, filter_value_and_grad
from leafwise._transforms._graph import build, has_repeats, split
from leafwise._transforms._jax_internals import is_eager
from leafwise._transforms._jit import filter_jit
from leafwise._transforms._naming import name_after
from leafwise._transforms._outcome import call_on_copies, record
from leafwise._transforms._per_function import per_function
from leafwise._transforms._snapshot import path_to
from leafwise._transforms._vmap import filter_vmap
from leafwise._transforms._watch import Watch

__all__ = [
    "Watch",
    "build",
    "call_on_copies",
    "filter_grad",
    "filter_jit",
    "filter_value_and_grad",
    "filter_vmap",
    "has_repeats",
    "is_eager",
    "name_after",
    "path_to",
    "per_function",
    "record",
    "split",
]
