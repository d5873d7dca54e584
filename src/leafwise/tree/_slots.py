"""What `ravel` and `pack` record of each leaf, and check before joining them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.tree._arrays import (
    JAX_TYPES,
    dtype_name,
    is_array,
    is_inexact,
    is_jax_array,
    is_traced,
)

_concrete_types: set[type] = set()


def array_slot(leaf: Any) -> tuple[Any, ...] | None:
    """Give the shape, dtype and committed sharding of an array or a Python float.

    The dtype is the one JAX would give it. Any other leaf gives `None`.
    """
    if is_jax_array(leaf):
        placed = not is_traced(leaf) and leaf.committed
        return leaf.shape, leaf.dtype, leaf.sharding if placed else None
    if is_array(leaf):
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")), None
    if is_inexact(leaf):
        return (), jnp.result_type(complex if isinstance(leaf, complex) else float), None
    return None


def array_slots(leaves: Sequence[Any]) -> tuple[list[Any], bool]:
    """Give each leaf's `array_slot`, and whether all are concrete JAX arrays."""
    types = set(map(type, leaves))
    if not types <= _concrete_types:
        slots = list(map(array_slot, leaves))
        _concrete_types.update(
            cls for cls in types & JAX_TYPES if not issubclass(cls, jax.core.Tracer)
        )
        return slots, types <= _concrete_types
    return [(x.shape, x.dtype, x.sharding if x.committed else None) for x in leaves], True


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
