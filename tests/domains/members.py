"""Each domain with a test of membership and a choice of entries, both written apart from it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import leafwise as lw
from leafwise import domains

LOW, HIGH = np.array([0, -np.inf, -2, -np.inf]), np.array([np.inf, 3, 5, np.inf])


class Disc(domains.Domain):
    """A user's domain, which knows neither NumPy nor stacks."""

    ndim = 1

    def constrain(self, x):
        return x.at[:].divide(jnp.sqrt(1 + x[0] ** 2 + x[1] ** 2))

    def unconstrain(self, value):
        return value / jnp.sqrt(1 - value @ value)

    def log_det(self, x):
        return -2 * jnp.log1p(x @ x)


class Case(NamedTuple):
    options: dict
    member: np.ndarray
    holds: Callable
    """Tells whether a member is valid, within a tolerance."""
    entries: Callable = lambda value: value
    """Gives the entries that a density is over."""

    def model(self, value):
        return declaring(**self.options)(value)


@functools.cache
def _declaring(domain, bounds):
    @lw.frozen
    class Model:
        value: object = lw.array(domain=domain, bounds=bounds)

    return Model


def declaring(domain=None, bounds=None):
    return _declaring(domain, bounds)


def is_positive(matrix, tolerance):
    least, *_, most = np.linalg.eigvalsh(np.asarray(matrix, float))
    return np.allclose(matrix, matrix.T, tolerance, 0) and least >= -tolerance * most


MATRIX = np.array(
    [[1, 0.3, -0.2, 0.1], [0.3, 1, 0.4, 0], [-0.2, 0.4, 1, -0.5], [0.1, 0, -0.5, 1]]
)
CASES = {
    "simplex": Case(
        {"domain": domains.simplex},
        np.array([0.1, 0.2, 0.3, 0.4]),
        lambda v, tolerance: v.min() > 0 and abs(v.sum() - 1) < tolerance,
        lambda v: v[..., :-1],
    ),
    "positive_definite": Case(
        {"domain": domains.positive_definite},
        MATRIX * np.outer([1, 2, 3, 4], [1, 2, 3, 4]),
        is_positive,
        lambda v: v[(..., *np.tril_indices(v.shape[-1]))],
    ),
    "correlation": Case(
        {"domain": domains.correlation},
        MATRIX,
        lambda v, tolerance: is_positive(v, tolerance) and (v.diagonal() == 1).all(),
        lambda v: v[(..., *np.tril_indices(v.shape[-1], -1))],
    ),
    "increasing": Case(
        {"domain": domains.increasing},
        np.array([-2, 0, 0.5, 7]),
        lambda v, _: (np.diff(v) >= 0).all(),
    ),
    "unit_vector": Case(
        {"domain": domains.unit_vector},
        np.array([0, -0.6, 0, 0.8]),
        lambda v, tolerance: abs(np.linalg.norm(v) - 1) < tolerance,
    ),
    "bounds": Case(
        {"bounds": (tuple(LOW), tuple(HIGH))},
        np.array([0.5, -1, 4, -9]),
        lambda v, _: ((v >= LOW) & (v <= HIGH)).all(),
    ),
    "own": Case({"domain": Disc()}, np.array([0.3, -0.6]), lambda v, t: v @ v < 1 + t),
}
