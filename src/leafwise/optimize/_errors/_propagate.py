"""Carry the errors of the parameters over to any function of them, by the delta method."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_inexact, is_key, is_numeric
from leafwise.optimize._coordinates import Embedding, Template
from leafwise.optimize._errors._spread import Spread
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._objective import check_plain, linearize


@solver_modes()
def propagate(spread: Spread, params: Any, function: Any, jac: Any, args: Any) -> Any:
    """Give the value of `function(params, *args)`, and its standard error to first order."""
    layouts: list[tuple[Template, list[int]]] = []

    def numbers(params: Any, args: tuple[Any, ...]) -> list[Any]:
        """Give the numbers in the result, and note where they belong."""
        result, arrays = Template(function(params, *args)), {}
        check_plain(result.leaves, lambda index: result.name("The result", index))
        for index, leaf in enumerate(result.leaves):
            if is_numeric(leaf) and not is_key(leaf):
                array = np.asarray(leaf) if jac else jnp.asarray(leaf)
                arrays[index] = array if is_inexact(array) else array.astype(float)
                result.leaves[index] = np.zeros(array.shape, array.dtype)  # Keep no tracer.
        layouts[:] = [(result, list(arrays))]
        return list(arrays.values())

    options = {"jac": jac, "is_double": spread.is_double}
    if jac:
        # A value of 0 says nothing of the step that a difference needs, but its error does.
        options["scale"] = abs(spread.values) + np.nan_to_num(spread.errors(), posinf=0)
    point = params, spread.indices, spread.values
    values, slopes = linearize(numbers, *point, args, **options)
    [(result, indices)] = layouts

    def tree(vector: np.ndarray) -> Any:
        arrays = Embedding(result.leaves, indices).arrays(vector)
        pairs = zip(arrays, (result.leaves[index] for index in indices), strict=True)
        leaves = [(a if is_inexact(own) else a.astype(own.dtype))[()] for a, own in pairs]
        return result.tree(indices, leaves)

    return tree(values), tree(spread.errors(slopes))
