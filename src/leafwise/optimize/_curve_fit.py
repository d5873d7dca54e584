"""Fit a model to measured data."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core import flatten, is_array, is_enum, is_inexact, path_text, steps_of
from leafwise._text import brief
from leafwise.optimize._coordinates._embedding import Template
from leafwise.optimize._least_squares import fit_residuals
from leafwise.optimize._modes import solver_modes, standard_promotion, unjitted
from leafwise.optimize._observations import (
    Observations,
    as_arrays,
    observed,
    refuse_not_finite,
    whitener,
)
from leafwise.optimize._result import FitResult
from leafwise.optimize._tracing._call import Arguments, split_aux
from leafwise.optimize._tracing._data import explained
from leafwise.optimize._tracing._lanes import Lanes, axes_of


@dataclasses.dataclass(frozen=True)
class Curve:
    """What `plot.fit` draws."""

    predict: Callable[[Any, Any], list[Any]]
    x: Any
    data: Observations


@solver_modes()
def curve_fit(
    model: Callable[[Any, Any], Any],
    params: Any,
    x: Any,
    y: Any,
    sigma: Any = None,
    *,
    absolute_sigma: bool = False,
    nan_policy: Literal["raise", "omit"] = "raise",
    **options: Any,
) -> FitResult:
    """Fit `model(params, x)` to the measurements `y`.

    ```python
    import jax.numpy as jnp
    from leafwise.optimize import curve_fit

    def decay(p, t):
        return p["height"] * jnp.exp(-t / p["tau"])

    t, counts = [0, 1, 2, 3, 4], [101, 59, 38, 22, 14]
    fit = curve_fit(decay, {"height": 90.0, "tau": 1.0}, t, counts, sigma=2.0)
    assert fit.success and abs(fit.params["tau"] - 2) < fit.stderr["tau"]
    ```

    Lists, pandas objects and masked arrays work. A point that is masked, or whose `sigma` is
    infinite, counts neither in the fit nor in the degrees of freedom.

    Args:
        model: A function that JAX can trace, whose result is like `y`.
        params: The start: any pytree.
        x: Any pytree. A DataFrame arrives as a dict of its columns.
        y: An array, or a pytree of arrays for several data sets at once.
        sigma: The errors of `y`: a number, one per point, or a covariance matrix. For a
            pytree, it may be a tree of those.
        absolute_sigma: Whether `sigma` holds the true errors. By default it only weighs the
            points, and the errors are scaled to the scatter of the residuals, as in SciPy.
        nan_policy: `"omit"` leaves out the points at which `x`, `y` or `sigma` is NaN.
        **options: Those of [`least_squares`][leafwise.optimize.least_squares]. Here `in_axes`
            has three entries, for `params`, `x` and `y`, and `sigma` goes with `y`.
    """
    if nan_policy not in ("raise", "omit"):
        raise ValueError(f'nan_policy is {nan_policy!r}. Give "raise" or "omit".')
    if not callable(model):
        raise TypeError(f"Expected a model first, then the parameters; got {brief(model)}.")
    in_axes = options.pop("in_axes", None)
    axes = (in_axes,) * 3 if in_axes is None or type(in_axes) is int else in_axes
    if not isinstance(axes, (tuple, list)) or len(axes) != 3:
        raise ValueError(
            f"in_axes is {in_axes!r}. Give three entries, for params, x and y, "
            "such as (None, None, 0)."
        )
    model, has_aux = unjitted(model), options.get("has_aux", False)
    data = observed(y, sigma, axes[2], nan_policy == "omit")
    misfit = _Misfit(data, has_aux)
    x, alternatives = _filled(as_arrays(x), axes[1], nan_policy == "omit")
    if alternatives:
        _omit_dependents(
            data, misfit, model, params, [x, *alternatives], axes, options.get("tie")
        )
    weights, points = _weights(data)
    if not np.any(points):
        raise ValueError(
            "No point is left to fit: each is masked, NaN or has an infinite sigma."
        )
    if in_axes is not None:
        y_axes = [0 if is_mapped else None for is_mapped in data.is_mapped]
        options["in_axes"] = axes[0], None, axes[1], _alone(y_axes), misfit.axes(weights)
    arguments = Arguments(model, x, _alone(data.values), weights)
    result = fit_residuals(
        misfit, params, arguments, points, absolute_sigma=absolute_sigma, **options
    )
    result._held("").curve = Curve(functools.partial(misfit.predict, model), x, data)
    return result


def _alone(leaves: list[Any]) -> Any:
    """Unwrap a single leaf, so that messages call it `y`, and not `y[0]`."""
    return leaves[0] if len(leaves) == 1 else leaves


def _weights(data: Observations) -> tuple[Any, Any]:
    """Give each leaf's factors and the whitening matrices, and count the points."""
    in_matrices = {index for indices in data.matrices for index in indices}
    factors: list[np.ndarray | None] = []
    points: Any = 0
    for index, (valid, sigma) in enumerate(zip(data.valid, data.sigmas, strict=True)):
        if sigma is None or index in in_matrices:
            factors.append(None if valid.all() else valid.astype(float))
        else:
            factors.append(np.where(valid, 1 / sigma, 0))
        own_axes = tuple(range(valid.ndim - len(data.point_shape(index)), valid.ndim))
        points = points + valid.sum(axis=own_axes) * (
            1 + (data.values[index].dtype.kind == "c")
        )
    return (factors, [whitener(data, indices) for indices in data.matrices]), points


class _Misfit:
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
                each - value
                for each, value in zip(
                    self.like_y(self._leaves(result)), jax.tree.leaves(y), strict=True
                )
            ]
            for index, factor in enumerate(weights[0]):
                if (
                    factor is not None
                ):  # The model may be NaN at a point that does not count.
                    residuals[index] = jnp.where(factor == 0, 0, residuals[index] * factor)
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
                "Return a tree like y."
            )
        return [found[steps_of(path)] for path in self._paths]

    def like_y(self, predictions: list[Any]) -> list[Any]:
        """Give the `predictions` in the shapes of the data, or refuse them."""
        for path, each, shape, is_complex in zip(
            self._paths, predictions, self._shapes, self._is_complex, strict=True
        ):
            own, name = np.shape(each), f"y{path_text(path) if path else ''}"
            if len(own) > len(shape) or any(
                n not in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)
            ):
                raise ValueError(
                    f"{name} has the shape {shape}, but the model returns {own}. "
                    "Reshape one of them."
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


def _listed(paths: list[Any]) -> str:
    return "one array" if paths == [()] else ", ".join(map(path_text, paths)) or "nothing"


def _filled(x: Any, axes: Any, omits: bool) -> tuple[Any, list[Any]]:
    """Give `x` with a valid value for each missing one, and two trees with other values there."""
    template, mapped = Template(x), axes_of(x, axes, "x")
    versions: dict[int, list[np.ndarray]] = {}
    for index, leaf in enumerate(template.leaves):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "mM":
            raise TypeError(
                f"x{jax.tree_util.keystr(template.form.paths()[index])} holds dates or durations. "
                "Give it a unit, as in `(t - t[0]) / np.timedelta64(1, 's')`."
            )
        if not is_array(leaf) or not (np.ma.isMaskedArray(leaf) or is_inexact(leaf)):
            continue
        array, mask = np.asarray(np.ma.getdata(leaf)), np.ma.getmask(leaf)
        if omits:
            mask = mask | ~np.isfinite(array)
        elif index not in mapped and not np.isfinite(array).all():
            refuse_not_finite(
                array, mask, "x" + jax.tree_util.keystr(template.form.paths()[index])
            )
        if np.ma.isMaskedArray(leaf) or np.any(mask):
            known = array[~np.broadcast_to(mask, array.shape)]
            fills = (known.min(), known.max()) if known.size else (0, 1)
            other = np.nan if array.dtype.kind in "fc" else fills[0] + 1
            versions[index] = [np.where(mask, fill, array) for fill in (*fills, other)]
    if not versions:
        return x, []
    first, *others = (
        template.tree(versions, [each[n] for each in versions.values()]) for n in range(3)
    )
    return first, others


def _omit_dependents(
    data: Observations,
    misfit: _Misfit,
    model: Any,
    params: Any,
    versions: list[Any],
    axes: Any,
    tie: Any,
) -> None:
    """Leave out the points whose prediction depends on what stands in for a missing `x`."""

    def predict(params: Any, x: Any) -> list[Any]:
        return misfit.like_y(misfit.predict(model, tie(params) if tie else params, x))

    def predictions(x: Any) -> list[np.ndarray]:
        if not axes_of(x, axes[1], "x"):
            first = (
                Lanes([params], axes[:1], ["params"]).first[0]
                if axes_of(params, axes[0], "params")
                else params
            )
            return list(map(np.asarray, predict(first, _on_device(x))))
        lanes = Lanes([params, x], axes[:2], ["params", "x"])
        templates = [Template(each) for each in (params, _on_device(lanes.first[1]))]

        def lane(*mapped: dict[int, Any]) -> list[Any]:
            return predict(
                *(t.tree(m, m.values()) for t, m in zip(templates, mapped, strict=True))
            )

        return list(map(np.asarray, jax.vmap(lane)(*lanes.mapped)))

    with explained():
        for index, (first, second, third) in enumerate(
            zip(*map(predictions, versions), strict=True)
        ):
            same = [
                (first == other) | (np.isnan(first) & np.isnan(other))
                for other in (second, third)
            ]
            data.valid[index] = data.valid[index] & same[0] & same[1]


def _on_device(tree: Any) -> Any:
    template = Template(tree)
    arrays = [index for index, leaf in enumerate(template.leaves) if is_array(leaf)]
    return template.tree(arrays, [jnp.asarray(template.leaves[index]) for index in arrays])
