"""Ask a user's factory what to run for the scalar types of a call's arrays."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import warp as wp

from leafwise._core.support import signature_of
from leafwise._text import brief
from leafwise.warp import _dtypes


def scalars_of(arrays: Mapping[str, Any]) -> tuple[Any, ...]:
    """Give Warp's scalar type for each array. The keys name the arrays in messages."""
    scalars = {where: _dtypes.warp_scalar(x.dtype, where) for where, x in arrays.items()}
    for where, scalar in scalars.items():
        _dtypes.refuse_narrowing(scalar, where)
    return tuple(scalars.values())


def call_factory(factory: Callable[..., Any], scalars: tuple[Any, ...], where: str) -> Any:
    """Give `factory(*scalars)`, and explain a wrong number of parameters."""
    signature = signature_of(factory)
    try:
        signature.bind(*scalars)
    except TypeError:
        raise TypeError(
            f"The call's arrays have the scalar types "
            f"({', '.join(map(_dtypes.type_name, scalars))}), but {where} takes "
            f"({', '.join(signature.parameters)}). Give it one parameter for each input "
            "array, and pass the arrays by position."
        ) from None
    return factory(*scalars)


def by_scalars(factory: Any, prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Map a call's arguments to `prepare(function, scope)`, made once per set of dtypes."""
    if not callable(factory) or isinstance(factory, wp.Kernel):
        raise TypeError(
            f"generic=True needs a function of Warp scalar types, got {brief(factory)}. "
            "For a Warp kernel, use jax_kernel."
        )
    where = f"the factory {getattr(factory, '__name__', None) or brief(factory)}"

    @functools.cache
    def prepared(scalars: tuple[Any, ...]) -> Any:
        function = call_factory(factory, scalars, where)
        if function is None:
            raise TypeError(f"With generic=True, {where} must return the function to call.")
        # An annotation that is a string may name the factory's arguments.
        return prepare(function, signature_of(factory).bind(*scalars).arguments)

    def find(args: Sequence[Any]) -> Any:
        arrays = {
            f"argument {position} of the call to {where}": each
            for position, each in enumerate(args)
            if isinstance(each, (jax.Array, np.ndarray))
        }
        return prepared(scalars_of(arrays))

    return find
