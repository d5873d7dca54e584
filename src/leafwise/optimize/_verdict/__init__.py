"""One test of whether a point is a minimum. It takes an objective, and knows no solver."""

from leafwise.optimize._verdict._batches import confirm_batch
from leafwise.optimize._verdict._limits import Constraints
from leafwise.optimize._verdict._messages import Verdict
from leafwise.optimize._verdict._minimum import judge
from leafwise.optimize._verdict._problem import Loss, Problem, Squares
from leafwise.optimize._verdict._roots import judge_root

__all__ = [
    "Constraints",
    "Loss",
    "Problem",
    "Squares",
    "Verdict",
    "confirm_batch",
    "judge",
    "judge_root",
]
