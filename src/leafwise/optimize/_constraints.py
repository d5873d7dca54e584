"""Constraints on trees, as SciPy's constraints on vectors."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.optimize import LinearConstraint, NonlinearConstraint

from leafwise.optimize._objective import Objective
from leafwise.optimize._space import Space

_LIMITS = {"eq": (0.0, 0.0), "ineq": (0.0, np.inf)}


def listed(constraints: Any) -> list[Any]:
    """Give one constraint or several as a list."""
    single = isinstance(constraints, (dict, LinearConstraint, NonlinearConstraint))
    return [constraints] if single or callable(constraints) else list(constraints or ())


def on_vectors(constraint: Any, number: int, space: Space, *, hessian: bool) -> Any:
    """Give a constraint exact derivatives. A linear one is on the vector already."""
    if isinstance(constraint, LinearConstraint):
        return constraint
    options = {}
    if isinstance(constraint, NonlinearConstraint):
        function, args, limits = constraint.fun, (), (constraint.lb, constraint.ub)
        if any(np.asarray(side).dtype.hasobject for side in limits):
            raise TypeError(
                f"The limits of constraints[{number}] must be numbers, or vectors in the "
                "order of its leaves. Subtract a tree of limits inside the function."
            )
        options["keep_feasible"] = constraint.keep_feasible
    elif (
        isinstance(constraint, dict)
        and "fun" in constraint
        and constraint.get("type") in _LIMITS
    ):
        function, args = constraint["fun"], tuple(constraint.get("args", ()))
        limits = _LIMITS[constraint["type"]]
    else:
        raise TypeError(
            f"constraints[{number}] is {constraint!r}. Give a NonlinearConstraint, a "
            "LinearConstraint, or {'type': 'eq' or 'ineq', 'fun': function of the tree}."
        )
    objective = Objective(function, space, args, scalar=False)
    outputs = objective.value(space.x0).size
    if hessian:
        options["hess"] = objective.hessian
    return NonlinearConstraint(
        objective.value, *limits, lambda x: objective.jacobian(x, outputs), **options
    )


def active_normals(
    constraints: list[Any], x: np.ndarray, reach: np.ndarray
) -> np.ndarray | None:
    """Give the inward normals of the limits within `reach` of `x`, or `None` if one is broken."""
    normals = [np.empty((0, x.size))]
    for constraint in constraints:
        if isinstance(constraint, LinearConstraint):
            jacobian = scipy.sparse.csr_array(constraint.A).toarray()
            value = jacobian @ x
        else:
            value, jacobian = constraint.fun(x), constraint.jac(x)
        slack = np.abs(jacobian) @ reach
        for gap, sign in ((value - constraint.lb, 1), (constraint.ub - value, -1)):
            if np.any(gap < -slack):
                return None
            normals.append(sign * jacobian[gap <= slack])
    return np.concatenate(normals)
