"""One test of whether a point is a minimum. It takes an objective, and knows no solver."""

from leafwise.optimize._verdict._batches import confirm_batch
from leafwise.optimize._verdict._limits import Constraint
from leafwise.optimize._verdict._minimum import Verdict, judge
from leafwise.optimize._verdict._problem import Loss, Squares
from leafwise.optimize._verdict._roots import judge_root

__all__ = [
    "Constraint",
    "Loss",
    "Squares",
    "Verdict",
    "confirm_batch",
    "judge",
    "judge_root",
]
