"""Turn a solver's result into a `FitResult`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise._core.support import warn
from leafwise.optimize._errors._covariance import Covariance, Deferred
from leafwise.optimize._errors._profile import Profile
from leafwise.optimize._errors._propagate import Spread
from leafwise.optimize._result import FitResult, Live
from leafwise.optimize._solvers._task import Task
from leafwise.optimize._verdict._landscape import Landscape

# Beyond this many parameters, errors are computed when they are read.
_MAX_EAGER = 500


def finished(
    found: OptimizeResult,
    task: Task,
    start: np.ndarray,
    landscape: Landscape,
    covariance: Callable[[], Covariance] | None = None,
    profile: Profile | None = None,
    *,
    absolute: bool = True,
) -> FitResult:
    """Give the result of a single fit."""
    x = found.x
    slopes = task.ties.derivative(x) if task.ties and covariance else None
    live = Live(task.coordinates, lambda _: profile)
    result = assembled(
        found, task, task.values(x), slopes, covariance, live, {}, absolute=absolute
    )
    if task.objective.call.has_aux:
        result.aux = task.aux(task.objective.aux(x))
    if not result.success:
        return result
    if task.widens and not np.isfinite(_errors(result)).any():
        _check_rounded_loss(task, x, start, landscape)
    elif "cost" in found:
        check_precision(task, result, *term_sizes(found.jac, x))
    elif task.widens:
        _check_rounding(task, result, None)
    return result


def assembled(
    found: OptimizeResult,
    task: Task,
    values: np.ndarray,
    slopes: np.ndarray | None,
    covariance: Callable[[], Covariance] | None,
    live: Live,
    held: dict[int, Any],
    *,
    absolute: bool,
) -> FitResult:
    """Add the tree and the errors. `held` has the other leaves of a batch, with its axis."""
    space, result = task.coordinates, FitResult(found)
    result.update(
        params=space.tree(values, held, is_double=task.widens),
        names=space.names,
        bounds=(space.low, space.high),
        fixed=space.fixed(held),
    )
    spread = Spread(
        space.varying.indices,
        space.varying_names,
        space.sources,
        values,
        slopes,
        covariance and Deferred(covariance),
        is_double=task.widens,
        is_absolute=absolute,
    )
    result._attach(_spread=spread, _live=live)
    if spread.covariance and result.x.shape[-1] <= _MAX_EAGER:
        result.cov = spread.covariance.value.matrix()
        result.stderr = space.error_tree(
            np.sqrt(result.cov.diagonal(0, -2, -1)) if slopes is None else spread.errors(),
            held,
        )
        result["corr"]
    return result


def term_sizes(jacobian: Any, x: np.ndarray) -> tuple[Any, Any]:
    """Give the norm of the terms that the residuals come from, and if all parameters matter."""
    sizes = abs(jacobian)
    norm = np.linalg.norm((sizes @ np.abs(x)[..., None])[..., 0], axis=-1)
    return norm, np.all(sizes.sum(axis=-2) > 0, axis=-1)


def check_precision(task: Task, result: FitResult, terms: Any, all_matter: Any) -> None:
    """Warn if single precision harms a least-squares fit, or some lane of a batch."""
    eps, misfit = task.objective.eps, np.sqrt(result.chi2)
    if task.widens:  # Data without noise have errors of mere rounding.
        _check_rounding(task, result, np.where(misfit > 1e3 * eps * terms, misfit, 0))
    elif eps > 1e-10:
        # Cancellation may hide both a better fit and the errors.
        is_loose = np.isinf(_errors(result)).any(axis=-1) & (result.dof > 0) & all_matter
        if np.any(result.success & is_loose & (misfit > 0) & (misfit < 10 * eps * terms)):
            warn(
                "In single precision, this fit can't tell some parameters apart, and its "
                "residuals are no larger than their rounding. Pass x64=True."
            )


def _errors(result: FitResult) -> np.ndarray:
    """Give the errors of `x`, or NaN if they have not been computed."""
    if "cov" not in result:
        return np.full(result.x.shape, np.nan)
    return np.sqrt(result.cov.diagonal(0, -2, -1))


def _check_rounding(task: Task, result: FitResult, misfit: np.ndarray | None) -> None:
    """Warn if `params` holds a value less precisely than the data determine it.

    `misfit` is the norm of the residuals, or 0 if they are mere rounding.
    """
    space, x, errors = task.coordinates, result.x, _errors(result)
    counts = result.success if misfit is None else result.success & (misfit > 0)
    lost = (np.abs(space.rounded(x) - x) > 0.2 * errors) & np.asarray(counts)[..., None]
    if not lost.any():
        return
    at = np.unravel_index(np.argmax(lost), lost.shape)
    if misfit is None or not task.objective.holds_single_data(
        float(misfit[at[:-1]]) / np.sqrt(task.objective.size)
    ):
        _warn_of_rounding(
            space.names[at[-1]], x[at], space.rounded(x)[at], f" ± {errors[at]:.2g}"
        )


def _check_rounded_loss(
    task: Task, x: np.ndarray, start: np.ndarray, landscape: Landscape
) -> None:
    """Without errors, warn if the rounding undoes a part of the fit."""
    space = task.coordinates
    rounded = space.rounded(x)
    shares = np.nan_to_num(np.abs(rounded - x) / np.maximum(np.abs(x - start), 1e-300))
    is_lost = not (np.isfinite(rounded).all() and rounded.all())
    if shares.max() <= 1e-3 or not (is_lost or np.any(space.rounded(start) != rounded)):
        return
    least, first, there = map(landscape.loss, (x, start, rounded))
    if there - least > max(1e-4 * abs(first - least), 1e-3 * abs(least)):
        suspects = np.argsort(-shares * (np.abs(x - start) > 1e-12 * np.abs(x)))
        at = max(
            suspects[:8],
            key=lambda n: landscape.loss(np.where(np.arange(x.size) == n, rounded, x)),
        )
        _warn_of_rounding(space.names[at], x[at], rounded[at], "")


def _warn_of_rounding(name: str, value: float, rounded: float, error: str) -> None:
    warn(
        f"{name or 'The parameter'} was fitted as {value:.15g}{error}, but `params` holds it in "
        f"single precision, as {rounded:.15g}. Pass x64=True to get doubles, or read it from `x`."
    )
