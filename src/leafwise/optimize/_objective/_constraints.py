"""SciPy's constraints, with functions of the tree, as functions of the vector."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from scipy.optimize import LinearConstraint, NonlinearConstraint

from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._function import Function

_LIMITS = {"eq": (0.0, 0.0), "ineq": (0.0, np.inf)}


@dataclasses.dataclass(frozen=True)
class Constraint:
    """`low <= value(x) <= high`, for some rows of a function, or for a sparse matrix."""

    low: np.ndarray
    high: np.ndarray
    function: Function | None = None
    matrix: Any = None
    rows: slice = dataclasses.field(default_factory=lambda: slice(None))
    keep_feasible: Any = False

    def value(self, x: np.ndarray) -> np.ndarray:
        """Give the constrained values."""
        return self.function.value(x)[self.rows] if self.function else self.matrix @ x

    def jacobian(self, x: np.ndarray) -> Any:
        """Give their derivatives."""
        return self.function.derivative(x)[self.rows] if self.function else self.matrix

    def hessian(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Give the Hessian of their weighted sum."""
        if self.function is None:
            return np.zeros((x.size, x.size))
        full = np.zeros(self.function.size)
        full[self.rows] = weights
        return self.function.hessian(x, full)


def listed(constraints: Any) -> list[Any]:
    """Give one constraint or several as a list."""
    single = isinstance(constraints, (dict, LinearConstraint, NonlinearConstraint))
    return [constraints] if single or callable(constraints) else list(constraints or ())


def calls_of(constraints: Sequence[Any], coordinates: Coordinates) -> Iterable[Call]:
    """Give the call of each constraint that is not linear."""
    for number, given in enumerate(constraints):
        if isinstance(given, NonlinearConstraint):
            yield Call(given.fun, coordinates.template)
        elif isinstance(given, dict) and "fun" in given and given.get("type") in _LIMITS:
            yield Call(given["fun"], coordinates.template, tuple(given.get("args", ())))
        elif not isinstance(given, LinearConstraint):
            raise TypeError(
                f"constraints[{number}] is {given!r}. Give a NonlinearConstraint, a "
                "LinearConstraint, or {'type': 'eq' or 'ineq', 'fun': function of the tree}."
            )


def constraints_of(
    constraints: Sequence[Any], functions: Iterable[Function], coordinates: Coordinates
) -> Iterable[Constraint]:
    """Join the user's constraints with the `functions` of their calls."""
    functions = iter(functions)
    for number, given in enumerate(constraints):
        name, function, matrix = f"constraints[{number}]", None, None
        if isinstance(given, LinearConstraint):
            matrix = scipy.sparse.csr_array(given.A, dtype=float)
            rows, columns = matrix.shape
            if columns != coordinates.start.size:
                raise ValueError(
                    f"The matrix of {name} has {columns} columns. "
                    f"Give it {coordinates.start.size}, one per free parameter."
                )
            coordinates.check_columns(matrix, name)
        else:
            function = next(functions)
            rows = function.size
        limits = _LIMITS[given["type"]] if isinstance(given, dict) else (given.lb, given.ub)
        if any(
            np.asarray(s).dtype.hasobject or np.size(s) not in (1, rows) for s in limits
        ):
            raise ValueError(
                f"{name} has {rows} values. Its limits must be numbers, or vectors of that "
                "length in the order of its leaves. Subtract a tree of limits in the function."
            )
        low, high = (np.ravel(side) + np.zeros(rows) for side in limits)
        keep = getattr(given, "keep_feasible", False)
        yield Constraint(low, high, function, matrix, keep_feasible=keep)
