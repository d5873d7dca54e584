"""One search for a zero by `scipy.optimize.root`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse.linalg
from scipy.optimize import OptimizeResult

from leafwise.optimize import _verdict
from leafwise.optimize._coordinates import MAX_DENSE
from leafwise.optimize._objective import Squares
from leafwise.optimize._solvers._solve import OVERRULED, Search, loosest
from leafwise.optimize._solvers._units import sizes, units_at
from leafwise.optimize._solvers._watch import Watch

_MINPACK = ("hybr", "lm")
_WITHOUT_UNITS = {"maxiter", "maxfev", "nit", "line_search", "factor", "band", "M", "tol"}
# These factor the Jacobian of the scaled problem, at some earlier point.
_FACTORS = ("fjac", "r", "qtf", "ipvt", "cov_x")


def solve_equations(
    objective: Squares, method: str, options: Mapping[str, Any], watch: Watch
) -> tuple[OptimizeResult, np.ndarray]:
    """Give the result with its verdict, and the units. `options` may hold `tol`."""
    function, coordinates = objective.function, objective.function.coordinates
    start = coordinates.checked_start(coordinates.start)
    if function.size < start.size or (function.size > start.size and method != "lm"):
        raise ValueError(
            f"There are {function.size} equations for {start.size} unknowns. "
            "Choose the unknowns with free=, or use least_squares."
        )
    watch.describe, watch.second = (
        lambda x: {"fun": function.value(x).copy()},
        lambda s: s.fun,
    )
    with watch.counting(function, "root"):
        function.check_start(start, needs_slope=method in _MINPACK)
        if method in _MINPACK or start.size <= MAX_DENSE:
            unit = units_at(objective, start)
        else:  # One unit for all keeps the symmetry that Krylov methods live on.
            unit = np.full(start.size, np.mean(sizes(objective, start)) or 1.0)
        found = _RootSearch(objective, start, unit, method, options, watch).solve()
    inside = np.clip(found.x, objective.low, objective.high)
    outside = (
        np.abs(inside - found.x)
        > function.eps**0.5 * np.abs(found.x) + function.eps**0.9 * unit
    )
    if found.success and outside.any():
        found.update(success=False, status=OVERRULED)
        found.message = (
            f"The root has {coordinates.first_name(outside)} outside its bounds. Start "
            "elsewhere, or use least_squares, which keeps to them."
        )
    found.x = inside if found.success else found.x
    found.fun = function.value(found.x).copy()
    return found, unit


class _SolvedError(Exception):
    """Ends a method that would go on, since its own tolerance is below the rounding."""


class _RootSearch(Search):
    def budgets(self) -> dict[str, str]:
        budgets = {
            "maxiter": "nfev" if self.method == "lm" else "nit",
            "maxfev": "nfev",
            "nit": "nit",
        }
        # MINPACK reads 0 as its default.
        return {
            k: v
            for k, v in budgets.items()
            if self.options.get(k) or self.method not in _MINPACK
        }

    def converged(self) -> int:
        return 1

    @property
    def _has_jacobian(self) -> bool:
        return self.method in _MINPACK or self.start.size <= MAX_DENSE

    def judge(self, x: np.ndarray) -> _verdict.Verdict:
        objective = self.objective
        if objective.function.size > x.size:
            return super().judge(x)
        jacobian = objective.jacobian if self._has_jacobian else None
        return _verdict.judge_root(
            _verdict.Squares(objective.residuals, jacobian, objective.eps),
            x,
            start=self.start,
            unit=self.unit,
            name=objective.function.coordinates.some_names,
            tol=loosest(self.options),
        )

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
        moved = self.objective.residuals(x * (1 + self.objective.eps * signs))
        value = self.objective.residuals(x)
        return bool(
            np.abs(value * self._weights).max()
            <= np.abs((moved - value) * self._weights).max()
        )

    def run(
        self, x: np.ndarray, unit: np.ndarray, left: Mapping[str, int], is_first: bool
    ) -> OptimizeResult:
        function, method, weights = self.objective.function, self.method, self._weights
        own = {key: value for key, value in self.options.items() if key in _WITHOUT_UNITS}
        if is_first and own.keys() != self.options.keys():
            own, unit, weights = dict(self.options), np.ones(x.size), np.ones(function.size)
        size = float(np.abs(function.value(x) * weights).max())
        state = OptimizeResult(x=x, success=False, status=2, nit=0, nfev=0)

        def residuals(z: np.ndarray) -> np.ndarray:
            state.nfev += 1
            value = function.value(z * unit) * weights
            return np.where(np.isfinite(value), value, 1e3 * (1 + size))

        def jacobian(z: np.ndarray) -> np.ndarray:
            matrix = function.derivative(z * unit) * unit * weights[:, None]
            if not np.allclose(z * unit, state.x, 1e-15, 0):  # MINPACK has no callback.
                state.x = z * unit
                self.watch.step(state.x)
            return np.nan_to_num(matrix, posinf=0, neginf=0)

        def on_iteration(z: np.ndarray, _: Any) -> None:
            state.update(x=z * unit, nit=state.nit + 1)
            self.watch.step(state.x)
            if "nit" not in own and self._is_rounding(state.x):
                raise _SolvedError

        def slope(direction: np.ndarray) -> np.ndarray:
            length = np.abs(direction).max() or 1.0
            along = function.along(state.x, np.ravel(direction) * unit[None] / length)
            return along[:, 0] * weights * length

        own = self._defaults(own.pop("tol", np.inf), size) | own | dict(left)
        if method == "krylov":
            own["jac_options"] = _with_exact_slopes(
                own.get("jac_options") or {}, slope, x.size
            )
        hook = {"jac": jacobian} if method in _MINPACK else {"callback": on_iteration}
        try:
            found = scipy.optimize.root(
                residuals, x / unit, method=method, options=own, **hook
            )
        except _SolvedError:
            return OptimizeResult(state, success=True, status=1)
        except (OverflowError, ValueError) as error:  # This is how some methods diverge.
            if any(
                sign in str(error)
                for sign in ("zero vector", "infs or NaNs", "range", "ingular")
            ):
                return state
            raise
        kept = {key: value for key, value in found.items() if key not in _FACTORS}
        return OptimizeResult(kept, x=np.ravel(found.x) * unit)

    def _defaults(self, tol: float, size: float) -> dict[str, Any]:
        eps, defaults = self.objective.eps, dict[str, Any]()
        if not any(key.endswith("tol") for key in self.options.keys() - {"tol"}):
            # SciPy's `fatol` is absolute, and would accept any start of a small function.
            is_minpack = self.method in _MINPACK
            defaults = (
                {"xtol": min(tol, eps ** (2 / 3))}
                if is_minpack
                else {"fatol": eps**0.8 * size}
            )
        if self.method not in (*_MINPACK, "df-sane") and "nit" not in self.options:
            most = 200 if self.method == "krylov" else 5000
            defaults["maxiter"] = min(100 * (self.start.size + 1), most)
        return defaults


def _with_exact_slopes(
    options: Mapping[str, Any], slope: Callable[..., Any], size: int
) -> dict[str, Any]:
    """Give the inner solver of `krylov` JAX's products in place of finite differences."""
    inner = options.get("method", "lgmres")
    solver = inner if callable(inner) else getattr(scipy.sparse.linalg, inner)
    exact = scipy.sparse.linalg.LinearOperator((size, size), slope, dtype=float)
    restarts = inner in ("lgmres", "gmres", "gcrotmk")
    own = {} if callable(inner) else {"maxiter": 10 if restarts else 300}
    if inner == "lgmres":
        own["outer_k"] = options.get("outer_k", 10)
    own |= {
        k[6:]: v for k, v in options.items() if k.startswith("inner_") and k != "inner_M"
    }

    def solve_exactly(_: Any, rhs: np.ndarray, **given: Any) -> Any:
        return solver(exact, rhs, **given | own)

    return {"inner_M": options.get("inner_M"), "method": solve_exactly}
