"""Why a point is a solution, or why it is none and what to try."""

CURVED = "This is a minimum: the loss rises in every direction, as its curvature predicts."
FLAT = "This is a minimum, where the loss is flat in some direction or has a kink."
LARGE = "This is a minimum: Newton's step and trials around it find nothing lower."
ROOT = "This is a root: the residuals are zero, as far as rounding allows."
SUCCESSES = (CURVED, FLAT, LARGE, ROOT)

NOT_FINITE = "The loss is not finite here. Bound the parameters, or start elsewhere."


def _or_double(eps: float) -> str:
    return ", or pass x64=True" if eps > 1e-10 else ""


def infeasible(number: int, violation: float) -> str:
    """For constraints that can't be met."""
    return (
        f"constraints[{number}] is broken by {violation:.3g}, and no point nearby keeps to "
        "all constraints. Check that they can all hold, or start where they do."
    )


def runaway(names: str) -> str:
    """For a loss that has no minimum in some direction."""
    return (
        f"No minimum was found: the loss keeps falling as {names} run(s) away. Check the "
        "sign, bound the parameters, start nearer, or use a model with fewer of them."
    )


def pole(names: str) -> str:
    """For a loss that falls right up to where it is not defined."""
    return (
        f"The loss falls steeply along {names}, into a pole, as when a peak narrows on a "
        "single datum. Bound the parameters away from there, or start elsewhere."
    )


def plateau(names: str, value: float) -> str:
    """For a parameter that has an effect elsewhere, but none here."""
    return (
        f"{names} is at {value:.3g}, on a plateau where it has no effect, as far out on an "
        "exponential. Start it nearer to the data, bound it, or remove its term."
    )


def falling(names: str) -> str:
    """For a descent that does not end."""
    return (
        f"The loss still falls along {names}. It may have no minimum, or one in a long, "
        "narrow valley. Start nearer, bound the parameters, or remove one that others can "
        "stand in for."
    )


def stuck(names: str, eps: float, is_at_edge: bool) -> str:
    """For a slope that promises what no step delivers."""
    cause = "The function may jump, be noisy, or have a wrong derivative. Start elsewhere"
    cause += _or_double(eps)
    if is_at_edge:
        cause = "The function is not finite just beyond. Bound the parameter to where it is"
    return f"The slope says that moving {names} would lower the loss, but no step does. {cause}."


def no_slope(names: str) -> str:
    """For a derivative that is not finite."""
    return (
        f"The derivative by {names} is not finite here. Bound it away from there, or guard "
        "the sqrt, log or norm that causes it."
    )


def flat(eps: float) -> str:
    """For a function on which no parameter has an effect."""
    return (
        "The function is flat here, or its changes are lost to rounding. Check that the "
        "parameters reach the result through no round, argmax or stop_gradient. Start "
        f"elsewhere{_or_double(eps)}."
    )


def not_zero(largest: float, reason: str) -> str:
    """For equations that do not hold. The `reason` is the verdict on their squares."""
    if reason in SUCCESSES:
        reason = (
            "Their squares have a minimum here, so no root may be near. Start elsewhere."
        )
    return f"The residuals are not zero: the largest is {largest:.3g}. {reason}"
