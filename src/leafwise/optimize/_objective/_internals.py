"""All that fits know of JAX beyond its public interface."""

import contextlib
import gc
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, linear_util
from jax.interpreters import partial_eval

from leafwise._core.support import forget_conversion


def jaxpr_of(
    function: Callable[..., Any], types: Sequence[Any]
) -> tuple[Any, Sequence[Any]]:
    """Trace a function of flat arguments afresh, and give the jaxpr and its constants."""
    # `make_jaxpr` builds a whole `jit`, which takes as long as tracing a small model.
    if trace := vars(partial_eval).get("trace_to_jaxpr_dynamic"):
        info = core.DebugInfo("a fit", "of the fit", None, None)
        jaxpr, _, constants = trace(linear_util.wrap_init(function, debug_info=info), types)
        return jaxpr, constants
    # The lambda is new, so JAX has no trace of it to reuse.
    closed = jax.make_jaxpr(lambda *inputs: function(*inputs))(*types)
    return closed.jaxpr, closed.consts


def forget_narrowing(constant: Any) -> list[weakref.ref[Any]]:
    """Make JAX convert the source of a trace's `constant` anew, whatever the x64 mode was.

    After a fit in double precision, a `jit` or `scan` that closes over `y` would otherwise make
    `jnp.ones(3) - y` fail. If JAX may have narrowed an array, this gives a weak reference to it.
    """
    forget_conversion(constant)
    is_converted = isinstance(constant, np.ndarray) and type(constant) is not np.ndarray
    is_narrow = is_converted and constant.dtype in ("f4", "c8", "i4", "u4")
    return [weakref.ref(constant)] if is_narrow else []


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
