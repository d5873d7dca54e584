"""`scipy.optimize.root` on a tree."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._objective import Call, Squares, function_of, refuse_jac
from leafwise.optimize._result import FitResult, result_of
from leafwise.optimize._solvers import RootSearch, solve

T = TypeVar("T")


@solver_modes()
def root(
    fun: Callable[..., Any],
    params: T,
    args: Any = (),
    method: str = "hybr",
    *,
    jac: None = None,
    bounds: Any = None,
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    free: Any = None,
    has_aux: bool = False,
    x64: bool | None = None,
    progress: bool = False,
    tie: Callable[[T], T] | None = None,
) -> FitResult[T]:
    """Find the parameters at which every leaf of `fun(params, *args)` is zero.

    ```python
    from leafwise.optimize import root

    fit = root(lambda p: [p["x"] ** 2 - 2, p["x"] - p["y"]], {"x": 1.0, "y": 0.0})
    assert fit.success and abs(fit.params["y"] - 2**0.5) < 1e-5
    ```

    No method of SciPy's `root` keeps to bounds, so a root outside them is a failure. With
    more equations than unknowns, `"lm"` gives the solution in the sense of least squares.
    The arguments are those of [`minimize`][leafwise.optimize.minimize]; a callback with a
    second parameter also gets the residuals as a vector. The result lacks MINPACK's factors,
    such as `fjac` and `cov_x`.
    """
    refuse_jac(jac)
    coordinates = Coordinates(params, free, bounds, tie, x64)
    args = args if type(args) is tuple else (args,)
    call = Call(fun, coordinates, args, has_aux=has_aux)
    objective = Squares(function_of(call))
    return result_of(solve(RootSearch(objective, method, options, tol), callback, progress))
