"""One search for a zero by `scipy.optimize.root`."""

import functools
from typing import Any

import numpy as np
import scipy.sparse.linalg
from scipy.optimize import OptimizeResult, root

from leafwise.optimize import _verdict
from leafwise.optimize._coordinates import MAX_DENSE
from leafwise.optimize._objective import Squares
from leafwise.optimize._solvers._search import Search
from leafwise.optimize._solvers._units import sizes

# These factor the Jacobian of the scaled problem, at some earlier point.
_FACTORS = ("fjac", "r", "qtf", "ipvt", "cov_x")
# SciPy has no class for these errors, by which some methods diverge.
_DIVERGED = ("zero vector", "infs or NaNs", "range", "ingular")


class _SolvedError(Exception):
    """Ends a method that would go on, since its own tolerance is below the rounding."""


class RootSearch(Search):
    """Runs one of SciPy's methods for equations. None of them knows bounds."""

    unitless = frozenset({"maxiter", "maxfev", "nit", "line_search", "factor", "band", "M"})

    def __init__(self, objective: Squares, method: str, options: Any, tol: Any) -> None:
        super().__init__(objective, method := method.lower(), options, tol)
        equations, unknowns = objective.function.size, objective.low.size
        if equations < unknowns or (equations > unknowns and method != "lm"):
            raise ValueError(
                f"There are {equations} equations for {unknowns} unknowns. "
                "Choose the unknowns with free=, or use least_squares."
            )
        self.needs_slope, self.converged = method in ("hybr", "lm"), 1
        self._has_jacobian = self.needs_slope or unknowns <= MAX_DENSE
        iterations = "nfev" if method == "lm" else "nit"
        self.budgets = {"maxiter": iterations, "maxfev": "nfev", "nit": "nit"}

    def first_units(self, start: np.ndarray) -> np.ndarray:
        """Give a large system one unit, to keep the symmetry that Krylov methods need."""
        if self._has_jacobian:
            return super().first_units(start)
        return np.full(start.size, np.mean(sizes(self.objective, start)) or 1.0)

    def judge(self, problem: _verdict.Problem, x: np.ndarray) -> _verdict.Verdict:
        """Test whether `x` is a root, and then whether it is within the bounds."""
        objective, eps = self.objective, self.objective.eps
        if objective.function.size > x.size:
            return super().judge(problem, x)
        jacobian = objective.jacobian if self._has_jacobian else None
        problem.objective = _verdict.Squares(objective.residuals, jacobian, eps)
        if not (verdict := _verdict.judge_root(problem, x)).success:
            return verdict
        inside = np.clip(x := verdict.x, objective.low, objective.high)
        if (outside := abs(inside - x) > eps**0.5 * abs(x) + eps**0.9 * self.unit).any():
            message = (
                f"The root has {problem.name(outside)} outside its bounds. Start "
                "elsewhere, or use least_squares, which keeps to them."
            )
            return verdict._replace(success=False, message=message)
        return verdict._replace(x=inside)

    @functools.cached_property
    def _weights(self) -> np.ndarray:
        """Weights with which a change of `x` by its unit changes each residual by about 1."""
        rows = value = np.abs(self.objective.residuals(self.start))
        if self._has_jacobian:
            slopes = np.nan_to_num(np.abs(self.objective.jacobian(self.start)), posinf=0)
            rows = np.fmax(slopes @ self.unit, 1e-3 * value)
        # With more equations than unknowns, unlike weights would change the solution.
        if not self._has_jacobian or rows.size > self.start.size:
            rows = np.full(rows.size, rows.max())
        return np.where(np.isfinite(1 / rows), 1 / rows, 1.0)

    def _is_rounding(self, x: np.ndarray) -> bool:
        """Tell whether the residuals are no larger than what the rounding of `x` adds."""
        signs = np.random.default_rng(0).choice([-1, 1], x.size)
        value = self.objective.residuals(x) * self._weights
        moved = self.objective.residuals(x + self.objective.eps * signs * x) * self._weights
        return bool(np.abs(value).max() <= np.abs(moved - value).max())

    def run(self, x: np.ndarray, unit: Any, options: dict[str, Any]) -> OptimizeResult:
        """Run the method once."""
        function, method, eps = self.objective.function, self.method, self.objective.eps
        unit, weights = (1.0, np.ones(1)) if unit is None else (unit, self._weights)
        size = float(np.abs(function.value(x) * weights).max())
        state, least = OptimizeResult(x=x, success=False, status=2, nit=0, nfev=0), np.inf

        def residuals(z: np.ndarray) -> np.ndarray:
            nonlocal least
            state.nfev += 1
            value = function.value(z * unit) * weights
            # MINPACK has no callback. It accepts the steps that lower the squares.
            if self.needs_slope and value @ value < least:
                least = value @ value
                self.watch.moved(z * unit)
            return np.where(np.isfinite(value), value, 1e3 * (1 + size))

        def jacobian(z: np.ndarray) -> np.ndarray:
            matrix = function.derivative(z * unit) * unit * weights[:, None]
            return np.nan_to_num(matrix, posinf=0, neginf=0)

        def on_iteration(z: np.ndarray, _: Any) -> None:
            state.update(x=z * unit, nit=state.nit + 1)
            self.watch.moved(state.x)
            if "nit" not in options and self._is_rounding(state.x):
                raise _SolvedError

        def slope(direction: np.ndarray) -> np.ndarray:
            length = np.abs(direction).max() or 1.0  # A short one could underflow.
            along = function.along(state.x, direction.reshape(1, -1) * unit / length)
            return along[:, 0] * weights * length

        if not any(key.endswith("tol") for key in options):
            # SciPy's `fatol` is absolute, and would accept any start of a small function.
            xtol = min(self.tol or np.inf, eps ** (2 / 3))
            options |= {"xtol": xtol} if self.needs_slope else {"fatol": eps**0.8 * size}
        if method == "krylov":
            options["jac_options"] = _exact(options.get("jac_options") or {}, slope, x.size)
        most = 200 if method == "krylov" else min(200 * x.size, 5000)
        if method not in ("hybr", "lm", "df-sane") and "nit" not in options:
            options.setdefault("maxiter", most)
        hook = {"jac": jacobian} if self.needs_slope else {"callback": on_iteration}
        try:
            found = root(residuals, x / unit, method=method, options=options, **hook)
        except _SolvedError:
            return OptimizeResult(state, success=True, status=1)
        except (OverflowError, ValueError) as error:
            if any(sign in str(error) for sign in _DIVERGED):
                return state
            raise
        kept = {key: value for key, value in found.items() if key not in _FACTORS}
        return OptimizeResult(kept, x=np.ravel(found.x) * unit)


def _exact(options: Any, slope: Any, size: int) -> dict[str, Any]:
    """Give the inner solver of `krylov` JAX's products in place of finite differences."""
    inner = options.get("method", "lgmres")
    solver = inner if callable(inner) else getattr(scipy.sparse.linalg, inner)
    exact = scipy.sparse.linalg.LinearOperator((size, size), slope, dtype=float)
    restarts = inner in ("lgmres", "gmres", "gcrotmk")
    own = {} if callable(inner) else {"maxiter": 10 if restarts else 300}
    if inner == "lgmres":
        own["outer_k"] = options.get("outer_k", 10)
    own |= {key[6:]: value for key, value in options.items() if key.startswith("inner_")}
    return {
        "inner_M": own.pop("M", None),
        "method": lambda _, rhs, **given: solver(exact, rhs, **given | own),
    }
