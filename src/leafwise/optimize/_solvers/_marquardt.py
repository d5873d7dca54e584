"""Levenberg and Marquardt's method with bounds, as the first try at a single fit.

An iteration of SciPy's costs several times as much, and compiling the loop, as a batch does,
would make a first fit four times as slow. The steps are those of `_lane_loop`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from leafwise.optimize._verdict._robust import Robust

MAX_STEP = 0.7
"""No entry moves by more than this share of its size. Longer steps leap to other minima."""

Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class _Local(NamedTuple):
    x: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray
    cost: float
    gradient: np.ndarray
    hessian: np.ndarray


def marquardt(
    evaluate: Evaluate,
    robust: Robust,
    start: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray] | None,
    eps: float,
    budget: int,
) -> tuple[Any, ...]:
    """Give the end point, its residuals and Jacobian, the units and the evaluations."""

    def local(x: np.ndarray) -> _Local:
        residuals, jacobian = evaluate(x)
        return _Local(x, residuals, jacobian, *robust.reweighted(residuals, jacobian, np))

    best, damping, least, count = local(start), 1e-3, 8 * eps, 1
    unit = np.abs(start)
    if not unit.all():
        natural = np.sqrt(2 * best.cost / best.hessian.diagonal())
        unit = np.where(
            unit > 0, unit, np.where(np.isfinite(natural) & (natural > 0), natural, 1)
        )
    while count < budget and damping < 1e12:
        x = _trial(best, damping, np.maximum(np.abs(best.x), unit), bounds)
        step = x - best.x
        promised = -float(step @ (best.gradient + 0.5 * (best.hessian @ step)))
        noise = 8 * eps * best.cost
        if not abs(promised) > noise:
            break
        # Below the rounding of the cost, only the model can tell that a step is good.
        terms = float(best.hessian.diagonal() @ (x * x))
        rounding = 1e3 * noise + eps * (best.cost * terms) ** 0.5
        if promised < rounding or best.cost < eps * terms:
            length = np.max(np.abs(step) / np.abs(x), initial=0, where=step != 0)
            is_lost = promised < 4 * noise or (damping == least and promised < 1e-3 * best.cost)
            if length <= eps or (length <= 1e-7 and is_lost):
                break
        new, count = local(x), count + 1
        gain = best.cost - new.cost
        is_tiny = promised < rounding and gain > -rounding
        if (gain > 0 or is_tiny) and math.isfinite(new.hessian.trace()):
            best = new
        if best is new and is_tiny:
            damping = least
        elif best is new and gain > 0.25 * promised:
            damping = max(damping / 10, least)
        else:
            damping = max(damping * 10, 1e-3)
    return *best[:3], unit, count


def _trial(
    here: _Local,
    damping: float,
    scale: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray] | None,
) -> np.ndarray:
    x, gradient, hessian = here.x, here.gradient, here.hessian
    if bounds is None:
        step = _damped_step(hessian, gradient, damping, None)
    else:
        low, high = bounds
        held = np.where(gradient > 0, x <= low, x >= high)
        step = _damped_step(hessian, gradient, damping, held)
        gap = np.where(step < 0, low, high) - x
        if (crosses := np.abs(step) > np.abs(gap)).any():
            # A bound is neared in stages: on it, an amplitude of 0 would hide its whole peak.
            moves = np.where(crosses, np.where(np.abs(gap) > 1e-3 * scale, 0.9, 2) * gap, 0)
            slope = gradient + hessian @ (np.clip(x + moves, low, high) - x)
            step = np.where(
                crosses, moves, _damped_step(hessian, slope, damping, held | crosses)
            )
    x = x + step / max(1.0, np.abs(step / scale).max() / MAX_STEP)
    return x if bounds is None else np.minimum(np.maximum(x, low), high)


def _damped_step(hessian: np.ndarray, gradient: np.ndarray, damping: float, held: Any) -> np.ndarray:
    # Cholesky's method needs no scaling. An entry that is held or has no effect does not move.
    matrix, diagonal = hessian.copy(), hessian.diagonal()
    if held is not None:
        matrix[held], matrix[:, held], gradient = 0, 0, np.where(held, 0, gradient)
    matrix.flat[:: diagonal.size + 1] = diagonal * (1 + damping) + (diagonal == 0)
    _, solution, failed = scipy.linalg.lapack.dposv(matrix, gradient)
    return solution * (np.nan if failed else -1.0)
