"""Run SciPy's solvers on an objective, until the verdict accepts a point."""

from leafwise.optimize._solvers._batch import solve_batch
from leafwise.optimize._solvers._equations import solve_equations
from leafwise.optimize._solvers._loss import solve_loss
from leafwise.optimize._solvers._single import solution_of
from leafwise.optimize._solvers._squares import fields_at, solve_residuals, squares_of
from leafwise.optimize._solvers._watch import Watch

__all__ = [
    "Watch",
    "fields_at",
    "solution_of",
    "solve_batch",
    "solve_equations",
    "solve_loss",
    "solve_residuals",
    "squares_of",
]
