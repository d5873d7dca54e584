"""`scipy.optimize.minimize` on a tree."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.optimize
from scipy.optimize import OptimizeResult

from leafwise.optimize import _constraints, _methods, _rescue, _verdict
from leafwise.optimize._objective import Objective
from leafwise.optimize._result import FitResult, fit_result
from leafwise.optimize._space import Space
from leafwise.optimize._watch import progress_bar, tree_callback


def minimize(
    loss: Callable[..., Any],
    params: Any,
    args: Any = (),
    method: str | Callable[..., Any] | None = None,
    *,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    free: Any = None,
    has_aux: bool = False,
    x64: bool = False,
    progress: bool = False,
) -> FitResult:
    """Minimize `loss(params, *args)` over the float and complex leaves of `params`.

    ```python
    from leafwise.optimize import minimize

    fit = minimize(lambda p: (p["x"] - 3) ** 2, {"x": 0.0, "unit": "m"})
    assert fit.success and abs(fit.params["x"] - 3) < 1e-4
    ```

    Args:
        loss: A function that JAX can trace, with a real scalar result.
        params: The start: any pytree.
        args: More arguments for `loss`. Their arrays and floats are traced, so a fit with
            new data of the same shapes compiles nothing.
        method: Any method of SciPy's. The default is SLSQP with constraints, L-BFGS-B with
            bounds or more than 200 parameters, and otherwise BFGS.
        bounds: A prefix tree of `(low, high)` pairs, which replace the fields' own bounds.
            A dict may stand for a class, and may leave parts out.
        constraints: SciPy's dicts or `NonlinearConstraint`s, with functions of the tree, or
            `LinearConstraint`s on the vector.
        tol: SciPy's tolerance, in place of the defaults for the dtype.
        callback: Called after each iteration with the tree. If its parameter is named
            `intermediate_result`, it gets a result with `params`, `x` and `fun`.
        options: The method's options, passed to SciPy.
        free: Which parts to optimize, as in [`ravel`][leafwise.tree.ravel].
        has_aux: Whether `loss` returns `(value, aux)`. The result then has `aux`.
        x64: Fit in double precision, whatever JAX's global mode is.
        progress: Show a bar with the loss.
    """
    space = Space(params, free, bounds, x64)
    given = _constraints.listed(constraints)
    name, needs = _methods.choose(
        method, space.x0.size, bounded=space.bounded_name, constrained=bool(given)
    )
    objective = Objective(loss, space, args, has_aux=has_aux, scalar=True)
    limits = [
        _constraints.on_vectors(each, number, space, hessian=name == "trust-constr")
        for number, each in enumerate(given)
    ]

    def value(x: np.ndarray) -> float:
        return (
            objective.value_and_grad(x)[0]
            if needs.derivatives
            else float(objective.value(x))
        )

    with progress_bar(objective, "minimize", progress):
        start = value(space.x0)
        slope = objective.gradient(space.x0) if needs.derivatives else None
        objective.check_start(start, slope)
        defaults: dict[str, Any] = _methods.default_budget(name, space.x0.size)
        tolerances = _methods.default_tolerances(
            name, objective.eps, space.x0, start, slope
        )
        if tol is None:
            defaults |= tolerances
        derivatives = {
            "jac": objective.gradient,
            "hess": objective.hessian,
            "hessp": objective.hessp,
        }
        box = scipy.optimize.Bounds(space.low, space.high) if space.bounded_name else None
        own_tolerances = tol is None and not tolerances.keys() & (options or {}).keys()

        def solve(x0: np.ndarray) -> OptimizeResult:
            return scipy.optimize.minimize(
                value,
                x0.copy(),
                method=name,
                bounds=box,
                constraints=limits,
                tol=tol,
                callback=tree_callback(callback, space, lambda x: {"fun": value(x)}),
                options={**defaults, **(options or {})},
                **{key: derivatives[key] for key in needs.derivatives},
            )

        def better(found: OptimizeResult) -> np.ndarray | None:
            ended = found.get("success") or found.get("status") in needs.stalled
            if (
                ended
                and own_tolerances
                and needs.derivatives
                and not (limits or callable(name))
            ):
                return _rescue.scaled_descent(objective, found.x)
            return None

        found = _rescue.with_restarts(solve, better, space.x0)
    may_stall = needs.stalled if own_tolerances else ()
    _review(found, objective, start, limits, may_stall)
    return fit_result(found, objective)


def _review(
    found: OptimizeResult,
    objective: Objective,
    start: float,
    limits: list[Any],
    stalled: tuple[int, ...],
) -> None:
    def is_minimum() -> bool:
        return _verdict.is_minimum(objective, objective.gradient, x, limits)

    x = np.atleast_1d(found.x)
    loss = float(np.squeeze(found.get("fun", start)))
    rose = not limits and loss > start + np.sqrt(objective.eps) * max(abs(start), 1)
    if not np.isfinite(loss) or rose:
        if found.get("success"):
            reason = f"The loss went from {start:g} to {loss:g}. Bound the parameters."
            _verdict.mark_failed(found, reason)
    elif found.get("success"):
        if (
            _verdict.is_unmoved(objective, x)
            and _has_gradient(objective)
            and not is_minimum()
        ):
            _verdict.mark_stuck(found, objective)
    elif found.get("status") in stalled and is_minimum():
        found.update(
            success=True, status=0, message="Converged to the precision of the loss."
        )


def _has_gradient(objective: Objective) -> bool:
    try:
        return bool(np.isfinite(objective.gradient(objective.space.x0)).all())
    except (TypeError, ValueError, NotImplementedError):
        return False
