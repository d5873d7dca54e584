"""The errors of `minimize`, from the Hessian of the loss."""

from typing import Any

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array

from leafwise.optimize._errors._covariance import Dense, inverse
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._objective import Objective
from leafwise.optimize._solution import Solution


@solver_modes()
def from_curvature(solution: Solution, errordef: float) -> Dense:
    """Give the covariance from the observed information, within the constraints that bind.

    Bounds are ignored, as for least squares, as long as the loss confirms the curvature next to
    them. Otherwise the entry is held at its bound: it has no error, and the others' errors are
    those with it held.
    """
    objective, x = solution.objective, solution.fields.x
    if not np.isfinite(objective.value(x)):
        return Dense(np.eye(x.size), np.full(x.size, np.inf), objective.eps)
    model = _Lagrangian(objective, x, solution.scale)
    room = np.minimum(x - objective.low, objective.high - x)
    inward = np.where(x - objective.low < objective.high - x, 1, -1)
    # Beyond the edge of a domain there is no model, so its curvature there means nothing.
    held = (room <= 0) & ~np.isin(np.arange(x.size), solution.coordinates.sources)
    # A loss may be undefined on its bound, and then ends within rounding of it.
    touches = room <= np.sqrt(objective.eps) * solution.scale
    while True:
        directions, curvatures, blocked = model.diagonalized(held)
        # A negative curvature counts by its size here, so that the loss can refute it.
        variances = 2 * errordef * inverse(np.abs(curvatures))
        covariance = directions * variances @ directions.T
        errors = np.sqrt(covariance.diagonal())
        # A bound may also hold an entry along which the loss has no curvature at all.
        doubted = touches & ~held & (errors == 0) & (model.gradient != 0)
        for entry in np.flatnonzero((touches | (room < errors)) & ~held & (errors > 0)):
            # Along the entry's profile, a tenth of an error away from the bound.
            step = 0.1 * inward[entry] * covariance[entry] / errors[entry]
            doubted[entry] = not 0.5 < model.bend(step) / (0.1**2 * errordef) < 2
        if not doubted.any():
            break
        # One wrong curvature spoils the others' profiles, so hold only the nearest to a bound.
        distances = np.where(doubted, room * inverse(errors), np.inf)
        held |= distances == distances.min()
    along = np.append(np.where(curvatures > 0, variances, np.inf), np.nan * blocked[0])
    return Dense(np.hstack([directions, blocked]), along, objective.eps)


class _Lagrangian:
    """The loss near `x`, less the constraints that bind there, times their multipliers."""

    def __init__(self, objective: Objective, x: np.ndarray, scale: np.ndarray) -> None:
        self._objective, self._x, self._scale = objective, x, scale
        self.gradient, self._hessian = objective.gradient(x), objective.hessian(x)
        self._inner = (objective.low < x) & (x < objective.high)
        rules, self._terms = objective.constraints, list[Any]()
        self._normals = self._equalities = np.zeros((0, x.size))
        if not rules:
            return
        normals = np.vstack([csr_array(rule.jacobian(x)).toarray() for rule in rules])
        value, low, high = np.hstack([[r.value(x), r.low, r.high] for r in rules])
        gaps = np.minimum(value - low, high - value)
        binds = gaps <= np.sqrt(objective.eps) * (np.abs(normals) @ scale)
        self._normals, self._equalities = normals[binds], normals[low == high]
        # The multipliers balance the gradient, along the entries that no bound holds.
        units, multipliers = scale * self._inner, np.zeros(len(normals))
        balance = np.nan_to_num(self.gradient * units)
        multipliers[binds] = np.linalg.lstsq((self._normals * units).T, balance)[0]
        ends = np.cumsum([rule.low.size for rule in rules])
        self._terms = list(zip(rules, np.split(multipliers, ends[:-1]), strict=True))
        self._hessian = self._hessian - sum(rule.hessian(x, w) for rule, w in self._terms)

    def bend(self, step: np.ndarray) -> float:
        """Give the quadratic part of the rise over `step`, by a second difference."""
        objective, values = self._objective, []
        for share in (0, 0.5, 1):
            x = np.clip(self._x + share * step, objective.low, objective.high)
            values.append(objective.value(x) - sum(w @ c.value(x) for c, w in self._terms))
        return 2 * (values[0] - 2 * values[1] + values[2])

    def diagonalized(self, held: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the open directions, their curvatures, and those that inequalities block.

        A curvature is 0 if it can't be told from rounding.
        """
        objective, eps = self._objective, self._objective.eps
        hessian = np.nan_to_num(self._hessian, posinf=0, neginf=0)
        # In these units the diagonal is 1, so the rank does not depend on the user's units.
        sizes = np.sqrt(np.abs(hessian.diagonal()))
        units = np.where(sizes > 0, inverse(sizes), self._scale)
        is_free = objective.low < objective.high
        face = _face(is_free & ~held, units, self._normals)
        curvatures, vectors = np.linalg.eigh(face.T @ hessian @ face)
        # Off the exact floor of a curved valley, the slope that is left feigns a curvature.
        slopes = np.where(self._inner & ~held, np.nan_to_num(self.gradient), 0)
        feigned = np.abs(slopes) @ (units**2 / self._scale)
        rounding = max(eps**0.75, 16 * eps) * np.abs(curvatures).max(initial=0)
        least = rounding + (0 if len(self._normals) else 10 * feigned)
        curvatures[np.abs(curvatures) <= least] = 0
        is_blocked = held.any() or len(self._normals) > len(self._equalities)
        blocked = _face(is_free & is_blocked, units, self._equalities)
        return face @ vectors, curvatures, blocked


def _face(moves: np.ndarray, units: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Give a basis of the steps in the entries `moves` that are orthogonal to `normals`."""
    basis = np.diag(units)[:, moves]
    if not (rows := normals @ basis).size:
        return basis
    rows *= inverse(np.linalg.norm(rows, axis=1))[:, None]
    return basis @ scipy.linalg.null_space(rows, 1e-10)
