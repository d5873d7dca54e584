"""The user's functions as functions of NumPy vectors: traced by JAX, or by finite differences."""

from leafwise.optimize._objective._call import Call as Call
from leafwise.optimize._objective._call import split_aux as split_aux
from leafwise.optimize._objective._constraints import Constraint as Constraint
from leafwise.optimize._objective._constraints import constraints_of as constraints_of
from leafwise.optimize._objective._data import Columns as Columns
from leafwise.optimize._objective._data import check_plain as check_plain
from leafwise.optimize._objective._data import check_rows as check_rows
from leafwise.optimize._objective._data import explained as explained
from leafwise.optimize._objective._data import first_not_finite as first_not_finite
from leafwise.optimize._objective._data import mask_of as mask_of
from leafwise.optimize._objective._data import refuse_jac as refuse_jac
from leafwise.optimize._objective._data import without_tables as without_tables
from leafwise.optimize._objective._function import Function as Function
from leafwise.optimize._objective._lanes import Vectorized as Vectorized
from leafwise.optimize._objective._lanes import axes_of as axes_of
from leafwise.optimize._objective._lanes import lanes_first as lanes_first
from leafwise.optimize._objective._lanes import split_lanes as split_lanes
from leafwise.optimize._objective._objective import Objective as Objective
from leafwise.optimize._objective._objective import Squares as Squares
from leafwise.optimize._objective._precision import ORDERS as ORDERS
from leafwise.optimize._objective._precision import function_of as function_of
from leafwise.optimize._objective._programs import Programs as Programs
from leafwise.optimize._objective._robust import Robust as Robust
from leafwise.optimize._objective._sparsity import Sparsity as Sparsity
from leafwise.optimize._objective._values import Values as Values
from leafwise.optimize._objective._values import linearize as linearize
