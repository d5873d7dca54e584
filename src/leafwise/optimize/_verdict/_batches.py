"""The common case of the test, for many least-squares fits at once."""

from typing import Any

import numpy as np

from leafwise.optimize._verdict._model import (
    balance,
    diagonalize,
    gram,
    rounding,
    rounding_of_residuals,
)
from leafwise.optimize._verdict._problem import Squares


def confirm_batch(
    squares: Squares, x: np.ndarray, *, bounds: tuple[Any, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Give each row of `x` after Newton's step, and whether its curvature is confirmed.

    The functions of `squares` take and give a leading axis. A row that is not confirmed
    may still be a minimum: that is for `judge` to say.
    """
    eps, (low, high) = squares.eps, bounds
    with np.errstate(all="ignore"):
        loss, pulls, weights = squares.terms(squares.residuals(x))
        jacobian = squares.jacobian(x)
        gradient = (pulls[..., None, :] @ jacobian)[..., 0, :]
        hessian = gram(jacobian, weights)
        held = (
            ((x <= low) & (gradient > 0)) | ((x >= high) & (gradient < 0)) | (low == high)
        )
        gradient = np.where(held, 0, gradient)
        diagonal = np.where(held, 0, hessian.diagonal(axis1=-2, axis2=-1))
        noise = rounding(x, np.abs(x), loss, gradient, diagonal, eps)
        noise += rounding_of_residuals(x, pulls, jacobian, eps)
        # An entry near zero is at least as large as the change that would double the loss.
        scale = np.fmax(np.abs(x), np.sqrt((loss + noise)[..., None] / diagonal))
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1)
        axes = np.eye(x.shape[-1])
        basis = axes * np.where(held, 0, balance(diagonal, scale, noise))[..., None]
        # A held entry gets a direction of length zero, with an eigenvalue above all others.
        matrix = basis @ hessian @ basis + axes * (2 * len(axes) * held)[..., None]
        model = diagonalize(basis, matrix, gradient, scale, noise)

        def rise(step: np.ndarray) -> np.ndarray:
            return squares.value(np.clip(x + step, low, high)) - loss

        is_settled = model.gain() <= noise * eps**-0.25
        confirmed = is_settled & model.is_confirmed(rise, model.level(eps))
        step = np.where(confirmed[..., None], model.step(model.newton()), 0)
    return np.clip(x + step, low, high), confirmed
