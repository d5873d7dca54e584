"""`scipy.optimize.minimize` on a tree."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from leafwise.optimize import _objective
from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._result import FitResult, result_of
from leafwise.optimize._solvers import LossSearch, solve

T = TypeVar("T")


@solver_modes()
def minimize(
    loss: Callable[..., Any],
    params: T,
    args: Any = (),
    method: str | Callable[..., Any] | None = None,
    *,
    jac: None = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    free: Any = None,
    has_aux: bool = False,
    x64: bool | None = None,
    progress: bool = False,
    tie: Callable[[T], T] | None = None,
    errordef: float | None = None,
    ndata: int | None = None,
) -> FitResult[T]:
    """Minimize `loss(params, *args)` over the float and complex leaves of `params`.

    ```python
    from leafwise.optimize import minimize

    fit = minimize(lambda p: (p["x"] - 3) ** 2, {"x": 0.0, "unit": "m"}, errordef=1)
    assert fit.success and abs(fit.params["x"] - 3) < 1e-6 and fit.stderr["x"] == 1
    ```

    A fit uses whichever mode of differentiation the function has: a `while_loop` has only the
    forward one, and a `custom_vjp` only the reverse one. A function with neither works with the
    methods that need no derivatives. Where JAX's derivative is NaN although the function is
    smooth, as for `(t / tau) ** 0.5` at `t = 0`, a difference takes its place.

    Above 200 parameters, the test for a minimum forms no Hessian. It works in a few directions
    that it finds from gradients, and asks for fewer digits. The result has `hess_inv` only if
    the method has one and the test measured it.

    Args:
        loss: A function that JAX can trace, with a real scalar result.
        params: The start: any pytree.
        args: More arguments for `loss`. Arrays in them are traced, and Python numbers are not.
            A Series arrives as an array if JAX can't trace the function with the Series itself.
        method: Any method of SciPy's. The default is SLSQP with constraints, L-BFGS-B with
            bounds or more than 200 parameters, and otherwise BFGS.
        jac: Is refused, with what to write instead. The derivatives are JAX's.
        bounds: A prefix tree of `(low, high)` pairs, which replace the fields' own bounds.
            For an instance, a dict with some of its fields' names will do.
        constraints: SciPy's dicts or `NonlinearConstraint`s, with functions of the tree, or
            `LinearConstraint`s on the vector.
        tol: A tolerance. A loose one spares the last steps, but never makes a far point a success.
        callback: Called after each iteration with the tree. If its parameter is named
            `intermediate_result`, it gets a result with `params`, `x`, `fun`, `nit`, `nfev`
            and `constr_violation`. It may raise `StopIteration`.
        options: The method's options, passed to SciPy. If one has units, as `gtol` and `disp`
            do, SciPy's first run is in your units. A fit that reaches `maxiter` fails.
        free: Which parts to optimize, as in [`ravel`][leafwise.tree.ravel].
        has_aux: Whether `loss` returns `(value, aux)`. The result then has `aux`.
        x64: By default, the fit runs in double precision, unless it has over 200 parameters
            that are all in single precision, or the function can't be traced in double or
            would draw other random numbers. `True` insists on doubles, and also returns them
            in `params`. `False` follows JAX's global mode.
        progress: Show a bar with the loss.
        tie: Maps the tree to a tree, before each evaluation and for the result. The leaves
            that it overwrites are no parameters.
        errordef: The rise of the loss that marks one standard error: 0.5 for a negative
            log-likelihood, and 1 for χ². With it, the result has `cov` and `stderr`.
        ndata: The number of data points in the loss, which `bic` needs.

    Raises:
        TypeError: If a free leaf is a Python int, or if JAX can't trace the function. If an
            array is masked or has a unit. If the fit is inside `jit`, `grad` or `vmap`.
        ValueError: If the start is outside its bounds or its domain, or gives no finite loss.
            If a free part of the tree occurs twice, is derived by `__attrs_post_init__`, or is
            read only through `stop_gradient`. If `Bounds` or a `LinearConstraint` would mean
            something else in the order in which you wrote a dict, since `x` sorts its keys.
            If Series in `args` have the same labels in different orders. If the fit must run in
            single precision, and that would wrap or merge 64-bit data.
    """
    _objective.refuse_jac(jac)
    if errordef is not None and not 0 < errordef < float("inf"):
        raise ValueError(
            f"errordef is {errordef!r}. Give 0.5 for a negative log-likelihood, or 1 for χ²."
        )
    if ndata is not None and not ndata >= 1:
        raise ValueError(f"ndata is {ndata!r}. Give the number of data points in the loss.")
    coordinates = Coordinates(params, free, bounds, tie, x64)
    args = args if type(args) is tuple else (args,)
    call = _objective.Call(loss, coordinates, args, scalar=True, has_aux=has_aux)
    function = _objective.function_of(call)
    limits = _objective.constraints_of(constraints, coordinates)
    search = LossSearch(_objective.Objective(function, limits), method, options, tol)
    search.keep_feasible = getattr(bounds, "keep_feasible", False)
    return result_of(solve(search, callback, progress), errordef, ndata)
