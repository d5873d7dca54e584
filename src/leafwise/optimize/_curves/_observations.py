"""The data of `curve_fit`: as arrays, with their errors, and with the points that count."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_array, is_node
from leafwise._core.traversal import steps_of
from leafwise._text import brief
from leafwise.optimize._coordinates._embedding import Template
from leafwise.optimize._curves._units import check_same_units, sigma_factor, unit_of
from leafwise.optimize._tracing._data import (
    Columns,
    check_rows,
    first_not_finite,
    has_tables,
    mask_of,
    without_tables,
)
from leafwise.optimize._tracing._lanes import axes_of, lanes_first


def _is_numbers(node: Any) -> bool:
    """Tell a list of numbers, or a rectangle of such lists, from a tree of arrays."""
    if type(node) not in (list, tuple, range) or not len(node):
        return False
    known = [item for item in node if item is not None]
    if known and all(
        isinstance(each, numbers.Number) or (is_array(each) and not each.ndim)
        for each in known
    ):
        return True
    return all(map(_is_numbers, node)) and len(set(map(_shape, node))) == 1


def _shape(node: Any) -> tuple[int, ...]:
    """Give the shape of a rectangle of lists. `np.shape` fails if it holds quantities."""
    return (len(node), *_shape(node[0])) if type(node) in (list, tuple, range) else ()


def _stacked(node: Any, name: str) -> Any:
    """Give a rectangle of lists as one array, with the masks and the unit of its items."""
    items = [_stacked(each, name) for each in node] if len(_shape(node)) > 1 else node
    kinds = {cls for cls in set(map(type, items)) if issubclass(cls, np.ndarray)}
    if kinds <= {np.ndarray}:
        array = np.array(items)
        return array.astype(float) if array.dtype == object else array  # `None` is NaN.
    is_ma = any(issubclass(cls, np.ma.MaskedArray) for cls in kinds)
    try:
        if is_ma and any(unit_of(each) is not None for each in items):
            raise TypeError("np.ma has no units")
        return (np.ma if is_ma else np).stack([np.nan if a is None else a for a in items])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The items of {name} have no common unit: {error}. Give one array."
        ) from None


def as_arrays(tree: Any, name: str = "args") -> Any:
    """Turn the lists of numbers in `tree` into arrays, and its pandas objects too."""
    if _is_numbers(tree):
        return _stacked(tree, name)
    if isinstance(tree, np.ndarray | jax.Array):
        return tree
    if type(tree) is dict:
        return {key: as_arrays(value, f"{name}[{key!r}]") for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(as_arrays(each, f"{name}[{n}]") for n, each in enumerate(tree))
    return without_tables(tree)


def check_pairing(x: Any, y: Any, sigma: Any) -> None:
    """Warn if pandas would pair the rows of some data set in another way than the fit."""
    if type(x) is type(y) is np.ndarray or not has_tables((x, y)):
        return
    trees = {"x": Template(x), "y": Template(y), "sigma": Template(sigma)}
    # Each data set may have an order of its own.
    for steps in map(steps_of, trees["y"].form.paths()[: 1 if _is_numbers(y) else None]):
        group: dict[str, Any] = {}
        for name, tree in trees.items():
            pairs = list(zip(tree.form.paths(), tree.leaves, strict=True))
            own = [pair for pair in pairs if steps_of(pair[0])[: len(steps)] == steps]
            group |= {name + jax.tree_util.keystr(path): a for path, a in own or pairs}
        if check_rows(list(group.values()), list(group).__getitem__):
            return


def measured(leaf: Any, where: Callable[[], str]) -> tuple[np.ndarray, np.ndarray]:
    """Give a leaf as an array of floats, and its mask."""
    try:
        array = np.asarray(np.ma.getdata(leaf))
        array = (
            array if array.dtype.kind in "fc" else array.astype(float, casting="same_kind")
        )
    except TypeError:
        raise TypeError(
            f"{where()} is {brief(leaf)}, and not numbers. Convert it to floats."
        ) from None
    if (mask := mask_of(leaf)) is None:
        return array, np.zeros(array.shape, bool)
    return array, np.broadcast_to(np.asarray(mask, bool), array.shape)


def refuse_not_finite(array: np.ndarray, mask: Any, where: str) -> None:
    """Raise for a NaN or an infinity that is not masked."""
    if found := first_not_finite(np.where(mask, 0, array)):
        raise ValueError(
            f'{where} has {found}. Pass nan_policy="omit" to leave such points out.'
        )


@dataclasses.dataclass
class Observations:
    """The leaves of `y` and their errors. A mapped leaf has the lanes on its first axis.

    Attributes:
        sigmas: For each leaf, one error per point.
        valid: For each leaf, the points that count.
        matrices: Covariance matrices, by the positions of the leaves that each one covers.
        refusals: For each lane that has an invalid error, what a single fit would raise.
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
    data = Observations(
        template, [], [n in mapped for n in range(len(template.leaves))], [], [], {}
    )
    for index, leaf in enumerate(template.leaves):
        value, mask = lanes_first(
            measured(leaf, functools.partial(data.name, index)), mapped.get(index, 0)
        )
        if omits:
            mask = mask | ~np.isfinite(value)
        elif index not in mapped:  # A lane with a NaN fails alone.
            refuse_not_finite(value, mask, data.name(index))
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
    is_square = isinstance(node, Columns) and {len(a) for a in node.values()} == {len(node)}
    return np.column_stack(list(node.values())) if is_square else node


def _per_leaf(sigma: Any, data: Observations) -> list[tuple[int, Any]]:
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
    name, shape = data.name(index, "sigma"), data.values[index].shape
    sigma, mask = measured(given, lambda: name)
    points, lanes = data.point_shape(index), shape[: data.is_mapped[index]]
    size = int(np.prod(points))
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
    if wrong.any():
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
            [int(np.prod(data.point_shape(i))) for i in indices],
        )
        matrix = matrix * np.outer(factors, factors)
    variances, start = np.diagonal(matrix, axis1=-2, axis2=-1), 0
    for index in indices:
        points = data.point_shape(index)
        part = variances[..., start : (start := start + int(np.prod(points)))]
        data.sigmas[index] = np.sqrt(np.abs(part)).reshape(part.shape[:-1] + points)
        data.valid[index] = data.valid[index] & (data.sigmas[index] != np.inf)
    data.matrices[indices] = matrix


def whitener(data: Observations, indices: tuple[int, ...]) -> np.ndarray:
    """Give the matrix that makes the valid residuals of some leaves independent."""
    parts = [
        data.valid[i].reshape(
            *data.valid[i].shape[: data.valid[i].ndim - len(data.point_shape(i))], -1
        )
        for i in indices
    ]
    valid, matrix = np.concatenate(parts, axis=-1), data.matrices[indices]
    valid = valid[0] if valid.ndim > 1 and np.all(valid == valid[0]) else valid
    identity = np.eye(valid.shape[-1])
    matrix = np.where(valid[..., None] & valid[..., None, :], matrix, identity)
    errors = np.sqrt(np.abs(np.diagonal(matrix, axis1=-2, axis2=-1)))
    skew = np.abs(matrix - np.swapaxes(matrix, -1, -2))
    try:
        if not np.all(skew <= 1e-6 * errors[..., None] * errors[..., None, :]):
            raise np.linalg.LinAlgError
        return np.linalg.inv(np.linalg.cholesky(matrix)) * valid[..., None]
    except np.linalg.LinAlgError:
        raise ValueError(
            f"sigma is read as a covariance matrix, since its shape is "
            f"{data.matrices[indices].shape}, but it is not finite, symmetric and "
            "positive definite."
        ) from None
