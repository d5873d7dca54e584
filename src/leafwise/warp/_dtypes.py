"""Warp's element types, in terms of JAX's dtypes and trailing axes."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import warp as wp

from leafwise._core.leaves import dtype_name

Shape = tuple[int, ...]

MAX_AXES = 4
"""The most axes that a Warp array has, besides those of its elements."""

_BUILTINS: dict[Any, Any] = {float: wp.float32, int: wp.int32, bool: wp.bool}


def split(element: Any) -> tuple[Any, Shape]:
    """Give the scalar type and the shape of an element type. A generic size is 0."""
    if wp.types.type_is_composite(element):
        # Warp has no functions that read these two.
        scalar, shape = element._wp_scalar_type_, tuple(element._shape_)
        return _BUILTINS.get(scalar, scalar), shape
    return _BUILTINS.get(element, element), ()


# Warp's named types, such as `vec3f`, print better, and pass a test with `is`.
_NAMED = {
    split(t): t for n, t in vars(wp).items() if re.fullmatch(r"(vec|mat)\d+[a-z]+", n)
}


def compose(scalar: Any, shape: Shape) -> Any:
    """Give the scalar, vector or matrix type of this shape."""
    if not shape or (scalar, shape) in _NAMED:
        return _NAMED.get((scalar, shape), scalar)
    if len(shape) == 1:
        return wp.types.vector(shape[0], scalar)
    return wp.types.matrix(shape, scalar)


def fits(sizes: Sequence[int], shape: Shape) -> bool:
    """Tell whether an element can have `shape`. A size of 0 or -1 stands for any."""
    return len(sizes) == len(shape) and all(
        found and size in (-1, 0, found) for size, found in zip(sizes, shape, strict=True)
    )


def type_name(element: Any) -> str:
    """Name a Warp type for a message, without its module."""
    return re.sub(r"\bwarp\.(\w+\.)*", "", wp.types.type_repr(element))


def warp_scalar(dtype: Any, where: str) -> Any:
    """Give Warp's scalar type for a dtype of JAX or NumPy."""
    try:
        return wp.dtype_from_jax(np.dtype(dtype).newbyteorder("="))
    except TypeError:
        raise TypeError(
            f"Warp has no type for {dtype_name(dtype)}, the dtype of {where}. Cast it to a "
            "real, integer or bool dtype; give a complex array as its two parts."
        ) from None


def jax_dtype(element: Any, where: str) -> np.dtype:
    """Give the dtype of the scalars in an element type."""
    try:
        return np.dtype(wp.dtype_to_jax(split(element)[0]))
    except TypeError:
        raise TypeError(
            f"JAX has no dtype for {type_name(element)}, the type of {where}. "
            "Use scalars, vectors or matrices, with one array for each field of a struct."
        ) from None


def is_float(element: Any) -> bool:
    """Tell whether an element type can carry a gradient."""
    return bool(wp.types.type_is_float(split(element)[0]))


def refuse_narrowing(element: Any, where: str) -> None:
    """Refuse an element type that JAX lacks, or would narrow in its current mode."""
    dtype = jax_dtype(element, where)
    if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(
            f"JAX would narrow {where} from {dtype_name(dtype)} to {dtype_name(narrow)}. "
            'Run jax.config.update("jax_enable_x64", True), or use a 32-bit type.'
        )


def widens(source: Any, target: Any) -> bool:
    """Tell whether `target` holds every value of `source` exactly."""
    if jnp.issubdtype(source, jnp.integer) and jnp.issubdtype(target, jnp.floating):
        # NumPy calls the cast from int64 to float64 safe.
        return bool(jnp.iinfo(source).bits <= jnp.finfo(target).nmant + 1)
    return bool(np.can_cast(source, target))
