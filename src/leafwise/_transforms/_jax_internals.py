"""The two questions about a tracer that JAX's public API does not answer.

The answers serve only diagnostics. If JAX drops an attribute, they raise no false alarm.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.extend.core

from leafwise._core.leaves import is_traced


def is_eager() -> bool:
    """Tell whether `jit` and control flow call their functions without tracing them."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def ends_with_this_trace(value: Any) -> bool:
    """Tell whether `value` is a tracer, and not one of a transform further out."""
    if not is_traced(value) or is_eager():
        return False
    with jax.extend.core.take_current_trace() as current:
        try:
            return value._trace is current or not value._trace.is_valid()
        except AttributeError:
            return False


def origins(results: Iterable[Any]) -> set[int] | None:
    """Give the `id`s of `results` and of what they are made from, or `None` if unknown."""
    seen, pending = set(), list(results)
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            if is_traced(value):
                try:
                    pending += () if value.parent is None else value.parent.in_tracers
                except AttributeError:  # Only the tracers of `jit` and loops keep a record.
                    return None
    return seen
