"""Run SciPy's solvers on an objective, until the verdict accepts a point."""

from leafwise.optimize._solvers._batch import solve_batch
from leafwise.optimize._solvers._equations import RootSearch
from leafwise.optimize._solvers._loss import LossSearch
from leafwise.optimize._solvers._single import solve
from leafwise.optimize._solvers._squares import SquaresSearch

__all__ = ["LossSearch", "RootSearch", "SquaresSearch", "solve", "solve_batch"]
