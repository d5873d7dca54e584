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


class _Local(NamedTuple):
    x: jax.Array
    residuals: jax.Array
    jacobian: jax.Array
    cost: jax.Array
    gradient: jax.Array
    hessian: jax.Array


class _State(NamedTuple):
    best: _Local
    trial: jax.Array
    unit: jax.Array
    damping: jax.Array
    evaluations: jax.Array
    is_done: jax.Array


@dataclasses.dataclass(frozen=True)
class Marquardt:
    """The choices that shape the code: the mode of differentiation, the loss, and any bounds."""

    mode: Callable[..., Any]
    loss: str
    is_bounded: bool

    def __call__(self, programs: Programs, start: Any, bounds: Any, limits: Any) -> Any:
        """Give the end point, its residuals and Jacobian, the units and the evaluations.

        `limits` holds `f_scale` and the most evaluations.
        """
        eps = jnp.finfo(start.dtype).eps
        margin = 1e3 if eps < 1e-10 else 4

        def advance(state: _State) -> _State:
            best, new = state.best, self._local(programs, state.trial, limits[0])
            is_first, step = state.evaluations == 0, new.x - best.x
            # A start of zero has no size. Take the step that would change the cost by itself.
            natural = jnp.sqrt(2 * new.cost / new.hessian.diagonal())
            natural = jnp.where(jnp.isfinite(natural) & (natural > 0), natural, 1)
            unit = jnp.where(is_first & (start == 0), natural, state.unit)
            promised = -step @ (best.gradient + 0.5 * best.hessian @ step)
            gain, noise = best.cost - new.cost, 8 * eps * best.cost
            # Below the rounding of the cost, only the model can tell that a step is good.
            terms = best.hessian.diagonal() @ best.x**2
            rounding = noise * margin + eps * (best.cost * terms) ** 0.5
            is_tiny = (abs(promised) <= rounding) & (gain >= -rounding)
            reach = jnp.where(is_tiny & (state.damping <= 8 * eps), eps**0.45, eps)
            is_last = (abs(promised) <= noise) | (abs(step) <= reach * abs(best.x)).all()
            is_finite = jnp.isfinite(new.cost + new.hessian.sum())
            is_better = is_first | (is_finite & ((gain > 0) | is_tiny))
            best = jax.tree.map(lambda a, b: jnp.where(is_better, a, b), new, best)
            # Marquardt's rule: damp less after a step that gained as the model promised.
            is_good = is_first | (is_better & (is_tiny | (gain > 0.25 * promised)))
            less = jnp.where(is_tiny & ~is_first, 0, state.damping / 10).clip(8 * eps)
            damping = jnp.where(is_good, less, jnp.maximum(state.damping * 10, 1e-3))
            is_done = jnp.where(is_first, ~is_finite, is_last | ~(damping < 1e12))
            trial = self._trial(best, damping, jnp.maximum(abs(best.x), unit), bounds)
            is_done |= state.evaluations + 1 >= limits[1]
            return _State(best, trial, unit, damping, state.evaluations + 1, is_done)

        # The first evaluation is in the loop too, so that the function is compiled once.
        shapes = jax.eval_shape(lambda: self._local(programs, start, limits[0]))
        blank = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes)
        damping = jnp.asarray(1e-2, start.dtype)
        first = _State(blank, start, abs(start), damping, jnp.int32(0), jnp.bool_(False))
        last = jax.lax.while_loop(lambda state: ~state.is_done, advance, first)
        return *last.best[:3], last.unit, last.evaluations

    def _local(self, programs: Programs, x: jax.Array, f_scale: jax.Array) -> _Local:
        residuals, jacobian = (each.astype(x.dtype) for each in self.mode(programs, x))
        terms = Robust(self.loss, f_scale).reweighted(residuals, jacobian, jnp)
        return _Local(x, residuals, jacobian, *terms)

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
    # Marquardt's scaling gives the matrix a diagonal of ones, and Cholesky solves it.
    units = jnp.where(still, 0, jax.lax.rsqrt(hessian.diagonal()))
    matrix = hessian * units * units[:, None] + jnp.diag(damping + still)
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    return -units * jax.scipy.linalg.cho_solve((factor, True), gradient * units)
