"""The solution of a single fit, and its repetition with one value held."""

import copy

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._objective import Constraint, Function, Objective, Squares, Values
from leafwise.optimize._solution import Solution
from leafwise.optimize._solvers._loss import LossSearch
from leafwise.optimize._solvers._solve import OVERRULED, Search
from leafwise.optimize._solvers._squares import SquaresSearch


def broken_bounds(coordinates: Coordinates, values: np.ndarray) -> dict[str, object]:
    """Give the fields of a failure if a value that the solver can't bound is out of bounds."""
    if not (outside := coordinates.outside(values)).any():
        return {}
    at = np.argmax(outside)
    cause = "tie=" if coordinates.is_tied[at] else "Its domain"
    message = (
        f"{cause} puts {coordinates.varying_names[at]} outside its bounds. Bound what it is "
        "computed from, or give minimize a constraint."
    )
    return {"success": False, "status": OVERRULED, "message": message}


def solution_of(
    found: OptimizeResult,
    unit: np.ndarray,
    objective: Objective,
    values: Values,
    jac: str | None = None,
) -> Solution:
    """Complete a solver's result."""
    x, function, mapping = found.x, objective.function, values.function
    scale, reached = np.maximum(np.abs(x), unit), values(x)
    if mapping and found.success:
        found.update(broken_bounds(values.coordinates, reached))
    if function.call.has_aux:
        found.aux = function.aux(x)
    return Solution(
        found,
        values.coordinates,
        reached,
        slopes=lambda: mapping.derivative(x) if mapping else None,
        scale=scale,
        objective=lambda _=(): objective,
        refit=lambda _, *held: refit(objective, mapping, scale, *held),
        is_double=function.is_double,
        jac=jac,
    )


def refit(
    objective: Objective,
    mapping: Function | None,
    scale: np.ndarray,
    entry: int,
    value: float,
    start: np.ndarray,
) -> tuple[float, np.ndarray]:
    """Give the least loss with one value held, and where that is."""
    if (source := objective.function.coordinates.sources[entry]) >= 0:
        objective = objective.holding(source, value)
    else:  # A value that is computed from `x` is held by a constraint.
        objective, limit = copy.copy(objective), np.array([value])
        held = Constraint(limit, limit, mapping, rows=slice(entry, entry + 1))
        objective.constraints = [*objective.constraints, held]
    x = np.clip(start, objective.low, objective.high)
    if objective.value(x) == np.inf:
        return np.inf, x
    search: Search
    if isinstance(objective, Squares) and not objective.constraints:
        search = SquaresSearch(objective, x, scale)
    else:
        search = LossSearch(
            objective, x, scale, "slsqp" if objective.constraints else "l-bfgs-b"
        )
    if (objective.low < objective.high).any():
        x = search.solve().x
    for each in objective.constraints:
        reached, slack = each.value(x), objective.eps**0.4 * (abs(each.jacobian(x)) @ scale)
        if not np.all((each.low - slack <= reached) & (reached <= each.high + slack)):
            return np.inf, x
    return objective.value(x), x
