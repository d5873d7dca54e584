"""Run SciPy's solvers on an objective, until the verdict accepts a point."""

from leafwise.optimize._solvers._batch import solve_batch as solve_batch
from leafwise.optimize._solvers._equations import RootSearch as RootSearch
from leafwise.optimize._solvers._loss import LossSearch as LossSearch
from leafwise.optimize._solvers._single import solve as solve
from leafwise.optimize._solvers._squares import SquaresSearch as SquaresSearch
