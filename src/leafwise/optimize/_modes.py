"""Keep the process's settings from changing a fit. Each mode holds in this thread only."""

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state


def x64_is_on() -> bool:
    """Tell whether JAX keeps doubles at the moment."""
    return bool(jax.enable_x64.value)


def refuse_transforms() -> None:
    """Refuse a fit that runs inside one of JAX's traces."""
    with jax.core.eval_context():
        outside = get_opaque_trace_state()
    if get_opaque_trace_state() != outside:
        raise TypeError(
            "SciPy runs on the host, so a fit can't run inside jit, grad or vmap. Use "
            "Optimistix to compile or differentiate a fit. For many fits at once, pass "
            "in_axes= to curve_fit or least_squares."
        )


@contextlib.contextmanager
def solver_modes() -> Iterator[None]:
    """Allow what every solver does: compile, read results on the host, and step into NaN."""
    with (
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        # A GPU would multiply float32 matrices with 3 digits, and the verdict counts on 7.
        jax.default_matmul_precision("highest"),
        np.errstate(all="ignore"),
    ):
        yield


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Lift strict promotion for our own arithmetic. The user's function keeps it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class _InThisThread:
    """Stands for the pattern in a filter of warnings, and matches in one thread only."""

    def __init__(self, pattern: str) -> None:
        self.pattern, self.thread = pattern, threading.get_ident()

    def match(self, text: str) -> bool:
        return self.thread == threading.get_ident() and bool(re.match(self.pattern, text))


@contextlib.contextmanager
def ignoring(message: str) -> Iterator[None]:
    """Ignore the warnings whose text starts with the regular expression `message`.

    `warnings.catch_warnings` restores the whole list of filters, so two threads in it
    can leave each other's filters behind. This adds one filter, and removes that one.
    """
    pattern, filters = _InThisThread(message), warnings.filters
    entry = "ignore", pattern, Warning, None, 0
    filters.insert(0, entry)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        pattern.thread = 0  # Another thread may hold a copy of the list.
        with contextlib.suppress(ValueError):
            filters.remove(entry)  # type: ignore[attr-defined]
