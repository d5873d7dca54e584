"""Levenberg and Marquardt's method with bounds, in compiled code.

It is the first try at each lane of a batch. SciPy steps one fit at a time, and Optimistix's
method has no bounds.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from leafwise.optimize._objective import Programs, Robust

# No entry moves by more than this share of its size. Longer steps leap to other minima.
_MAX_STEP = 0.7
# Up to this many parameters, calling LAPACK for each lane costs more than the arithmetic.
_MAX_ELIMINATED = 6


class _Local(NamedTuple):
    """The quadratic model at `x`. Carrying the Jacobian too would double the loop's time."""

    x: jax.Array
    cost: jax.Array
    gradient: jax.Array
    hessian: jax.Array

    def promise(self, x: jax.Array) -> jax.Array:
        return (self.x - x) @ (self.gradient + 0.5 * self.hessian @ (x - self.x))


class _State(NamedTuple):
    best: _Local
    trial: jax.Array
    unit: jax.Array
    damping: jax.Array
    evaluations: jax.Array
    goes_on: jax.Array


@dataclasses.dataclass(frozen=True)
class Marquardt:
    """The choices that shape the code: the mode of differentiation, the loss, and any bounds."""

    mode: Callable[..., Any]
    loss: str
    is_bounded: bool

    def __call__(self, programs: Programs, start: Any, bounds: Any, limits: Any) -> Any:
        """Give the end point, its residuals and transposed Jacobian, the units and the evaluations.

        `limits` holds `f_scale` and the most evaluations.
        """
        eps = jnp.finfo(start.dtype).eps
        margin = 8e3 if eps < 1e-10 else 32

        def advance(state: _State) -> _State:
            residuals, columns = self.mode(programs, state.trial)
            terms = Robust(self.loss, limits[0]).reweighted(residuals, columns.T, jnp)
            new = _Local(state.trial, *(each.astype(start.dtype) for each in terms))
            best, is_first = state.best, state.evaluations == 0
            # A start of zero has no size. Take the step that would change the cost by itself.
            natural = jnp.sqrt(2 * new.cost / new.hessian.diagonal())
            natural = jnp.where(jnp.isfinite(natural) & (natural > 0), natural, 1)
            unit = jnp.where(is_first & (start == 0), natural, state.unit)
            promised, gain = best.promise(new.x), best.cost - new.cost
            # Below the rounding of the cost, only the model can tell that a step is good.
            sizes = best.hessian.diagonal() @ best.x**2
            rounding = eps * (margin * best.cost + (best.cost * sizes) ** 0.5)
            is_tiny = (abs(promised) <= rounding) & (gain >= -rounding)
            is_finite = jnp.isfinite(new.cost + new.hessian.sum())
            is_better = is_first | (is_finite & ((gain > 0) | is_tiny))
            best = jax.tree.map(lambda a, b: jnp.where(is_better, a, b), new, best)
            # Marquardt's rule: damp less after a step that gained as the model promised.
            is_good = is_first | (is_better & (is_tiny | (gain > 0.25 * promised)))
            less = jnp.where(is_tiny & ~is_first, 0, state.damping / 10).clip(8 * eps)
            damping = jnp.where(is_good, less, jnp.maximum(state.damping * 10, 1e-3))
            trial = self._trial(best, damping, jnp.maximum(abs(best.x), unit), bounds)
            # The last step is too short to need a check. A NaN ends the loop too.
            reach = jnp.where(is_tiny & (damping <= 8 * eps), eps**0.45, eps)
            goes_on = abs(best.promise(trial)) > 8 * eps * best.cost
            goes_on &= (abs(trial - best.x) > reach * abs(best.x)).any()
            goes_on &= (damping < 1e12) & (state.evaluations + 2 < limits[1])
            return _State(best, trial, unit, damping, state.evaluations + 1, goes_on)

        zero = jnp.zeros((), start.dtype)
        blank = _Local(start, zero, 0 * start, 0 * jnp.diag(start))
        first = _State(blank, start, abs(start), zero + 1e-2, jnp.int32(0), jnp.bool_(True))
        last = jax.lax.while_loop(lambda state: state.goes_on, advance, first)
        return last.trial, *self.mode(programs, last.trial), last.unit, last.evaluations + 1

    def _trial(self, here: _Local, damping: Any, scale: Any, bounds: Any) -> jax.Array:
        """Give the next point: a damped step in the entries that no bound holds."""
        x, (low, high) = here.x, bounds
        held = ((x <= low) & (here.gradient > 0)) | ((x >= high) & (here.gradient < 0))
        step = _damped_step(here.hessian, here.gradient, damping, held)
        if self.is_bounded:
            gap = jnp.where(step < 0, low, high) - x
            crosses = abs(step) > abs(gap)
            # A bound is neared in stages: on it, an amplitude of 0 would hide its whole peak.
            moves = jnp.where(crosses, jnp.where(abs(gap) > 1e-3 * scale, 0.9, 2) * gap, 0)
            slope = here.gradient + here.hessian @ (jnp.clip(x + moves, low, high) - x)
            others = _damped_step(here.hessian, slope, damping, held | crosses)
            step = jnp.where(crosses, moves, others)
        step = step / jnp.maximum(1, abs(step / scale).max() / _MAX_STEP)
        return jnp.clip(x + step, low, high)


def _damped_step(hessian: Any, gradient: Any, damping: Any, held: Any) -> jax.Array:
    still = held | (hessian.diagonal() == 0)
    # Marquardt's scaling gives the matrix a diagonal of ones.
    units = jnp.where(still, 0, jax.lax.rsqrt(hessian.diagonal()))
    matrix = hessian * units * units[:, None] + jnp.diag(damping + still)
    if len(matrix) > _MAX_ELIMINATED:
        return -units * jax.scipy.linalg.solve(matrix, gradient * units, assume_a="pos")

    def eliminate(n: Any, rows: jax.Array) -> jax.Array:
        pivot = rows[n] / rows[n, n]
        is_pivot = jnp.arange(len(rows))[:, None] == n
        return jnp.where(is_pivot, pivot, rows - rows[:, n, None] * pivot)

    # Gauss-Jordan elimination, for which a positive definite matrix needs no pivoting.
    rows = jnp.column_stack([matrix, gradient * units])
    return -units * jax.lax.fori_loop(0, len(rows), eliminate, rows)[:, -1]
