"""The user's functions as functions of NumPy vectors: traced by JAX, or by finite differences."""

from leafwise.optimize._objective._call import Call, split_aux
from leafwise.optimize._objective._constraints import Constraint, constraints_of
from leafwise.optimize._objective._data import (
    Columns,
    check_plain,
    check_rows,
    explained,
    first_not_finite,
    mask_of,
    without_tables,
)
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._lanes import (
    Vectorized,
    axes_of,
    lanes_first,
    split_lanes,
)
from leafwise.optimize._objective._objective import Objective, Squares
from leafwise.optimize._objective._precision import ORDERS, function_of
from leafwise.optimize._objective._programs import Programs
from leafwise.optimize._objective._robust import Robust
from leafwise.optimize._objective._sparsity import Sparsity
from leafwise.optimize._objective._values import Values, linearize

__all__ = [
    "ORDERS",
    "Call",
    "Columns",
    "Constraint",
    "Function",
    "Objective",
    "Programs",
    "Robust",
    "Sparsity",
    "Squares",
    "Values",
    "Vectorized",
    "axes_of",
    "check_plain",
    "check_rows",
    "constraints_of",
    "explained",
    "first_not_finite",
    "function_of",
    "lanes_first",
    "linearize",
    "mask_of",
    "split_aux",
    "split_lanes",
    "without_tables",
]
