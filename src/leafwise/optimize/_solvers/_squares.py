"""One least-squares fit by SciPy, from its options to SciPy's fields in the user's units."""

import inspect
import math
from typing import Any

import numpy as np
import scipy.sparse
from scipy.linalg.lapack import dpotrf
from scipy.optimize import OptimizeResult, least_squares, leastsq

from leafwise._core.traversal import suggestion
from leafwise.optimize._objective import Function, Robust, Sparsity, Squares
from leafwise.optimize._solvers._search import Search

_EPS, _TINY = float(np.finfo(float).eps), float(np.finfo(float).tiny)
_METHODS = ("trf", "dogbox", "lm")
_OPTIONS = frozenset(inspect.signature(least_squares).parameters)
_OPTIONS -= {"fun", "x0", "jac", "args", "kwargs", "workers"}
_OF_MINPACK = {"ftol", "xtol", "max_nfev", "diff_step", "loss", "f_scale"}


def fields_at(objective: Squares, x: Any, residuals: Any, jacobian: Any) -> dict[str, Any]:
    """Give SciPy's fields for one point, or for a batch."""
    cost, weighted, jacobian = objective.robust.linearized(residuals, jacobian)
    gradient = (weighted[:, None] @ jacobian)[:, 0] if x.ndim > 1 else weighted @ jacobian
    # Coleman and Li's measure: a slope counts in proportion to the room that it has.
    room = np.where(gradient > 0, x - objective.low, objective.high - x)
    return {
        "cost": cost,
        "jac": jacobian.copy(),
        "grad": gradient,
        "optimality": np.abs(gradient * np.where(np.isfinite(room), room, 1)).max(axis=-1),
        "active_mask": (x >= objective.high).astype(int) - (x <= objective.low),
    }


class SquaresSearch(Search):
    """Runs SciPy's least squares on the entries that are not held."""

    unitless = _OPTIONS - {"gtol", "verbose"}

    def __init__(self, objective: Squares, method: Any, options: Any) -> None:
        super().__init__(objective, method, options)
        self.budgets, self.converged = {"max_nfev": "nfev"}, 2
        self.needs_slope = not objective.is_sparse

    @classmethod
    def of(cls, function: Function, method: Any, options: Any) -> "SquaresSearch":
        """Give the search that the options define. Refuse those that SciPy would ignore."""
        coordinates, pattern = function.coordinates, options.get("jac_sparsity")
        for name in options.keys() - _OPTIONS:
            hint = suggestion(name, sorted(_OPTIONS))
            raise TypeError(f"There is no option {name}=. {hint}")
        for name in ("max_nfev", "f_scale", "diff_step"):
            if (value := options.get(name)) is not None and not np.min(value) > 0:
                raise ValueError(f"{name} is {value!r}. Give a positive number.")
        if method not in (None, *_METHODS):
            raise ValueError(
                f"There is no method {method!r}. {suggestion(method, _METHODS)}"
            )
        if method == "lm" and coordinates.bounded_name:
            raise ValueError(
                f"{coordinates.bounded_name} has bounds, which lm does not support. Use trf, "
                "or lift them with bounds=(None, None)."
            )
        if method == "lm" and pattern is not None:
            raise ValueError("lm would ignore jac_sparsity. Use trf or dogbox.")
        function.step, shape = (
            options.get("diff_step"),
            (function.size, coordinates.low.size),
        )
        sparsity = None if pattern is None else Sparsity(pattern, shape)
        return cls(Squares(function, Robust.of(options), sparsity), method, options)

    def state(self, x: np.ndarray) -> dict[str, Any]:
        """Give the residuals and their cost."""
        return super().state(x) | {"cost": self.objective.value(x)}

    def run(self, x: np.ndarray, unit: Any, options: dict[str, Any]) -> OptimizeResult:
        """Run on `z = x / unit`, with residuals that are at most 1 at `x`."""
        objective, low, high = self.objective, self.objective.low, self.objective.high
        if not (free := np.flatnonzero(low < high)).size:
            return OptimizeResult(x=x, success=True, status=2, nfev=0, njev=0)
        size = 1.0 if unit is None else float(np.abs(objective.residuals(x)).max()) or 1.0
        unit = np.ones(free.size) if unit is None else unit[free]
        bounds = low[free] / unit, high[free] / unit
        is_bounded = np.isfinite(bounds).any()
        # The first run gets the cheap form of the problem. If it fails, trf goes on with the
        # whole Jacobian. MINPACK's iterations cost far less than trf's.
        is_tall = objective.function.size >= free.size and not objective.is_sparse
        is_first = not self.used or self.method == "lm"
        rotates = is_tall and is_first and objective.robust.loss == "linear"
        needs_more = is_bounded or self.method or options.keys() - _OF_MINPACK
        first, factors = np.eye(1, free.size + 1)[0], np.append(1, unit) / size

        def to_user(z: np.ndarray) -> np.ndarray:
            if z.size == x.size:
                point = z * unit
            else:
                (point := x.copy())[free] = z * unit
            return point.clip(low, high) if is_bounded else point

        def residuals(z: np.ndarray) -> np.ndarray:
            value = objective.residuals(to_user(z)) / size
            # A vast length makes MINPACK shorten a step into NaN, as the others do anyway.
            return first * min(1e100, math.sqrt(value @ value)) if rotates else value

        def jacobian(z: np.ndarray) -> Any:
            matrix = objective.jacobian(point := to_user(z))
            # Each method asks for the Jacobian once per iteration, and not all have a callback.
            self.watch.moved(point)
            matrix = matrix if z.size == x.size else matrix[:, free]
            if rotates:
                return _rotated(objective.residuals(point), matrix, factors)
            matrix = matrix * factors[1:]
            entries = matrix.data if objective.is_sparse else matrix
            entries[~np.isfinite(entries)] = 0
            return scipy.sparse.csr_matrix(matrix) if objective.is_sparse else matrix

        options = self._defaults() | options | {"f_scale": objective.robust.scale / size}
        if not isinstance(options.get("x_scale"), str | None):
            options["x_scale"] = (options["x_scale"] * np.ones(x.size))[free] / unit
        options |= {"loss": objective.robust.loss, "jac_sparsity": None}
        options |= {"method": self.method or "trf", "bounds": bounds}
        solver = _minpack if rotates and not needs_more else least_squares
        found = solver(residuals, x[free] / unit, jacobian, **options)
        found.x = to_user(found.x)
        return found

    def _defaults(self) -> dict[str, Any]:
        """Give the tolerances. The verdict's own steps supply the last digits."""
        # Only lm scales the gradient. The others would stop at once on small residuals.
        gtol = 2 * _EPS if self.method == "lm" else _TINY
        ftol = max(1e-12, 2 * self.objective.eps)
        effort: dict[str, Any] = {"ftol": ftol, "max_nfev": 50 * (self.start.size + 1)}
        if self.objective.is_sparse:
            # Rough steps bring the fit near, and the verdict's direct solutions finish it.
            effort = {"ftol": 1e-6, "max_nfev": 20, "tr_options": {"maxiter": 50}}
        return {"xtol": 2 * _EPS, "gtol": gtol} | effort

    def judge(self, problem: Any, x: np.ndarray) -> Any:
        """Check a sparsity pattern first, and at both ends: zeros at one may hide an entry."""
        if (sparsity := self.objective.sparsity) and np.isfinite(x).all():
            for at in (self.start, x):
                sparsity.check(self.objective.function, at, np.maximum(abs(at), self.unit))
        if noise := getattr(self.objective.function, "noise", 0):
            pulls = self.objective.robust.terms(self.objective.residuals(x))[1]
            problem.noise = noise * np.linalg.norm(pulls)
        return super().judge(problem, x)


def _rotated(residuals: np.ndarray, jacobian: np.ndarray, factors: Any) -> np.ndarray:
    """Give the Jacobian in a basis of which the residuals are the first axis.

    The `factors` scale the residuals, and then each column.
    A rotation changes no step, and leaves only one more row than there are parameters.
    Cholesky's factor of the normal matrix gives it ten times as quickly as QR would.
    """
    rows = np.empty((factors.size, residuals.size))
    rows[0] = residuals * factors[0]
    np.multiply(jacobian.T, factors[1:, None], out=rows[1:])
    if not math.isfinite((normal := rows @ rows.T).trace()):
        rows[~np.isfinite(rows)] = 0
        normal = rows @ rows.T
    # A shift as large as the rounding keeps a singular matrix positive definite.
    diagonal = normal.ravel()[:: len(normal) + 1]
    diagonal += 8 * len(normal) * _EPS * diagonal + _TINY
    return dpotrf(normal)[0][:, 1:]


def _minpack(residuals: Any, z: Any, jacobian: Any, **options: Any) -> OptimizeResult:
    """Run Moré's Levenberg-Marquardt method, and report as `least_squares` does."""
    given = {key: options[key] or 0 for key in ("ftol", "xtol")} | {"gtol": 2 * _EPS}
    # As in trf, the first step is no longer than the start. Longer ones leap away.
    given |= {"factor": 1.0, "diag": np.ones(z.size), "maxfev": options["max_nfev"] or 0}
    # SciPy asks for the first Jacobian three times.
    start, first = z.tobytes(), jacobian(z)
    given["Dfun"] = lambda at: first if at.tobytes() == start else jacobian(at)
    z, _, counts, _, info = leastsq(residuals, z, full_output=True, **given)
    status = {1: 2, 2: 3, 3: 4, 4: 1, 5: 0}.get(info, 2)
    counts = {key: counts[key] for key in ("nfev", "njev")}
    return OptimizeResult(counts, x=z, success=status > 0, status=status)
