"""`jit` for functions whose arguments and results hold more than arrays."""

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax
import jax.tree_util as jtu

from leafwise._compare import diff, listing
from leafwise._core.fields import CHILD
from leafwise._core.leaves import JAX_TYPES, is_array, is_node, is_traced, warn_of_wrapping
from leafwise._core.statics import Identity, StaticFieldError, freeze
from leafwise._core.traversal import Form, entries_of, flatten, merge
from leafwise._transforms._compiled import (
    Kind,
    Variant,
    Variants,
    kind_of,
    owner_of,
    variants_of,
)
from leafwise._transforms._options import Options, distinct
from leafwise._transforms._order import key_orders, routes_to_dicts
from leafwise._transforms._outcome import finish
from leafwise._transforms._transformed import Transformed, check_callable
from leafwise._transforms._vmap import Mapped
from leafwise._transforms._watch import NamedCall, parameter_names, spelled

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

    Args:
        fun: A function, a method or a callable instance. The arrays of an instance
            that is a pytree are traced like arguments.
        donate_argnums: Positions of the arguments whose arrays the call may reuse.
        donate_argnames: Names of such arguments.
        mutate: Write what `fun` assigns to its arguments back to the caller's own objects,
            `self` and nested ones included. Without it, a change that is not returned is
            lost, and gives a warning.
        explain: Log a warning on the logger `leafwise` at each trace after the first,
            with the paths that caused it.
        **jit_options: Other options of `jax.jit`, such as `inline`, `keep_unused`,
            `in_shardings` and `out_shardings`. A sharding applies to the arrays below it.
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
    kind, options = kind_of(fun), Options(fun, given)
    return Jitted((variants_of(fun, kind, options), kind, options), fun)


class Jitted(Transformed, Generic[P, R]):
    """What `filter_jit` gives. It is a pytree, with the wrapped callable as its child."""

    def __init__(
        self, code: tuple[Variants, Kind, Options], fun: Any, bound: tuple[Any, ...] = ()
    ) -> None:
        self._code = code
        self._variants, kind, self._options = code
        self._fun = fun
        self._bound = bound
        self._owner = owner_of(fun, kind)
        if not bound:
            functools.update_wrapper(self, fun, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        call = self._owner, self._bound + args, kwargs or None
        variant, arrays = self._prepare(call)
        outcome = variant.jitted(*arrays)
        if type(outcome) is not dict:
            return finish(outcome, call)
        ticket, arrays = outcome.popitem()
        return ticket()(arrays, call)

    def lower(self, /, *args: Any, **kwargs: Any) -> "Lowered":
        """Lower for these arguments, in which a `ShapeDtypeStruct` may stand for an array."""
        call = self._owner, self._bound + args, kwargs or None
        variant, arrays = self._prepare(call, _is_array_or_abstract)
        return Lowered(self, variant, variant.jitted.lower(*arrays))

    def _prepare(
        self, call: tuple[Any, Any, Any], is_dynamic: Callable[[Any], bool] = is_array
    ) -> tuple[Variant, list[Any]]:
        try:
            leaves, form = flatten(call)
        except ValueError:
            flatten(NamedCall(call, self._fun))  # For readable paths.
            raise
        entries, arrays = None, leaves
        if not JAX_TYPES.issuperset(map(type, leaves)):
            try:
                entries = entries_of(leaves, form, is_dynamic)
            except StaticFieldError:
                entries_of(*flatten(NamedCall(call, self._fun)), is_dynamic)  # Likewise.
                raise
            arrays = [leaf for leaf, entry in zip(leaves, entries) if entry is CHILD]  # noqa: B905
            if len(arrays) == len(leaves):
                entries = None
        variant = self._variants(form, entries)
        if self._options.mutate:
            if variant.dicts is None:
                variant.dicts = routes_to_dicts(functools.partial(form.unflatten, leaves))
            orders = key_orders(call, variant.dicts)
            # An eager `vmap` or `grad` would lose the arrays of its own caller, whose
            # objects can't be given new ones.
            spare = bool(variant.donated) and any(map(is_traced, arrays))
            if orders or spare:
                variant = self._variants(form, entries, orders, spare)
        if arrays is not leaves and not JAX_TYPES.issuperset(map(type, arrays)):
            self._check_numpy(leaves, form, variant, arrays)
        if variant.donated:
            arrays = distinct(arrays, variant.donated)
            if self._options.mutate:
                variant.refuse_before_donating(call, arrays)
        return variant, arrays

    def _check_numpy(
        self, leaves: list[Any], form: Form, variant: Variant, arrays: list[Any]
    ) -> None:
        warn_of_wrapping(
            leaves,
            lambda i: spelled(form.paths()[i], parameter_names(self._fun)),
            lambda i: id(leaves[i]) in {id(arrays[j]) for j in variant.reads(arrays)},
        )

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: Any, owner: type | None = None
    ) -> "Jitted[Q, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = issubclass(type(self._fun), (types.FunctionType, Mapped))
        if instance is None or self._bound or not binds:
            return self
        return Jitted(self._code, self._fun, (instance,))

    def __getattr__(self, name: str) -> Any:
        # A bound method is made on every call, so it looks these up only when asked.
        if name in ("__name__", "__qualname__", "__wrapped__") and vars(self).get("_bound"):
            method = types.MethodType(self._fun, self._bound[0])
            return method if name == "__wrapped__" else getattr(method, name)
        return super().__getattr__(name)

    def _recipe(self) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        return filter_jit, self._fun, self._options.given

    def __reduce__(self) -> Any:
        if self._bound:
            return getattr, (self._bound[0], self._fun.__name__)
        return super().__reduce__()


def _is_array_or_abstract(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class Lowered:
    """A lowered or compiled `filter_jit` function. It has the methods of JAX's own."""

    def __init__(self, function: Jitted[..., Any], variant: Variant, stage: Any) -> None:
        self._function = function
        self._variant = variant
        self._stage = stage

    def compile(self, *args: Any, **kwargs: Any) -> "Lowered":
        """Compile. The result is called like the function, with the same statics."""
        return Lowered(self._function, self._variant, self._stage.compile(*args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._function
        call = function._owner, function._bound + args, kwargs or None
        variant, arrays = function._prepare(call)
        if variant is not self._variant and variant.statics != self._variant.statics:
            trees = [
                form.unflatten(merge(entries, itertools.repeat("an array")))[1:]
                for form, entries in (self._variant.statics, variant.statics)
            ]
            heading = "Lower again: (args, kwargs) have other statics (lowered != given):"
            raise TypeError(listing(heading, diff(*trees)))
        if variant.orders != self._variant.orders:
            raise TypeError(
                "Lower again: the dicts have their keys in another order (lowered != "
                f"given): {self._variant.orders} != {variant.orders}"
            )
        return finish(self._stage(*arrays), call)

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("_stage"), name)
        if name == "out_tree":
            return jax.tree.structure(self.out_info)
        if name in ("out_info", "output_shardings", "output_formats"):
            form, entries = self._variant.statics
            return finish(value, form.unflatten(merge(entries, itertools.repeat(0))))
        return value


def _flatten(function: Jitted[..., Any]) -> tuple[Any, Any]:
    # An owner that is no pytree stays out of the leaves, where `jax.jit` would refuse it.
    closed = Identity(function._fun) if function._owner is None else None
    held = None if closed else function._fun, *function._bound
    entries = tuple(CHILD if _is_child(each) else freeze(each) for each in held)
    return list(filter(_is_child, held)), (function._code, closed, entries)


def _is_child(held: Any) -> bool:
    return held is not None and is_node(held)


def _unflatten(aux: Any, children: Any) -> Jitted[..., Any]:
    code, closed, entries = aux
    fun, *bound = merge(entries, children)
    return Jitted(code, closed.value if closed else fun, tuple(bound))


jtu.register_pytree_node(Jitted, _flatten, _unflatten)
