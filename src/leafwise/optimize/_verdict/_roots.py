"""The verdict for equations: a minimum of their squares, at which they are also zero."""

from typing import Any

import numpy as np

from leafwise.optimize._verdict import _messages
from leafwise.optimize._verdict._limits import finite, inverse
from leafwise.optimize._verdict._messages import Verdict, failure
from leafwise.optimize._verdict._minimum import judge
from leafwise.optimize._verdict._problem import Problem, Squares


@np.errstate(all="ignore")
def judge_root(problem: Problem, x: np.ndarray) -> Verdict:
    """Judge where a solver of a square system ended. A large one may lack a Jacobian."""
    equations: Any = problem.objective
    eps, tol = problem.eps, min(problem.tol, 1e-3)
    x = x if np.isfinite(x).all() else problem.start
    first, floor = equations.residuals(problem.start), eps ** (2 / 3) * problem.unit
    if equations.jacobian is None:
        # Nothing can polish the point, so it needs only the digits that solvers give.
        share = max(eps ** (2 / 3), tol)
        has_fallen = np.abs(equations.residuals(x)).max() <= share * np.abs(first).max()
        share = max(np.sqrt(eps), share) if has_fallen else 16 * eps
        change = _change(equations, x, share * np.abs(x) + floor)
        change = np.maximum(change, change.mean())
        verdict = Verdict(x, change.any(), _messages.UNSOLVED, retry=True)
    else:
        # Divide each equation by its size at the start, so that its unit does not matter.
        slopes = finite(abs(equations.jacobian(problem.start)) @ problem.unit)
        sizes = np.maximum(slopes, finite(np.abs(first)))
        sizes[sizes == 0] = 1
        weighted = Squares(
            lambda x: equations.residuals(x) / sizes,
            lambda x: equations.jacobian(x) * (1 / sizes[:, None]),
            eps,
        )
        verdict = judge(problem.but(objective=weighted, first_loss=np.nan), x)
        x, share = verdict.x, max(8 * np.sqrt(eps), tol**2)
        change = _change(equations, x, share * np.abs(x) + floor)
        change *= ~_stays_off_zero(equations, x, problem.scale(x))
    residuals = np.abs(equations.residuals(x))
    if np.all(4 * residuals <= change):
        return Verdict(x, True, _messages.ROOT) if verdict.success else verdict
    cause = _messages.NO_ROOT if verdict.success and not verdict.retry else verdict.message
    found = failure(problem, x, _messages.NOT_ZERO, largest=residuals.max(), cause=cause)
    return found._replace(retry=verdict.retry)


def _stays_off_zero(equations: Squares, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Give the residuals that are far above rounding, and that Newton's step does not lower.

    Half the digits of `x` suffice for a double root, but not to rule out `(x - 1e9)**2 + 1`.
    """
    here = equations.residuals(x)
    change = _change(equations, x, 16 * equations.eps * scale)
    if (stays := (change > 0) & (16 * change < np.abs(here))).any():
        rows = finite(equations.jacobian(x) * scale)
        weights = inverse(np.abs(rows).max(axis=1))
        step = scale * np.linalg.lstsq(rows * weights[:, None], finite(here * weights))[0]
        for length in (1, 1 / 4):
            stays &= ~(np.abs(equations.residuals(x - length * step) / here) < 0.9)
    return stays


def _change(equations: Squares, x: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Give the most that each residual changes within `reach` of `x`: a backward error.

    Across a pole or a jump, the change is at most twice the residual.
    """
    residuals, here = equations.residuals, equations.residuals(x)
    # Uneven directions, so that no residual is blind to all of them.
    steps = np.random.default_rng(0).normal(size=(3, x.size)) * reach
    return finite(np.abs([residuals(x + step) - here for step in (*steps, *-steps)])).max(0)
