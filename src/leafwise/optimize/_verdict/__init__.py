"""One test of whether a point is a minimum. It takes an objective, and knows no solver."""

from leafwise.optimize._verdict._batches import confirm_batch as confirm_batch
from leafwise.optimize._verdict._limits import Constraints as Constraints
from leafwise.optimize._verdict._messages import Verdict as Verdict
from leafwise.optimize._verdict._minimum import judge as judge
from leafwise.optimize._verdict._problem import Loss as Loss
from leafwise.optimize._verdict._problem import Problem as Problem
from leafwise.optimize._verdict._problem import Squares as Squares
from leafwise.optimize._verdict._roots import judge_root as judge_root
