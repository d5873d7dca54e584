"""Compiled code, shared between fits whose whole program is the same."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import subjaxprs

from leafwise.optimize._modes import standard_promotion, x64_is_on
from leafwise.optimize._objective._trace import Trace

# Each gives the list that holds a key's executable. No entry holds a trace, and so none holds
# the user's arrays. But a key with a callback holds whatever that closes over, so few are kept.
_plain: Callable[[Hashable], list[Any]] = functools.lru_cache(128)(lambda _: [])
_with_objects: Callable[[Hashable], list[Any]] = functools.lru_cache(6)(lambda _: [])
# A program with less work than this runs for no longer than it takes to call it, even if LLVM
# does not optimize it. That halves the time to compile it.
_SMALL = 30_000
_UNOPTIMIZED: Any = {"xla_backend_optimization_level": 0}


@standard_promotion()
def compiled(
    trace: Trace, kind: Hashable, program: Any, arguments: Any, lanes: int
) -> Callable[..., Any]:
    """Compile a `program` that is built on `trace` alone, in the way that `kind` names.

    `lanes` is the number of fits that it does at once, or 0 if it is no batch.
    """
    if not trace.survey.hides_rules:
        return _shared(trace, kind, program, arguments, lanes)
    # Custom rules show only once they have been applied, so trace the program too.
    leaves, treedef = jax.tree.flatten(arguments)
    types = list(map(jax.typeof, leaves))
    whole = Trace.of(lambda *each: program(*jax.tree.unflatten(treedef, each)), types, 0)
    constants = jax.device_put(whole.constants)
    run = _shared(whole, None, whole, (constants, leaves), 0)
    return lambda *each: run(constants, jax.tree.leaves(each))


def _shared(trace: Trace, kind: Hashable, program: Any, arguments: Any, lanes: int) -> Any:
    leaves, treedef = jax.tree.flatten(arguments)
    types = treedef, *[(a.shape, a.dtype, getattr(a, "sharding", None)) for a in leaves]
    # Any of JAX's settings may change how it differentiates or compiles.
    key = trace.survey.key, kind, types, tuple(jax.config.values.values())
    if not (found := (_with_objects if trace.survey.holds_objects else _plain)(key)):
        # The lambda is new, so JAX has no trace of it to reuse.
        # An argument that it does not use may still tell the device.
        traced = jax.jit(lambda *each: program(*each), keep_unused=True).trace(*arguments)
        # The loop of a batch is a short one, so only the function's own work counts.
        work = lanes * _work(trace.jaxpr) or _work(traced.jaxpr)
        found.append(traced.lower().compile(_UNOPTIMIZED if work < _SMALL else None))
    # Several devices call back from threads of their own, which are in JAX's global mode. The
    # callback would fail on one, and the others wait for it until XLA aborts the process.
    differs = trace.survey.calls_back and x64_is_on() > jax.enable_x64.get_global()
    if differs and any(each.num_devices > 1 for each in found[0].output_shardings):
        raise ValueError(
            "A callback under a mesh gets doubles only in JAX's global x64 mode. Pass "
            'x64=False, or call jax.config.update("jax_enable_x64", True) first.'
        )
    return found[0]


def is_quick(trace: Trace) -> bool:
    """Tell whether calling a function takes longer than its work, and JAX knows all of that."""
    return not trace.survey.hides_rules and _work(trace.jaxpr) < 4 * _SMALL


def _work(jaxpr: Any) -> float:
    """Count the numbers that a jaxpr's operations read and write. A loop has no limit."""
    if any(eqn.primitive.name in ("while", "scan") for eqn in jaxpr.eqns):
        return float("inf")
    avals = [var.aval for eqn in jaxpr.eqns for var in (*eqn.invars, *eqn.outvars)]
    return sum([*(getattr(a, "size", 0) for a in avals), *map(_work, subjaxprs(jaxpr))])
