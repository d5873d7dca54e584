"""Decide whether NumPy or JAX works on some leaves that meet, and refuse what would be lost."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import (
    dtype_name,
    is_array,
    is_jax_array,
    is_key,
    is_numeric,
    is_shaped,
    is_traced,
    refuse_lossy,
    why_unreadable,
)

Where = Callable[[], str]

ERRORS = TypeError, ValueError, OverflowError
_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


@contextlib.contextmanager
def naming(where: Where) -> Iterator[None]:
    """Add a leaf's path to an error about its shape or dtype."""
    try:
        yield
    except ERRORS as error:
        if isinstance(error, ValueError) and type(error) is not ValueError:
            error.add_note(f"At {where()}.")  # JAX's own, as for strict promotion.
            raise
        raise ValueError(f"At {where()}: {str(error).splitlines()[0]}") from error


def is_numpy(leaf: Any) -> bool:
    """Tell whether `leaf` is a NumPy array or scalar of any dtype, such as strings or dates."""
    return issubclass(type(leaf), (np.ndarray, np.generic))


def refuse_foreign(leaf: Any, where: Where) -> None:
    """Refuse an array that neither JAX nor NumPy can split and join without a loss."""
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(f"{where()} is a masked array. Use .filled() first.")
    if not (is_jax_array(leaf) or is_numpy(leaf)) and is_shaped(leaf):
        raise TypeError(
            f"{where()} is a {type(leaf).__name__}, not a JAX or NumPy array. Convert it "
            "first, as np.asarray and leafwise.torch.to_jax do, or make it static."
        )


def _needs_numpy(leaves: Sequence[Any]) -> bool:
    """Tell whether some leaves are NumPy's. Beside a JAX array, only if JAX would change one."""
    ours = list(filter(is_numpy, leaves))
    if not any(map(is_jax_array, leaves)):
        return bool(ours)
    with np.errstate(all="ignore"):
        cast = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in ours]
    return any(((x != y) & (x == x)).any() for x, y in zip(ours, cast, strict=True))


def checked(column: Any, control: Sequence[Any], where: Where, keeps_first: bool) -> Any:
    """Give the library for a column, and the column for it, if the result's dtype holds it.

    That dtype is the common one, or with `keeps_first` that of the first leaf.
    """
    keeps_first = keeps_first and np.ndim(column[0]) > 0  # A shared number is promoted.
    xp: Any = jnp
    is_readable = not any(is_key(x) or why_unreadable(x) for x in (*control, *column))
    if is_readable and _needs_numpy(column[:1] if keeps_first else column):
        xp, column = np, [jax.device_get(x) if is_jax_array(x) else x for x in column]
    if not all(map(is_numeric, column)):
        if xp is jnp:
            raise TypeError(
                f"{where()} holds values that JAX can't trace, so a traced index or mask can't "
                "choose among them. Use a leafwise.Enum, or do this outside the trace."
            )
        # Strings get the widest dtype, also in `put`, where NumPy would cut them short.
        column, keeps_first = list(map(np.asarray, column)), False
    with naming(where):
        dtype = xp.result_type(*column[: 1 if keeps_first else None])
    if keeps_first and _kind(given := xp.result_type(column[1])) != _kind(dtype):
        if not _kind(given) < _kind(dtype) < len(_KINDS):
            raise TypeError(
                f"{where()} is {dtype_name(dtype)}, which can't hold the "
                f"{dtype_name(given)} that is put there. Cast one of them first."
            )
    if _kind(dtype) < len(_KINDS):
        with jax.transfer_guard("allow"):
            _refuse_losses(xp, column, dtype, where, keeps_first)
    return xp, [np.asarray(leaf, dtype) for leaf in column] if xp is np else column


def _refuse_losses(xp: Any, column: Any, dtype: Any, where: Where, is_cast: bool) -> None:
    leaves = [leaf for leaf in column if type(leaf) not in (int, float)]
    # An int literal beside an array of floats is meant as a float.
    as_float = any(map(is_array, leaves)) and jnp.issubdtype(dtype, jnp.inexact)
    for cls in (int, float):
        # Python numbers are tested together, so a tiny one beside others is only rounded.
        if numbers := [leaf for leaf in column if type(leaf) is cls]:
            array = np.array(numbers, float if as_float else None)
            leaves += [array] if is_array(array) else numbers
    for leaf in leaves:
        if xp is jnp and not is_jax_array(leaf):
            refuse_lossy(leaf, where)  # JAX narrows it before it promotes it.
        refuse_lossy(leaf, where, dtype)
        if is_traced(leaf) and not is_cast and _may_wrap(jax.typeof(leaf), dtype):
            raise TypeError(
                f"{where()} mixes {dtype_name(leaf.dtype)} with a signed integer. That gives "
                f"{dtype_name(dtype)}, in which large values wrap around. Cast the leaves to "
                "one dtype first."
            )


def _kind(dtype: Any) -> int:
    """Rank a dtype above those whose values it can hold. Keys and strings come last."""
    ranks = (rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind))
    return next(ranks, len(_KINDS))


def _may_wrap(source: Any, target: Any) -> bool:
    both = all(jnp.issubdtype(each, jnp.integer) for each in (source.dtype, target))
    return both and not source.weak_type and not np.can_cast(source.dtype, target)
