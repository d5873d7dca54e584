"""The measurements of `curve_fit` and their errors, as real vectors.

There is one way to leave a point out: its error becomes infinite. And there is one form for all
kinds of `sigma`: an error per point, with a matrix of correlations for some groups of points.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_node
from leafwise.optimize._coordinates import Embedding, Template
from leafwise.optimize._curves._arrays import as_arrays, measured, refuse_not_finite
from leafwise.optimize._curves._units import check_same_units, sigma_factor
from leafwise.optimize._objective import Columns, axes_of, lanes_first, split_lanes

_NO_POINT = "No valid point is left to fit: each is masked, NaN or has an infinite sigma."


class Data:
    """Reads and checks `y` and `sigma`. In a batch, a vector may have the lanes on a first axis.

    Attributes:
        layout: Where each leaf of `y` lies in the vectors. A complex point takes two entries.
        y: The measurements.
        sigma: Their errors. NaN makes a lane fail.
        correlations: A matrix or `None` for each group of leaves, by its span in the vectors.
        refusals: For each lane that can't be fitted, what a single fit would raise.
        has_gaps: Whether the last `weights` leave out any point.
    """

    def __init__(self, y: Any, sigma: Any, in_axes: Any, omits: bool) -> None:
        self.template = Template(y := as_arrays(y, "y"))
        leaves, self.has_sigma = self.template.leaves, sigma is not None
        if not leaves:
            raise ValueError(f"y is {y!r}, which holds no data.")
        check_same_units(leaves, self.name)
        self._axes, self._omits = axes_of(y, in_axes, "y"), omits
        lanes = split_lanes([y], [in_axes], ["y"])[2:] if self._axes else ()
        values, masks = zip(*map(self._values, range(len(leaves))), strict=True)
        first = [each[0] if n in self._axes else each for n, each in enumerate(values)]
        self.layout = Embedding(first, range(len(leaves)))
        self.correlations: dict[tuple[int, int], np.ndarray | None] = {}
        self.refusals: dict[int, str] = {}
        sigmas = [
            self._checked(index, errors, masks[index])
            for group, given in self._groups(y, 1.0 if sigma is None else sigma)
            for index, errors in zip(group, self._errors(group, given, lanes), strict=True)
        ]
        self.y, self.sigma = self.joined(values, lanes), self.joined(sigmas, lanes)

    def name(self, index: int, tree: str = "y") -> str:
        """Spell a leaf of `y`, or the matching one of another tree."""
        return self.template.name(tree, index)

    def joined(self, arrays: Sequence[Any], lanes: tuple[int, ...] = ()) -> np.ndarray:
        """Join one array for each leaf of `y`. One without the `lanes` is repeated."""
        pairs = zip(arrays, self.layout.shapes, strict=True)
        return self.layout.vector([np.broadcast_to(a, lanes + s) for a, s in pairs], lanes)

    def _values(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Give a leaf of `y` with the lanes first, and the points that are missing."""
        name, leaf = self.name(index), self.template.leaves[index]
        value, mask = lanes_first(measured(leaf, name), self._axes.get(index, 0))
        if self._omits:
            mask = mask | ~np.isfinite(value)
        elif index not in self._axes:  # A lane with a NaN fails alone.
            refuse_not_finite(value, mask, name)
        return np.where(mask, 0, value), mask

    def _groups(self, y: Any, sigma: Any) -> list[tuple[list[int], Any]]:
        """Pair each array in `sigma` with the leaves of `y` that it describes."""
        form, size = self.template.form, sum(map(math.prod, self.layout.shapes))
        if {type(y), type(sigma)} <= {list, tuple} and len(sigma) == len(y):
            # One for each data set, also if they are numbers.
            sigma = [as_arrays(each, f"sigma[{n}]") for n, each in enumerate(sigma)]
        else:
            sigma = as_arrays(sigma, "sigma")
        if is_node(sigma) and Template(sigma).form.paths() != form.paths():
            sigma = jax.tree.map(_as_matrix, sigma, is_leaf=lambda a: type(a) is Columns)
        if not is_node(sigma):
            if not self._axes and np.shape(sigma) in ((size,), (size, size)):
                return [(list(self.layout.indices), sigma)]
            return [([index], sigma) for index in self.layout.indices]
        if (template := Template(sigma)).form.paths() != form.paths():
            raise ValueError(
                f"sigma is {template.form.treedef}, but y is {form.treedef}. Give one number "
                "or array for all of y, or one for each of its leaves."
            )
        return [([index], leaf) for index, leaf in enumerate(template.leaves)]

    def _errors(self, group: list[int], given: Any, lanes: Any) -> Iterator[np.ndarray]:
        """Yield the errors of a group's leaves in their units, and note their correlations."""
        first, layout, is_joint = group[0], self.layout, len(group) > 1
        name = "sigma" if is_joint else self.name(first, "sigma")
        ends = np.cumsum([math.prod(layout.shapes[index]) for index in group]).tolist()
        points = (ends[-1],) if is_joint else layout.shapes[first]
        lanes, axis = (lanes, self._axes[first]) if first in self._axes else ((), 0)
        sigma, mask = measured(given, name)
        sigma, matrix = _by_shape(np.where(mask, np.inf, sigma), name, points, lanes, axis)
        if matrix is not None and any(layout.is_complex[index] for index in group):
            raise TypeError(f"{name} is a matrix, which needs real data. Split complex y.")
        self.correlations[layout.offsets[first], layout.offsets[group[-1] + 1]] = matrix
        parts = np.split(sigma, ends[:-1]) if is_joint else [sigma]
        for index, part in zip(group, parts, strict=True):
            names, power = (name, self.name(index)), 1 if matrix is None else 2
            factor = sigma_factor(given, self.template.leaves[index], names, power)
            yield factor * part.reshape(lanes + layout.shapes[index])

    def _checked(self, index: int, sigma: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Give a leaf's errors in the dtype of its values, infinite where a point is left out."""
        name, is_complex = self.name(index, "sigma"), self.layout.is_complex[index]
        is_out = mask | (sigma.real == np.inf) | (sigma.imag == np.inf)
        is_out |= self._omits & np.isnan(sigma)
        both = 1 + 1j if is_complex else 1
        has_parts = sigma.dtype.kind == "c" and sigma.imag[~is_out].any()
        if has_parts and not is_complex:
            raise TypeError(f"{name} is complex, but y is real. Give real errors.")
        sigma = sigma if has_parts else sigma.real
        is_wrong = ~(is_out | (np.minimum(sigma.real, sigma.imag if has_parts else 1) > 0))
        if is_wrong.any():  # In a batch, only the lanes with such an error fail.
            lanes = np.unique(is_wrong.nonzero()[0]) if index in self._axes else ()
            if not len(lanes) or len(lanes) == len(sigma):
                raise ValueError(_refusal(name, sigma, is_wrong))
            self.refusals |= {n: _refusal(name, sigma[n], is_wrong[n]) for n in lanes}
        sigma = np.where(is_wrong, np.nan, sigma if has_parts else both * sigma)
        return np.where(is_out, both * np.inf, sigma)

    def weights(self) -> tuple[np.ndarray, list[np.ndarray | None]]:
        """Give a factor for each residual, and a matrix or `None` for each group.

        Together they make the residuals independent, with a variance of 1.
        """
        is_out = np.isinf(self.sigma)
        self.has_gaps, is_empty = is_out.any(), is_out.all(axis=-1, keepdims=True)
        if is_empty.all():
            raise ValueError(_NO_POINT)
        self.refusals |= dict.fromkeys(np.flatnonzero(is_empty), _NO_POINT)
        matrices = [
            None if matrix is None else _whitener(matrix, self.sigma[..., slice(*span)])
            for span, matrix in self.correlations.items()
        ]
        return np.where(is_empty, np.nan, 1 / self.sigma), matrices


def _as_matrix(node: Any) -> Any:
    """Read a square DataFrame, such as that of `cov()`, as one matrix."""
    is_square = isinstance(node, Columns) and {len(a) for a in node.values()} == {len(node)}
    return np.column_stack(list(node.values())) if is_square else node


def _refusal(name: str, sigma: np.ndarray, is_wrong: np.ndarray) -> str:
    at = np.unravel_index(np.argmax(is_wrong), is_wrong.shape)
    return (
        f"{name} is {sigma[at]} at [{','.join(map(str, at))}]. An error must be positive"
        f"{' in both parts' * (sigma.dtype.kind == 'c')}. "
        'To leave a point out, make its error infinite, or NaN with nan_policy="omit".'
    )


def _by_shape(
    sigma: np.ndarray, name: str, points: tuple[int, ...], lanes: tuple[int, ...], axis: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Tell by its shape what `sigma` means. Give an error per point, and any correlations."""
    shape, size, matrix = lanes + points, math.prod(points), None
    moved = lanes_first(sigma, axis) if sigma.ndim == len(shape) else sigma
    is_square = size > 1 and sigma.shape in {(size, size), (*lanes, size, size)}
    if moved.shape == shape:
        if is_square and lanes and _is_covariance(sigma):
            raise ValueError(
                f"{name} could be a covariance matrix or one error per point, since there "
                f"are {size} fits of {size} points. Give each fit its matrix, as in "
                f"`np.broadcast_to(sigma, {(size,) * 3})`."
            )
    elif is_square:
        if sigma.imag.any():
            raise TypeError(f"{name} is a complex matrix. Give a real one.")
        errors, matrix = _correlated(sigma)
        moved = errors.reshape(sigma.shape[:-2] + points)
    elif lanes and sigma.shape == lanes:
        if points[-1:] == lanes and size > 1:
            raise ValueError(
                f"{name} could have one error per fit or one per point, since there are "
                f"{lanes[0]} of each. Broadcast it to the shape of y."
            )
        moved = sigma.reshape(lanes + (1,) * len(points))
    try:
        return np.broadcast_to(moved, shape), matrix
    except ValueError:
        raise ValueError(
            f"{name} has the shape {sigma.shape}, and its y has {shape}. Give a number, one "
            f"error per point, or a covariance matrix of shape {(size, size)}."
        ) from None


def _correlated(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split a covariance into standard errors and correlations."""
    errors = np.sqrt(np.abs(covariance.diagonal(0, -2, -1)))
    return errors, covariance.real / errors[..., None] / errors[..., None, :]


def _is_covariance(square: np.ndarray) -> bool:
    """Tell whether a square is symmetric and positive definite, as errors hardly ever are."""
    errors, matrix = _correlated(square)
    with contextlib.suppress(ValueError):
        return bool(np.isfinite(errors).sum() > 1 and _whitener(matrix, errors).any())
    return False


def _whitener(correlations: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Give the inverse Cholesky factor, which makes the points with finite errors independent."""
    valid = np.isfinite(errors)
    # If all lanes have the same points, they share the factor.
    valid = valid[0] if valid.ndim > 1 and np.all(valid == valid[0]) else valid
    both = valid[..., None] & valid[..., None, :]
    matrix = np.where(both, correlations, np.eye(valid.shape[-1]))
    with contextlib.suppress(np.linalg.LinAlgError):
        root = np.linalg.cholesky(matrix)
        # A pivot within the rounding of 1 belongs to a singular matrix.
        pivots = root.diagonal(0, -2, -1)
        if np.all(abs(matrix - matrix.mT) <= 1e-6) and pivots.min() > 1e-7:
            return np.linalg.inv(root)
    raise ValueError(
        f"sigma is read as a covariance matrix, since its shape is {correlations.shape}, but "
        "it is not finite, symmetric and positive definite."
    )
