"""SciPy's constraints, with functions of the tree, as functions of the vector."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.optimize import LinearConstraint, NonlinearConstraint

from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._precision import function_of

_LIMITS = {"eq": (0.0, 0.0), "ineq": (0.0, np.inf)}


class Constraint(NamedTuple):
    """`low <= value(x) <= high`, for a function or for a sparse matrix."""

    low: np.ndarray
    high: np.ndarray
    function: Function | None
    matrix: Any
    keep_feasible: Any

    def value(self, x: np.ndarray) -> np.ndarray:
        """Give the constrained values."""
        return self.function.value(x) if self.function else self.matrix @ x

    def jacobian(self, x: np.ndarray) -> Any:
        """Give their derivatives."""
        return self.function.derivative(x) if self.function else self.matrix

    def hessian(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Give the Hessian of their weighted sum."""
        return self.function.hessian(x, weights) if self.function else np.zeros(x.shape * 2)


def constraints_of(given: Any, coordinates: Coordinates) -> list[Constraint]:
    """Read `constraints=`, which is one constraint or several."""
    is_single = isinstance(given, (dict, LinearConstraint, NonlinearConstraint))
    listed = enumerate([given] if is_single or callable(given) else given or ())
    return [_constraint(each, f"constraints[{n}]", coordinates) for n, each in listed]


def _constraint(given: Any, name: str, coordinates: Coordinates) -> Constraint:
    function = matrix = None
    if isinstance(given, LinearConstraint):
        matrix = scipy.sparse.csr_array(given.A, dtype=float)
        coordinates.check_columns(matrix, name)
    elif isinstance(given, NonlinearConstraint):
        function = function_of(Call(given.fun, coordinates))
    elif isinstance(given, dict) and "fun" in given and given.get("type") in _LIMITS:
        function = function_of(Call(given["fun"], coordinates, (*given.get("args", ()),)))
    else:
        raise TypeError(
            f"{name} is {given!r}. Give a NonlinearConstraint, a LinearConstraint, or "
            "{'type': 'eq' or 'ineq', 'fun': function of the tree}."
        )
    rows = function.size if function else np.shape(given.A)[0]
    limits = _LIMITS[given["type"]] if isinstance(given, dict) else (given.lb, given.ub)
    if any(np.asarray(s).dtype.hasobject or np.size(s) not in (1, rows) for s in limits):
        raise ValueError(
            f"{name} has {rows} values. Its limits must be numbers, or vectors of that "
            "length in the order of its leaves. Subtract a tree of limits in the function."
        )
    low, high = (np.ravel(side) + np.zeros(rows) for side in limits)
    return Constraint(low, high, function, matrix, getattr(given, "keep_feasible", False))
