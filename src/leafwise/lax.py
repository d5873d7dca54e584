"""JAX's control flow, for operands, carries and results that hold more than arrays.

Each function has the signature of its namesake in `jax.lax`. Arrays and Python numbers
are traced, and all other leaves are static. Where a carry or a branch changes
structure, the error lists the differences.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from leafwise._compare import Comparison, listing
from leafwise._core import Filtered, flatten, is_array, is_numeric
from leafwise._transforms import per_function

__all__ = ["cond", "first_true_index", "fori_loop", "scan", "switch", "while_loop"]

T = TypeVar("T")
Y = TypeVar("Y")

_ABSENT: Any = object()
_TYPES = Comparison(leaves="types")


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., T],
    false_fun: Callable[..., T],
    *operands: Any,
    operand: Any = _ABSENT,
) -> T:
    """Call `true_fun` or `false_fun` with `operands`.

    ```python
    from leafwise import lax

    result = lax.cond(True, lambda x: (x + 1, "m"), lambda x: (x - 1, "m"), 1.0)
    assert result == (2.0, "m")
    ```
    """
    branches = {"true_fun": true_fun, "false_fun": false_fun}
    return _branch(
        lambda calls, given: jax.lax.cond(pred, *calls, given), branches, operands, operand
    )


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., T]],
    *operands: Any,
    operand: Any = _ABSENT,
) -> T:
    """Call `branches[index]` with `operands`. The index is clamped to the branches."""
    named = {f"branches[{number}]": branch for number, branch in enumerate(branches)}
    return _branch(functools.partial(jax.lax.switch, index), named, operands, operand)


def while_loop(cond_fun: Callable[[T], Any], body_fun: Callable[[T], T], init_val: T) -> T:
    """Apply `body_fun` to the carry for as long as `cond_fun` holds.

    ```python
    from leafwise import lax

    state = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1]), (0, "steps"))
    assert state == (3, "steps")
    ```
    """
    test, body = _adapted(cond_fun, _as_test), _adapted(body_fun, _as_body)
    return jax.lax.while_loop(test, body, _wrap(init_val)).tree()


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Any, T], T],
    init_val: T,
    *,
    unroll: int | bool | None = None,
) -> T:
    """Apply `body_fun(i, carry)` for each `i` from `lower` up to `upper`."""
    body = _adapted(body_fun, _as_body)
    return jax.lax.fori_loop(lower, upper, body, _wrap(init_val), unroll=unroll).tree()


def scan(
    f: Callable[[T, Any], tuple[T, Y]],
    init: T,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[T, Y]:
    """Run `f(carry, x)` along the leading axis of `xs`; give the carry and stacked results.

    Leaves of `xs` that are no arrays go to every step as they are.
    """
    inputs = Filtered.of(*flatten(xs), is_array)
    carry, ys = jax.lax.scan(
        _adapted(f, _as_step), _wrap(init), inputs, length, reverse, unroll
    )
    return carry.tree(), ys.tree()


def first_true_index(condlist: Sequence[ArrayLike]) -> jax.Array:
    """Give the index of the first condition that holds, or `len(condlist)` if none does.

    ```python
    import jax.numpy as jnp
    from leafwise import lax

    x = jnp.array([-1.0, 0.0, 1.0])
    assert lax.first_true_index([x < 0, x < 1]).tolist() == [0, 1, 2]
    ```

    The conditions broadcast against each other.
    """
    index = jnp.asarray(len(condlist), jnp.int32)
    for number, condition in reversed(list(enumerate(condlist))):
        index = jnp.where(jnp.asarray(condition), number, index)
    return index


def _wrap(tree: Any) -> Filtered:
    return Filtered.of(*flatten(tree), is_numeric)


def _adapted(function: Any, adapt: Callable[[Any], Any]) -> Any:
    if not callable(function):
        raise TypeError(f"Expected a function, got {function!r}. Check the argument order.")
    return per_function(function, adapt, adapt)


def _as_test(function: Any) -> Any:
    return lambda carry: function(carry.tree())


def _as_branch(function: Any) -> Any:
    return lambda operands: _wrap(function(*operands.tree()))


def _as_body(function: Any) -> Any:
    def body(*arguments: Any) -> Filtered:
        *index, carry = arguments
        return _next_carry(carry, function(*index, carry.tree()))

    return body


def _as_step(function: Any) -> Any:
    def step(carry: Filtered, x: Filtered) -> tuple[Filtered, Filtered]:
        result = function(carry.tree(), x.tree())
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError("The function of scan must return (carry, y). y may be None.")
        return _next_carry(carry, result[0]), _wrap(result[1])

    return step


def _next_carry(carry: Filtered, result: Any) -> Filtered:
    wrapped = _wrap(result)
    if wrapped.aux != carry.aux or not all(
        map(_can_follow, carry.dynamic, wrapped.dynamic)
    ):
        heading = (
            "The carry must keep its structure, statics, shapes and dtypes (in != out):"
        )
        raise TypeError(listing(heading, list(_TYPES.differences(carry.tree(), result))))
    return wrapped


def _can_follow(before: Any, after: Any) -> bool:
    old, new = jax.typeof(before), jax.typeof(after)
    # JAX promotes a weakly typed carry, and traces again.
    return bool(old.shape == new.shape and (old.dtype == new.dtype or old.weak_type))


def _branch(
    run: Callable[[list[Any], Filtered], Filtered],
    branches: dict[str, Any],
    operands: Any,
    operand: Any,
) -> Any:
    if operand is not _ABSENT:
        if operands:
            raise TypeError("Give the operands by position or as operand=, not both.")
        operands = (operand,)
    given = _wrap(operands)
    calls = [_adapted(branch, _as_branch) for branch in branches.values()]
    try:
        return run(calls, given).tree()
    except TypeError as error:
        failure = error
    # If a branch itself raised, it does so again here.
    results = {
        name: jax.eval_shape(call, given).tree()
        for name, call in zip(branches, calls, strict=True)
    }
    (first_name, first), *others = results.items()
    for name, result in others:
        if found := list(_TYPES.differences(first, result)):
            heading = f"All branches must give the same types ({first_name} != {name}):"
            raise TypeError(listing(heading, found))
    raise failure
