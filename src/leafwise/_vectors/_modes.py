"""Keep JAX's debugging modes from tripping over how vectors are moved."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")

_config: Any = jax.config


def unguarded(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function`, which calls no code of the user's, with `jit` on and transfers allowed.

    To join or cut arrays is as explicit a request to move them as `jax.device_put`.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        # Reading the modes is much quicker than entering them.
        if (
            _config.jax_disable_jit
            or _config.jax_transfer_guard_host_to_device
            or _config.jax_transfer_guard_device_to_host
            or _config.jax_transfer_guard_device_to_device
        ):
            with jax.disable_jit(False), jax.transfer_guard("allow"):
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper
