"""The functions that `filter_jit` hands to `jax.jit`, and who shares them."""

import contextlib
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from leafwise._core.leaves import is_jax_array, refuse_wrapping
from leafwise._core.statics import freeze
from leafwise._core.support import signature_of
from leafwise._transforms._explain import Explainer
from leafwise._transforms._graph import build, split
from leafwise._transforms._jax_internals import is_eager
from leafwise._transforms._naming import Arguments
from leafwise._transforms._options import Options
from leafwise._transforms._outcome import Outcome, record
from leafwise._transforms._per_function import (
    is_function,
    name_of,
    per_function,
    remembered,
    take_apart,
)
from leafwise._transforms._snapshot import path_to
from leafwise._transforms._transformed import Transformed
from leafwise._transforms._watch import Watch

_MOST_VARIANTS = 2048  # As many traces as JAX keeps of one function.


class Variant:
    """The compiled code for calls with one graph."""

    def __init__(self, *_key: Any) -> None:
        self.graph: Any = None
        """That of the latest call: a trace must see the caller's statics, not equal ones."""
        self.jitted: Any = None
        self.donated: list[int] = []
        self.outcomes: list[Outcome] = []
        self._reads: dict[Any, list[int]] = {}

    def read_among(self, jitted: Any, arrays: list[Any]) -> list[Any]:
        """Give the arrays that the function uses. The call reuses the trace."""
        key = tuple((array.shape, array.dtype) for array in arrays)
        if key not in self._reads:
            jaxpr = jitted.trace(*arrays).jaxpr.jaxpr
            uses = itertools.chain(jaxpr.outvars, *(step.invars for step in jaxpr.eqns))
            used, inputs = set(map(id, uses)), jaxpr.invars[-len(arrays) :]
            self._reads[key] = [i for i, each in enumerate(inputs) if id(each) in used]
        return [arrays[i] for i in self._reads[key]]


class Compiled:
    """All variants of one function with one set of options."""

    def __init__(self, function: Any, name: str, options: Options, sorts: bool) -> None:
        self.options, self.sorts_keywords = options, sorts
        self.has_state = function is not None and not is_function(function)
        self.donates_in_place = options.mutate and bool(options.donated)
        self._callee = function, name, Explainer(name) if options.explain else None
        # As static arguments, the statics would outlive the function in JAX's global caches.
        self.variant = functools.lru_cache(_MOST_VARIANTS)(Variant)
        self._state: Any = None

    def follow(self, state: Any) -> None:
        """Drop the code if the object that the function is bound to has changed.

        Its arrays are constants, since it may compute with them in NumPy.
        """
        # Inside a namespace, JAX arrays are compared by identity, and not refused.
        key = freeze(types.SimpleNamespace(self=state), f"The state of {self._callee[1]}")
        if key != self._state:
            self.variant.cache_clear()
            self._state = key

    def jit(self, variant: Variant, arrays: list[Any], *, donate: bool) -> Any:
        """Give `variant` its `jax.jit` function, which takes arrays like these."""
        (function, name, explainer), options = self._callee, self.options
        for_jax = options.for_arrays(variant.graph, arrays)
        donated = for_jax.pop("donate_argnums", [])
        variant.donated = donated if donate else []
        weak: Any = weakref.proxy(variant)  # A cycle would keep the code past its function.

        def run(*arrays: Any) -> Any:
            # Under `disable_jit`, JAX would pass a NumPy array as it is.
            inputs = [x if is_jax_array(x) else jnp.array(x) for x in arrays]
            watch = Watch(function, functools.partial(build, weak.graph, inputs), once=True)
            if explainer:
                explainer.record(Arguments.of(watch.call, watch.function))
            return _traced(watch, watch.run(arrays), inputs, options, weak)

        run.__name__ = run.__qualname__ = name
        # JAX's errors then point at the user's source.
        vars(run).update(__signature__=inspect.signature(run), __wrapped__=function)
        variant.jitted = jitted = jax.jit(run, donate_argnums=variant.donated, **for_jax)
        return jitted

    # As a part of a static value, it is not looked into. A pickle leaves it out.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> Any:
        return type(None), ()


def _traced(
    watch: Watch, result: Any, inputs: list[Any], options: Options, variant: Variant
) -> Any:
    """Give what the compiled function returns in place of `result`. `opened` reads it."""
    if options.mutate:
        watch.inspect("returns", Arguments([("result", result)]))
        watch.inspect("stores", Arguments.of(watch.call, watch.function))
        outcome, outputs = record(
            watch, result, watch.changes, inputs, set(variant.donated)
        )
    else:
        watch.refuse_lost(result, memos := watch.memos(), "use filter_jit(mutate=True), ")
        outcome, outputs = record(watch, result, memos, inputs)
    refuse_wrapping(
        outputs, lambda i: f"In {watch.name}, {path_to(outputs[i], [('result', result)])}"
    )
    if watch.changed_statics or watch.shared_changes:
        variant.jitted = None  # The compiled code would not repeat that change.
    ticket: Callable[[], Any] = lambda: outcome  # noqa: E731
    if not is_eager():  # There, nothing is cached, and each call comes here.
        variant.outcomes.append(outcome)
        ticket = weakref.ref(
            outcome
        )  # JAX's global caches keep a result's treedef for long.
    if not options.outputs:
        return {ticket: outputs}
    placed = tuple({i: outputs[i] for i in part} for part in options.placed_outputs(result))
    taken = set().union(*placed)
    return placed, {ticket: [None if i in taken else x for i, x in enumerate(outputs)]}


def opened(returned: Any) -> tuple[Outcome, list[Any]]:
    """Give the outcome and the outputs, from what a compiled function returned."""
    placed, rest = ((), returned) if type(returned) is dict else returned
    ((ticket, outputs),) = rest.items()
    for part in placed:
        outputs = [part.get(i, output) for i, output in enumerate(outputs)]
    return ticket(), outputs


def compiled_for(fun: Any, options: Options) -> Compiled:
    """Give the compiled code for `fun`, shared with earlier wrappers if that is safe."""
    (function, owner), name = take_apart(fun), name_of(fun)

    def make(function: Any) -> Compiled:
        return Compiled(function, name, options, _has_only_named_keywords(fun))

    if owner is None and is_function(fun):
        return per_function(fun, options, make)
    if owner is None:
        # Its state may refer back to it, so that a global table would keep both for good.
        is_wrapper = isinstance(fun, types.FunctionType | functools.partial | Transformed)
        kept = vars(fun).get("_compiled") if is_wrapper else None
        if kept is None or kept._callee[0] is not fun or kept.options != options:
            kept = make(fun)
            (vars(fun) if is_wrapper else {})["_compiled"] = kept
        return kept
    statics = None
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # The call will say.
        statics = split([owner])[2]
    # A class lives for good, so it keeps the code for only its last few sets of statics.
    key = name, options, statics
    if function is not None:
        return remembered(owner, (function, key), lambda: per_function(function, key, make))
    return remembered(owner, key, lambda: remembered(type(fun), key, lambda: make(None)))


def _has_only_named_keywords(fun: Any) -> bool:
    """Tell whether `fun` can't see the order of its keyword arguments."""
    try:
        return all(
            p.kind is not p.VAR_KEYWORD for p in signature_of(fun).parameters.values()
        )
    except (TypeError, ValueError):
        return False
