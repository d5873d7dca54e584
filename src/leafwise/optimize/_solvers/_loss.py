"""One minimization of a scalar loss by `scipy.optimize.minimize`."""

from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeResult, minimize

from leafwise.optimize._solvers._methods import choose, default_options
from leafwise.optimize._solvers._scaled_loss import ScaledLoss
from leafwise.optimize._solvers._search import Search


class LossSearch(Search):
    """Runs one of SciPy's methods, or the user's own."""

    keep_feasible: Any = False
    unitless = frozenset(
        "maxiter maxfev maxfun return_all adaptive maxcor maxls c1 c2 norm xrtol eta "  # noqa: SIM905
        "inexact maxCGit subproblem_maxiter sparse_jacobian factorization_method".split()
    )

    def __init__(self, objective: Any, method: Any, options: Any, tol: Any = None) -> None:
        name, self._needs = choose(method, objective)
        super().__init__(objective, name, options, tol)
        self.needs_slope = bool(self._needs.derivatives) and not callable(name)
        self.converged = int(name in ("trust-constr", "tnc"))
        iterations = "nfev" if name == "cobyla" else "nit"
        self.budgets = {"maxiter": iterations, "maxfev": "nfev", "maxfun": "nfev"}

    def state(self, x: np.ndarray) -> dict[str, Any]:
        """Give the loss, and how far `x` breaks its bounds and constraints."""
        objective = self.objective
        limited = [(x, objective), *((c.value(x), c) for c in objective.constraints)]
        excess = [np.maximum(by.low - v, v - by.high).max(initial=0) for v, by in limited]
        return {"fun": objective.value(x), "constr_violation": float(max(excess))}

    def solve(self, start: np.ndarray, unit: np.ndarray | None = None) -> OptimizeResult:
        """Also give SciPy's other fields their values where the verdict ended."""
        found = super().solve(start, unit)
        if "maxcv" in found:
            found.maxcv = found.constr_violation
        if self.needs_slope:  # In trust-constr, `jac` is that of the constraints.
            key = "grad" if "grad" in found else "jac"
            found[key] = self.objective.gradient(found.x).copy()
        return found

    def run(self, x: np.ndarray, unit: Any, options: dict[str, Any]) -> OptimizeResult:
        """Run the method once."""
        objective, name, watch = self.objective, self.method, self.watch
        is_interior = name == "trust-constr"
        scaled = ScaledLoss(objective, x, unit, clips=not (is_interior or callable(name)))
        low, high = objective.low / scaled.unit, objective.high / scaled.unit
        if name == "cobyla":  # It refuses equal bounds. Clipping holds such an entry.
            low, high = np.where(low == high, [low - 1, high + 1], [low, high])
        given = {key: getattr(scaled, key) for key in self._needs.derivatives}
        if np.isfinite([low, high]).any():
            given["bounds"] = Bounds(low, high, self.keep_feasible)
        if watch.callback is not None:
            given["callback"] = lambda z, *_: watch.step(scaled.to_user(z))
        if callable(name):
            given["tol"] = self.tol
        else:
            options = default_options(name, objective.eps, x.size, self.tol) | options
        given |= {"constraints": scaled.constraints(is_interior), "options": options}
        return scaled.unscaled(minimize(scaled.fun, x / scaled.unit, method=name, **given))
