"""The weights that give each residual of `curve_fit` a variance of 1."""

from typing import Any, NamedTuple

import numpy as np

from leafwise.optimize._curves._observations import Observations

_NO_POINT = "No point is left to fit: each is masked, NaN or has an infinite sigma."


class Weights(NamedTuple):
    """A factor per point for each leaf of `y`, or `None`, and a matrix for each covariance."""

    factors: list[Any]
    matrices: list[Any]


def weights_of(data: Observations) -> tuple[Weights, Any]:
    """Give the weights, and count the points. A complex one counts twice."""
    in_matrices = {index for indices in data.matrices for index in indices}
    factors: list[Any] = []
    points: Any = 0
    for index, (valid, sigma) in enumerate(zip(data.valid, data.sigmas, strict=True)):
        if sigma is None or index in in_matrices:
            factors.append(None if valid.all() else valid.astype(float))
        elif sigma.dtype.kind == "c":
            factors.append(np.where(valid, 1 / sigma.real + 1j * (1 / sigma.imag), 0))
        else:
            # In half precision, the inverse of a small sigma would overflow.
            factors.append(np.where(valid, np.float32(1) / sigma, 0))
        parts = 2 if data.values[index].dtype.kind == "c" else 1
        points = points + parts * _flat_valid(data, index).sum(axis=-1)
    if not points.any():
        raise ValueError(_NO_POINT)
    if not points.all():  # A weight of NaN makes such a lane of a batch fail alone.
        data.refusals |= dict.fromkeys(np.flatnonzero(points == 0).tolist(), _NO_POINT)
        marks = np.where(points == 0, np.nan, 1).reshape(
            -1, *[1] * len(data.point_shape(0))
        )
        factors[0] = marks * (
            np.ones(data.point_shape(0)) if factors[0] is None else factors[0]
        )
    return Weights(factors, [_whitener(data, indices) for indices in data.matrices]), points


def axes_of_weights(weights: Weights, data: Observations) -> Weights:
    """Give the axis of the lanes in each of the `weights`."""
    ranks = [np.ndim(a) - len(data.point_shape(n)) for n, a in enumerate(weights.factors)]
    return Weights(
        [0 if rank > 0 else None for rank in ranks],
        [0 if matrix.ndim > 2 else None for matrix in weights.matrices],
    )


def _flat_valid(data: Observations, index: int) -> np.ndarray:
    valid = data.valid[index]
    return valid.reshape(*valid.shape[: valid.ndim - len(data.point_shape(index))], -1)


def _whitener(data: Observations, indices: tuple[int, ...]) -> np.ndarray:
    """Give the inverse Cholesky factor, which makes the valid residuals independent."""
    valid = np.concatenate([_flat_valid(data, index) for index in indices], axis=-1)
    valid = valid[0] if valid.ndim > 1 and np.all(valid == valid[0]) else valid
    # A point that does not count is made independent of the others, and then gets no weight.
    both = valid[..., None] & valid[..., None, :]
    matrix = np.where(both, data.matrices[indices], np.eye(valid.shape[-1]))
    errors = np.sqrt(np.abs(matrix.diagonal(0, -2, -1)))
    skew = np.abs(matrix - np.swapaxes(matrix, -1, -2))
    try:
        if not np.all(skew <= 1e-6 * errors[..., None] * errors[..., None, :]):
            raise np.linalg.LinAlgError
        return np.linalg.inv(np.linalg.cholesky(matrix)) * valid[..., None]
    except np.linalg.LinAlgError:
        raise ValueError(
            f"sigma is read as a covariance matrix, since its shape is "
            f"{data.matrices[indices].shape}, but it is not finite, symmetric and "
            "positive definite."
        ) from None
