"""The measurements of `curve_fit`, with their errors and the points that count."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_node
from leafwise.optimize._coordinates import Template
from leafwise.optimize._curves._arrays import as_arrays, measured, refuse_not_finite
from leafwise.optimize._curves._units import check_same_units, sigma_factor, unit_of
from leafwise.optimize._objective import Columns, axes_of, lanes_first


@dataclasses.dataclass
class Observations:
    """The leaves of `y` and their errors. A mapped leaf has the lanes on its first axis.

    Attributes:
        sigmas: For each leaf, one error per point.
        valid: For each leaf, the points that count.
        matrices: Covariance matrices, by the positions of the leaves that each one covers.
        refusals: For each lane that can't be fitted, what a single fit would raise.
    """

    template: Template
    values: list[np.ndarray]
    is_mapped: list[bool]
    valid: list[np.ndarray]
    sigmas: list[np.ndarray | None]
    matrices: dict[tuple[int, ...], np.ndarray]
    refusals: dict[int, str] = dataclasses.field(default_factory=dict)

    def name(self, index: int, tree: str = "y") -> str:
        """Spell a leaf of `y`."""
        return self.template.name(tree, index)

    def point_shape(self, index: int) -> tuple[int, ...]:
        """Give a leaf's shape in a single fit."""
        return self.values[index].shape[self.is_mapped[index] :]


def observed(y: Any, sigma: Any, axes: Any, omits: bool) -> Observations:
    """Read and check `y` and `sigma`."""
    template = Template(y := as_arrays(y, "y"))
    if not template.leaves:
        raise ValueError(f"y is {y!r}, which holds no data.")
    mapped = axes_of(y, axes, "y")
    is_mapped = [index in mapped for index in range(len(template.leaves))]
    data = Observations(template, [], is_mapped, [], [], {})
    for index, leaf in enumerate(template.leaves):
        name = functools.partial(data.name, index)
        value, mask = lanes_first(measured(leaf, name), mapped.get(index, 0))
        if omits:
            mask = mask | ~np.isfinite(value)
        elif index not in mapped:  # A lane with a NaN fails alone.
            refuse_not_finite(value, mask, name)
        data.values.append(np.where(mask, 0, value) if mask.any() else value)
        data.valid.append(~mask)
        data.sigmas.append(None)
    if len(template.leaves) > 1:
        check_same_units(template.leaves, data.name)
    if type(y) in (list, tuple) and type(sigma) in (list, tuple) and len(sigma) == len(y):
        # One for each data set, also if they are numbers.
        sigma = [as_arrays(each, f"sigma[{n}]") for n, each in enumerate(sigma)]
    elif sigma is not None:
        sigma = as_arrays(sigma, "sigma")
    if sigma is not None:
        for index, each in _per_leaf(sigma, data):
            _add_sigma(data, index, each, mapped.get(index, 0), omits)
    return data


def _square_as_matrix(node: Any) -> Any:
    """Read a square DataFrame, such as that of `cov()`, as one matrix."""
    is_square = isinstance(node, Columns) and {len(a) for a in node.values()} == {len(node)}
    return np.column_stack(list(node.values())) if is_square else node


def _per_leaf(sigma: Any, data: Observations) -> list[tuple[int, Any]]:
    """Give the errors of each leaf of `y`. A matrix for all of them is added at once."""
    count = len(data.values)
    if is_node(sigma) and Template(sigma).form.paths() != data.template.form.paths():
        sigma = jax.tree.map(_square_as_matrix, sigma, is_leaf=lambda a: type(a) is Columns)
    if is_node(sigma):
        template = Template(sigma)
        if template.form.paths() != data.template.form.paths():
            raise ValueError(
                f"sigma is {template.form.treedef}, but y is {data.template.form.treedef}. Give "
                "one number or array for all of y, or one for each of its leaves."
            )
        return list(enumerate(template.leaves))
    sizes = [value.size for value in data.values]
    if count > 1 and not any(data.is_mapped):
        if np.shape(sigma) == (sum(sizes),) * 2:
            _add_matrix(data, tuple(range(count)), sigma, "sigma")
            return []
        if np.shape(sigma) == (sum(sizes),):
            parts = zip(np.split(sigma, np.cumsum(sizes)[:-1]), data.values, strict=True)
            return list(enumerate(part.reshape(value.shape) for part, value in parts))
    return [(index, sigma) for index in range(count)]


def _add_sigma(data: Observations, index: int, given: Any, axis: int, omits: bool) -> None:
    """Tell by their shape what the errors of a leaf mean, and check them."""
    name, shape = data.name(index, "sigma"), data.values[index].shape
    sigma, mask = measured(given, lambda: name)
    points, lanes = data.point_shape(index), shape[: data.is_mapped[index]]
    size = math.prod(points)
    if lanes and sigma.ndim == len(shape) and lanes_first(sigma, axis).shape == shape:
        if size > 1 and shape == (size, size) and _is_covariance(sigma):
            raise ValueError(
                f"{name} could be a covariance matrix or one error per point, since there are "
                f"{size} fits of {size} points. Give each fit its matrix, as in "
                f"`np.broadcast_to(sigma, {(size,) * 3})`."
            )
        sigma, mask = lanes_first((sigma, mask), axis)
    elif (
        size > 1
        and sigma.shape != points
        and sigma.shape in {(size, size), (*lanes, size, size)}
    ):
        _add_matrix(data, (index,), given, name)
        return
    elif lanes and sigma.shape == lanes:
        if points[-1:] == lanes and size > 1:
            raise ValueError(
                f"{name} could have one error per fit or one per point, since there are "
                f"{lanes[0]} of each. Broadcast it to the shape of y."
            )
        sigma, mask = (each.reshape(lanes + (1,) * len(points)) for each in (sigma, mask))
    elif lanes and sigma.ndim == len(shape):
        sigma, mask = lanes_first((sigma, mask), axis)
    try:
        sigma, mask = np.broadcast_to(sigma, shape), np.broadcast_to(mask, shape)
    except ValueError:
        raise ValueError(
            f"{name} has the shape {sigma.shape}, and {data.name(index)} has {shape}. Give a "
            f"number, one error per point, or a covariance matrix of shape {(size, size)}."
        ) from None
    if unit_of(given) is not None:
        factor = sigma_factor(given, data.template.leaves[index], (name, data.name(index)))
        sigma = sigma * np.float64(factor)
    valid = data.valid[index] & ~mask & (sigma.real != np.inf) & ~(omits & np.isnan(sigma))
    if sigma.dtype.kind == "c" and sigma.imag[valid].any():
        if data.values[index].dtype.kind != "c":
            raise TypeError(
                f"{name} is complex, but {data.name(index)} is real. Give real errors."
            )
        valid &= sigma.imag != np.inf
        wrong = valid & ~((sigma.real > 0) & (sigma.imag > 0))
    else:
        sigma = sigma.real
        wrong = valid & ~(sigma > 0)
    if wrong.any():  # In a batch, only the lanes with such an error fail.
        if not lanes or wrong.reshape(*lanes, -1).any(axis=1).all():
            raise ValueError(_refusal(name, sigma, wrong))
        for lane in np.unique(np.nonzero(wrong)[0]).tolist():
            data.refusals[lane] = _refusal(name, sigma[lane], wrong[lane])
    data.valid[index], data.sigmas[index] = valid, np.where(wrong, np.nan, sigma)


def _refusal(name: str, sigma: np.ndarray, wrong: np.ndarray) -> str:
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    return (
        f"{name} is {sigma[at]} at [{','.join(map(str, at))}]. An error must be positive"
        f"{' in both parts' * (sigma.dtype.kind == 'c')}. "
        'To leave a point out, make its error infinite, or NaN with nan_policy="omit".'
    )


def _is_covariance(matrix: np.ndarray) -> bool:
    """Tell whether a square is symmetric and positive definite, as errors hardly ever are."""
    finite = np.isfinite(matrix.diagonal())
    matrix = np.asarray(matrix.real, float)[np.ix_(finite, finite)]
    scaled = matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    return bool(
        finite.sum() > 1
        and np.all(abs(scaled - scaled.T) <= 1e-6)
        and np.linalg.eigvalsh(scaled)[0] > 1e-12
    )


def _add_matrix(
    data: Observations, indices: tuple[int, ...], given: Any, name: str
) -> None:
    if any(data.values[index].dtype.kind == "c" for index in indices):
        raise TypeError(
            f"{name} is a matrix, which needs real data. Split y into its two parts."
        )
    matrix, mask = measured(given, lambda: name)
    if matrix.dtype.kind == "c" and matrix.imag.any():
        raise TypeError(f"{name} is a complex matrix, but y is real. Give a real one.")
    matrix = np.asarray(matrix.real, float)
    if mask.any():  # A masked variance leaves its point out. Any other entry is unknown.
        matrix = np.where(mask, np.where(np.eye(mask.shape[-1]), np.inf, np.nan), matrix)
    if unit_of(given) is not None:
        factors = np.repeat(
            [
                sigma_factor(given, data.template.leaves[i], (name, data.name(i)), 2)
                for i in indices
            ],
            [math.prod(data.point_shape(i)) for i in indices],
        )
        matrix = matrix * np.outer(factors, factors)
    variances, start = np.diagonal(matrix, axis1=-2, axis2=-1), 0
    for index in indices:
        points = data.point_shape(index)
        part = variances[..., start : (start := start + math.prod(points))]
        data.sigmas[index] = np.sqrt(np.abs(part)).reshape(part.shape[:-1] + points)
        data.valid[index] = data.valid[index] & (data.sigmas[index] != np.inf)
    data.matrices[indices] = matrix
