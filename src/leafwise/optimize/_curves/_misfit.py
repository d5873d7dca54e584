"""The weighted residuals of a model."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_array, is_enum, path_text
from leafwise._core.traversal import flatten, steps_of
from leafwise.optimize._curves._observations import (
    Observations,
    whitener,
)
from leafwise.optimize._modes import standard_promotion
from leafwise.optimize._tracing._call import split_aux


class Misfit:
    """The weighted residuals. It knows the shapes of the data, and gets the data as arguments."""

    def __init__(self, data: Observations, has_aux: bool) -> None:
        self._shapes = [data.point_shape(index) for index in range(len(data.values))]
        self._is_complex = [value.dtype.kind == "c" for value in data.values]
        self._paths = (
            data.template.form.paths() if data.template.form.treedef.num_nodes > 1 else [()]
        )
        self._groups, self._has_aux = list(data.matrices), has_aux

    def axes(self, weights: Any) -> Any:
        """Give the axis of the lanes in each of the `weights`."""
        pairs = zip(weights[0], self._shapes, strict=True)
        factors = [0 if np.ndim(each) > len(shape) else None for each, shape in pairs]
        return factors, [0 if matrix.ndim > 2 else None for matrix in weights[1]]

    def __call__(self, params: Any, model: Any, x: Any, y: Any, weights: Any) -> Any:
        result, aux = split_aux(model(params, x), self._has_aux)
        with standard_promotion():
            residuals = [
                _minus(each, value)
                for each, value in zip(
                    self.like_y(self._leaves(result)), jax.tree.leaves(y), strict=True
                )
            ]
            for index, factor in enumerate(weights[0]):
                if (
                    factor is not None
                ):  # The model may be NaN at a point that does not count.
                    residuals[index] = jnp.where(
                        factor == 0, 0, _weighed(residuals[index], factor)
                    )
            for indices, matrix in zip(self._groups, weights[1], strict=True):
                joined = jnp.concatenate([residuals[index].ravel() for index in indices])
                for index in indices:
                    residuals[index] = None
                residuals[indices[0]] = matrix @ joined
        if len(residuals) == 1:
            residuals = residuals[0]
        return (residuals, aux) if self._has_aux else residuals

    def predict(self, model: Any, params: Any, x: Any) -> list[Any]:
        """Give the leaves of the model's result, in the order of those of `y`."""
        return self._leaves(split_aux(model(params, x), self._has_aux)[0])

    def _leaves(self, result: Any) -> list[Any]:
        if len(self._shapes) == 1 and type(result) in (list, tuple) and not self._paths[0]:
            result = jnp.stack(result) if len(result) == self._shapes[0][0] else result
        elif (
            is_array(result) and result.shape[:1] == (len(self._paths),) and self._paths[0]
        ):
            result = list(result)
        leaves, form = flatten(result, is_enum)
        paths = form.paths() if form.treedef.num_nodes > 1 else [()]
        found: dict[Hashable, Any] = dict(zip(map(steps_of, paths), leaves, strict=True))
        if found.keys() != set(map(steps_of, self._paths)):
            raise ValueError(
                f"The model returns {_listed(paths)}, but y holds {_listed(self._paths)}. "
                "Return a tree like y, or make y one array with np.stack or .to_numpy()."
            )
        return [found[steps_of(path)] for path in self._paths]

    def like_y(self, predictions: list[Any]) -> list[Any]:
        """Give the `predictions` in the shapes of the data, or refuse them."""
        for path, each, shape, is_complex in zip(
            self._paths, predictions, self._shapes, self._is_complex, strict=True
        ):
            own, name = np.shape(each), "y" + jax.tree_util.keystr(path)
            if len(own) > len(shape) or any(
                n not in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)
            ):
                raise ValueError(
                    f"{name} has the shape {shape}, but the model returns {own}. "
                    "Reshape one of them, or check the order of the model's arguments: it is "
                    "called as model(params, x)."
                )
            if np.iscomplexobj(each) and not is_complex:
                raise TypeError(
                    f"The model is complex, but {name} is real. "
                    "Take its real part or its magnitude."
                )
        pairs = zip(predictions, self._shapes, strict=True)
        return [
            each if np.shape(each) == shape else jnp.broadcast_to(each, shape)
            for each, shape in pairs
        ]


def _minus(prediction: Any, data: Any) -> Any:
    # The operator takes several times as long to trace.
    is_alike = getattr(prediction, "dtype", None) == data.dtype
    return jax.lax.sub(prediction, data) if is_alike else prediction - data


def _weighed(residuals: Any, factor: Any) -> Any:
    if factor.dtype.kind != "c":
        return residuals * factor
    return jax.lax.complex(residuals.real * factor.real, residuals.imag * factor.imag)


def _listed(paths: list[Any]) -> str:
    return "one array" if paths == [()] else ", ".join(map(path_text, paths)) or "nothing"


def weights_of(data: Observations) -> tuple[Any, Any]:
    """Give each leaf's factors and the whitening matrices, and count the points."""
    in_matrices = {index for indices in data.matrices for index in indices}
    factors: list[np.ndarray | None] = []
    points: Any = 0
    for index, (valid, sigma) in enumerate(zip(data.valid, data.sigmas, strict=True)):
        if sigma is None or index in in_matrices:
            factors.append(None if valid.all() else valid.astype(float))
        elif sigma.dtype.kind == "c":
            factors.append(np.where(valid, 1 / sigma.real + 1j * (1 / sigma.imag), 0))
        else:
            # In half precision, the inverse of a small sigma would overflow.
            factors.append(np.where(valid, np.float32(1) / sigma, 0))
        own_axes = tuple(range(valid.ndim - len(data.point_shape(index)), valid.ndim))
        points = points + valid.sum(axis=own_axes) * (
            1 + (data.values[index].dtype.kind == "c")
        )
    return (factors, [whitener(data, indices) for indices in data.matrices]), points
