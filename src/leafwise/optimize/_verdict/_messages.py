"""Why a point is a solution, or why it is none and what to try."""

from typing import Any, NamedTuple

import numpy as np

from leafwise.optimize._verdict._problem import Problem

CURVED = "This is a minimum: the loss rises in every direction, as its curvature predicts."
FLAT = "This is a minimum, where the loss is flat in some direction or has a kink."
LARGE = "This is a minimum: Newton's step and trials around it find nothing lower."
HELD = """This is a minimum in the other parameters. The loss has no derivative by {names},
    which stayed as given and was not fitted."""
ROOT = "This is a root: the residuals are zero, as far as rounding allows."

NOT_FINITE = "The loss is not finite here. Bound the parameters, or start elsewhere."
INFEASIBLE = """constraints[{number}] is broken by {gap:.3g}, and no point nearby keeps to
    all constraints. Check that they can all hold, or start where they do."""
RUNAWAY = """No minimum was found: the loss keeps falling as {names} run(s) away. Check the
    sign, bound the parameters, start nearer, or use a model with fewer of them."""
POLE = """The loss falls steeply along {names}, into a pole, as when a peak narrows on a
    single datum. Bound the parameters away from there, or start elsewhere."""
PLATEAU = """{names} is at {value:.3g}, on a plateau where it has no effect, as far out on
    an exponential. Start it nearer to the data, bound it, or remove its term."""
FALLING = """The loss still falls along {names}. It may have no minimum, or one in a long,
    narrow valley. Start nearer, bound the parameters, or remove a redundant one."""
STUCK = """The slope says that moving {names} would lower the loss, but no step does. The
    function may jump, be noisy, or have a wrong derivative. Start elsewhere{or_double}."""
JUMP = """The loss jumps along {names}, as under a threshold, round, argmax or where. Slopes
    can't show a minimum there. Smooth the switch, bound the parameters to
    one side, or use minimize with Nelder-Mead, or Problem with a global solver."""
EDGE = """The slope says that moving {names} would lower the loss, but the function is not
    finite just beyond. Bound the parameters to where it is."""
NO_SLOPE = """The derivative by {names} is not finite here. Bound it away from there, or
    guard the sqrt, log or norm that causes it."""
NO_EFFECT = """The function is flat here, or its changes are lost to rounding. Check that the
    parameters reach the result through no round, argmax or stop_gradient. Start
    elsewhere{or_double}."""
NOT_ZERO = "The residuals are not zero: the largest is {largest:.3g}. {cause}"
NO_ROOT = "Their squares have a minimum here, so no root may be near. Start elsewhere."
UNSOLVED = "The method has not converged. Start nearer, or precondition it."


class Verdict(NamedTuple):
    """The point to report, and why it is a minimum or why not."""

    x: np.ndarray
    success: bool
    message: str
    retry: bool = False
    """Whether another run of the solver from `x` may help."""
    inverse_hessian: np.ndarray | None = None
    """The confirmed curvature's inverse, on the face that the limits leave."""


def failure(
    problem: Problem, x: np.ndarray, text: str, blame: Any = False, **facts: Any
) -> Verdict:
    """Fill in a text. It names the entries whose `blame` is within a tenth of the largest."""
    blame = np.abs(blame, dtype=float) * np.ones(x.size)
    entries = ~(blame < blame.max() / 10)
    facts |= {"names": problem.name(entries), "value": x[entries][0]}
    facts["or_double"] = ", or pass x64=True" if problem.eps > 1e-10 else ""
    return Verdict(x, False, " ".join(text.split()).format(**facts))
