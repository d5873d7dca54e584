"""`jit` for functions whose arguments and results hold more than arrays."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax
import jax.tree_util as jtu

from leafwise._compare import diff, listing
from leafwise._core.fields import CHILD
from leafwise._core.leaves import JAX_TYPES, is_array, is_node, is_traced, refuse_wrapping
from leafwise._core.statics import Identity, freeze
from leafwise._core.traversal import merge
from leafwise._transforms._callables import state_of, take_apart
from leafwise._transforms._compiled import Compiled, Variant, compiled_for, opened
from leafwise._transforms._graph import build, split
from leafwise._transforms._jax_internals import is_eager
from leafwise._transforms._naming import Arguments
from leafwise._transforms._options import Options, distinct
from leafwise._transforms._snapshot import path_to
from leafwise._transforms._transformed import Transformed, check_callable
from leafwise._transforms._watch import hand_back, key_of

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


@overload
def filter_jit(
    fun: Callable[P, R],
    *,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    mutate: bool = False,
    explain: bool = False,
    **jit_options: Any,
) -> "Jitted[P, R]": ...
@overload
def filter_jit(
    *,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    mutate: bool = False,
    explain: bool = False,
    **jit_options: Any,
) -> "Callable[[Callable[P, R]], Jitted[P, R]]": ...
def filter_jit(
    fun: Callable[..., Any] | None = None,
    *,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    mutate: bool = False,
    explain: bool = False,
    **jit_options: Any,
) -> Any:
    """Compile `fun`, tracing the arrays among its arguments and keeping the rest static.

    ```python
    import jax.numpy as jnp
    import leafwise as lw

    @lw.filter_jit
    def reduce(x, how):
        return {"value": x.sum() if how == "sum" else x.max(), "how": how}

    assert reduce(jnp.ones(3), "sum") == {"value": 3.0, "how": "sum"}
    ```

    Statics follow the rules of static fields. Python numbers are static, so pass an array
    for a number that varies. The result has a `lower` method, as that of `jax.jit` has.

    Dicts keep their order, and an object that is passed twice is one object inside. Compiled
    code can't repeat a change to a static object, so a trace that makes one is not used again.
    A function that fills a memo is thus traced twice, and one that draws from a NumPy
    generator on every call.

    The code is freed with `fun`. Wrapping the same function, partial or pytree again reuses
    it, and so does a new `filter_grad` or `filter_vmap` of the same function. Wrap any other
    callable object only once. Its arrays are constants, so it compiles again when it changes.

    Args:
        fun: A function, a method or a callable instance. The arrays of an instance
            that is a pytree are traced like arguments.
        donate_argnums: Positions of the arguments whose arrays the call may reuse.
        donate_argnames: Names of such arguments.
        mutate: Write what `fun` assigns to its arguments back to the caller's own objects,
            `self` and nested ones included. With donation, they get new arrays in every
            field; inside another transform, nothing is donated. A `cached_property` is
            dropped on each object that changes, and on those that hold it.
        explain: Log a warning on the logger `leafwise` at each trace after the first,
            with the paths that caused it.
        **jit_options: Other options of `jax.jit`, such as `inline`, `keep_unused`,
            `in_shardings` and `out_shardings`. A sharding applies to the arrays below it.

    Raises:
        TypeError: Without `mutate`, `fun` assigns to a field of an argument, and returns
            neither that object nor a new one of its class that is made from the new value.
            With `mutate`, a transform inside `fun` assigns to its copy of such an object,
            and nothing that `fun` assigns is made from that transform's result. Or `fun`
            leaves a traced array where JAX does not look, as in a plain object.
        ValueError: `fun` reads a NumPy integer that JAX would wrap around.
    """
    given = {
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
        "mutate": mutate,
        "explain": explain,
        **jit_options,
    }
    if fun is None:
        return functools.partial(filter_jit, **given)
    check_callable("filter_jit", fun)
    return Jitted(compiled_for(fun, Options(fun, given)), fun)


class Jitted(Transformed, Generic[P, R]):
    """What `filter_jit` gives. It is a pytree, with the wrapped callable as its child."""

    def __init__(self, code: Compiled, fun: Any, bound: tuple[Any, ...] = ()) -> None:
        self._code, self._fun, self._bound = code, fun, bound
        self._owner = None
        if not bound:  # Only a function binds, and it is bound anew for every call.
            self._owner = take_apart(fun)[1]
            functools.update_wrapper(self, fun, updated=())
        self._state = state_of(fun) if self._owner is None else None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        variant, jitted, arrays, objects = self._prepare(args, kwargs)
        outcome, outputs = opened(jitted(*arrays))
        result = outcome(objects, arrays, outputs)
        return hand_back(objects, result, variant.assigned) if variant.assigned else result

    def lower(self, /, *args: Any, **kwargs: Any) -> "Lowered":
        """Lower for these arguments, in which a `ShapeDtypeStruct` may stand for an array."""
        variant, jitted, arrays, _ = self._prepare(args, kwargs, _is_array_or_abstract)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        return Lowered(self, (jitted, variant.graph, shapes), jitted.lower(*arrays))

    def _prepare(
        self, args: Any, kwargs: Any, is_dynamic: Callable[[Any], bool] = is_array
    ) -> tuple[Variant, Any, list[Any], list[Any]]:
        """Give the variant for a call, its `jax.jit` function, the arrays and the objects."""
        code = self._code
        if self._state is not None:
            code.follow(self._state)
        if len(kwargs) > 1 and not code.sees_order:
            kwargs = dict(sorted(kwargs.items()))  # Another order must not compile again.
        call = self._owner, self._bound + args, kwargs or None
        try:
            arrays, objects, graph = split(call, is_dynamic)
        except (TypeError, ValueError):
            Arguments.of(call, self._fun).explain_error(is_dynamic)
            raise
        # An eager `vmap` or `grad` would lose the arrays of its own caller, whose objects
        # can't be given new ones.
        spare = code.donates_in_place and any(map(is_traced, arrays))
        variant = code.variant(graph, spare)
        variant.graph = graph
        # A plain object that a trace made is given to every caller, who may have changed it.
        if variant.new_statics and any(key_of(x) != key for x, key in variant.new_statics):
            variant.jitted = None
        jitted = variant.jitted or code.jit(variant, arrays, donate=not spare)
        if not JAX_TYPES.issuperset(map(type, arrays)) and _would_wrap(arrays):
            # A column of ids does no harm if the function never reads it.
            read = arrays if is_eager() else variant.read_among(jitted, arrays)
            refuse_wrapping(read, lambda i: path_to(read[i], Arguments.of(call, self._fun)))
        if variant.donated:
            arrays = distinct(arrays, variant.donated)
        return variant, jitted, arrays, objects

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: Any, owner: type | None = None
    ) -> "Jitted[Q, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = issubclass(type(self._fun), types.FunctionType | Transformed)
        if instance is None or self._bound or self._owner is not None or not binds:
            return self
        return Jitted(self._code, self._fun, (instance,))

    def __getattr__(self, name: str) -> Any:
        # A bound method is made on every call, so it looks these up only when asked.
        if name in ("__name__", "__qualname__", "__wrapped__") and vars(self).get("_bound"):
            method = types.MethodType(self._fun, self._bound[0])
            return method if name == "__wrapped__" else getattr(method, name)
        return super().__getattr__(name)

    def _recipe(self) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        return filter_jit, self._fun, self._code.options.given

    def __reduce__(self) -> Any:
        if self._bound:
            return getattr, (self._bound[0], self._fun.__name__)
        return super().__reduce__()


def _would_wrap(arrays: list[Any]) -> bool:
    try:
        refuse_wrapping(arrays, str)
    except ValueError:
        return True
    return False


def _is_array_or_abstract(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class Lowered:
    """A lowered or compiled `filter_jit` function. It has the methods of JAX's own."""

    def __init__(self, function: Jitted[..., Any], call: Any, stage: Any) -> None:
        # `call` has the `jax.jit` function, which keeps the outcome alive, the graph and
        # the shapes.
        self._function, self._call, self._stage = function, call, stage

    def compile(self, *args: Any, **kwargs: Any) -> "Lowered":
        """Compile. The result is called like the function, with the same statics."""
        return Lowered(self._function, self._call, self._stage.compile(*args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        variant, _, arrays, objects = self._function._prepare(args, kwargs)
        if variant.graph != self._call[1]:
            graphs = self._call[1], variant.graph
            old, new = (build(g, ["an array"] * g[0].count(CHILD))[0][1:] for g in graphs)
            heading = (
                "Lower again: (args, kwargs) have other statics, a dict in another order, or "
                "other objects twice (lowered != given):"
            )
            raise TypeError(listing(heading, diff(old, new)))
        outcome, outputs = opened(self._stage(*arrays))
        return outcome(objects, arrays, outputs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("_stage"), name)
        if name == "out_tree":
            return jax.tree.structure(self.out_info)
        if name in ("out_info", "output_shardings", "output_formats"):
            (outcome, outputs), (_, graph, shapes) = opened(value), self._call
            return outcome(build(graph, shapes)[1], shapes, outputs)
        return value


def _flatten(function: Jitted[..., Any]) -> tuple[Any, Any]:
    # An owner that is no pytree stays out of the leaves, where `jax.jit` would refuse it.
    closed = Identity(function._fun) if function._owner is None else None
    held = None if closed else function._fun, *function._bound
    entries = tuple(CHILD if _is_child(each) else freeze(each) for each in held)
    # Code that is compiled around this function must see a change to that owner too.
    state = key_of(function._state)
    return list(filter(_is_child, held)), (function._code, closed, entries, state)


def _is_child(held: Any) -> bool:
    return held is not None and is_node(held)


def _unflatten(aux: Any, children: Any) -> Jitted[..., Any]:
    code, closed, entries, *_ = aux
    fun, *bound = merge(entries, children)
    return Jitted(code, closed.value if closed else fun, tuple(bound))


jtu.register_pytree_node(Jitted, _flatten, _unflatten)
