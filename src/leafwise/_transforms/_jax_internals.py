"""The two questions about a tracer that JAX's public API does not answer.

If JAX drops an attribute, the answers raise no false alarm, and the tests of this module fail.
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
    trace = getattr(value, "_trace", None) if is_traced(value) else None
    with jax.extend.core.take_current_trace() as current:
        return trace is not None and (trace is current or not trace.is_valid())


def origins(results: Iterable[Any]) -> dict[int, Any]:
    """Give `results` and what they are made from, by `id`.

    Only the tracers of `jit` and of control flow keep that record.
    """
    seen: dict[int, Any] = {}
    pending = list(results)
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            if is_traced(value):
                pending += getattr(getattr(value, "parent", None), "in_tracers", ())
    return seen
