"""Arithmetic on the last axis, for NumPy and JAX alike."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def namespace(array: Any) -> Any:
    """Give NumPy for its own arrays, since JAX might narrow them, or else `jnp`."""
    return np if isinstance(array, (np.ndarray, np.generic)) else jnp


def like(x: Any, constant: Any) -> Any:
    """Give a NumPy `constant` the dtype and shape of `x`, which JAX's strict modes ask for."""
    return namespace(x).broadcast_to(constant.astype(x.dtype), x.shape)


def padded(x: Any, before: int, after: int, value: float) -> Any:
    """Lengthen the last axis with copies of `value`."""
    xp = namespace(x)
    ends = [xp.full((*x.shape[:-1], n), value, x.dtype) for n in (before, after)]
    return xp.concatenate([ends[0], x, ends[1]], axis=-1)


def stick_breaking(taken: Any, kept: Any) -> Any:
    """Give pieces of which each takes a share of what those before it have kept.

    If the shares `taken` and `kept` sum to one, so do the pieces. If they are sines and
    cosines, the pieces are the point of a sphere with those angles.
    """
    return padded(taken, 0, 1, 1) * padded(kept.cumprod(axis=-1), 1, 0, 1)


def tail_sums(x: Any) -> Any:
    """Give the sum of the entries after each one, but the last."""
    return x[..., :0:-1].cumsum(axis=-1)[..., ::-1]
