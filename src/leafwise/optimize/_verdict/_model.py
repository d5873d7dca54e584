"""A quadratic model of the loss, from first derivatives alone.

What does not take a `Problem` also takes leading axes, and so serves a batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from leafwise.optimize._verdict._limits import finite, inverse
from leafwise.optimize._verdict._problem import Point, Problem, Squares

_TINY = np.finfo(float).tiny
_MAX_PROBED = 16
"""The loss is probed along this many of the flattest directions, and along a mix of all."""


class Model(NamedTuple):
    """The loss changes by `slopes @ z + curvatures @ z**2 / 2` at the step `directions @ z`.

    Each direction is as long as the parameters are large.
    """

    directions: np.ndarray
    curvatures: np.ndarray
    slopes: np.ndarray
    noise: Any
    """A change of the loss below this is rounding."""

    def at(self, slope: np.ndarray) -> "Model":
        """Give the model with the same curvature and another gradient."""
        slopes = (slope[..., None, :] @ self.directions)[..., 0, :]
        return Model(self.directions, self.curvatures, slopes, self.noise)

    def newton(self, radius: float = 1.0) -> np.ndarray:
        """Give Newton's step in a box-shaped trust region. It goes downhill on a saddle too."""
        least = np.abs(self.slopes) / radius
        return -self.slopes / (np.maximum(np.abs(self.curvatures), least) + _TINY)

    def gains(self, z: np.ndarray) -> np.ndarray:
        """Give what each direction promises to lower the loss by."""
        return -z * (self.slopes + np.abs(self.curvatures) * z / 2)

    def gain(self) -> Any:
        """Give what Newton's step promises: Minuit's estimated distance to the minimum."""
        return self.gains(self.newton()).sum(-1)

    def step(self, z: np.ndarray) -> np.ndarray:
        """Give the change of the parameters."""
        return (self.directions @ z[..., None])[..., 0]

    def level(self, eps: float) -> Any:
        """Give a rise of the loss that dwarfs both rounding and what is left to gain."""
        return np.maximum(self.noise * eps**-0.25, 64 * self.gain())

    def is_confirmed(self, rises: Callable[[Any], Any], level: Any) -> Any:
        """Tell whether a step along each direction gives the rise that it should.

        Each step sets out downhill, so a rise brackets a minimum, and a slope that levels
        off fails. Uphill steps of another length follow, which a quartic or a kink can't
        match too: along the flattest direction, and along a mix that shows any coupling.
        `rises` gets all steps at once, on a first axis.
        """
        # The minimum of the model must lie within its trust region.
        if not (confirmed := (np.abs(self.slopes) < self.curvatures).all(-1)).any():
            return confirmed
        lengths = np.sqrt(2 * np.asarray(level)[..., None] / self.curvatures)
        # In a batch, an entry that a bound holds has a direction of length zero.
        lengths = np.where(confirmed[..., None] & self.directions.any(-2), lengths, 0)
        count, ranks = lengths.shape[-1], self.curvatures.argsort(-1).argsort(-1)
        # Each row holds the share of every direction in one step, flattest first.
        axes, mix = np.eye(count), np.abs(np.cos(1 + 2 * np.arange(count)))
        uphill = [axes[0], mix / np.sqrt(count / 2)] if count > 1 else axes
        shares = np.concatenate([axes[:_MAX_PROBED], -3 * np.array(uphill)])
        z = shares[:, ranks] * np.copysign(lengths, -self.slopes)
        expected = -self.gains(z).sum(-1)
        errors = np.abs(np.log(rises(self.step(z)) / expected))
        return confirmed & ((expected == 0) | (errors < np.log(1.5))).all(0)


def rounding(x: Any, scale: Any, loss: Any, slope: Any, diagonal: Any, eps: float) -> Any:
    """Give the change of the loss that comes from rounding it and the parameters."""
    spacing = 4 * eps * (np.abs(x) + eps * scale)
    moved = np.vecdot(spacing, np.abs(slope) + np.abs(diagonal) * spacing)
    return 4 * eps * np.abs(loss) + moved + _TINY / eps


def linearize(squares: Squares, x: np.ndarray) -> tuple[Any, Any, Any]:
    """Give the Jacobian, the weights of its rows, and the cost's rounding by their terms."""
    _, pulls, weights = squares.terms(squares.residuals(x))
    jacobian = squares.jacobian(x)
    errors = 4 * squares.eps * pulls * (abs(jacobian) @ np.abs(x)[..., None])[..., 0]
    return jacobian, weights, np.sqrt(np.vecdot(errors, errors))


def balance(diagonal: np.ndarray, scale: np.ndarray, noise: Any) -> np.ndarray:
    """Give units in which the Hessian has a unit diagonal (Jacobi scaling).

    An entry that has no effect keeps a small curvature, and so a direction of its own.
    """
    return scale / np.sqrt(np.abs(diagonal) * scale**2 + np.asarray(noise)[..., None])


def diagonalize(basis: Any, matrix: Any, slope: Any, scale: Any, noise: Any) -> Model:
    """Give the model whose Hessian is `matrix` in the columns of `basis`."""
    values, vectors = np.linalg.eigh(finite(matrix + matrix.mT) / 2)
    directions = basis @ vectors
    lengths = np.abs(directions / scale[..., None]).max(-2)
    lengths = np.where(lengths > 0, lengths, 1)
    directions /= lengths[..., None, :]
    return Model(directions, values / lengths**2, values, noise).at(slope)


def gram(jacobian: Any, weights: Any) -> Any:
    """Give `J.T @ diag(weights) @ J`."""
    if scipy.sparse.issparse(jacobian):
        return jacobian.T @ jacobian.multiply(np.reshape(weights, (-1, 1)))
    weighted = jacobian * weights[..., None] if np.ndim(weights) else jacobian
    return jacobian.mT @ weighted


def differences(problem: Problem, point: Point, basis: np.ndarray, central: bool) -> Any:
    """Give the Hessian times each column of `basis`, from differences of the gradient."""
    x, eps = point.x, problem.eps
    longest = 1 if central else np.sqrt(eps)
    steps = point.scale * np.minimum(eps ** (1 / 3) * problem.fineness, longest)
    # A loss may bend sharply toward a bound, as the logarithm of a probability does.
    room = np.minimum(x - problem.low, problem.high - x) / 100
    steps = np.clip(np.where(room > 0, room, steps), eps ** (2 / 3) * point.scale, steps)
    here = None if central else problem.slope(x, point)
    columns = np.zeros(basis.shape[::-1])
    for column, way in zip(columns, basis.T, strict=True):
        length = np.abs(way / steps).max()
        ahead, behind = problem.clip(x + way / length), problem.clip(x - way / length)
        if here is not None and (ahead != x).any():
            behind, before = x, here
        else:
            before = problem.slope(behind, point)
        # A bound may have shortened the step, and rounding has.
        covered = (ahead - behind) / steps @ (way / steps) / np.sum((way / steps) ** 2)
        column[:] = (problem.slope(ahead, point) - before) / covered
    return finite(columns).T


def dense_model(problem: Problem, point: Point, careful: bool) -> Model:
    """Model the loss on the face of its limits, in all directions.

    Unless it is to be `careful`, this takes Gauss and Newton's Hessian for squares, and
    forward differences otherwise.
    """
    x, scale, objective, eps = point.x, point.scale, problem.objective, problem.eps
    axes, noise = np.eye(x.size)[:, point.movable], problem.noise
    pull = np.zeros(x.size) if problem.pull is None else problem.pull
    if isinstance(objective, Squares):
        jacobian, weights, error = linearize(objective, x)
        noise = np.fmax(noise, error)
    if is_linearized := isinstance(objective, Squares) and not careful:
        hessian = finite(gram(jacobian, weights) + np.diag(pull))
    else:
        hessian = differences(problem, point, axes, careful) @ axes.T
    diagonal = hessian.diagonal() * point.movable
    moving = np.where(point.movable, point.gradient, 0)
    noise = noise + rounding(x, scale, point.loss, moving, diagonal, eps)
    # A constraint may bind an entry along which the loss is straight, but steep.
    least = noise + (np.abs(moving * scale).max() if problem.constraints else 0) * eps**0.25
    basis = finite(axes * balance(diagonal, scale, least)[:, None])
    if problem.constraints and np.any(point.binding):
        rows = point.normals @ basis
        rows *= inverse(np.linalg.norm(rows, axis=1))[:, None]
        basis = basis @ scipy.linalg.null_space(finite(rows), eps**0.7)
    model = diagonalize(basis, basis.T @ hessian @ basis, point.slope, scale, noise)
    # The error of the large eigenvalues swamps the small ones, so measure those again.
    sizes = np.abs(diagonal) + least / scale**2
    lengths = np.sqrt(sizes @ model.directions**2)
    accuracy = eps ** (1 / 2 if is_linearized else 1 / 3)
    weak = np.abs(model.curvatures) < lengths**2 * accuracy
    if not weak.any():
        return model
    ways = model.directions[:, weak] / lengths[weak]
    if is_linearized:
        block = gram(jacobian @ ways, weights) + gram(ways, pull)
    else:
        block = ways.T @ differences(problem, point, ways, True)
    flat = diagonalize(ways, block, point.slope, scale, noise)
    for whole, part in zip(model[:3], flat[:3], strict=True):
        whole[..., weak] = part
    return model
