"""Keep JAX's modes and caches from changing a fit. A mode holds in this thread only."""

import contextlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_node, is_traced


def x64_is_on() -> bool:
    """Tell whether JAX keeps doubles at the moment."""
    return jax.dtypes.canonicalize_dtype(float) == np.float64


def refuse_tracers(leaves: Iterable[Any]) -> None:
    """Refuse a fit whose parameters or data belong to an outer trace."""
    if any(map(is_traced, leaves)):
        raise TypeError(
            "SciPy runs on the host, so a fit can't run inside jit, grad or vmap. For many "
            "fits at once, pass in_axes= to curve_fit or least_squares."
        )


@contextlib.contextmanager
def solver_modes() -> Iterator[None]:
    """Allow what every solver does: compile, read results on the host, and step into NaN."""
    with (
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        yield


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Lift strict promotion for our own arithmetic. The user's function keeps it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def unjitted(function: Any) -> Any:
    """Unwrap `jax.jit`, which would answer from its own cache, whatever has changed since."""
    if type(function) is types.FunctionType or type(function) is types.MethodType:
        return function
    is_jitted = isinstance(function, jax.stages.Wrapped) and not is_node(function)
    return getattr(function, "__wrapped__", function) if is_jitted else function
