"""Carry the errors of the parameters over to any function of them, by the delta method."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_inexact, is_key, is_numeric
from leafwise.optimize._coordinates import Embedding, Template
from leafwise.optimize._errors._spread import Spread
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._objective import check_plain, linearize


@solver_modes()
def propagated(
    spread: Spread,
    params: Any,
    function: Callable[..., Any],
    jac: str | None,
    args: tuple[Any, ...],
) -> tuple[Any, Any]:
    """Give the value of `function(params, *args)`, and its standard error to first order."""
    xp = np if jac else jnp
    layouts: list[tuple[Template, list[int]]] = []

    def numbers(params: Any, args: tuple[Any, ...]) -> list[Any]:
        """Give the numbers in the result, and note where they belong."""
        result, arrays = Template(function(params, *args)), {}
        check_plain(result.leaves, functools.partial(result.name, "The result"))
        for index, leaf in enumerate(result.leaves):
            if is_numeric(leaf) and not is_key(leaf):
                array = xp.asarray(leaf)
                arrays[index] = array if is_inexact(array) else array.astype(float)
                result.leaves[index] = np.zeros(array.shape, array.dtype)  # Keep no tracer.
        layouts[:] = [(result, list(arrays))]
        return list(arrays.values())

    # A value of 0 says nothing of the step that a difference needs, but its error does.
    scale = np.fmax(np.abs(spread.values), np.nan_to_num(spread.errors(), posinf=0)) if jac else None
    options = {"jac": jac, "is_double": spread.is_double, "scale": scale, "floats": 0}
    values, slopes = linearize(
        numbers, params, spread.indices, spread.values, (args,), names=["args"], **options
    )
    [(result, indices)] = layouts
    outputs = Embedding(result.leaves, indices)

    def tree(vector: np.ndarray) -> Any:
        leaves = [
            array if is_inexact(result.leaves[i]) else array.astype(result.leaves[i].dtype)
            for i, array in zip(indices, outputs.arrays(vector), strict=True)
        ]
        return result.tree(indices, [leaf[()] for leaf in leaves])

    return tree(values), tree(spread.errors(slopes))
