"""One least-squares fit by SciPy, from its options to SciPy's fields in the user's units."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.optimize import OptimizeResult

from leafwise._core.traversal import suggestion
from leafwise.optimize._objective import Function, Robust, Sparsity, Squares
from leafwise.optimize._solvers._solve import Search
from leafwise.optimize._solvers._units import units_at
from leafwise.optimize._solvers._watch import Watch

_EPS = float(np.finfo(float).eps)
_METHODS = ("trf", "dogbox", "lm")
_OPTIONS = inspect.signature(scipy.optimize.least_squares).parameters.keys() - {
    *("fun", "x0", "jac", "args", "kwargs", "workers")
}
_OF_THE_OBJECTIVE = {"jac_sparsity", "diff_step"}
_OF_MINPACK = {"ftol", "xtol", "gtol", "max_nfev", "diff_step", "loss", "f_scale"}
_WITH_UNITS = {"gtol", "xtol", "verbose"}


def squares_of(
    function: Function, method: str | None, options: Mapping[str, Any]
) -> Squares:
    """Give the cost that the options define. Refuse those that SciPy would ignore."""
    coordinates, pattern = function.coordinates, options.get("jac_sparsity")
    for name in options.keys() - _OPTIONS:
        raise TypeError(f"There is no option {name}=. {suggestion(name, sorted(_OPTIONS))}")
    if method not in (None, *_METHODS):
        raise ValueError(
            f"least_squares has no method {method!r}. {suggestion(method, _METHODS)}"
        )
    if method == "lm" and coordinates.bounded_name:
        raise ValueError(
            f"{coordinates.bounded_name} has bounds, which lm does not support. Use trf, or "
            "lift them with bounds=(None, None)."
        )
    if method == "lm" and pattern is not None:
        raise ValueError("lm would ignore jac_sparsity. Use trf or dogbox.")
    function.step = options.get("diff_step")
    shape = function.size, coordinates.start.size
    return Squares(
        function, Robust.of(options), None if pattern is None else Sparsity(pattern, shape)
    )


def solve_residuals(
    objective: Squares,
    start: np.ndarray,
    method: str | None,
    options: Mapping[str, Any],
    watch: Watch,
    other: np.ndarray | None = None,
) -> tuple[OptimizeResult, np.ndarray]:
    """Give the result with its verdict, and the units.

    If the fit from `start` fails, it is tried from the `other` point too, if that is lower.
    """
    function, sparsity = objective.function, objective.sparsity
    watch.describe = lambda x: {"fun": function.value(x).copy(), "cost": objective.value(x)}
    with watch.counting(function, "least_squares"):
        function.check_start(start, needs_slope=sparsity is None)
        unit = units_at(objective, start)
        if sparsity:
            sparsity.check(function, start, unit)
        search = SquaresSearch(objective, start, unit, method, options, watch)
        found = search.solve()
        if not found.success and other is not None:
            if objective.value(other) < 0.99 * objective.value(found.x):
                found = second if (second := search.solve(other)).success else found
        if sparsity and found.success:  # Zeros at the start may have hidden an entry.
            sparsity.check(function, found.x, np.maximum(np.abs(found.x), unit))
    return found, unit


def fields_at(
    objective: Squares, x: np.ndarray, residuals: np.ndarray, jacobian: Any
) -> dict[str, Any]:
    """Give SciPy's fields for one point, or for a batch."""
    cost, weighted, jacobian = objective.robust.linearized(residuals, jacobian)
    is_batch = x.ndim > 1
    gradient = (weighted[:, None] @ jacobian)[:, 0] if is_batch else weighted @ jacobian
    # Coleman and Li's measure: a slope counts in proportion to the room that it has.
    room = np.where(gradient > 0, x - objective.low, objective.high - x)
    return {
        "cost": cost,
        "fun": residuals.copy(),
        "jac": jacobian.copy(),
        "grad": gradient,
        "optimality": np.abs(gradient * np.where(np.isfinite(room), room, 1)).max(axis=-1),
        "active_mask": (x >= objective.high).astype(int) - (x <= objective.low),
    }


class SquaresSearch(Search):
    """Runs SciPy's least squares on the entries that are not held."""

    def budgets(self) -> dict[str, str]:
        """Give the options that limit the work."""
        return {"max_nfev": "nfev"}

    def converged(self) -> int:
        """Give the status of a success."""
        return 2

    def _suits_minpack(self, free: np.ndarray) -> bool:
        objective = self.objective
        return bool(
            self.method is None
            and self.options.keys() <= _OF_MINPACK
            and objective.robust.loss == "linear"
            and not objective.is_sparse
            and objective.function.size >= free.size
            and np.isinf([objective.low[free], objective.high[free]]).all()
        )

    def run(
        self, x: np.ndarray, unit: np.ndarray, left: Mapping[str, int], is_first: bool
    ) -> OptimizeResult:
        """Run on `z = x / unit`, with residuals that are at most 1 at `x`."""
        objective = self.objective
        free = np.flatnonzero(objective.low < objective.high)
        if not free.size or 0 in left.values():
            return OptimizeResult(x=x, success=not free.size, status=0, nfev=0, njev=0)
        by_minpack = is_first and self._suits_minpack(free)
        own = {k: v for k, v in self.options.items() if k not in _OF_THE_OBJECTIVE}
        if is_first and not by_minpack and any(map(own.get, _WITH_UNITS)):
            unit, size = np.ones(free.size), 1.0
        else:
            unit, size = unit[free], float(np.abs(objective.residuals(x)).max()) or 1.0
            own = {k: v for k, v in own.items() if by_minpack or k not in _WITH_UNITS}
        problem = _Scaled(objective, x, free, unit, size, self.watch)
        # The verdict's own steps supply the last digits.
        defaults: dict[str, Any] = {
            "ftol": max(1e-12, 2 * objective.eps),
            "xtol": 2 * _EPS,
            # Only lm scales the gradient. The others would stop at once on small residuals.
            "gtol": 2 * _EPS if by_minpack or self.method == "lm" else np.finfo(float).tiny,
            "max_nfev": 50 * (x.size + 1),
        }
        if objective.is_sparse:
            # Rough steps bring the fit near, and the verdict's direct solutions finish it.
            defaults |= {"ftol": 1e-6, "max_nfev": 20, "tr_options": {"maxiter": 50}}
        own = defaults | own | dict(left)
        found = (
            problem.by_minpack(own) if by_minpack else problem.by(self.method or "trf", own)
        )
        found.x = problem.to_user(found.x)
        return found


class _Scaled:
    """The residuals divided by `size`, as a function of the `free` entries in their `unit`."""

    def __init__(
        self,
        objective: Squares,
        x: np.ndarray,
        free: np.ndarray,
        unit: np.ndarray,
        size: float,
        watch: Watch,
    ) -> None:
        self._objective, self._x, self._free, self._watch = objective, x, free, watch
        self._unit, self._size, self._start = unit, size, x[free] / unit
        self._last, self._is_bounded = (
            self._start.tobytes(),
            objective.function.coordinates.bounded_name,
        )

    def to_user(self, z: np.ndarray) -> np.ndarray:
        x = self._x.copy()
        x[self._free] = z * self._unit
        return (
            np.clip(x, self._objective.low, self._objective.high) if self._is_bounded else x
        )

    def _residuals(self, z: np.ndarray) -> np.ndarray:
        return self._objective.residuals(self.to_user(z)) / self._size

    def _finite_residuals(self, z: np.ndarray) -> np.ndarray:
        """Make MINPACK shorten a step into NaN, as the other methods do by themselves."""
        value = self._residuals(z)
        return value if np.isfinite(value.sum()) else np.full(value.size, 1e50)

    def _jacobian(self, z: np.ndarray) -> Any:
        x = self.to_user(z)
        matrix = self._objective.jacobian(x)
        # Each method asks for the Jacobian once per iteration, and not all have a callback.
        if z.tobytes() != self._last:
            self._last = z.tobytes()
            self._watch.step(x)
        matrix = (matrix if z.size == x.size else matrix[:, self._free]) * (
            self._unit / self._size
        )
        entries = matrix.data if self._objective.is_sparse else matrix
        if not np.isfinite(entries.sum()):
            entries[~np.isfinite(entries)] = 0
        return scipy.sparse.csr_matrix(matrix) if self._objective.is_sparse else matrix

    def by(self, method: str, options: dict[str, Any]) -> OptimizeResult:
        """Run a method of `scipy.optimize.least_squares`."""
        objective, free, unit = self._objective, self._free, self._unit
        options["f_scale"] = objective.robust.scale / self._size
        if not isinstance(options.get("x_scale"), str | None):
            options["x_scale"] = (options["x_scale"] * np.ones(self._x.size))[free] / unit
        residuals = self._finite_residuals if method == "lm" else self._residuals
        bounds = objective.low[free] / unit, objective.high[free] / unit
        options["loss"] = objective.robust.loss
        return scipy.optimize.least_squares(
            residuals, self._start, self._jacobian, bounds, method, **options
        )

    def by_minpack(self, options: dict[str, Any]) -> OptimizeResult:
        """Run Moré's Levenberg-Marquardt method, whose iterations cost far less than trf's."""
        z, _, counts, _, info = scipy.optimize.leastsq(
            self._finite_residuals,
            self._start,
            Dfun=self._jacobian,
            full_output=True,
            maxfev=options["max_nfev"],
            # As in trf, the first step is no longer than the start. Longer ones leap away.
            factor=1.0,
            diag=np.ones(self._start.size),
            **{key: options[key] or 0.0 for key in ("ftol", "xtol", "gtol")},
        )
        status = {1: 2, 2: 3, 3: 4, 4: 1, 5: 0}.get(info, 2)  # As `least_squares` has them.
        return OptimizeResult(
            x=z, success=status > 0, status=status, nfev=counts["nfev"], njev=counts["njev"]
        )
