"""`grad` for trees that hold more than parameters."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, overload

import jax
import jax.numpy as jnp

from leafwise._core.leaves import is_array, is_inexact, is_key, is_numeric
from leafwise._core.traversal import flatten
from leafwise._select import free_steps, settings_of
from leafwise._transforms._callables import note_recipe
from leafwise._transforms._graph import build, every_object, split
from leafwise._transforms._outcome import call_watched
from leafwise._transforms._transformed import check_callable
from leafwise._transforms._watch import hand_back
from leafwise._vectors import Packed, zero_untrainable

P = ParamSpec("P")
T = TypeVar("T")
Loss = Callable[Concatenate[Any, P], Any]
Yes = Literal[True]
No = Literal[False]


# Protocols, since mypy can't pass a generic `Callable` on to `filter_jit`.
class _Function(Protocol):
    def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...


class Grad(_Function, Protocol[P]):
    """Gives a gradient, which has the class of the first argument."""

    def __call__(self, tree: T, /, *args: P.args, **kwargs: P.kwargs) -> T: ...


class GradAndAux(_Function, Protocol[P]):
    """Gives `(gradient, aux)`."""

    def __call__(self, tree: T, /, *args: P.args, **kwargs: P.kwargs) -> tuple[T, Any]: ...


class Both(_Function, Protocol[P]):
    """Gives `(value, gradient)`."""

    def __call__(self, tree: T, /, *args: P.args, **kwargs: P.kwargs) -> tuple[Any, T]: ...


@overload
def filter_value_and_grad(
    fun: Loss[P], *, has_aux: bool = False, free: Any = None
) -> Both[P]: ...
@overload
def filter_value_and_grad(
    *, has_aux: bool = False, free: Any = None
) -> Callable[[Loss[P]], Both[P]]: ...
def filter_value_and_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, free: Any = None
) -> Any:
    """Like [`filter_grad`][leafwise.filter_grad], and gives `(value, gradient)`.

    With `has_aux`, it gives `((value, aux), gradient)`.
    """
    if fun is None:
        return functools.partial(filter_value_and_grad, has_aux=has_aux, free=free)
    check_callable("filter_grad", fun)

    @functools.wraps(fun, updated=())
    def value_and_grad(tree: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves, form = flatten(tree)
        settings = settings_of(form, free_steps(tree, free))
        chosen = {i: x for i, x in enumerate(leaves) if settings[i].free and is_inexact(x)}
        if not chosen:
            raise ValueError(
                "The first argument has no free float or complex leaf to differentiate. "
                "Write 1.0 for 1, and check free= and trainable=False."
            )

        rest: list[Any] = []

        def of_chosen(values: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
            merged = [values.get(i, leaf) for i, leaf in enumerate(leaves)]

            def copy() -> Any:
                # As under `jax.grad`, only this argument is a copy, with each part its own.
                copied = form.unflatten(merged)
                return (None, (copied, *args), kwargs), every_object(copied)

            watch = call_watched(
                fun, copy, every_object(tree), " in aux, with has_aux=True"
            )
            result = watch.result
            if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError("With has_aux=True, the function must return (value, aux).")
            value, aux = result if has_aux else (result, None)
            parts, _, graph = split([aux])
            rest[:] = graph, parts, watch.assigned  # JAX would refuse a string in `aux`.
            return value, {i: x for i, x in enumerate(parts) if is_array(x)}

        (value, arrays), found = jax.value_and_grad(of_chosen, has_aux=True)(chosen)
        graph, parts, assigned = rest
        (aux,), _ = build(graph, [arrays.get(i, x) for i, x in enumerate(parts)])
        gradient = form.unflatten(
            _of_free(found[i], settings[i].entries) if i in found else _no_gradient(leaf)
            for i, leaf in enumerate(leaves)
        )
        if Packed in form.classes:  # Its fields share a leaf.
            gradient = zero_untrainable(gradient)
        result = (value, aux) if has_aux else value, gradient
        return hand_back(tree, result, assigned)

    return note_recipe(value_and_grad, filter_value_and_grad, has_aux=has_aux, free=free)


@overload
def filter_grad(fun: Loss[P], *, has_aux: No = False, free: Any = None) -> Grad[P]: ...
@overload
def filter_grad(fun: Loss[P], *, has_aux: Yes, free: Any = None) -> GradAndAux[P]: ...
@overload
def filter_grad(
    *, has_aux: No = False, free: Any = None
) -> Callable[[Loss[P]], Grad[P]]: ...
@overload
def filter_grad(
    *, has_aux: Yes, free: Any = None
) -> Callable[[Loss[P]], GradAndAux[P]]: ...
@overload
def filter_grad(fun: Any = None, *, has_aux: bool, free: Any = None) -> Any: ...
def filter_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, free: Any = None
) -> Any:
    """Differentiate `fun` by the float and complex leaves of its first argument.

    ```python
    import leafwise as lw

    gradient = lw.filter_grad(lambda m: m["w"] ** m["n"])({"w": 3.0, "n": 2})
    assert gradient == {"w": 6.0, "n": 0}
    ```

    The gradient is a tree like the argument, which Optax takes as it is. Ints, enums
    and `trainable=False` fields get zeros; typed keys and other leaves get `None`.
    Weight decay moves a leaf even so: spare them with `optax.masked` and `tree.mask`.

    As under `jax.grad`, only the first argument is copied, so none of its parts is the same
    object as a part of another argument. The gradient by a complex leaf is JAX's, which is
    the conjugate of the direction of steepest ascent.

    Args:
        fun: A function with a real scalar result.
        has_aux: Whether `fun` returns `(value, aux)`. The result is then
            `(gradient, aux)`, and `aux` may be any tree.
        free: Which parts to differentiate, as in [`ravel`][leafwise.tree.ravel]. In a
            prefix tree, a boolean array marks the free entries of its leaf.

    Raises:
        TypeError: `fun` assigns to a field of its first argument and does not return that
            object in `aux`, or it stores a traced array in any other object.
    """
    if fun is None:
        return functools.partial(filter_grad, has_aux=has_aux, free=free)
    both = filter_value_and_grad(fun, has_aux=has_aux, free=free)

    @functools.wraps(fun, updated=())
    def grad(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return note_recipe(grad, filter_grad, has_aux=has_aux, free=free)


def _of_free(gradient: Any, entries: Any) -> Any:
    # Not a product, since a held entry's gradient may be NaN.
    return gradient if entries is None else jnp.where(entries, gradient, 0)


def _no_gradient(leaf: Any) -> Any:
    # `optax.apply_updates` adds to every leaf, so it needs zeros where it could add.
    return jnp.zeros_like(leaf) if is_numeric(leaf) and not is_key(leaf) else None
