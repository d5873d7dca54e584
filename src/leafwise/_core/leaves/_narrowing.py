"""Refuse numbers that would lose more than their last digits in another dtype."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves._arrays import (
    dtype_name,
    is_array,
    is_jax_array,
    is_key,
    is_numeric,
    why_unreadable,
)

_MAY_BE_WIDE = frozenset({np.ndarray, np.memmap, np.int64, np.uint64})
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def refuse_lossy(leaf: Any, where: Callable[[], str], dtype: Any = None) -> None:
    """Refuse numbers that `dtype` can't hold. By default, it is the one that JAX picks.

    An integer must stay exact. A float may round, but not to infinity, nor a whole array to
    zero. A tiny entry beside larger ones, as in the tail of a kernel, is only rounded.
    Whatever is not a number, or can't be read, passes.
    """
    if type(leaf) is float and (dtype is None or dtype in (np.float32, np.float64)):
        # Trees of Python floats are common, and the general test takes 20 NumPy calls.
        if leaf == 0 or _SMALLEST <= abs(leaf) <= _LARGEST:
            return
    if not is_numeric(leaf) or is_key(leaf) or why_unreadable(leaf):
        return
    if hasattr(leaf, "mask"):
        raise TypeError(
            f"{where()} is a masked array, and JAX has no masks. Use .filled()."
        )
    # A placed array is tested on its devices, so that one bool reaches the host.
    xp: Any = jnp if is_jax_array(leaf) and leaf.committed else np
    source = (leaf if is_array(leaf) else np.asarray(leaf)).dtype.newbyteorder("=")
    is_huge = source.hasobject  # A Python int beyond 64 bits.
    if dtype is None:
        dtype = jax.dtypes.canonicalize_dtype(int if type(leaf) is int else source)
    if not is_huge and (_always_fits(source, dtype) or _fits(xp.asarray(leaf), dtype, xp)):
        return
    lost = (
        "a number that {} can't hold: it would become zero, infinite or another number"
        if jnp.issubdtype(source, jnp.inexact)
        else "an integer that {} can't hold exactly"
    )
    raise ValueError(
        f"{where()} holds {lost.format(dtype_name(np.dtype(dtype)))}. Enable x64, choose "
        "another unit or offset, or convert it yourself with .astype()."
    )


def refuse_wrapping(leaves: Sequence[Any], name: Callable[[int], str]) -> None:
    """Refuse NumPy integers that JAX would wrap around. It is quick enough for each call."""
    if _MAY_BE_WIDE.isdisjoint(map(type, leaves)):
        return
    for index, leaf in enumerate(leaves):
        if type(leaf) in _MAY_BE_WIDE and leaf.dtype.kind in "iu":
            refuse_lossy(leaf, functools.partial(name, index))


def _always_fits(source: Any, target: Any) -> bool:
    if source.kind in "iu" and jnp.issubdtype(target, jnp.inexact):
        # NumPy calls the cast from int64 to float64 safe.
        return bool(8 * source.itemsize <= jnp.finfo(target).nmant + 1)
    return bool(np.can_cast(source, target))


def _fits(values: Any, dtype: Any, xp: Any) -> bool:
    with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
        if values.dtype.kind == "c":
            if jnp.issubdtype(dtype, jnp.complexfloating):
                return _fits(xp.stack([values.real, values.imag]), dtype, xp)
            return not values.imag.any() and _fits(values.real, dtype, xp)
        cast, to_float = values.astype(dtype).real, jnp.issubdtype(dtype, jnp.inexact)
        if to_float and values.dtype.kind not in "iu":
            finite = xp.isfinite(values)
            is_erased = (finite & (values != 0)).any() and not (finite & (cast != 0)).any()
            return not is_erased and bool((xp.isfinite(cast) == finite).all())
        # A cast that wraps or saturates could come back to the same number.
        kept = (cast.astype(values.dtype) == values) & ((cast < 0) == (values < 0))
        if to_float:
            kept &= xp.isfinite(cast) & (cast / 2 != (np.iinfo(values.dtype).max + 1) / 2)
        return bool(kept.all())
