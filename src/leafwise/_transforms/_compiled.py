"""The functions that `filter_jit` hands to `jax.jit`, and who shares them."""

import contextlib
import enum
import functools
import inspect
import itertools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from leafwise._core.fields import CHILD
from leafwise._core.leaves import is_array, is_jax_array, is_node
from leafwise._core.statics import Identity, is_frozen
from leafwise._core.traversal import Filtered, Form, flatten, merge
from leafwise._transforms._explain import Explainer
from leafwise._transforms._jax_internals import is_eager
from leafwise._transforms._options import Options
from leafwise._transforms._order import Orders, Route, reordered
from leafwise._transforms._outcome import Build, opened, outcome_of
from leafwise._transforms._per_function import is_function, per_function, remembered
from leafwise._transforms._transformed import Transformed
from leafwise._transforms._watch import Watch

_MOST_VARIANTS = 2048  # As many traces as JAX keeps of one function.
_MOST_BYTES_READ = 1 << 16


class Kind(enum.Enum):
    """Which part of a callable is passed with the arguments, as their owner."""

    CLOSED = enum.auto()
    """None: the compiled code knows the callable."""
    METHOD = enum.auto()
    """The pytree that the method is bound to."""
    INSTANCE = enum.auto()
    """The callable itself, which is a pytree or is compared by its contents."""


def kind_of(fun: Any) -> Kind:
    """Decide how `fun` reaches the compiled code."""
    if type(fun) is types.MethodType:
        return Kind.METHOD if is_node(fun.__self__) else Kind.CLOSED
    return Kind.INSTANCE if is_node(fun) or is_frozen(type(fun)) else Kind.CLOSED


def owner_of(fun: Any, kind: Kind) -> Any:
    """Give the part of `fun` that is passed with the arguments, or `None`."""
    return None if kind is Kind.CLOSED else fun.__self__ if kind is Kind.METHOD else fun


def watch_on_copies(
    function: Any, kind: Kind, name: str, make_call: Callable[[], Any]
) -> Watch:
    """Give a `Watch` that calls the copy of the owner, or `function` as its method."""
    watch = Watch(function, name, make_call)
    if kind is not Kind.CLOSED:
        owner = watch.call[0]
        watch.function = types.MethodType(function, owner) if kind is Kind.METHOD else owner
    return watch


def variants_of(fun: Any, kind: Kind, options: Options) -> "Variants":
    """Give the table of compiled code for `fun`, shared with earlier wrappers if that is safe."""
    name = getattr(fun, "__name__", type(fun).__name__)
    variant = kind, name, options
    make = functools.partial(_variants, kind=kind, name=name, options=options)
    if type(fun) is functools.partial:
        return remembered(fun, variant, lambda: make(weakref.proxy(fun)))
    if kind is Kind.CLOSED:
        return per_function(fun, variant, make)
    owner, statics = owner_of(fun, kind), None
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # The call will say.
        statics = Filtered.of(*flatten(owner), is_array).aux
    # A class lives for good, so it keeps the code for only its last few sets of statics.
    if kind is Kind.METHOD:
        return remembered(
            owner,
            (fun.__func__, variant, statics),
            lambda: per_function(fun.__func__, (variant, statics), make),
        )
    return remembered(
        owner,
        (variant, statics),
        lambda: remembered(type(fun), (variant, statics), lambda: make(operator.call)),
    )


def _variants(function: Any, *, kind: Kind, name: str, options: Options) -> "Variants":
    callee = _Callee(function, kind, name, Explainer(name) if options.explain else None)
    if kind is Kind.CLOSED and _wrapped_model(function) is not None:
        return _ForOneModel(callee, options)
    return _table(callee, options)


def _table(callee: "_Callee", options: Options) -> Any:
    # As static arguments, the statics would outlive the function in JAX's global caches.
    return functools.lru_cache(_MOST_VARIANTS)(functools.partial(Variant, callee, options))


def _wrapped_model(function: Any) -> Any:
    """Give the pytree below wrappers such as `filter_grad` and `jax.vmap`, or `None`."""
    inner = function
    while isinstance(inner, (types.FunctionType, Transformed)) and not is_node(inner):
        if (inner := getattr(inner, "__wrapped__", None)) is None:
            return None
    if inner is function or is_function(inner):
        return None
    return owner_of(inner, kind_of(inner))


class _ForOneModel:
    """The variants of a function that closes over a pytree. They go when that changes.

    Its arrays stay constants, since the model may compute with them in NumPy.
    """

    def __init__(self, callee: "_Callee", options: Options) -> None:
        self._function = callee.function
        # What the model does to itself in a trace, such as filling a cache, is no change.
        self._table = _table(callee._replace(after_trace=self._has_changed), options)
        self._seen: Any = None

    def __call__(self, *key: Any) -> "Variant":
        if self._has_changed():
            self._table.cache_clear()
        return self._table(*key)

    def _has_changed(self) -> bool:
        try:
            state = Filtered.of(*flatten(_wrapped_model(self._function)), _by_identity)
        except (
            AttributeError,
            TypeError,
            ValueError,
        ):  # A closure need be no valid pytree.
            return False
        before, self._seen = self._seen, (state.aux, list(map(Identity, state.dynamic)))
        return bool(before != self._seen)


def _by_identity(leaf: Any) -> bool:
    # A small NumPy array is read, since it may change in place. A mesh would take too long.
    return is_jax_array(leaf) or (is_array(leaf) and leaf.nbytes > _MOST_BYTES_READ)


class _Callee(NamedTuple):
    function: Any
    kind: Kind
    name: str
    explainer: Explainer | None
    after_trace: Callable[[], Any] = lambda: None

    def watch(self, make_call: Callable[[], Any]) -> Watch:
        """Prepare a call of the user's function, on the arguments that `make_call` gives."""
        watch = watch_on_copies(self.function, self.kind, self.name, make_call)
        owner = None if self.kind is Kind.CLOSED else watch.call[0]
        if self.explainer:
            self.explainer.record(watch.function, owner, watch.call[1], watch.call[2] or {})
        return watch


class Variant:
    """A `jax.jit` function of a call's arrays, for one structure and one set of statics."""

    def __init__(
        self,
        callee: _Callee,
        options: Options,
        form: Form,
        entries: tuple[Any, ...] | None,
        orders: Orders = (),
        spare: bool = False,
    ) -> None:
        entries = entries or (CHILD,) * form.treedef.num_leaves
        is_traced = [entry is CHILD for entry in entries]
        gifts = () if spare else itertools.compress(options.donated_leaves(form), is_traced)
        self.donated = donated = tuple(index for index, gift in enumerate(gifts) if gift)
        self.dicts: list[Route] | None = None
        """Where the arguments of a step in place hold dicts. The first call finds out."""
        self.orders = orders
        self._reads: dict[tuple[Any, ...], list[int]] = {}
        self._builds: list[Any] = []
        builds: list[Build] = self._builds

        def run(*arrays: Any) -> Any:
            placed = list(map(_on_device, arrays))

            def make_copy() -> Any:
                return form.unflatten(merge(entries, placed))

            watch = callee.watch(lambda: reordered(make_copy, orders))
            result = watch.run(arrays)
            callee.after_trace()
            return outcome_of(watch, result, options, [placed[i] for i in donated], builds)

        run.__name__ = run.__qualname__ = callee.name
        # JAX's errors then point at the user's source.
        vars(run).update(__signature__=inspect.signature(run), __wrapped__=callee.function)
        for_jax = dict(options.for_jax)
        if options.inputs:
            placements = options.placed_leaves(form)
            for_jax["in_shardings"] = tuple(itertools.compress(placements, is_traced))
        if options.outputs:
            for_jax["out_shardings"] = options.outputs.each, None
        self.jitted = jax.jit(run, donate_argnums=self.donated, **for_jax)
        self.statics = form, entries

    def reads(self, arrays: list[Any]) -> list[int]:
        """List the positions of the arrays that the function uses. The call reuses the trace."""
        if is_eager():
            return list(range(len(arrays)))
        key = tuple((array.shape, array.dtype) for array in arrays)
        if key not in self._reads:
            jaxpr = self.jitted.trace(*arrays).jaxpr.jaxpr
            uses = itertools.chain(jaxpr.outvars, *(step.invars for step in jaxpr.eqns))
            used, inputs = set(map(id, uses)), jaxpr.invars[-len(arrays) :]
            self._reads[key] = [i for i, each in enumerate(inputs) if id(each) in used]
        return self._reads[key]

    def refuse_before_donating(self, call: Any, arrays: list[Any]) -> None:
        """Refuse now what could not be written back, while the caller still has its arrays."""
        if not is_eager() and (
            not self._builds or self._builds[-1].has_an_object_twice(call)
        ):
            # What the function changes may depend on shapes. The call reuses this trace.
            opened(self.jitted.eval_shape(*arrays))[0].checked_slots(call)


Variants: TypeAlias = Callable[..., Variant]
"""Gives the variant for a call's form and entries, which are `None` if all are arrays.

A step in place may add the order of its dicts' keys, and whether to spare donated arrays.
"""


def _on_device(array: Any) -> Any:
    # Under `disable_jit`, JAX would pass a NumPy array as it is.
    return array if is_jax_array(array) else jnp.array(array)
