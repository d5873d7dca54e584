"""`grad` for trees that hold more than parameters."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, overload

import jax
import jax.numpy as jnp

from leafwise._core.leaves import is_array, is_inexact, is_key, is_numeric
from leafwise._core.traversal import Filtered, flatten
from leafwise._select import free_steps, settings_of
from leafwise._transforms._per_function import note_recipe
from leafwise._transforms._transformed import check_callable
from leafwise._transforms._watch import warn_of_hidden_tracer

P = ParamSpec("P")


@overload
def filter_value_and_grad(
    fun: Callable[P, Any], *, has_aux: bool = False, free: Any = None
) -> Callable[P, tuple[Any, Any]]: ...
@overload
def filter_value_and_grad(
    *, has_aux: bool = False, free: Any = None
) -> Callable[[Callable[P, Any]], Callable[P, tuple[Any, Any]]]: ...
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
    def value_and_grad(tree: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, form = flatten(tree)
        settings = settings_of(form, free_steps(tree, free, tell_ints=True))
        chosen = {
            i: leaf
            for i, leaf in enumerate(leaves)
            if settings[i].free and is_inexact(leaf)
        }
        if not chosen:
            raise ValueError(
                "The first argument has no free float or complex leaf to differentiate. "
                "Write 1.0 for 1, and check free= and trainable=False."
            )

        def of_chosen(values: dict[int, Any]) -> tuple[Any, Filtered]:
            merged = form.unflatten([values.get(i, leaf) for i, leaf in enumerate(leaves)])
            result = fun(merged, *args, **kwargs)
            if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError("With has_aux=True, the function must return (value, aux).")
            value, aux = result if has_aux else (result, None)
            parts = flatten(aux)
            warn_of_hidden_tracer(aux, *parts)
            return value, Filtered.of(*parts, is_array)

        (value, aux), found = jax.value_and_grad(of_chosen, has_aux=True)(chosen)
        gradient = [
            found[i] if i in found else _no_gradient(leaf) for i, leaf in enumerate(leaves)
        ]
        return (value, aux.tree()) if has_aux else value, form.unflatten(gradient)

    return note_recipe(value_and_grad, filter_value_and_grad, has_aux=has_aux, free=free)


@overload
def filter_grad(
    fun: Callable[P, Any], *, has_aux: bool = False, free: Any = None
) -> Callable[P, Any]: ...
@overload
def filter_grad(
    *, has_aux: bool = False, free: Any = None
) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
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

    Args:
        fun: A function with a real scalar result.
        has_aux: Whether `fun` returns `(value, aux)`. The result is then
            `(gradient, aux)`, and `aux` may be any tree.
        free: Which parts to differentiate, as in [`ravel`][leafwise.tree.ravel].
    """
    if fun is None:
        return functools.partial(filter_grad, has_aux=has_aux, free=free)
    both = filter_value_and_grad(fun, has_aux=has_aux, free=free)

    @functools.wraps(fun, updated=())
    def grad(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return note_recipe(grad, filter_grad, has_aux=has_aux, free=free)


def _no_gradient(leaf: Any) -> Any:
    # `optax.apply_updates` adds to every leaf, so it needs zeros where it could add.
    return jnp.zeros_like(leaf) if is_numeric(leaf) and not is_key(leaf) else None
