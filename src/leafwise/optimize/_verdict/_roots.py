"""The verdict for equations: a minimum of their squares, at which they are also zero."""

from collections.abc import Callable

import numpy as np

from leafwise.optimize._verdict import _messages
from leafwise.optimize._verdict._limits import inverse
from leafwise.optimize._verdict._minimum import Verdict, judge
from leafwise.optimize._verdict._problem import Squares


def judge_root(
    equations: Squares,
    x: np.ndarray,
    *,
    start: np.ndarray,
    unit: np.ndarray,
    name: Callable[[np.ndarray], str],
    tol: float = 0.0,
) -> Verdict:
    """Judge where a solver of a square system ended. The arguments are those of `judge`.

    The Jacobian of a large system may be `None`.
    """
    eps, nowhere = equations.eps, np.zeros(x.size, bool)
    x = x if np.isfinite(x).all() else start
    with np.errstate(all="ignore"):
        if equations.jacobian is None:
            # Nothing can polish the point, so it needs only the digits that solvers give.
            share = max(eps ** (2 / 3), min(tol, 1e-3))
            size, first = (np.abs(equations.residuals(at)).max() for at in (x, start))
            reach = 16 * eps if size > share * first else max(np.sqrt(eps), share)
            change = _change(equations, x, reach * np.abs(x) + eps ** (2 / 3) * unit)
            is_zero = np.all(
                4 * np.abs(equations.residuals(x)) <= np.fmax(change, change.mean())
            )
            verdict = Verdict(x, size < np.inf and change.any(), "", True, nowhere)
            verdict = verdict._replace(message="Start nearer, or precondition the method.")
        else:
            verdict = judge(
                _weighted(equations, start, unit),
                x,
                start=start,
                unit=unit,
                name=name,
                bounds=(np.full(x.size, -np.inf), np.full(x.size, np.inf)),
                tol=tol,
            )
            x, reach = verdict.x, max(8 * np.sqrt(eps), min(tol, 1e-3) ** 2)
            change = _change(equations, x, reach * np.abs(x) + eps ** (2 / 3) * unit)
            is_zero = np.all(4 * np.abs(equations.residuals(x)) <= change)
        if verdict.success and is_zero:
            return Verdict(x, True, _messages.ROOT, False, nowhere)
        largest = np.abs(equations.residuals(x)).max()
    message = (
        _messages.not_zero(largest, verdict.message) if not is_zero else verdict.message
    )
    return Verdict(x, False, message, verdict.retry, nowhere)


def _change(equations: Squares, x: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Give the most that each residual changes within `reach`: its backward error.

    Across a pole or a jump, the change is at most twice the residual.
    """
    here = equations.residuals(x)
    # Uneven directions, so that no residual is blind to all of them.
    steps = np.random.default_rng(0).normal(size=(3, x.size)) * reach
    changes = [equations.residuals(x + step) - here for step in (*steps, *-steps)]
    return np.nan_to_num(np.abs(changes), posinf=0).max(axis=0)


def _weighted(equations: Squares, start: np.ndarray, unit: np.ndarray) -> Squares:
    """Divide each equation by its size at the start, so that its unit does not matter."""
    slopes = np.nan_to_num(abs(equations.jacobian(start)) @ unit, posinf=0)
    sizes = np.fmax(slopes, np.abs(equations.residuals(start)))
    weights = np.where((sizes > 0) & (sizes < np.inf), inverse(sizes), 1)
    return Squares(
        lambda x: equations.residuals(x) * weights,
        lambda x: equations.jacobian(x) * weights[:, None],
        equations.eps,
    )
