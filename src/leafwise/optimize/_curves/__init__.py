"""From the model and the data of `curve_fit` to residuals."""

from leafwise.optimize._curves._arrays import as_arrays as as_arrays
from leafwise.optimize._curves._arrays import check_pairing as check_pairing
from leafwise.optimize._curves._curve import Curve as Curve
from leafwise.optimize._curves._missing import filled as filled
from leafwise.optimize._curves._missing import omit_dependents as omit_dependents
from leafwise.optimize._curves._observations import Data as Data
