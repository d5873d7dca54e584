"""A model with its data, and the weighted residuals between them."""

import contextlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_array, path_text
from leafwise._core.traversal import steps_of
from leafwise.optimize._coordinates import Template
from leafwise.optimize._curves._observations import Data
from leafwise.optimize._modes import standard_promotion
from leafwise.optimize._objective import check_plain, split_aux


class Curve:
    """Gives the residuals when it is called. `plot.fit` draws it.

    A call gets every array as an argument, so that compiled code serves other data too.

    Attributes:
        xp: `jax.numpy`, or NumPy if the model is not traced.
    """

    NAMES = "model", "x", "y", "sigma", "sigma"
    """What messages call the arguments after `params`."""

    def __init__(self, model: Any, x: Any, data: Data, has_aux: bool, traces: bool) -> None:
        self.model, self.x, self.data, self._has_aux = model, x, data, has_aux
        self.xp: Any = jnp if traces else np
        self._paths, self._shapes = list(data.template.form.paths()), data.layout.shapes
        is_real_array = self._paths == [()] and not data.layout.is_complex[0]
        self._real_shape = self._shapes[0] if is_real_array else None

    def __call__(self, params: Any, model: Any, x: Any, y: Any, *weights: Any) -> Any:
        result, aux = split_aux(model(params, x), self._has_aux)
        with standard_promotion() if self.xp is jnp else contextlib.nullcontext():
            # Differences make many calls, and the usual result needs no checks.
            is_usual = type(result) is np.ndarray and result.dtype == float
            is_usual = is_usual and result.shape == self._real_shape
            predicted = result.ravel() if is_usual else self.vector(self._leaves(result))
            residuals = self.weighted(predicted - y, *weights)
        if self.xp is np and predicted.dtype == np.float32:
            # Differences choose their step by the dtype, which must be the model's.
            residuals = [each.astype(np.float32) for each in residuals]
        residuals = residuals if residuals[1:] else residuals[0]
        return (residuals, aux) if self._has_aux else residuals

    def weighted(self, differences: Any, factors: Any, matrices: list[Any]) -> list[Any]:
        """Apply the result of `Data.weights`, and give the residuals in pieces."""
        residuals = differences if factors is None else differences * factors
        # The model may be NaN at a point that is left out.
        if self.data.has_gaps:
            residuals = self.xp.where(factors == 0, 0, residuals)
        if all(each is None for each in matrices):
            return [residuals]
        starts = [start for start, _ in self.data.correlations]
        pieces = self.xp.split(residuals, starts[1:])
        return [r if m is None else m @ r for r, m in zip(pieces, matrices, strict=True)]

    def predict(self, params: Any, x: Any) -> list[Any]:
        """Give the leaves of the model's result, in the order of those of `y`."""
        return self._leaves(split_aux(self.model(params, x), self._has_aux)[0])

    def _leaves(self, result: Any) -> list[Any]:
        # Lists of numbers in y became arrays, so a list and the rows of an array are alike.
        if self._paths != [()]:
            is_rows = is_array(result) and result.shape[:1] == (len(self._paths),)
            result = list(result) if is_rows else result
        elif type(result) is np.ndarray or isinstance(result, jnp.ndarray):
            return [result]
        elif type(result) in (list, tuple) and (len(result),) == self._shapes[0][:1]:
            result = self.xp.stack(result)
        tree = Template(result)
        # A NumPy model may mask its result, as `np.ma.log` does outside its domain.
        leaves = [a.filled(np.nan) if np.ma.isMA(a) else a for a in tree.leaves]
        check_plain(leaves, lambda index: tree.name("The model's result", index))
        found = dict(zip(map(steps_of, tree.form.paths()), leaves, strict=True))
        if found.keys() != set(map(steps_of, self._paths)):
            raise ValueError(
                f"The model returns {_listed(tree.form.paths())}, but y holds "
                f"{_listed(self._paths)}. Return a tree like y, or make y one array with "
                "np.stack or .to_numpy()."
            )
        return [found[steps_of(path)] for path in self._paths]

    def vector(self, predictions: list[Any]) -> Any:
        """Join the `predictions` as the data are joined, or refuse them."""
        xp, layout, parts = self.xp, self.data.layout, []
        for index, each in enumerate(predictions):
            if np.iscomplexobj(each) and not layout.is_complex[index]:
                raise TypeError(
                    f"The model is complex, but {self.data.name(index)} is real. "
                    "Take its real part or its magnitude."
                )
            own, shape = np.shape(each), layout.shapes[index]
            try:
                part = xp.asarray(each) if own == shape else xp.broadcast_to(each, shape)
            except ValueError:
                raise ValueError(
                    f"{self.data.name(index)} has the shape {shape}, but the model returns "
                    f"{own}. Reshape one of them, or check the order of the model's "
                    "arguments: it is called as model(params, x)."
                ) from None
            if layout.is_complex[index]:
                part = xp.stack([part.real, part.imag], -1)
            parts.append(part if part.ndim == 1 else part.ravel())
        return xp.concatenate(parts) if parts[1:] else parts[0]


def _listed(paths: Any) -> str:
    return "one array" if () in paths else ", ".join(map(path_text, paths)) or "nothing"
