"""`scipy.optimize.least_squares` on a tree, with standard errors."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize

from leafwise._core import flatten, is_enum, is_key, is_numeric
from leafwise.optimize import _rescue, _verdict
from leafwise.optimize._objective import Objective
from leafwise.optimize._result import FitResult, fit_result
from leafwise.optimize._space import Space
from leafwise.optimize._watch import progress_bar, tree_callback

_EPS = float(np.finfo(float).eps)


def least_squares(
    residuals: Callable[..., Any],
    params: Any,
    args: Any = (),
    method: str = "trf",
    *,
    bounds: Any = None,
    callback: Callable[..., Any] | None = None,
    free: Any = None,
    has_aux: bool = False,
    x64: bool = False,
    progress: bool = False,
    **options: Any,
) -> FitResult:
    """Minimize the sum of squares of `residuals(params, *args)`, which may be any pytree.

    ```python
    import numpy as np
    from leafwise.optimize import least_squares

    x, y = np.array([0.0, 1.0, 2.0]), np.array([1.1, 2.8, 5.1])
    fit = least_squares(lambda p, x, y: p["a"] * x + p["b"] - y, {"a": 1.0, "b": 0.0}, (x, y))
    assert abs(fit.params["a"] - 2) < fit.stderr["a"] < 0.2
    ```

    The result also has `cov` and `stderr`, which take the scatter of the residuals as the
    noise. The error of a parameter that the data do not determine is infinite.

    `options` go to SciPy: `loss`, `x_scale`, `ftol`, `max_nfev` and so on. The other
    arguments are those of [`minimize`][leafwise.optimize.minimize].
    """
    for name in options.keys() & {"jac", "kwargs"}:
        raise TypeError(
            f"least_squares takes no {name}=. It derives the Jacobian, and passes args."
        )
    space = Space(params, free, bounds, x64)
    _check_bounds(space, method)
    objective = Objective(residuals, space, args, has_aux=has_aux, scalar=False)

    def jacobian(x: np.ndarray) -> np.ndarray:
        return objective.jacobian(x, start.size)

    def describe(x: np.ndarray) -> dict[str, Any]:
        value = objective.value(x)
        return {"fun": value, "cost": 0.5 * value @ value}

    def solve(x0: np.ndarray, **overrides: Any) -> scipy.optimize.OptimizeResult:
        watch = tree_callback(callback, space, describe)
        settings = {
            "method": method,
            "callback": watch,
            **_defaults(method, objective),
            **options,
        }
        bounds = space.low, space.high
        return scipy.optimize.least_squares(
            objective.value, x0.copy(), jacobian, bounds, **settings | overrides
        )

    def cost_at(x: np.ndarray) -> float:
        if not np.isfinite(objective.value(x)).all():
            return np.inf
        # Through SciPy, which knows the robust loss.
        return solve(x, method="trf", max_nfev=1, callback=None, verbose=0).cost

    def better(found: scipy.optimize.OptimizeResult) -> np.ndarray | None:
        own_tolerances = not options.keys() & {"ftol", "xtol", "gtol"}
        return (
            _rescue.gauss_newton(objective, found, cost_at)
            if found.success and own_tolerances
            else None
        )

    with progress_bar(objective, "least_squares", progress), warnings.catch_warnings():
        start = objective.value(space.x0)
        objective.check_start(start, jacobian(space.x0))
        warnings.filterwarnings("ignore", "Setting `gtol` below the machine epsilon")
        # A trial step may overflow, upon which SciPy shortens it.
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            found = _rescue.with_restarts(solve, better, space.x0)
    if found.success and found.cost > 0 and _verdict.is_unmoved(objective, found.x):
        if not _is_solution(found, objective):
            _verdict.mark_stuck(found, objective)
    result = fit_result(found, objective)
    result.cov = _covariance(found.jac, found.cost, objective.eps)
    errors, form = flatten(space.tree(np.sqrt(np.diag(result.cov))), is_enum)
    fitted = set(space.plan.free)
    result.stderr = form.unflatten(
        _zero(leaf)
        if index not in fitted and is_numeric(leaf) and not is_key(leaf)
        else leaf
        for index, leaf in enumerate(errors)
    )
    return result


def _zero(leaf: Any) -> Any:
    return np.zeros(leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else type(leaf)()


def _check_bounds(space: Space, method: str) -> None:
    if method == "lm" and space.bounded_name:
        raise ValueError(
            f"{space.bounded_name} has bounds, which lm does not support. Use trf, or "
            "lift them with bounds=(None, None)."
        )
    if np.any(space.low == space.high):
        raise ValueError(
            f"The bounds of {space.first_name(space.low == space.high)} are equal, which "
            "least_squares does not support. Hold it with free= or trainable=False."
        )


def _defaults(method: str, objective: Objective) -> dict[str, Any]:
    return {
        "ftol": 2 * objective.eps,
        # A test on the whole vector's norm, which must not cut the small entries short.
        "xtol": 2 * _EPS,
        # Only lm scales the gradient. The others would stop at once on small residuals.
        "gtol": 2 * _EPS if method == "lm" else np.finfo(float).tiny,
        "max_nfev": 1000 * objective.space.x0.size,
    }


def _is_solution(found: scipy.optimize.OptimizeResult, objective: Objective) -> bool:
    """Test the quadratic model that SciPy ended with, which includes a robust loss."""

    def gradient(x: np.ndarray) -> np.ndarray:
        return found.grad + found.jac.T @ (found.jac @ (x - found.x))

    return _verdict.is_minimum(objective, gradient, found.x)


def _covariance(jacobian: np.ndarray, cost: float, eps: float) -> np.ndarray:
    rows, columns = jacobian.shape
    if rows <= columns or not np.isfinite(jacobian).all():
        return np.full((columns, columns), np.inf)
    # With unit columns, the rank does not depend on the units of the parameters.
    norms = np.linalg.norm(jacobian, axis=0)
    norms[norms == 0] = 1
    _, singular, directions = np.linalg.svd(jacobian / norms, full_matrices=False)
    known = singular > 4 * columns * eps * singular[0]
    scaled = directions[known] / singular[known, None] / norms
    covariance = scaled.T @ scaled * 2 * cost / (rows - known.sum())
    loose = np.linalg.norm(directions[~known], axis=0) > np.sqrt(eps)
    covariance[loose, :] = covariance[:, loose] = np.inf
    return covariance
