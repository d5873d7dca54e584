"""The errors of a least-squares fit, from its residuals and their Jacobian."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

from leafwise.optimize._errors._covariance import (
    Covariance,
    Dense,
    Sparse,
    from_jacobian,
    sparse_rank,
)
from leafwise.optimize._solution import Solution


class Noise(NamedTuple):
    """What an interval needs to know of the noise. For a batch, each has one entry per fit.

    Attributes:
        errordef: The rise of the loss at one standard error.
        dof: The degrees of freedom of that estimate. It is infinite if the noise was given.
    """

    errordef: Any
    dof: Any


def from_residuals(
    solution: Solution, points: Any, absolute_sigma: bool
) -> tuple[Covariance, Noise, dict[str, Any]]:
    """Give the covariance, the noise, and the fields `chi2`, `dof` and `ndata`.

    `points` counts the data, if the caller knows them.
    """
    batch = solution.values.shape[:-1]
    objective = solution.objective((0,) * len(batch))
    is_free, eps = objective.low < objective.high, objective.slope_eps
    chunks, first = [], 0
    for residuals, given in solution.linearizations():
        jacobian = given if is_free.all() else given * is_free
        # A residual with a weight of zero is zero whatever the parameters, and is no datum.
        counts = residuals != 0
        if not counts.all():
            counts |= abs(jacobian).sum(axis=-1) > 0
        lanes = slice(first, first := first + len(residuals))
        ndata = counts.sum(axis=-1) if points is None else points
        ndata = np.broadcast_to(ndata, batch)[lanes] if np.size(points) > 1 else ndata
        chunk = {"chi2": np.sum(residuals**2, axis=-1)}
        if scipy.sparse.issparse(jacobian):
            rank = sparse_rank(jacobian := scipy.sparse.csr_array(jacobian), eps)
        else:
            chunk |= vars(from_jacobian(jacobian, eps))
            rank = np.isfinite(chunk["along"]).sum(axis=-1)
        dof = ndata - rank
        if objective.robust.loss == "linear":
            slope = np.ones_like(chunk["chi2"])
            variance = slope if absolute_sigma else chunk["chi2"] / dof
        else:
            variance, slope = _huber(
                objective.robust, residuals, counts, rank, absolute_sigma
            )
        is_known = np.isfinite(variance) & (absolute_sigma | (ndata > is_free.sum()))
        variance = np.where(is_known & (slope > 0), variance, np.inf)
        chunks.append(
            chunk | {"dof": dof, "ndata": dof + rank, "var": variance, "slope": slope}
        )
    whole = (
        {k: np.concatenate([c[k] for c in chunks]) for k in chunks[0]}
        if batch
        else chunks[0]
    )
    fields = {
        key: whole[key] if batch else whole[key].item() for key in ("chi2", "dof", "ndata")
    }
    variance = whole["var"]
    noise = Noise(
        variance * whole["slope"] / 2, np.where(absolute_sigma, np.inf, whole["dof"])
    )
    if "along" not in whole:
        return Sparse(jacobian, float(variance), is_free), noise, fields
    along = np.where(np.isinf(whole["along"]), np.inf, whole["along"] * variance[..., None])
    return Dense(whole["directions"] * is_free[:, None], along, whole["eps"]), noise, fields


def _huber(
    robust: Any, residuals: np.ndarray, counts: np.ndarray, rank: Any, absolute_sigma: bool
) -> tuple[Any, Any]:
    """Give what stands for the variance of a residual under a robust loss, and the mean of ψ'.

    This is Huber's formula for an M-estimator, which statsmodels' RLM calls H1. With ψ the
    derivative of the loss by a residual, it is E[ψ²] / E[ψ']², corrected for small samples.
    """
    ndata = counts.sum(axis=-1)

    def mean(values: np.ndarray) -> Any:
        return np.sum(values, axis=-1, where=counts) / ndata

    _, psi, slopes = robust.terms(residuals)
    slope = mean(slopes)
    correction = 1 + rank / ndata * (mean(slopes**2) / slope**2 - 1)
    if not absolute_sigma:
        return mean(psi**2) * ndata / (ndata - rank) * (correction / slope) ** 2, slope
    # True errors describe the inliers, but not the outliers. So as far as the loss is quadratic
    # at a residual, its ψ² is replaced by the expectation for a standard normal one.
    _, normal_psi, normal_slopes = robust.terms(
        scipy.special.ndtri(np.arange(1, 4000) / 4000)
    )
    expected = np.average(normal_psi**2, weights=np.maximum(normal_slopes, 0))
    inlying = np.clip(slopes / normal_slopes.max(), 0, 1)
    return mean(psi**2 + inlying * (expected - psi**2)) * (correction / slope) ** 2, slope
