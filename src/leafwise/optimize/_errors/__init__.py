"""The errors of a fit: covariances, propagation, intervals and the report."""

from leafwise.optimize._errors._curvature import from_curvature as from_curvature
from leafwise.optimize._errors._intervals import intervals as intervals
from leafwise.optimize._errors._propagate import propagate as propagate
from leafwise.optimize._errors._report import report as report
from leafwise.optimize._errors._residuals import from_residuals as from_residuals
from leafwise.optimize._errors._spread import Spread as Spread
