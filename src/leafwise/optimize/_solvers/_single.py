"""The solution of a single fit."""

from typing import Any

import numpy as np

from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._objective import Values
from leafwise.optimize._solution import Solution
from leafwise.optimize._solvers._search import Search, failure
from leafwise.optimize._solvers._squares import SquaresSearch, fields_at
from leafwise.optimize._solvers._watch import Watch


def broken_bounds(coordinates: Coordinates, values: np.ndarray) -> dict[str, Any]:
    """Give the fields of a failure if a value that the solver can't bound is out of bounds."""
    if not (outside := coordinates.outside(values)).any():
        return {}
    at = np.argmax(outside)
    cause = "tie=" if coordinates.is_tied[at] else "Its domain"
    return failure(
        f"{cause} puts {coordinates.varying_names[at]} outside its bounds. Bound what it is "
        "computed from, or give minimize a constraint."
    )


def solve(search: Search, callback: Any, progress: bool) -> Solution:
    """Do a single fit, from the user's start."""
    objective: Any = search.objective
    function, values = objective.function, Values(objective.function)
    coordinates, mapping = function.coordinates, values.function
    search.watch = Watch(callback, values.tree, search.state, search.method)
    with search.watch.counting(function, progress):
        found = search.solve(coordinates.checked_start(coordinates.start))
    x, reached, linearized = found.x, values(found.x), []
    if isinstance(search, SquaresSearch):
        linearized = [(objective.residuals(x), objective.jacobian(x))]
        found.update(fields_at(objective, x, *linearized[0]))
    if mapping and found.success:
        found.update(broken_bounds(coordinates, reached))
    if function.call.has_aux:
        found.aux = function.aux(x)

    def slopes() -> np.ndarray | None:
        return mapping.derivative(x) if mapping else None

    scale = np.maximum(np.abs(x), search.unit)
    return Solution(found, objective, mapping, reached, slopes, scale, linearized.copy, {})
