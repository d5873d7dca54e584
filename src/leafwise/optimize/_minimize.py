"""`scipy.optimize.minimize` on a tree."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.optimize
from scipy.optimize import OptimizeResult

from leafwise.optimize import _methods
from leafwise.optimize._coordinates._space import Coordinates
from leafwise.optimize._errors._covariance import from_curvature
from leafwise.optimize._errors._profile import Profile
from leafwise.optimize._finish import finished
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._result import FitResult
from leafwise.optimize._solvers._scaled import Scaled
from leafwise.optimize._solvers._solve import (
    Budgets,
    Effort,
    Solver,
    concluded,
    loosest,
    solve,
)
from leafwise.optimize._solvers._task import Task
from leafwise.optimize._solvers._watch import Watch, watching
from leafwise.optimize._verdict._constraints import listed
from leafwise.optimize._verdict._judge import Judge
from leafwise.optimize._verdict._landscape import Landscape
from leafwise.optimize._verdict._units import start_units


@solver_modes()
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
    x64: bool | None = None,
    progress: bool = False,
    tie: Callable[[Any], Any] | None = None,
    errordef: float | None = None,
) -> FitResult:
    """Minimize `loss(params, *args)` over the float and complex leaves of `params`.

    ```python
    from leafwise.optimize import minimize

    fit = minimize(lambda p: (p["x"] - 3) ** 2, {"x": 0.0, "unit": "m"}, errordef=1)
    assert fit.success and abs(fit.params["x"] - 3) < 1e-6 and fit.stderr["x"] == 1
    ```

    Args:
        loss: A function that JAX can trace, with a real scalar result.
        params: The start: any pytree.
        args: More arguments for `loss`.
        method: Any method of SciPy's. The default is SLSQP with constraints, L-BFGS-B with
            bounds or more than 200 parameters, and otherwise BFGS.
        bounds: A prefix tree of `(low, high)` pairs, which replace the fields' own bounds.
            A dict may stand for a class, and may leave parts out.
        constraints: SciPy's dicts or `NonlinearConstraint`s, with functions of the tree, or
            `LinearConstraint`s on the vector.
        tol: SciPy's tolerance. By default, the fit goes on until rounding stops it.
        callback: Called after each iteration with the tree. If its parameter is named
            `intermediate_result`, it gets a result with `params`, `x`, `fun`, `nit`, `nfev`
            and `constr_violation`. It may raise `StopIteration`.
        options: The method's options, passed to SciPy.
        free: Which parts to optimize, as in [`ravel`][leafwise.tree.ravel].
        has_aux: Whether `loss` returns `(value, aux)`. The result then has `aux`.
        x64: By default, the fit runs in double precision unless every free leaf is an array
            of single precision or less. `True` insists on doubles, and also returns them in
            `params`. `False` follows JAX's global mode.
        progress: Show a bar with the loss.
        tie: Maps the tree to a tree, before each evaluation and for the result. The leaves
            that it overwrites are no parameters.
        errordef: The rise of the loss that marks one standard error: 0.5 for a negative
            log-likelihood, and 1 for χ². With it, the result has `cov` and `stderr`.
    """
    if errordef is not None and not 0 < errordef < np.inf:
        raise ValueError(
            f"errordef is {errordef!r}. Give 0.5 for a negative log-likelihood, or 1 for χ²."
        )
    space, given = Coordinates(params, free, bounds, tie, x64), listed(constraints)
    name, needs = _methods.choose(
        method, space.start.size, bounded=space.bounded_name, constrained=bool(given)
    )
    start = space.checked_start(space.start)
    task = Task(loss, space, args, scalar=True, has_aux=has_aux, constraints=given)
    landscape = Landscape(task.objective, space.low, space.high, task.constraints)
    settings = {**(options or {}), **({} if tol is None else {"tol": tol})}
    watch = Watch(
        callback, task.tree, functools.partial(_progress, landscape), _state(name)
    )
    watch.stops_on_true = name == "trust-constr"
    with watching(task.objective, watch, "minimize", progress):
        task.check_start(start, needs_slope=bool(needs.derivatives) and not callable(name))
        judge = Judge(
            landscape,
            start,
            start_units(landscape, start),
            space.first_name,
            loosest(settings),
        )
        keep = getattr(bounds, "keep_feasible", False)
        per_iteration = "nfev" if name == "cobyla" else "nit"
        found, verdict = solve(
            _solver(landscape, name, needs, settings, watch, keep),
            judge,
            watch,
            budgets=Budgets.of(
                settings, maxiter=per_iteration, maxfev="nfev", maxfun="nfev"
            ),
            effort=Effort(1)
            if callable(name)
            else Effort()
            if landscape.is_dense
            else Effort(3, 3),
            as_given=callable(name) or _methods.has_units(settings),
        )
    concluded(
        found,
        task.checked_ties(verdict),
        int(name in _SUCCEED_WITH_1),
        task.objective.trouble,
    )
    _refresh(found, landscape)
    if errordef is None:
        return finished(found, task, start, landscape)
    if errordef == 1:
        found.chi2 = found.fun

    def solver(within: Landscape) -> Solver:
        other = _methods.choose(None, start.size, bounded="x", constrained=bool(given))
        return _solver(within, *other, {}, Watch(), keep)

    x, scale = found.x, judge.scale(found.x)
    profile = Profile(landscape, x, scale, solver, errordef, None)
    errors = functools.partial(from_curvature, landscape, x, scale, errordef)
    return finished(found, task, start, landscape, errors, profile)


_SUCCEED_WITH_1 = ("trust-constr", "tnc")


def _state(name: Any) -> Callable[[OptimizeResult], Any] | None:
    return (lambda state: state) if name == "trust-constr" or callable(name) else None


def _progress(landscape: Landscape, x: np.ndarray) -> dict[str, Any]:
    broken = [landscape.low - x, x - landscape.high, [0.0]]
    if landscape.constraints:
        broken.append(landscape.constraints.violations(x))
    fun = float(landscape.objective.value(x))
    return {"fun": fun, "constr_violation": float(np.concatenate(broken).max())}


def _refresh(found: OptimizeResult, landscape: Landscape) -> None:
    """Give SciPy's fields their values at the point that the verdict ended on."""
    state = _progress(landscape, found.x)
    found.fun = state["fun"]
    for key in found.keys() & {"constr_violation", "maxcv"}:
        found[key] = state["constr_violation"]
    if (key := "grad" if "grad" in found else "jac") in found:
        found[key] = landscape.gradient(found.x).copy()


def _solver(
    landscape: Landscape,
    name: Any,
    needs: _methods.Method,
    settings: dict[str, Any],
    watch: Watch,
    keep_feasible: Any,
) -> Solver:
    def run(
        x: np.ndarray, unit: np.ndarray | None, left: Mapping[str, int]
    ) -> OptimizeResult:
        interior = name == "trust-constr"
        scaled = Scaled(landscape, x, unit, clips=not (interior or callable(name)))
        own = {
            k: v for k, v in settings.items() if unit is None or not _methods.has_units([k])
        }
        tol = own.pop("tol", None)
        defaults = (
            _methods.default_tolerances(name, landscape.eps, x.size) if tol is None else {}
        )
        is_linear = len(landscape.objectives) == 1
        with _quiet():
            found = scipy.optimize.minimize(
                scaled.fun_and_jac if needs.derivatives else scaled.fun,
                x / scaled.unit,
                method=name,
                bounds=scaled.bounds(keep_feasible),
                constraints=scaled.constraints(
                    hessians=interior,
                    sparse=interior and is_linear and not landscape.is_dense,
                ),
                tol=tol,
                callback=watch.for_scipy(scaled.to_user),
                options={
                    **_methods.default_budget(name, x.size),
                    **defaults,
                    **own,
                    **left,
                },
                **{key: key == "jac" or getattr(scaled, key) for key in needs.derivatives},
            )
        return scaled.unscaled(found)

    return run


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide what a solver says of its own difficulties. The verdict says what matters."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="scipy")
        warnings.filterwarnings(
            "ignore", "Singular Jacobian|delta_grad|Values in x were outside"
        )
        yield
