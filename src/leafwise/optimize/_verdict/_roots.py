"""The verdict for equations: a minimum of their squares, at which they are also zero."""

from typing import Any

import numpy as np

from leafwise.optimize._verdict import _messages
from leafwise.optimize._verdict._limits import finite
from leafwise.optimize._verdict._messages import Verdict, failure
from leafwise.optimize._verdict._minimum import judge
from leafwise.optimize._verdict._problem import Problem, Squares


@np.errstate(all="ignore")
def judge_root(problem: Problem, x: np.ndarray) -> Verdict:
    """Judge where a solver of a square system ended. A large one may lack a Jacobian."""
    equations: Any = problem.objective
    eps, tol = problem.eps, min(problem.tol, 1e-3)
    x, first = (
        x if np.isfinite(x).all() else problem.start,
        equations.residuals(problem.start),
    )
    if equations.jacobian is None:
        # Nothing can polish the point, so it needs only the digits that solvers give.
        share = max(eps ** (2 / 3), tol)
        has_fallen = np.abs(equations.residuals(x)).max() <= share * np.abs(first).max()
        change = _change(problem, x, max(np.sqrt(eps), share) if has_fallen else 16 * eps)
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
        verdict = judge(problem.but(objective=weighted), x)
        change = _change(problem, verdict.x, max(8 * np.sqrt(eps), tol**2))
    residuals = np.abs(equations.residuals(verdict.x))
    if np.all(4 * residuals <= change):
        return Verdict(verdict.x, True, _messages.ROOT) if verdict.success else verdict
    cause = _messages.NO_ROOT if verdict.success and not verdict.retry else verdict.message
    found = failure(
        problem, verdict.x, _messages.NOT_ZERO, largest=residuals.max(), cause=cause
    )
    return found._replace(retry=verdict.retry)


def _change(problem: Problem, x: np.ndarray, share: float) -> np.ndarray:
    """Give the most that each residual changes as `x` does by a `share`: a backward error.

    Across a pole or a jump, the change is at most twice the residual.
    """
    residuals = problem.objective.residuals  # type: ignore[union-attr]
    reach, here = share * np.abs(x) + problem.eps ** (2 / 3) * problem.unit, residuals(x)
    # Uneven directions, so that no residual is blind to all of them.
    steps = np.random.default_rng(0).normal(size=(3, x.size)) * reach
    return finite(np.abs([residuals(x + step) - here for step in (*steps, *-steps)])).max(0)
