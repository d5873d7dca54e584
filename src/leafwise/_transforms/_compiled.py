"""The functions that `filter_jit` hands to `jax.jit`, and who shares them."""

import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from leafwise._core.leaves import is_array, is_jax_array, refuse_wrapping
from leafwise._core.statics import freeze
from leafwise._transforms._callables import (
    per_function,
    remembered,
    state_of,
    take_apart,
)
from leafwise._transforms._explain import Explainer
from leafwise._transforms._graph import build, split
from leafwise._transforms._jax_internals import is_eager
from leafwise._transforms._naming import Arguments, name_after, name_of, parameters_of
from leafwise._transforms._options import Options
from leafwise._transforms._outcome import Outcome, record
from leafwise._transforms._snapshot import path_to
from leafwise._transforms._transformed import Transformed
from leafwise._transforms._watch import Watch

_MOST_VARIANTS = 2048  # As many traces as JAX keeps of one function.


class Variant:
    """The compiled code for calls with one graph."""

    graph: Any = None
    """That of the latest call: a trace must see the caller's statics, not equal ones."""
    jitted: Any = None

    def __init__(self, *_key: Any) -> None:
        self.donated: list[int] = []
        self.new_statics: list[tuple[Any, Any]] = []
        self.assigned: dict[type, str] = {}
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

    def __init__(self, fun: Any, options: Options, function: Any) -> None:
        self.function, self._name, self.options = function, name_of(fun), options
        self.sees_order = any(p.kind is p.VAR_KEYWORD for p in parameters_of(fun))
        self.donates_in_place = options.mutate and bool(options.donated)
        # As static arguments, the statics would outlive the function in JAX's global caches.
        self.variant = functools.lru_cache(_MOST_VARIANTS)(Variant)
        self._explainer = Explainer(self._name) if options.explain else None
        self._state: Any = None

    def follow(self, state: Any) -> None:
        """Drop the code if the object that the function is bound to has changed.

        Its arrays are constants, since it may compute with them in NumPy.
        """
        # Inside a namespace, JAX arrays are compared by identity, and not refused.
        key = freeze(types.SimpleNamespace(self=state), f"The state of {self._name}")
        if key != self._state:
            self.variant.cache_clear()
            self._state = key

    def jit(self, variant: Variant, arrays: list[Any], *, donate: bool) -> Any:
        """Give `variant` a new `jax.jit` function, which takes arrays like these."""
        function, options, explainer = self.function, self.options, self._explainer
        for_jax = options.for_arrays(variant.graph, arrays)
        for_jax |= {} if donate else {"donate_argnums": []}
        variant.donated, variant.new_statics = for_jax["donate_argnums"], []
        weak: Any = weakref.proxy(variant)  # A cycle would keep the code past its function.
        outcomes = []

        def run(*arrays: Any) -> Any:
            # Under `disable_jit`, JAX would pass a NumPy array as it is.
            inputs = [x if is_jax_array(x) else jnp.array(x) for x in arrays]
            watch = Watch(function, functools.partial(build, weak.graph, inputs), arrays)
            if explainer:
                explainer.record(watch.copy_arguments())
            outcome, outputs = _recorded(watch, inputs, options, weak)
            # The outcome travels in the result's treedef, which JAX's global caches keep for
            # long. So that holds it weakly, unless nothing is cached and each call comes here.
            ticket: Callable[[], Any] = lambda: outcome  # noqa: E731
            if not is_eager():
                outcomes.append(outcome)
                ticket = weakref.ref(outcome)
            parts = options.placed_outputs(watch.result)
            placed = tuple({i: outputs[i] for i in part} for part in parts)
            for i in itertools.chain(*parts):
                outputs[i] = None
            # Each node costs time on every call, so `placed` is left out if it is empty.
            return (placed, {ticket: outputs}) if options.places else {ticket: outputs}

        variant.jitted = jitted = jax.jit(name_after(run, function, self._name), **for_jax)
        return jitted

    # As a part of a static value, it is not looked into. A pickle leaves it out.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> Any:
        return type(None), ()


def _recorded(
    watch: Watch, inputs: list[Any], options: Options, variant: Variant
) -> tuple[Outcome, list[Any]]:
    """Check what a trace did, and give its outcome and the outputs of its compiled code."""
    named = Arguments([("result", watch.result)])
    if options.mutate:
        watch.inspect("returns", named)
        watch.inspect("stores", watch.arguments)
        watch.refuse_unwritten()
        outcome, outputs = record(
            watch, watch.result, watch.changes, inputs, variant.donated, options.places
        )
    else:
        memos = watch.refuse_lost(", use filter_jit(mutate=True)")
        outcome, outputs = record(watch, watch.result, memos, inputs)
    refuse_wrapping(outputs, lambda i: f"In {watch.name}, {path_to(outputs[i], named)}")
    variant.new_statics += watch.new_statics
    variant.assigned |= watch.assigned
    if watch.changed_statics or watch.shared_changes:
        variant.jitted = None  # The compiled code would not repeat that change.
    return outcome, outputs


def opened(returned: Any) -> tuple[Outcome, list[Any]]:
    """Give the outcome and the outputs, from what a compiled function returned."""
    placed, rest = ((), returned) if type(returned) is dict else returned
    ((ticket, outputs),) = rest.items()
    for part in placed:
        outputs = [part.get(i, output) for i, output in enumerate(outputs)]
    return ticket(), outputs


def compiled_for(fun: Any, options: Options) -> Compiled:
    """Give the compiled code for `fun`, shared with earlier wrappers if that is safe."""
    (function, owner), make = take_apart(fun), functools.partial(Compiled, fun, options)
    if owner is None and state_of(fun) is None:
        return per_function(fun, options.key, make)
    if owner is None:
        # Its state may refer back to it, so that a global table would keep both for good.
        is_wrapper = isinstance(fun, types.FunctionType | functools.partial | Transformed)
        store = vars(fun) if is_wrapper else {}
        kept = store.get("_compiled")
        if kept is None or kept.function is not fun or kept.options.key != options.key:
            kept = store["_compiled"] = make(fun)
        return kept
    statics = None
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # The call will say.
        statics = split([owner], is_array)[2]
    # A class lives for good, so it keeps the code for only its last few sets of statics.
    key = name_of(fun), options.key, statics
    if function is not None:
        return remembered(owner, (function, key), lambda: per_function(function, key, make))
    return remembered(owner, key, lambda: remembered(type(fun), key, lambda: make(None)))
