"""One minimization of a scalar loss by `scipy.optimize.minimize`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.optimize
from scipy.optimize import OptimizeResult

from leafwise.optimize._objective import Objective
from leafwise.optimize._solvers import _methods
from leafwise.optimize._solvers._scaled_loss import ScaledLoss
from leafwise.optimize._solvers._solve import Search
from leafwise.optimize._solvers._units import units_at
from leafwise.optimize._solvers._watch import Watch


def solve_loss(
    objective: Objective,
    method: Any,
    options: Mapping[str, Any],
    watch: Watch,
    keep_feasible: Any,
) -> tuple[OptimizeResult, np.ndarray]:
    """Give the result with its verdict, and the units. `options` may hold `tol`."""
    coordinates, is_constrained = (
        objective.function.coordinates,
        bool(objective.constraints),
    )
    start = coordinates.checked_start(coordinates.start)
    name = _methods.choose(method, start.size, coordinates.bounded_name, is_constrained)

    def describe(x: np.ndarray) -> dict[str, Any]:
        limited = [
            (x, objective),
            *((each.value(x), each) for each in objective.constraints),
        ]
        excess = [
            np.abs(value - np.clip(value, by.low, by.high)).max() for value, by in limited
        ]
        return {
            "fun": float(objective.function.value(x)),
            "constr_violation": float(max(excess)),
        }

    watch.describe, watch.stops_on_true = describe, name == "trust-constr"
    if name == "trust-constr" or callable(name):
        watch.second = lambda state: state
    with watch.counting(objective.function, "minimize"):
        for function in objective.functions:
            needs_slope = not callable(name) and bool(_methods.METHODS[name].derivatives)
            function.check_start(start, needs_slope=needs_slope)
        unit = units_at(objective, start)
        found = LossSearch(
            objective, start, unit, name, options, watch, keep_feasible
        ).solve()
    # Give SciPy's fields their values at the point that the verdict ended on.
    found.fun = float(objective.function.value(found.x))
    for key in found.keys() & {"constr_violation", "maxcv"}:
        found[key] = describe(found.x)["constr_violation"]
    if (key := "grad" if "grad" in found else "jac") in found:
        found[key] = objective.gradient(found.x).copy()
    return found, unit


@dataclasses.dataclass
class LossSearch(Search):
    """Runs one of SciPy's methods, or the user's own."""

    keep_feasible: Any = False

    def budgets(self) -> dict[str, str]:
        """Give the options that limit the work."""
        iterations = "nfev" if self.method == "cobyla" else "nit"
        return {"maxiter": iterations, "maxfev": "nfev", "maxfun": "nfev"}

    def converged(self) -> int:
        """Give the status of a success."""
        return int(self.method in ("trust-constr", "tnc"))

    def run(
        self, x: np.ndarray, unit: np.ndarray, left: Mapping[str, int], is_first: bool
    ) -> OptimizeResult:
        """Run on the scaled problem. Options with units make the first run an unscaled one."""
        objective, name, given = self.objective, self.method, dict(self.options)
        tol, is_custom, interior = (
            given.pop("tol", None),
            callable(name),
            name == "trust-constr",
        )
        own = _methods.without_units(given)
        as_given = is_custom or (is_first and own.keys() != given.keys())
        scaled = ScaledLoss(
            objective, x, None if as_given else unit, clips=not (interior or is_custom)
        )
        low, high = objective.low / scaled.unit, objective.high / scaled.unit
        if name == "cobyla":  # It refuses equal bounds. Clipping holds such an entry.
            low, high = np.where(low == high, [low - 1, high + 1], [low, high])
        is_bounded = np.isfinite([low, high]).any()
        derivatives = (
            ("jac", "hess", "hessp") if is_custom else _methods.METHODS[name].derivatives
        )
        defaults = (
            {} if is_custom else _methods.default_options(name, objective.eps, x.size, tol)
        )
        found = scipy.optimize.minimize(
            scaled.fun,
            x / scaled.unit,
            method=name,
            bounds=scipy.optimize.Bounds(low, high, self.keep_feasible)
            if is_bounded
            else None,
            constraints=scaled.constraints(interior=interior),
            tol=tol if is_custom else None,
            callback=lambda z, *_: self.watch.step(scaled.to_user(z)),
            options=defaults | (given if as_given else own) | dict(left),
            **{key: getattr(scaled, key) for key in derivatives},
        )
        return scaled.unscaled(found)
