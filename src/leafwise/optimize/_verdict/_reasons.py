"""Why a point is no solution, and what to try."""

NOT_FINITE = "The loss is not finite here. Bound the parameters, or start elsewhere."
STILL_FALLING = (
    "The loss still falls, but too slowly to reach its minimum. It may have none, or lie in a "
    "long, narrow valley. Start nearer, bound the parameters, or remove one that others can "
    "stand in for."
)


def _is_double(eps: float) -> bool:
    return eps < 1e-10


def infeasible(worst: str) -> str:
    """For constraints that can't be met."""
    return (
        f"{worst}, and no point nearby keeps to all constraints. Check that they can all "
        "hold, or start where they do."
    )


def unbounded(name: str) -> str:
    """For a parameter that runs away."""
    return (
        f"The loss falls without end as {name} grows in size. Bound it, or check the sign."
    )


def underflow(name: str) -> str:
    """For a loss that only tends to zero."""
    return (
        f"The loss has no minimum: it only tends to 0 as {name} grows in size. Bound it, or "
        "add a penalty."
    )


def collapsed(name: str) -> str:
    """For a loss with a pole where a parameter is zero."""
    return (
        f"The loss falls without end as {name} shrinks to 0, as when a peak narrows on a "
        "single datum. Bound it away from 0, or start elsewhere."
    )


def pole(name: str) -> str:
    """For a loss that falls right up to the edge of where it is defined."""
    return (
        f"The loss falls steeply along {name}, up to where it is not finite any more. Bound "
        "the parameter away from there, or start elsewhere."
    )


def asymptote(name: str) -> str:
    """For a loss that only tends to a limit, as several entries grow together."""
    return (
        f"{name} has grown a millionfold, and the loss is no higher still further out. Start "
        "nearer to the solution, or bound the parameter."
    )


def runaway(name: str, dead: str) -> str:
    """For a fit that levels off far away, where the model has degenerated."""
    return (
        f"{name} has grown a millionfold, to where {dead} has no effect any more. Start "
        "nearer, or bound the parameters."
    )


def no_slope(name: str) -> str:
    """For a derivative that is not finite."""
    return (
        f"The derivative by {name} is not finite here. Bound it away from there, or guard "
        "the sqrt, log or norm that causes it."
    )


def flat(eps: float) -> str:
    """For a start at which nothing has any effect."""
    wider = (
        ", even in the double precision of x64=True"
        if _is_double(eps)
        else ": pass x64=True"
    )
    return (
        "The fit did not leave the start, where the function is flat, or its changes are lost "
        f"to rounding{wider}. Start elsewhere, and check that the parameters reach the result "
        "through no round, argmax or stop_gradient."
    )


def plateau(name: str, value: float) -> str:
    """For a parameter that has an effect elsewhere, but none here."""
    return (
        f"{name} is at {value:.3g}, on a plateau where it has no effect, as far out on an "
        "exponential. Start it nearer to the data, bound it, or remove its term."
    )


def stalled(name: str, eps: float, *, at_edge: bool) -> str:
    """For a slope that promises what no step delivers."""
    cause = "The function may jump, be noisy, or have a wrong derivative. Start elsewhere"
    if at_edge:
        cause = "The function is not finite just beyond. Bound the parameter to where it is"
    elif not _is_double(eps):
        cause += ", or pass x64=True"
    return f"The slope says that moving {name} would lower the loss, but no step does. {cause}."
