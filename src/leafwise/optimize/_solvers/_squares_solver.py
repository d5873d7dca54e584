"""One least-squares fit by SciPy, from its options to SciPy's fields in the user's units."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.optimize import OptimizeResult

from leafwise._core.support import warn
from leafwise._core.traversal import suggestion
from leafwise.optimize._coordinates._space import Coordinates
from leafwise.optimize._solvers._solve import (
    Budgets,
    Effort,
    Solver,
    concluded,
    loosest,
    solve,
)
from leafwise.optimize._solvers._task import Task
from leafwise.optimize._solvers._watch import Watch
from leafwise.optimize._verdict._judge import Judge
from leafwise.optimize._verdict._robust import Robust
from leafwise.optimize._verdict._sparse import Sparsity
from leafwise.optimize._verdict._squares import Squares
from leafwise.optimize._verdict._units import start_units

_EPS = float(np.finfo(float).eps)
_OPTIONS = inspect.signature(scipy.optimize.least_squares).parameters.keys() - {
    *("fun", "x0", "jac", "args", "kwargs")
}
_WITH_UNITS = {"gtol", "xtol", "verbose"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The method and SciPy's options, as the user gave them."""

    method: str
    options: dict[str, Any]
    absolute_sigma: bool

    @property
    def is_ordinary(self) -> bool:
        """Whether nothing asks for SciPy's own steps."""
        is_plain_loss = not callable(self.options.get("loss"))
        return (
            self.method == "trf"
            and self.options.keys() <= {"loss", "f_scale"}
            and is_plain_loss
        )

    def check(self, space: Coordinates) -> None:
        """Refuse what SciPy would ignore, or refuse only later."""
        for name in self.options.keys() & {"jac", "kwargs"}:
            raise TypeError(
                f"least_squares takes no {name}=. It derives the Jacobian, and passes args."
            )
        for name in self.options.keys() - _OPTIONS:
            raise TypeError(
                f"There is no option {name}=. {suggestion(name, sorted(_OPTIONS))}"
            )
        for name in ("diff_step", "workers"):
            if self.options.get(name) is not None:
                warn(f"{name}= has no effect, since the Jacobian is exact. Leave it out.")
        if self.method not in (known := ("trf", "dogbox", "lm")):
            raise ValueError(
                f"least_squares has no method {self.method!r}. {suggestion(self.method, known)}"
            )
        if self.method == "lm" and space.bounded_name:
            raise ValueError(
                f"{space.bounded_name} has bounds, which lm does not support. Use trf, or "
                "lift them with bounds=(None, None)."
            )
        if self.method == "lm" and self.options.get("jac_sparsity") is not None:
            raise ValueError("lm would ignore jac_sparsity. Use trf or dogbox.")
        if np.any(space.low == space.high):
            raise ValueError(
                f"The bounds of {space.first_name(space.low == space.high)} are equal, which "
                "least_squares does not support. Hold it with free= or trainable=False."
            )

    def landscape(self, task: Task) -> Squares:
        """Give the cost that the options define."""
        space, pattern = task.coordinates, self.options.get("jac_sparsity")
        sparsity = (
            None
            if pattern is None
            else Sparsity(pattern, (task.objective.size, space.start.size))
        )
        return Squares(
            task.objective, space.low, space.high, Robust.of(self.options), sparsity
        )


def fit_squares(
    task: Task,
    landscape: Squares,
    start: np.ndarray,
    settings: Settings,
    watch: Watch,
    other: np.ndarray | None = None,
) -> tuple[OptimizeResult, np.ndarray]:
    """Give the result with its verdict, and the size of each entry.

    If the fit from `start` fails, it is tried from the `other` point too, if that is lower.
    """
    options, unit = settings.options, start_units(landscape, start)
    if landscape.sparsity:
        landscape.sparsity.check(task.objective, start, unit)
    judge = Judge(landscape, start, unit, task.coordinates.first_name, loosest(options))
    run = functools.partial(
        solve,
        squares_solver(landscape, settings.method, options, watch),
        judge,
        watch,
        budgets=Budgets.of(options, max_nfev="nfev"),
        effort=Effort(16, 8),
        as_given=any(options.get(name) for name in _WITH_UNITS),
    )
    found, verdict = run()
    if (
        verdict.reason
        and other is not None
        and landscape.loss(other) < 0.99 * landscape.loss(verdict.x)
    ):
        second = run(begin=other)
        found, verdict = (found, verdict) if second[1].reason else second
    if (
        landscape.sparsity and not verdict.reason
    ):  # Zeros at the start may have hidden an entry.
        landscape.sparsity.check(task.objective, verdict.x, judge.scale(verdict.x))
    concluded(found, task.checked_ties(verdict), 2, task.objective.trouble)
    return found, judge.scale(found.x)


def fields_at(
    x: np.ndarray, residuals: np.ndarray, jacobian: Any, landscape: Squares
) -> dict[str, Any]:
    """Give SciPy's fields for one point, or for a batch."""
    cost, weighted, jacobian = landscape.robust.linearized(residuals, jacobian)
    if scipy.sparse.issparse(jacobian):
        jacobian, gradient = jacobian.tocsr(), weighted @ jacobian
    else:
        jacobian, gradient = jacobian.copy(), (weighted[..., None, :] @ jacobian)[..., 0, :]
    room = np.where(gradient > 0, x - landscape.low, landscape.high - x)
    return {
        "cost": cost,
        "fun": residuals.copy(),
        "jac": jacobian,
        "grad": gradient,
        "optimality": np.abs(gradient * np.where(np.isfinite(room), room, 1)).max(axis=-1),
        "active_mask": (x >= landscape.high).astype(int) - (x <= landscape.low),
        "chi2": np.sum(residuals**2, axis=-1),
    }


def squares_solver(
    landscape: Squares, method: str, options: Mapping[str, Any], watch: Watch
) -> Solver:
    """Give a run of SciPy's `least_squares` on the entries that are not fixed."""
    free, is_sparse = landscape.low < landscape.high, landscape.sparsity is not None
    columns = slice(None) if free.all() else np.flatnonzero(free)

    def run(
        x: np.ndarray, units: np.ndarray | None, left: Mapping[str, int]
    ) -> OptimizeResult:
        unit = (np.ones_like(x) if units is None else units)[columns]
        size = 1.0 if units is None else float(np.abs(landscape.residuals(x)).max()) or 1.0
        factors = unit / size

        def to_user(z: np.ndarray) -> np.ndarray:
            full = x.copy()
            full[columns] = z * unit
            return np.minimum(np.maximum(full, landscape.low), landscape.high)

        def residuals(z: np.ndarray) -> np.ndarray:
            value = landscape.residuals(to_user(z)) / size
            # The others shorten a step into NaN by themselves.
            return np.where(np.isfinite(value), value, 1e50) if method == "lm" else value

        def jacobian(z: np.ndarray) -> Any:
            matrix = landscape.jacobian(to_user(z))[:, columns] * factors
            if is_sparse:
                matrix.data = np.nan_to_num(matrix.data, posinf=0, neginf=0)
                return scipy.sparse.csr_matrix(matrix)
            return (
                matrix
                if np.isfinite(matrix.sum())
                else np.nan_to_num(matrix, posinf=0, neginf=0)
            )

        skipped = {
            "jac_sparsity",
            "diff_step",
            "workers",
            *(() if units is None else _WITH_UNITS),
        }
        own = {key: value for key, value in options.items() if key not in skipped}
        own["f_scale"] = landscape.robust.scale / size
        if own.get("x_scale") is not None and not isinstance(own["x_scale"], str):
            own["x_scale"] = np.asarray(own["x_scale"], float) / unit
        bounds = landscape.low[columns] / unit, landscape.high[columns] / unit
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `gtol` below the machine epsilon")
            found = scipy.optimize.least_squares(
                residuals,
                x[columns] / unit,
                jacobian,
                bounds,
                method,
                callback=watch.for_scipy(to_user),
                **{**_defaults(method, landscape, options), **own, **left},
            )
        found.x = to_user(found.x)
        return found

    return run


def _defaults(
    method: str, landscape: Squares, options: Mapping[str, Any]
) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "ftol": max(1e-12, 2 * landscape.eps),
        "xtol": 2 * _EPS,
        # Only lm scales the gradient. The others would stop at once on small residuals.
        "gtol": 2 * _EPS if method == "lm" else np.finfo(float).tiny,
        "max_nfev": 50 * (landscape.low.size + 1),
    }
    if landscape.sparsity:
        # Rough steps bring the fit near, and the verdict's direct solutions finish it.
        defaults |= {"ftol": 1e-6, "max_nfev": 20, "tr_options": {"maxiter": 50}}
    return defaults
