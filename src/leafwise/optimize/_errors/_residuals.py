"""The errors of a least-squares fit, from its residuals and their Jacobian.

The covariance is the inverse of `J.T @ J` times a variance. With ψ the derivative of the loss by
a residual, that is E[ψ²] / E[ψ']²: Huber's formula for an M-estimator, which statsmodels' RLM
calls H1. For plain squares it is `chi2 / dof`, or 1 if the errors of the data were given.
"""

import functools
from typing import Any

import numpy as np
import scipy.sparse

from leafwise.optimize._errors._covariance import Dense, Sparse, from_jacobian, sparse_rank
from leafwise.optimize._solution import Solution

# Up to this many operations, a dense decomposition takes a few milliseconds.
_MAX_DENSE_WORK = 1e7
# The trapezoid rule on this grid gives the expectations for a standard normal residual.
_GRID = np.linspace(-9, 9, 2001)
_DENSITY = np.exp(-(_GRID**2) / 2)


def from_residuals(solution: Solution, counts: Any, is_absolute: bool) -> tuple[Any, Any]:
    """Give the fields of a `Spread` that describe the noise, and `chi2`, `dof` and `ndata`.

    `counts` marks the residuals that are data points, if the caller knows them.
    """
    objective, residuals = solution.objective, solution.fields.fun
    eps, is_batch = objective.function.slope_eps, residuals.ndim > 1
    is_free, parts, is_sparse = objective.low < objective.high, list[Any](), False
    for _, given in solution.linearizations():
        jacobian = given if is_free.all() else given * is_free
        if is_sparse := scipy.sparse.issparse(jacobian):
            is_sparse = max(jacobian.shape) * is_free.size**2 > _MAX_DENSE_WORK
            jacobian = scipy.sparse.csr_array(jacobian) if is_sparse else jacobian.toarray()
        parts.append(() if is_sparse else from_jacobian(jacobian, eps))
    dense = list(map(np.concatenate, zip(*parts, strict=True))) if is_batch else parts[0]
    if counts is None and not (counts := residuals != 0).all():
        # A residual with a weight of zero is zero whatever the parameters, and is no datum.
        moves = [abs(each) @ np.ones(is_free.size) for _, each in solution.linearizations()]
        counts = (residuals != 0) | (np.concatenate(moves) > 0)
    counts = np.broadcast_to(counts, residuals.shape)
    rank = sparse_rank(jacobian, eps) if is_sparse else np.isfinite(dense[1]).sum(axis=-1)
    ndata = counts.sum(axis=-1)
    variance, slope = _variance(objective.robust, residuals, counts, rank, is_absolute)
    is_known = (variance >= 0) & (slope > 0) & (is_absolute | (ndata > is_free.sum()))
    variance = np.where(is_known, variance, np.inf)
    if is_sparse:
        covariance: Any = functools.partial(Sparse, jacobian, float(variance), is_free)
    else:
        directions, along, turn = dense
        along = np.where(np.isinf(along), np.inf, along * variance[..., None])
        covariance = functools.partial(Dense, directions * is_free[:, None], along, turn)
    fields = {"chi2": np.vecdot(residuals, residuals), "dof": ndata - rank, "ndata": ndata}
    noise = {
        "covariance": covariance,
        "errordef": np.where(is_known, variance * slope / 2, np.inf),
        "dof": np.where(is_absolute, np.inf, ndata - rank),
        "is_absolute": is_absolute,
        "is_robust": objective.robust.loss != "linear",
    }
    return noise, fields if is_batch else {k: value.item() for k, value in fields.items()}


def _variance(robust: Any, residuals: Any, counts: Any, rank: Any, is_given: bool) -> Any:
    """Give the variance by Huber's formula, and the mean of ψ'."""
    ndata = counts.sum(axis=-1)

    def mean(values: Any) -> Any:
        return np.vecdot(values, counts) / ndata if np.ndim(values) else values

    _, psi, slopes = robust.terms(residuals)
    slope = mean(slopes)
    if is_given:
        # True errors describe the inliers, but not the outliers. So as far as the loss is
        # quadratic at a residual, its ψ² is replaced by the expectation for a normal one.
        _, normal_psi, normal_slopes = robust.terms(_GRID)
        weights = _DENSITY * np.maximum(normal_slopes, 0)
        inlying = np.clip(slopes / np.max(normal_slopes), 0, 1)
        expected = normal_psi**2 @ weights / weights.sum()
        square = mean((1 - inlying) * psi**2 + inlying * expected)
    else:
        square = mean(psi**2) * ndata / (ndata - rank)
    # Huber's correction for small samples.
    correction = 1 + rank / ndata * (mean(slopes**2) / slope**2 - 1)
    return square * (correction / slope) ** 2, slope
