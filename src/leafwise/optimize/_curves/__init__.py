"""From the model and the data of `curve_fit` to residuals."""

from leafwise.optimize._curves._arrays import as_arrays, check_pairing
from leafwise.optimize._curves._curve import Curve
from leafwise.optimize._curves._missing import filled, omit_dependents
from leafwise.optimize._curves._observations import Data

__all__ = ["Curve", "Data", "as_arrays", "check_pairing", "filled", "omit_dependents"]
