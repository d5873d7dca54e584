"""Fit any pytree with SciPy, with exact derivatives from JAX."""

from leafwise._core.support import needs_extra, publish

with needs_extra("optimize", "leafwise.optimize"):
    from leafwise.optimize._curve_fit import curve_fit
    from leafwise.optimize._least_squares import least_squares
    from leafwise.optimize._minimize import minimize
    from leafwise.optimize._problem import Problem
    from leafwise.optimize._result import FitResult
    from leafwise.optimize._root import root

__all__ = ["FitResult", "Problem", "curve_fit", "least_squares", "minimize", "root"]

publish(__name__)
