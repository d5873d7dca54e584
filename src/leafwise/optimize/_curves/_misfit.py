"""The weighted residuals of a model."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_array, is_enum, path_text
from leafwise._core.traversal import flatten, steps_of
from leafwise.optimize._curves._observations import Observations
from leafwise.optimize._curves._weights import Weights
from leafwise.optimize._modes import standard_promotion
from leafwise.optimize._objective import check_plain, split_aux


class Misfit:
    """The weighted residuals. It knows the shapes of the data, and gets the data as arguments.

    Attributes:
        xp: `jax.numpy`, or NumPy if the model is not traced.
    """

    def __init__(self, data: Observations, has_aux: bool, is_traced: bool) -> None:
        self.xp: Any = jnp if is_traced else np
        self._shapes = [data.point_shape(index) for index in range(len(data.values))]
        self._is_complex = [value.dtype.kind == "c" for value in data.values]
        self._paths = list(data.template.form.paths())
        self._groups, self._has_aux = list(data.matrices), has_aux

    def __call__(self, params: Any, model: Any, x: Any, y: Any, weights: Weights) -> Any:
        result, aux = split_aux(model(params, x), self._has_aux)
        values = y if type(y) is list else [y]
        residuals = self.residuals(self.like_y(self._leaves(result)), values, weights)
        return (residuals, aux) if self._has_aux else residuals

    def residuals(self, predictions: list[Any], values: list[Any], weights: Weights) -> Any:
        """Give the weighted differences, as one array or a list of them."""
        xp = self.xp
        with standard_promotion() if xp is jnp else contextlib.nullcontext():
            parts = list(map(self._weighted, predictions, values, weights.factors))
            for indices, matrix in zip(self._groups, weights.matrices, strict=True):
                joined = xp.concatenate([parts[index].ravel() for index in indices])
                for index in indices:
                    parts[index] = None
                parts[indices[0]] = (matrix @ joined).astype(joined.dtype)
        return parts[0] if len(parts) == 1 else parts

    def _weighted(self, prediction: Any, value: Any, factor: Any) -> Any:
        residual = prediction - value
        if factor is not None:
            if factor.dtype.kind == "c":
                residual = residual.real * factor.real + 1j * (residual.imag * factor.imag)
            else:
                residual = residual * factor
            # The model may be NaN at a point that does not count.
            residual = self.xp.where(factor == 0, 0, residual)
        if self.xp is jnp:
            return residual
        # Differences choose their step by the dtype, which must be the model's, not the data's.
        is_single = np.result_type(prediction) in (np.float32, np.complex64)
        real = np.float32 if is_single else np.float64
        return np.asarray(
            residual, np.result_type(real, 1j) if residual.dtype.kind == "c" else real
        )

    def predict(self, model: Any, params: Any, x: Any) -> list[Any]:
        """Give the leaves of the model's result, in the order of those of `y`."""
        return self._leaves(split_aux(model(params, x), self._has_aux)[0])

    def _leaves(self, result: Any) -> list[Any]:
        is_tree = self._paths != [()]
        if not is_tree and (type(result) is np.ndarray or isinstance(result, jax.Array)):
            return [result]
        # Lists of numbers in y became arrays, so a list and the rows of an array are alike.
        if (
            not is_tree
            and type(result) in (list, tuple)
            and (len(result),) == self._shapes[0][:1]
        ):
            result = self.xp.stack(result)
        elif is_tree and is_array(result) and result.shape[:1] == (len(self._paths),):
            result = list(result)
        leaves, form = flatten(result, is_enum)
        paths = form.paths()
        leaves = list(map(_unmasked, leaves))
        check_plain(leaves, lambda n: f"The model's result{jax.tree_util.keystr(paths[n])}")
        found = dict(zip(map(steps_of, paths), leaves, strict=True))
        if found.keys() != set(map(steps_of, self._paths)):
            raise ValueError(
                f"The model returns {_listed(paths)}, but y holds {_listed(self._paths)}. "
                "Return a tree like y, or make y one array with np.stack or .to_numpy()."
            )
        return [found[steps_of(path)] for path in self._paths]

    def like_y(self, predictions: list[Any]) -> list[Any]:
        """Give the `predictions` in the shapes of the data, or refuse them."""
        shaped = []
        for index, each in enumerate(predictions):
            own, shape = np.shape(each), self._shapes[index]
            if own != shape and (
                len(own) > len(shape)
                or any(
                    n not in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)
                )
            ):
                raise ValueError(
                    f"{self._name(index)} has the shape {shape}, but the model returns {own}. "
                    "Reshape one of them, or check the order of the model's arguments: it is "
                    "called as model(params, x)."
                )
            if np.iscomplexobj(each) and not self._is_complex[index]:
                raise TypeError(
                    f"The model is complex, but {self._name(index)} is real. "
                    "Take its real part or its magnitude."
                )
            shaped.append(each if own == shape else self.xp.broadcast_to(each, shape))
        return shaped

    def _name(self, index: int) -> str:
        return "y" + jax.tree_util.keystr(self._paths[index])


class Curve(NamedTuple):
    """The model and the data of a fit, which `plot.fit` draws."""

    model: Callable[[Any, Any], Any]
    x: Any
    data: Observations
    misfit: Misfit
    weights: Weights


def _unmasked(prediction: Any) -> Any:
    """Give NaN where a NumPy model masks its result, as `np.ma.log` does outside its domain."""
    return prediction.filled(np.nan) if np.ma.isMA(prediction) else prediction


def _listed(paths: Any) -> str:
    return (
        "one array"
        if list(paths) == [()]
        else ", ".join(map(path_text, paths)) or "nothing"
    )
