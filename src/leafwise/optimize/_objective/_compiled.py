"""Compiled code, shared between fits whose whole program is the same."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from leafwise.optimize._modes import standard_promotion
from leafwise.optimize._objective._trace import Trace

# Each gives the list that holds a key's executable. No entry holds a trace, and so none holds
# the user's arrays. But a key with a callback holds whatever that closes over, so few are kept.
_plain: Callable[[Hashable], list[Any]] = functools.lru_cache(128)(lambda _: [])
_with_objects: Callable[[Hashable], list[Any]] = functools.lru_cache(6)(lambda _: [])


@standard_promotion()
def compiled(
    trace: Trace, kind: Hashable, program: Callable[..., Sequence[Any]], arguments: Any
) -> Callable[..., Any]:
    """Compile a `program` that is built on `trace` alone, in the way that `kind` names."""
    if not trace.survey.hides_rules:
        return _shared(trace, kind, program, arguments)
    # Custom rules show only once they have been applied, so trace the program too.
    leaves, treedef = jax.tree.flatten(arguments)
    whole = Trace.of(lambda *each: program(*treedef.unflatten(each)), leaves, 0)
    constants = jax.device_put(whole.constants)
    run = _shared(whole, None, whole, (constants, leaves))
    return lambda *each: run(constants, jax.tree.leaves(each))


def _shared(trace: Trace, kind: Hashable, program: Any, arguments: Any) -> Any:
    leaves, treedef = jax.tree.flatten(arguments)
    types = treedef, *[(a.shape, a.dtype, getattr(a, "sharding", None)) for a in leaves]
    # Any of JAX's settings may change how it differentiates or compiles.
    key = trace.survey.key, kind, types, tuple(jax.config.values.values())
    if not (found := (_with_objects if trace.survey.holds_objects else _plain)(key)):
        # The lambda is new, so JAX has no trace of it to reuse.
        # An argument that it does not use may still tell the device.
        jitted = jax.jit(lambda *each: program(*each), keep_unused=True)
        found.append(jitted.lower(*arguments).compile())
    return found[0]
