"""Tell the user where leaves that meet in one array would lose their integers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import check_exact, dtype_name, is_array, is_traced
from leafwise._core.support import warn

_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def check_promotion(column: Sequence[Any], where: Callable[[], str]) -> None:
    """Check that the common dtype of some numeric leaves holds the integers of each."""
    if len({getattr(leaf, "dtype", type(leaf)) for leaf in column}) == 1:
        return
    try:
        dtype = jnp.result_type(*column)
    except (TypeError, ValueError, OverflowError):
        return  # The operation itself fails in the same way, and names the path.
    has_array = any(map(is_array, column))
    for leaf in column:
        # A literal beside an array of floats is meant as a float.
        if is_array(leaf) or not has_array or jnp.issubdtype(dtype, jnp.integer):
            _check_integers(leaf, dtype, where)
        if is_traced(leaf) and _may_wrap(jax.typeof(leaf), dtype):
            warn(
                f"{where()} mixes {dtype_name(leaf.dtype)} with a signed integer. That "
                f"gives {dtype_name(dtype)}, in which large values wrap around. Cast the "
                "leaves to one dtype first."
            )


def check_assignment(column: Sequence[Any], where: Callable[[], str]) -> None:
    """Check that the first leaf's dtype holds the second leaf, but for rounding."""
    target, value = column
    if not np.ndim(target):  # A shared number is promoted as it gets its axis.
        check_promotion(column, where)
    elif target.dtype != getattr(value, "dtype", None):
        dtype, given = jax.typeof(target).dtype, jnp.result_type(value)
        if _kind(given) > _kind(dtype) or len(_KINDS) == _kind(dtype):
            raise TypeError(
                f"{where()} is {dtype_name(dtype)}, which can't hold the "
                f"{dtype_name(given)} that is put there. Cast one of them first."
            )
        _check_integers(value, dtype, where)


def _kind(dtype: Any) -> int:
    """Rank a dtype above those whose values it can hold. Keys come last."""
    ranks = (rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind))
    return next(ranks, len(_KINDS))


def _may_wrap(source: Any, target: Any) -> bool:
    both = all(jnp.issubdtype(each, jnp.integer) for each in (source.dtype, target))
    return both and not source.weak_type and not np.can_cast(source.dtype, target)


def _check_integers(leaf: Any, dtype: Any, where: Callable[[], str]) -> None:
    try:
        with jax.transfer_guard("allow"):
            check_exact(leaf if is_array(leaf) else np.asarray(leaf), [dtype], str)
    except ValueError:
        message = (
            f"{where()} holds an integer that {dtype_name(dtype)}, the dtype of the "
            "result, can't hold exactly. Cast the leaves to one dtype that holds them."
        )
        if jnp.issubdtype(dtype, jnp.integer):
            raise ValueError(message) from None
        warn(message)
