"""A function that is called with NumPy leaves, so that nothing is traced or compiled."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_jax_array, is_key
from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._modes import refuse_tracers
from leafwise.optimize._objective._call import Call, split_aux
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._survey import spacing

ORDERS = {"2-point": 1, "3-point": 2}
"""The order of accuracy of each of SciPy's schemes."""


class Differenced(Function):
    """Has only the finite differences of its base."""

    def __init__(self, call: Call, coordinates: Coordinates, jac: str) -> None:
        super().__init__(call, coordinates)
        refuse_tracers(call.leaves)
        self.order, own = ORDERS[jac], list(map(_own_copy, call.leaves))
        floats = () if call.floats is None else call.integers(call.floats)
        try:
            self._begin([a * 1.0 if n in floats else a for n, a in enumerate(own)])
        except (TypeError, IndexError):  # An index can't be a float.
            if not floats:
                raise
            self._begin(own)

    def _begin(self, leaves: list[Any]) -> None:
        """Call the function once, to learn the shapes and the precision of its result."""
        self._leaves = leaves
        self._take(0)
        arrays = self.call.outputs(self._call(self.coordinates.start)[0], np)
        self.outputs = {path: (each.shape, each.dtype) for path, each in arrays.items()}
        self.eps = max(map(spacing, [float, *(each.dtype for each in arrays.values())]))

    def _take(self, lane: int) -> None:
        call, self._current = self.call, list(self._leaves)
        for index in call.mapped:
            self._current[index] = jax.tree.map(lambda a: a[lane], self._leaves[index])
        rest = self._current[len(call.params.leaves) :]
        *self._args, self._function = call.rest.tree(range(len(rest)), rest)

    def _call(self, x: np.ndarray) -> tuple[Any, Any]:
        coordinates, template = self.coordinates, self.call.params
        leaves = self._current[: len(template.leaves)]
        for index, leaf in coordinates.free_leaves(
            coordinates.free.arrays(x), leaves
        ).items():
            leaves[index] = leaf[()]
        params = template.tree(range(len(leaves)), leaves)
        # If the function does use JAX, single precision would swallow the steps.
        with jax.enable_x64(True):
            params = coordinates.tie(params) if coordinates.tie else params
            return split_aux(self._function(params, *self._args), self.call.has_aux)

    def _compute(self, x: np.ndarray, derivative: bool) -> tuple[np.ndarray, Any]:
        try:
            arrays = self.call.outputs(self._call(x)[0], np).values()
            # A masked residual counts as zero, as it would in a sum.
            parts = [np.ma.filled(each, 0).ravel() for each in arrays]
            parts = [
                a.astype(complex).view(float) if a.dtype.kind == "c" else a for a in parts
            ]
            value = np.concatenate(parts, dtype=float).reshape(self.size)
        except (
            ArithmeticError,
            ValueError,
        ) as error:  # As from `math.log` or a singular matrix.
            if self.trouble is None:
                raise
            return self._undefined(f"{type(error).__name__}: {error}"), None
        return value.reshape(()) if self.call.scalar else value, None

    def aux(self, x: np.ndarray) -> Any:
        """Give the auxiliary result."""
        return self._call(x)[1]

    def data(self) -> Iterable[tuple[str, Any]]:
        """Give the leaves of the call, each with its name."""
        return ((self.call.name(n), leaf) for n, leaf in enumerate(self._current))


def _own_copy(leaf: Any) -> Any:
    """Copy an array, since the caller may fill it with the next data."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return np.array(leaf)[()] if is_jax_array(leaf) and not is_key(leaf) else leaf
