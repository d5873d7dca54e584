"""`scipy.optimize.root` on a tree."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse.linalg
from scipy.optimize import OptimizeResult

from leafwise.optimize._coordinates._space import Coordinates
from leafwise.optimize._finish import finished
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._result import FitResult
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
from leafwise.optimize._verdict._zeros import Equations, ZeroJudge

_WITH_JACOBIAN = ("hybr", "lm")
_WITHOUT_UNITS = {"maxiter", "maxfev", "nit", "disp", "line_search", "factor", "band", "M"}


@solver_modes()
def root(
    fun: Callable[..., Any],
    params: Any,
    args: Any = (),
    method: str = "hybr",
    *,
    bounds: Any = None,
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    free: Any = None,
    has_aux: bool = False,
    x64: bool | None = None,
    progress: bool = False,
    tie: Callable[[Any], Any] | None = None,
) -> FitResult:
    """Find the parameters at which every leaf of `fun(params, *args)` is zero.

    ```python
    from leafwise.optimize import root

    fit = root(lambda p: [p["x"] ** 2 - 2, p["x"] - p["y"]], {"x": 1.0, "y": 0.0})
    assert fit.success and abs(fit.params["y"] - 2**0.5) < 1e-5
    ```

    No method of SciPy's `root` keeps to bounds, so a root outside them is a failure. With
    more equations than unknowns, `"lm"` gives the solution in the sense of least squares.
    The arguments are those of [`minimize`][leafwise.optimize.minimize]; a callback with a
    second parameter also gets the residuals as a vector.
    """
    method, space = method.lower(), Coordinates(params, free, bounds, tie, x64)
    start = space.checked_start(space.start)
    task = Task(fun, space, args, scalar=False, has_aux=has_aux)
    objective, unknowns = task.objective, space.start.size
    if objective.size < unknowns or (objective.size > unknowns and method != "lm"):
        raise ValueError(
            f"There are {objective.size} equations for {unknowns} unknowns. "
            "Choose the unknowns with free=, or use least_squares."
        )
    settings = {**(options or {}), **({} if tol is None else {"tol": tol})}
    watch = Watch(
        callback, task.tree, lambda x: {"fun": objective.value(x).copy()}, lambda s: s.fun
    )
    with watching(objective, watch, "root", progress):
        task.check_start(start, needs_slope=method in _WITH_JACOBIAN)
        equations = Equations(objective, start, has_jacobian=method in _WITH_JACOBIAN)
        judge = ZeroJudge(equations, start, space.first_name, loosest(settings))
        per_iteration = "nfev" if method == "lm" else "nit"
        found, verdict = solve(
            _solver(judge, method, settings, watch),
            judge,
            watch,
            budgets=Budgets.of(settings, maxiter=per_iteration, maxfev="nfev", nit="nit"),
            effort=Effort(4 if equations.has_jacobian else 2),
            as_given=not _WITHOUT_UNITS.issuperset(settings),
        )
    outside = np.abs(np.clip(verdict.x, space.low, space.high) - verdict.x)
    if not verdict.reason and np.any(outside := outside > judge.reach(verdict.x)):
        verdict = verdict._replace(
            reason=f"The root has {space.first_name(outside)} outside its bounds. Start "
            "elsewhere, or use least_squares, which keeps to them."
        )
    concluded(found, task.checked_ties(verdict), 1, objective.trouble)
    found.fun = objective.value(found.x).copy()
    return finished(found, task, start, equations)


class _SolvedError(Exception):
    """Ends a method that would go on, since its own tolerance is below the rounding."""


def _solver(
    judge: ZeroJudge, method: str, settings: dict[str, Any], watch: Watch
) -> Solver:
    equations = judge.equations
    objective = equations.objective

    def run(
        x: np.ndarray, units: np.ndarray | None, left: Mapping[str, int]
    ) -> OptimizeResult:
        unit, weights = (
            (np.ones_like(x), np.ones(objective.size))
            if units is None
            else (units, equations.weights)
        )
        own: dict[str, Any] = {
            k: v for k, v in settings.items() if units is None or k in _WITHOUT_UNITS
        } | dict(left)
        tol, size = own.pop("tol", None), float(np.abs(objective.value(x) * weights).max())
        state = OptimizeResult(
            x=x, success=False, status=2, message="It diverged.", nit=0, nfev=0
        )

        def residuals(z: np.ndarray) -> np.ndarray:
            state.nfev += 1
            value = objective.value(z * unit) * weights
            return np.where(np.isfinite(value), value, 1e3 * (1 + size))

        def jacobian(z: np.ndarray) -> np.ndarray:
            return np.nan_to_num(
                objective.derivative(z * unit) * unit * weights[:, None], posinf=0, neginf=0
            )

        def on_iteration(z: np.ndarray, _: Any) -> None:
            state.update(x=z * unit, nit=state.nit + 1)
            if watch.step(state.x):
                raise StopIteration
            if "nit" not in own and judge.is_rounding(state.x):
                raise _SolvedError

        def slope(direction: np.ndarray) -> np.ndarray:
            length = np.abs(direction).max() or 1.0
            return (
                objective.along(state.x, np.ravel(direction * unit / length)[None])[:, 0]
                * weights
                * length
            )

        if tol is None and not any(key.endswith("tol") for key in own):
            if method in _WITH_JACOBIAN:
                own["xtol"] = objective.eps ** (2 / 3)
            else:  # SciPy's is absolute, and would accept any start of a small function.
                own["fatol"] = objective.eps**0.8 * size
        if method == "krylov":
            own["jac_options"] = _with_exact_slopes(
                own.get("jac_options") or {}, slope, x.size
            )
        if method not in (*_WITH_JACOBIAN, "df-sane") and "nit" not in own:
            own.setdefault(
                "maxiter", min(100 * (x.size + 1), 200 if method == "krylov" else 5000)
            )
        has_steps = method not in _WITH_JACOBIAN
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", scipy.linalg.LinAlgWarning)
                found = scipy.optimize.root(
                    residuals,
                    x / unit,
                    method=method,
                    jac=None if has_steps else jacobian,
                    tol=tol,
                    callback=on_iteration if has_steps or watch.callback else None,
                    options=own,
                )
        except _SolvedError:
            return OptimizeResult(
                state, success=True, status=1, message="The residuals are zero to rounding."
            )
        except (OverflowError, ValueError) as error:
            if not any(
                sign in str(error)
                for sign in ("zero vector", "infs or NaNs", "range", "ingular")
            ):
                raise
            return state
        found.x = np.ravel(found.x) * unit
        if (
            units is not None
        ):  # These factor the scaled Jacobian, so they are computed anew.
            _refactor(found, equations)
        return found

    return run


def _refactor(found: OptimizeResult, equations: Equations) -> None:
    if (
        "fjac" not in found
        or not np.isfinite(jacobian := equations.objective.derivative(found.x)).all()
    ):
        return
    value = equations.objective.value(found.x)
    if "ipvt" in found:
        q, r, order = scipy.linalg.qr(jacobian, mode="economic", pivoting=True)
        found.update(
            ipvt=order, fjac=np.pad(r, ((0, len(q) - len(r)), (0, 0))).T, qtf=value @ q
        )
        found.cov_x = (
            None
            if found.get("cov_x") is None
            else np.linalg.pinv(jacobian) @ np.linalg.pinv(jacobian).T
        )
    else:
        q, r = scipy.linalg.qr(jacobian)
        found.update(fjac=q.T, r=r[np.triu_indices(len(r))], qtf=value @ q)


def _with_exact_slopes(
    options: Mapping[str, Any], slope: Callable[..., Any], size: int
) -> dict[str, Any]:
    """Give the inner solver of `krylov` JAX's products in place of finite differences."""
    inner = options.get("method", "lgmres")
    solver = inner if callable(inner) else getattr(scipy.sparse.linalg, inner)
    exact = scipy.sparse.linalg.LinearOperator((size, size), slope, dtype=float)
    defaults = (
        {}
        if callable(inner)
        else {"maxiter": 10}
        if inner in ("lgmres", "gmres", "gcrotmk")
        else {"maxiter": 300}
    )
    defaults |= {
        key[6:]: value for key, value in options.items() if key.startswith("inner_")
    }
    if inner == "lgmres":
        defaults |= {"outer_k": options.get("outer_k", 10)}

    def solve_exactly(_: Any, rhs: np.ndarray, **given: Any) -> Any:
        return solver(exact, rhs, **given | {k: v for k, v in defaults.items() if k != "M"})

    kept = {key: options[key] for key in options.keys() & {"inner_M"}}
    return {**kept, "method": solve_exactly}
