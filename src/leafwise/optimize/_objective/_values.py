"""The entries of the varying leaves, and functions of them, for the result and its errors."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_enum
from leafwise._core.traversal import flatten
from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._differenced import Differenced
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._lanes import Vectorized, split_lanes
from leafwise.optimize._objective._precision import function_of
from leafwise.optimize._objective._traced import Traced


class Values:
    """The map from `x` to the values, through the charts and the tie, like the `main` function.

    Attributes:
        function: That map, or `None` if the values are `x` itself.
    """

    def __init__(self, main: Function, *, is_repeated: bool = False) -> None:
        self.coordinates = coordinates = main.coordinates
        self.function: Function | None = None
        if not (coordinates.tied or coordinates.charts):
            return
        varying, count = coordinates.varying, len(coordinates.template.leaves)

        def leaves_of(tree: Any) -> list[Any]:
            leaves = flatten(tree, is_enum)[0]
            pairs = zip(varying.indices, varying.is_complex, strict=True)
            return [leaves[i] + 0j if both else leaves[i] for i, both in pairs]

        mapped = {index: leaf for index, leaf in main.call.mapped.items() if index < count}
        call = Call(leaves_of, coordinates, mapped=mapped)
        # Charts alone run in NumPy, which spares a compilation, unless a search repeats them.
        if isinstance(main, Traced) and (
            coordinates.tie or main.call.mapped or is_repeated
        ):
            with jax.enable_x64(main.x64):
                self.function = Traced(call, main.is_double, {}).keep_data()
        else:
            self.function = Differenced(call, 2, {})
            self.function.sizes = np.abs(coordinates.start)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Give the values at `x`, which may have leading axes."""
        return np.apply_along_axis(self.function.value, -1, x) if self.function else x

    def tree(self, x: np.ndarray) -> Any:
        """Give the user's tree at `x`."""
        return self.coordinates.tree(self(x))


def linearize(
    function: Callable[..., Any],
    params: Any,
    indices: Sequence[int],
    values: np.ndarray,
    args: Any,
    *,
    jac: str | None,
    is_double: bool,
    scale: Any = None,
) -> list[np.ndarray]:
    """Give the outputs of `function(params, args)`, and their slopes by the `values`.

    Those are the entries of the leaves at `indices`. If they have a batch axis, so do all
    arrays of `params`. `scale` has their sizes, for finite differences.
    """
    mapped: dict[int, Any] = {}
    if values.ndim > 1:
        [params], mapped, _ = split_lanes([params], [0], ["params"])
    coordinates = Coordinates.of_leaves(params, indices, values, is_double=is_double)
    call = Call(function, coordinates, (args,), names=["args"], floats=0, mapped=mapped)
    made = function_of(call, jac and "3-point")
    if scale is not None:
        made.sizes = np.nan_to_num(np.atleast_2d(scale), posinf=0).min(axis=0)
    if mapped:
        batch = Vectorized(made, len(values))
        return batch.joined(batch.derivatives, values)
    slopes = made.derivative(values)
    return [made.value(values), slopes]
