"""All that fits know of JAX beyond its public interface."""

import contextlib
import gc
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


def forget_conversion(constant: Any) -> weakref.ref[Any] | None:
    """Make JAX convert the source of a trace's `constant` anew when it next meets it.

    JAX remembers each conversion by the array's identity, whatever the x64 mode, for as long
    as a cached trace holds the result. After a fit in double precision, a `jit` or `scan` that
    closes over `y` would thus make `jnp.ones(3) - y` fail. No public function clears that
    table but `jax.clear_caches`. It holds the result by a weak reference, so we report the
    result as dead. If JAX drops the table, this does nothing.

    If the conversion may have narrowed the source, this gives a weak reference to it.
    """
    if isinstance(constant, np.ndarray) and type(constant) is not np.ndarray:
        for reference in weakref.getweakrefs(constant):
            if reference.__callback__ is not None:
                reference.__callback__(reference)
        if constant.dtype in (np.float32, np.complex64, np.int32, np.uint32):
            return weakref.ref(constant)
    return None


def forget_all_conversions() -> None:
    """Do so where there is no trace to read the constants from. It takes tens of milliseconds."""
    converted = type(jax.make_jaxpr(lambda: np.ones(2))().consts[0])
    for each in gc.get_referrers(converted):
        if type(each) is converted:
            forget_conversion(each)


@contextlib.contextmanager
def unlogged_callbacks() -> Iterator[None]:
    """Keep JAX from logging the traceback of a callback's error, which it raises as well."""
    logger, drop = logging.getLogger("jax._src.callback"), lambda _: False
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)


def callback_error(error: Exception) -> str:
    """Give the error of a callback, which JAX passes on as text. Raise any other again."""
    text = str(error)
    if "allback" not in text:
        raise error
    if "KeyboardInterrupt" in text:
        raise KeyboardInterrupt from error
    return next((line for line in reversed(text.splitlines()) if "Error" in line), text)
