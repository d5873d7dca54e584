"""The model of a large problem, in a few directions that contain Newton's step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

from leafwise.optimize._verdict import _model
from leafwise.optimize._verdict._limits import finite, inverse
from leafwise.optimize._verdict._model import Model, diagonalize, gram, rounding
from leafwise.optimize._verdict._problem import Point, Problem, Squares

_KRYLOV_SIZES = (16, 4)
"""How many directions grow from the gradient, and from a random vector."""


def subspace_model(problem: Problem, point: Point) -> Model:
    """Model the loss. Its noise includes the last digits, which would cost more than the fit."""
    model = None
    if isinstance(problem.objective, Squares):
        model = _of_squares(problem.objective, point)
    model = model or _of_loss(problem, point)
    eps, progress = problem.eps, abs(problem.first_loss - point.loss)
    share = max(eps**0.6, min(problem.tol, 5e-4))
    allowed = share * min(abs(point.loss), progress or np.inf)
    step = model.step(model.newton()) / point.scale
    if np.linalg.norm(step) <= eps ** (1 / 3) * np.linalg.norm(point.x / point.scale):
        allowed += eps ** (2 / 3) * progress
    return model._replace(noise=model.noise + problem.noise + allowed)


def flat_part(problem: Problem, point: Point, model: Model, moved: np.ndarray) -> Any:
    """Project the way from the start onto the directions that have next to no curvature."""
    scale = point.scale
    if not isinstance(problem.objective, Squares):
        # A short Krylov space misses those, so look among the entries that moved most.
        entries = np.abs(moved / problem.scale(problem.start)).argsort()[-8:]
        basis = (scale * point.movable)[:, None] * (
            np.arange(scale.size)[:, None] == entries
        )
        matrix = basis.T @ _model.differences(problem, point, basis, False)
        model = diagonalize(basis, matrix, point.slope, scale, model.noise)
    least = problem.eps ** (1 / 3) * model.curvatures.max(initial=0)
    flat = finite(model.directions[:, model.curvatures < least])
    return flat @ np.linalg.lstsq(flat / scale[:, None], moved / scale)[0]


def _of_squares(squares: Squares, point: Point) -> Model | None:
    """Span Gauss and Newton's step, damped ones, and the flattest direction."""
    x, scale, eps = point.x, point.scale, squares.eps
    jacobian, weights, noise = _model.linearize(squares, x)
    hessian = gram(jacobian, np.maximum(weights, 0))
    diagonal = hessian.diagonal() * point.movable
    if np.count_nonzero(point.movable & (diagonal == 0)) > 1:
        return None  # Two entries without effect may be the factors of a product: a saddle.
    noise += rounding(x, scale, point.loss, point.slope, diagonal, eps)
    units = _model.balance(diagonal, scale, noise) * (diagonal > 0)
    scaling, damping = scipy.sparse.diags_array(units), scipy.sparse.eye_array(x.size)
    matrix = scaling @ hessian @ scaling + 1e-13 * damping
    if scipy.sparse.issparse(matrix):
        solve = scipy.sparse.linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0.0).solve
    else:
        solve = np.linalg.inv(finite(matrix)).dot
    # Inverse iteration turns a random vector toward the flattest direction.
    flattest = solve(solve(np.random.default_rng(0).normal(size=x.size) * point.movable))
    ways = np.array([point.slope * units, solve(point.slope * units), flattest]).T
    ways = finite(ways * inverse(np.linalg.norm(ways, axis=0)))
    basis = units[:, None] * scipy.linalg.orth(ways)
    return diagonalize(basis, gram(jacobian @ basis, weights), point.slope, scale, noise)


def _of_loss(problem: Problem, point: Point) -> Model:
    """Span a Krylov space of the Hessian, by Lanczos' method with full reorthogonalization."""
    x, eps, rng = point.x, problem.eps, np.random.default_rng(0)
    here = problem.slope(x, point)

    def product(units: np.ndarray, way: np.ndarray) -> np.ndarray:
        length = np.sqrt(eps / np.mean(way**2))
        there = problem.slope(problem.clip(x + length * units * way), point)
        return finite((there - here) * units / length)

    units, bends = _equilibrate(product, point.scale * point.movable)
    known = np.zeros((0, x.size))
    if np.any(point.binding):  # What is orthogonal to the normals stays on the face.
        rows = point.normals * units
        known = scipy.linalg.orth(rows.T * inverse(np.linalg.norm(rows, axis=1))).T
    first, images = len(known), list[np.ndarray]()
    known = np.concatenate([known, np.zeros((sum(_KRYLOV_SIZES), x.size))])
    # A solver stays on a saddle only along the entries that it has not moved.
    stillness = 1 / (np.abs(x - problem.start) / point.scale + 1e-3)
    starts = point.slope * units, rng.normal(size=x.size) * bends * stillness
    for vector, size in zip(starts, _KRYLOV_SIZES, strict=True):
        for _ in range(size):
            before, earlier = np.linalg.norm(vector), known[: first + len(images)]
            for _ in range(2):
                vector = vector - earlier @ vector @ earlier
            if not np.linalg.norm(vector) > np.sqrt(eps) * before:
                break
            known[len(earlier)] = way = vector / np.linalg.norm(vector)
            images.append(vector := product(units, way))
    basis = known[first : first + len(images)]
    matrix = basis @ np.reshape(images, basis.shape).T
    noise = rounding(x, point.scale, point.loss, point.gradient * point.movable, 0, eps)
    scale = np.maximum(point.scale, units)
    return diagonalize((basis * units).T, matrix, point.slope, scale, noise)


def _equilibrate(product: Callable[..., np.ndarray], given: np.ndarray) -> tuple[Any, Any]:
    """Give units in which no row of the Hessian dwarfs another, and the rows that are not 0.

    Products with random signs measure all rows at once (Bradley and Murray, 2011).
    """
    rng, units = np.random.default_rng(0), given
    for _ in range(8):
        signs = rng.integers(2, size=(4, given.size)) * 2.0 - 1
        rows = np.sum([np.abs(product(units, each)) for each in signs], axis=0)
        if not rows.any():
            break
        excess = np.where(given > 0, rows / np.median(rows[rows > 0]), 1)
        if np.all((excess > 0.01) & (excess < 100)):
            break
        # A row of zeros may only have been lost to rounding, so its unit grows too.
        units = units / np.sqrt(np.maximum(excess, 1e-8))
    return np.where(rows > 0, units, given), rows > 0
