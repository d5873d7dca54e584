"""`jit` for functions whose arguments and results hold more than arrays."""

import collections
import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax
import jax.tree_util as jtu

from leafwise._compare import diff, listing
from leafwise._core import (
    CHILD,
    JAX_TYPES,
    Filtered,
    entries_of,
    flatten,
    freeze,
    is_array,
    is_node,
    merge,
)
from leafwise._transforms._donation import (
    Donated,
    distinct,
    donated_arguments,
    donated_leaves,
)
from leafwise._transforms._explain import Explainer
from leafwise._transforms._per_function import per_function

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

_Call = collections.namedtuple("_Call", "self args kwargs")


@overload
def filter_jit(
    fun: Callable[P, R],
    *,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    explain: bool = False,
) -> "Jitted[P, R]": ...
@overload
def filter_jit(
    *,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    explain: bool = False,
) -> "Callable[[Callable[P, R]], Jitted[P, R]]": ...
def filter_jit(
    fun: Callable[..., Any] | None = None,
    *,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    explain: bool = False,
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
        explain: Log a warning on the logger `leafwise` at each trace after the first,
            with the paths that caused it.
    """
    if fun is None:
        return functools.partial(
            filter_jit,
            donate_argnums=donate_argnums,
            donate_argnames=donate_argnames,
            explain=explain,
        )
    if not callable(fun):
        raise TypeError(
            f"filter_jit takes a callable, got {fun!r}. Give options by keyword."
        )
    donated = donated_arguments(fun, donate_argnums, donate_argnames)
    anchor = getattr(fun, "__func__", fun)
    name = getattr(fun, "__name__", type(fun).__name__)
    jitted = per_function(
        anchor if isinstance(anchor, types.FunctionType) else type(fun),
        (type(fun), name, donated is not None, explain),
        lambda function: _compile(
            function, name, donates=donated is not None, explain=explain
        ),
    )
    return Jitted((jitted, donated), fun)


def _compile(function: Any, name: str, *, donates: bool, explain: bool) -> Any:
    explainer = Explainer(name) if explain else None

    def run(key: tuple[Any, ...], *arrays: Any) -> Any:
        form, entries, gifts = key
        leaves = list(arrays)
        if gifts is not None:
            given, kept = iter(arrays[0]), iter(arrays[1:])
            leaves = [next(given if gift else kept) for gift in gifts]
        owner, args, kwargs = form.unflatten(
            leaves if entries is None else merge(entries, leaves)
        )
        callee = function if owner is None else owner
        if explainer:
            explainer.record(callee, owner, args, kwargs or {})
        result = callee(*args, **kwargs or {})
        leaves, form = flatten(result)
        # A result of arrays alone is rebuilt by JAX, without a call into Python.
        return result if all(map(is_array, leaves)) else Filtered.of(leaves, form, is_array)

    run.__name__ = run.__qualname__ = name
    return jax.jit(run, static_argnums=0, donate_argnums=1 if donates else ())


class Jitted(Generic[P, R]):
    """What `filter_jit` gives. It is a pytree, with the wrapped callable as its child."""

    def __init__(
        self, options: tuple[Any, Donated | None], fun: Any, bound: tuple[Any, ...] = ()
    ) -> None:
        self._jitted, self._donated = options
        self._fun = fun
        self._bound = bound
        # A plain function is known to the compiled code. Anything else may hold arrays.
        self._owner = None if type(fun) is types.FunctionType else fun
        if not bound:
            functools.update_wrapper(self, fun, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result = self._jitted(*self._arguments(args, kwargs))
        return result.tree() if type(result) is Filtered else result

    def lower(self, /, *args: Any, **kwargs: Any) -> "Lowered":
        """Lower for these arguments, in which a `ShapeDtypeStruct` may stand for an array."""
        key, *arrays = self._arguments(args, kwargs, _is_array_or_abstract)
        return Lowered(self, key, self._jitted.lower(key, *arrays))

    def _arguments(
        self, args: Any, kwargs: Any, is_dynamic: Callable[[Any], bool] = is_array
    ) -> Sequence[Any]:
        try:
            leaves, form = flatten((self._owner, self._bound + args, kwargs or None))
        except ValueError:
            flatten(_Call(self._owner, self._bound + args, kwargs))  # For readable paths.
            raise
        entries, arrays = None, leaves
        if not JAX_TYPES.issuperset(map(type, leaves)):
            entries = entries_of(leaves, form, is_dynamic)
            arrays = [leaf for leaf, entry in zip(leaves, entries) if entry is CHILD]  # noqa: B905
            if len(arrays) == len(leaves):
                entries = None
        if self._donated is None:
            return (form, entries, None), *arrays
        gifts = donated_leaves(form, sorted(kwargs), self._donated)
        if entries is not None:
            gifts = [
                gift for gift, entry in zip(gifts, entries, strict=True) if entry is CHILD
            ]
        kept = [array for array, gift in zip(arrays, gifts, strict=True) if not gift]
        given = [array for array, gift in zip(arrays, gifts, strict=True) if gift]
        return (form, entries, tuple(gifts)), distinct(given, kept), *kept

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: Any, owner: type | None = None
    ) -> "Jitted[Q, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or self._bound or self._owner is not None:
            return self
        return Jitted((self._jitted, self._donated), self._fun, (instance,))

    def __getattr__(self, name: str) -> Any:
        # A bound method is made on every call, so it looks these up only when asked.
        if name in ("__name__", "__qualname__", "__wrapped__") and vars(self).get("_bound"):
            method = types.MethodType(self._fun, self._bound[0])
            return method if name == "__wrapped__" else getattr(method, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        if self._bound:
            return getattr, (self._bound[0], self._fun.__name__)
        with contextlib.suppress(AttributeError):
            module: Any = inspect.getmodule(self._fun)
            if functools.reduce(getattr, self.__qualname__.split("."), module) is self:
                return self.__qualname__
        positions, names = self._donated or ((), ())
        return functools.partial(
            filter_jit, donate_argnums=positions, donate_argnames=names
        ), (self._fun,)

    def __repr__(self) -> str:
        return f"filter_jit({getattr(self._fun, '__qualname__', None) or self._fun!r})"


def _is_array_or_abstract(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class Lowered:
    """A lowered or compiled `filter_jit` function. It has the methods of JAX's own."""

    def __init__(self, function: Jitted[..., Any], key: Any, stage: Any) -> None:
        self._function = function
        self._key = key
        self._stage = stage

    def compile(self, *args: Any, **kwargs: Any) -> "Lowered":
        """Compile. The result is called like the function, with the same statics."""
        return Lowered(self._function, self._key, self._stage.compile(*args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key, *arrays = self._function._arguments(args, kwargs)
        if key != self._key:
            trees = [
                form.unflatten(
                    merge(
                        entries or [CHILD] * form.treedef.num_leaves,
                        itertools.repeat("an array"),
                    )
                )[1:]
                for form, entries, _ in (self._key, key)
            ]
            heading = "Lower again: (args, kwargs) have other statics (lowered != given):"
            raise TypeError(listing(heading, diff(*trees)))
        result = self._stage(*arrays)
        return result.tree() if type(result) is Filtered else result

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stage"), name)


def _flatten(function: Jitted[..., Any]) -> tuple[Any, Any]:
    # An owner that is no pytree stays out of the leaves, where `jax.jit` would refuse it.
    held = function._fun, *function._bound
    entries = tuple(CHILD if is_node(each) else freeze(each) for each in held)
    return list(filter(is_node, held)), ((function._jitted, function._donated), entries)


def _unflatten(aux: Any, children: Any) -> Jitted[..., Any]:
    fun, *bound = merge(aux[1], children)
    return Jitted(aux[0], fun, tuple(bound))


jtu.register_pytree_node(Jitted, _flatten, _unflatten)
