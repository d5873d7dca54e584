"""Tell of integers that a conversion would change."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves._arrays import dtype_name, is_array, is_jax_array, is_traced
from leafwise._core.support import warn

_MAY_BE_WIDE = frozenset({np.ndarray, np.memmap, np.int64, np.uint64})
_NARROWED = {
    np.dtype(np.int64): np.iinfo(np.int32),
    np.dtype(np.uint64): np.iinfo(np.uint32),
}


def warn_of_wrapping(
    leaves: Sequence[Any],
    name: Callable[[int], str],
    is_read: Callable[[int], bool] = lambda _: True,
) -> None:
    """Warn of the first NumPy leaf whose integers a transform is about to wrap around.

    It is not refused, since the function may never read that leaf.
    """
    if _MAY_BE_WIDE.isdisjoint(map(type, leaves)) or jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return
    for index, leaf in enumerate(leaves):
        limits = type(leaf) in _MAY_BE_WIDE and leaf.size and _NARROWED.get(leaf.dtype)
        if limits and (int(leaf.min()) < limits.min or int(leaf.max()) > limits.max):
            if not is_read(index):
                continue
            warn(
                f"{name(index)} holds an integer that {dtype_name(limits.dtype)} can't hold, "
                "so JAX wraps it around. Enable x64, subtract an offset, or leave it out."
            )
            return


def check_narrowing(leaf: Any, where: Callable[[], str]) -> None:
    """Refuse a NumPy array whose integers JAX would wrap around."""
    if is_array(leaf) and not is_jax_array(leaf):
        check_exact(
            leaf, [jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))], where
        )


def check_exact(leaf: Any, dtypes: Sequence[Any], where: Callable[[], str]) -> None:
    """Refuse a concrete leaf that would lose more than precision in one of `dtypes`."""
    if hasattr(leaf, "mask"):
        raise TypeError(
            f"{where()} is a masked array, and JAX has no masks. Use .filled()."
        )
    if (
        is_traced(leaf)
        or not is_array(leaf)
        or leaf.dtype.kind not in "iu"
        or not leaf.size
    ):
        return
    for dtype in dtypes:
        if not _always_fits(leaf.dtype, dtype) and not _fits(leaf, dtype):
            raise ValueError(
                f"{where()} holds an integer that {dtype_name(dtype)} can't hold exactly. "
                "Enable x64 and use wider dtypes, or keep it out, as ravel's free= does."
            )


def _always_fits(source: Any, target: Any) -> bool:
    limits = np.iinfo(source)
    if jnp.issubdtype(target, jnp.inexact):
        return bool(limits.bits <= jnp.finfo(target).nmant + 1)
    return bool(np.can_cast(source, target))


def _fits(leaf: Any, dtype: Any) -> bool:
    # A placed array is tested on its devices, so that one bool reaches the host.
    xp: Any = jnp if is_jax_array(leaf) and leaf.committed else np
    values = xp.asarray(leaf)
    with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
        cast = values.astype(dtype).real
        # A cast that saturates or wraps could come back to the same integer.
        in_range = (cast < 0) == (values < 0)
        if jnp.issubdtype(dtype, jnp.inexact):
            in_range &= xp.isfinite(cast) & (cast / 2 != (np.iinfo(leaf.dtype).max + 1) / 2)
        return bool((in_range & (cast.astype(leaf.dtype) == values)).all())
