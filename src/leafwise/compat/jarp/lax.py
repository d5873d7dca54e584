"""The control flow of `leafwise.lax`, which runs in Python where it can't be traced.

Each function falls back as [`fallback_jit`][leafwise.compat.jarp.fallback_jit] does.
"""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from leafwise import lax
from leafwise._core.leaves import is_numeric
from leafwise.compat.jarp._fallback import with_fallback
from leafwise.lax import first_true_index

__all__ = ["cond", "first_true_index", "fori_loop", "switch", "while_loop"]

P = ParamSpec("P")
T = TypeVar("T")

# These functions live for good, so they keep few of their callers' statics.
_REMEMBERED_STATICS = 16


def _tried_after(traced: Callable[..., Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    return lambda plain: with_fallback(traced, plain, is_numeric, _REMEMBERED_STATICS)


@_tried_after(lax.cond)
def cond(
    pred: Any,
    true_fun: Callable[..., T],
    false_fun: Callable[..., T],
    *operands: Any,
    **operand: Any,
) -> T:
    """Call `true_fun` or `false_fun` with `operands`."""
    return (true_fun if pred else false_fun)(*operands, *operand.values())


@_tried_after(lax.switch)
def switch(
    index: Any, branches: Sequence[Callable[..., T]], *operands: Any, **operand: Any
) -> T:
    """Call `branches[index]` with `operands`. The index is clamped to the branches."""
    chosen = branches[min(max(int(index), 0), len(branches) - 1)]
    return chosen(*operands, *operand.values())


@_tried_after(lax.while_loop)
def while_loop(cond_fun: Callable[[T], Any], body_fun: Callable[[T], T], init_val: T) -> T:
    """Apply `body_fun` to the carry for as long as `cond_fun` holds."""
    carry = init_val
    while cond_fun(carry):
        carry = body_fun(carry)
    return carry


@_tried_after(lax.fori_loop)
def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, T], T],
    init_val: T,
    *,
    unroll: int | bool | None = None,
) -> T:
    """Apply `body_fun(i, carry)` for each `i` from `lower` up to `upper`."""
    carry = init_val
    for index in range(lower, upper):
        carry = body_fun(index, carry)
    return carry
