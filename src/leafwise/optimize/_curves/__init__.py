"""From the model and the data of `curve_fit` to residuals."""

from leafwise.optimize._curves._arrays import as_arrays, check_pairing
from leafwise.optimize._curves._misfit import Curve, Misfit
from leafwise.optimize._curves._missing import filled, omit_dependents
from leafwise.optimize._curves._observations import observed
from leafwise.optimize._curves._weights import axes_of_weights, weights_of

__all__ = [
    "Curve",
    "Misfit",
    "as_arrays",
    "axes_of_weights",
    "check_pairing",
    "filled",
    "observed",
    "omit_dependents",
    "weights_of",
]
