"""Quadratic models of a loss near a point, in a form that is free of units.

The dense ones take leading axes, so that one test serves a single fit and a batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Linear = Callable[[np.ndarray], np.ndarray]


class Quadratic(NamedTuple):
    """Along `directions @ u`, the loss changes by `slopes @ u + curvatures @ u**2 / 2`."""

    directions: np.ndarray
    curvatures: np.ndarray
    slopes: np.ndarray
    floor: Any
    """The least curvature that can be told from rounding."""
    doubt: Any
    """A curvature below this does not prove that the loss rises."""

    def stiffness(self, damping: Any = 0.0) -> np.ndarray:
        """Give the curvatures, made positive so that every step leads downhill."""
        return np.maximum(np.abs(self.curvatures), self.floor) + damping

    def step(self, damping: float = 0.0) -> np.ndarray:
        """Give Newton's step."""
        return -(self.directions @ (self.slopes / self.stiffness(damping))[..., None])[
            ..., 0
        ]

    def gain(self) -> Any:
        """Give the fall of the loss that Newton's step promises."""
        return 0.5 * np.sum(self.slopes**2 / self.stiffness(), axis=-1)

    def rank(self) -> Any:
        """Count the directions in which the loss surely rises."""
        return np.sum(self.curvatures > self.doubt, axis=-1)


def column_norms(matrix: np.ndarray) -> np.ndarray:
    """Give the norm of each column, also where its square would underflow or overflow."""
    norms = np.sqrt(np.einsum("...ij,...ij->...j", matrix, matrix))
    if np.all((norms > 1e-140) & (norms < 1e140)):
        return norms
    largest = np.abs(matrix).max(axis=-2)
    return largest * np.linalg.norm(matrix * inverse(largest)[..., None, :], axis=-2)


def inverse(values: np.ndarray) -> np.ndarray:
    """Give `1 / values`, and 0 where that would overflow."""
    return np.divide(
        1, values, out=np.zeros(np.shape(values)), where=np.abs(values) > 1e-300
    )


def decomposed(
    jacobian: np.ndarray, units: np.ndarray, residuals: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Give the singular values and right vectors of `jacobian * units`, and their slopes."""
    across = np.swapaxes(jacobian, -1, -2)
    gram = across @ jacobian * units[..., None] * units[..., None, :]
    # Squaring is many times quicker, and loses nothing if the columns are far from dependent.
    if jacobian.shape[-2] >= jacobian.shape[-1] and np.isfinite(gram.sum()):
        squares, vectors = (each[..., ::-1] for each in np.linalg.eigh(gram))
        is_still = np.arange(units.shape[-1]) >= np.count_nonzero(
            units, axis=-1, keepdims=True
        )
        if np.all(is_still | (squares > 1e-6 * squares[..., :1])):
            right = np.swapaxes(vectors, -1, -2)
            slopes = (
                None
                if residuals is None
                else (right @ (across @ residuals[..., None] * units[..., None]))[..., 0]
            )
            return np.sqrt(np.where(is_still, 0, squares)), right, slopes
    left, singular, right = np.linalg.svd(
        jacobian * units[..., None, :], full_matrices=False
    )
    slopes = (
        None
        if residuals is None
        else singular * (residuals[..., None, :] @ left)[..., 0, :]
    )
    return singular, right, slopes


def from_jacobian(
    jacobian: np.ndarray, residuals: np.ndarray, units: np.ndarray, eps: float
) -> Quadratic:
    """Give the model of Gauss and Newton. An entry whose unit is 0 does not move."""
    singular, right, slopes = decomposed(jacobian, units, residuals)
    top = np.where(singular[..., :1] > 0, singular[..., :1], 1.0)
    least = 4 * eps * np.sqrt(jacobian.shape[-1]) * top
    slopes = np.where(singular > least, slopes, 0)
    directions = units[..., None] * np.swapaxes(right, -1, -2)
    return Quadratic(directions, singular**2, slopes, least**2, eps**1.4 * top**2)


def from_hessian(
    basis: np.ndarray, hessian: np.ndarray, gradient: np.ndarray, eps: float
) -> Quadratic:
    """Give Newton's model, from the `hessian` within the columns of `basis`."""
    curvatures, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    directions = basis @ vectors
    slopes = gradient @ directions
    top = np.abs(curvatures).max(initial=0) or np.abs(slopes).max(initial=0) or 1.0
    return Quadratic(directions, curvatures, slopes, 4 * eps * top, np.sqrt(eps) * top)


def balancing_units(hessian: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Give the units in which each row of `hessian` has its largest entry near 1."""
    sizes = np.abs(hessian)
    units = np.where(np.diag(sizes) > 1e-300, inverse(np.sqrt(np.diag(sizes))), fallback)
    for _ in range(8):
        rows = (sizes * units).max(axis=1) * units
        if np.all(rows < 2):
            break
        units = units / np.sqrt(np.where(rows > 0, rows, 1))
    return units


def probed_units(product: Linear, given: np.ndarray) -> np.ndarray:
    """Balance the rows of a Hessian that only its `product` with a vector shows.

    Random signs measure all rows at once. Units that are roughly right come back as `given`.
    """
    signs = (
        np.random.default_rng(0).integers(2, size=(6, given.size), dtype=np.int8) * 2 - 1
    )
    units = given
    for number in range(8):
        rows = sum(np.abs(product(units * each)) for each in signs) * units
        if not (bends := (rows > 0) & np.isfinite(rows)).any():
            return given
        # A row of zeros may only have been lost to rounding.
        excess = np.where(np.isfinite(rows) & (given > 0), rows / np.median(rows[bends]), 1)
        if not number and np.all((excess > 0.02) & (excess < 50)):
            return given
        units = units / np.sqrt(np.maximum(excess, 1e-8))
    return np.where(bends, units, given)


def krylov(
    product: Linear, starts: list[np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give an orthonormal basis that `product` spans from `starts`, and its matrix there.

    Three quarters of the basis grow from the first start.
    """
    basis, matrix = np.zeros((size, starts[0].size)), np.zeros((size, size))
    count = 0
    for vector, end in zip(starts, (size * 3 // 4, size), strict=True):
        while count < end:
            length = np.linalg.norm(vector)
            for _ in range(2):
                vector = vector - (basis[:count] @ vector) @ basis[:count]
            if not np.linalg.norm(vector) > 1e-10 * length:
                break
            basis[count] = vector / np.linalg.norm(vector)
            vector = np.nan_to_num(product(basis[count]), posinf=0, neginf=0)
            count += 1
            matrix[:count, count - 1] = matrix[count - 1, :count] = basis[:count] @ vector
    return basis[:count].T, matrix[:count, :count]
