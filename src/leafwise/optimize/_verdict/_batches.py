"""The common case of the test, for many least-squares fits at once."""

from typing import Any

import numpy as np

from leafwise.optimize._verdict import _model
from leafwise.optimize._verdict._problem import Squares


@np.errstate(all="ignore")
def confirm_batch(squares: Squares, x: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Tell for each row of `x` whether it is a minimum whose curvature the loss confirms.

    The functions of `squares` take and give leading axes. A row that is not confirmed
    may still be a minimum: that is for `judge` to say.
    """
    loss, pulls, _ = squares.terms(squares.residuals(x))
    jacobian, weights, noise = _model.linearize(squares, x)
    slope, hessian = (pulls[:, None] @ jacobian)[:, 0], _model.gram(jacobian, weights)
    held = ((x <= low) & (slope > 0)) | ((x >= high) & (slope < 0)) | (low == high)
    slope, diagonal = np.where(held, 0, [slope, hessian.diagonal(axis1=1, axis2=2)])
    noise += _model.rounding(x, np.abs(x), loss, slope, diagonal, squares.eps)
    # An entry near zero is at least as large as the change that would double the loss.
    scale = np.fmax(np.abs(x), np.sqrt((loss + noise)[:, None] / diagonal))
    scale, axes = np.where(np.isfinite(scale) & (scale > 0), scale, 1), np.eye(x.shape[1])
    basis = axes * np.where(held, 0, _model.balance(diagonal, scale, noise))[..., None]
    # A held entry gets a direction of length zero, with an eigenvalue above all others.
    matrix = basis @ hessian @ basis + axes * (2 * len(axes) * held)[..., None]
    model = _model.diagonalize(basis, matrix, slope, scale, noise)
    return (model.gain() <= noise * squares.eps**-0.25) & model.is_confirmed(
        lambda steps: squares.value(np.clip(x + steps, low, high)) - loss,
        model.level(squares.eps),
    )
