"""Choose the precision in which a fit's functions are traced."""

import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np

from leafwise.optimize._modes import x64_is_on
from leafwise.optimize._tracing._objective import Objective


def trace_precisely(
    trace: Callable[[bool], Sequence[Objective]],
    x: np.ndarray,
    *,
    double: bool,
    insist: bool,
) -> bool:
    """Call `trace(widens)` in double precision if that is wanted and works, and say if so."""
    is_on = x64_is_on()
    if double and insist:
        with jax.enable_x64(True):
            trace(True)
        return True
    if double:
        try:
            with jax.enable_x64(True), warnings.catch_warnings():
                # JAX warns of what it will soon refuse: a double stored in a float32 array.
                warnings.filterwarnings("error", "scatter inputs have incompatible types")
                objectives = trace(True)
            if is_on or not any(each.survey.wide_draws for each in objectives):
                for each in objectives:
                    if (
                        each.survey.holds_objects
                    ):  # A callback's dtypes show only when it runs.
                        each.value(x)
                return True
        except Exception:  # noqa: S110 - If precision is not the cause, it is raised again below.
            pass
    trace(False)
    return False
