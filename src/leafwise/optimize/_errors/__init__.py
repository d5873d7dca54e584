"""The errors of a fit: covariances, propagation, intervals and the report."""

from leafwise.optimize._errors._curvature import from_curvature
from leafwise.optimize._errors._intervals import intervals
from leafwise.optimize._errors._propagate import propagate
from leafwise.optimize._errors._report import report
from leafwise.optimize._errors._residuals import from_residuals
from leafwise.optimize._errors._spread import Spread

__all__ = ["Spread", "from_curvature", "from_residuals", "intervals", "propagate", "report"]
