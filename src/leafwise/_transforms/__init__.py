"""JAX transforms for trees that hold more than arrays."""

from leafwise._transforms._callables import per_function as per_function
from leafwise._transforms._grad import filter_grad as filter_grad
from leafwise._transforms._grad import filter_value_and_grad as filter_value_and_grad
from leafwise._transforms._graph import build as build
from leafwise._transforms._graph import has_repeats as has_repeats
from leafwise._transforms._graph import split as split
from leafwise._transforms._jax_internals import is_eager as is_eager
from leafwise._transforms._jit import filter_jit as filter_jit
from leafwise._transforms._naming import name_after as name_after
from leafwise._transforms._outcome import call_on_copies as call_on_copies
from leafwise._transforms._outcome import record as record
from leafwise._transforms._snapshot import path_to as path_to
from leafwise._transforms._vmap import filter_vmap as filter_vmap
from leafwise._transforms._watch import Watch as Watch
from leafwise._transforms._watch import hand_back as hand_back
