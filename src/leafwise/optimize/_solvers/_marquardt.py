"""Levenberg and Marquardt's method with bounds, in compiled code, for one lane of a batch.

Optimistix's has no bounds, and is three times slower here. The result is only a proposal:
the verdict judges it as it does SciPy's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from leafwise.optimize._tracing._derivatives import Arrays, Programs
from leafwise.optimize._verdict._robust import Robust


class _Local(NamedTuple):
    x: jax.Array
    cost: jax.Array
    gradient: jax.Array
    hessian: jax.Array


def marquardt(
    mode: str,
    loss: str,
    programs: Programs,
    start: jax.Array,
    low: jax.Array,
    high: jax.Array,
    f_scale: jax.Array,
    budget: jax.Array,
) -> Arrays:
    """Give the end point, its residuals and Jacobian, the start's units and the evaluations."""
    eps, robust = jnp.finfo(start.dtype).eps, Robust(loss, f_scale)

    def local(x: jax.Array) -> _Local:
        residuals, jacobian = (each.astype(x.dtype) for each in getattr(programs, mode)(x))
        cost, pull, stiffness = robust.terms(residuals, jnp)
        if loss != "linear":  # Far from the minimum, reweighting is the safer model.
            slope = jnp.where(residuals == 0, 1, pull / residuals)
            stiffness = jnp.maximum(stiffness, 0.1 * slope)
        return _Local(x, cost, pull @ jacobian, (jacobian.T * stiffness) @ jacobian)

    def solved(
        here: _Local, damping: jax.Array, fixed: jax.Array, moves: jax.Array
    ) -> jax.Array:
        diagonal = jnp.diag(here.hessian)
        units = jnp.where(fixed | (diagonal == 0), 0, jax.lax.rsqrt(diagonal))
        matrix = here.hessian * units * units[:, None] + jnp.diag(damping + (units == 0))
        slope = (here.gradient + here.hessian @ moves) * units
        return moves - units * jax.scipy.linalg.cho_solve(
            (jnp.linalg.cholesky(matrix), True), slope
        )

    def advance(
        state: tuple[_Local, jax.Array, jax.Array, jax.Array],
    ) -> tuple[_Local, jax.Array, jax.Array, jax.Array]:
        here, damping, count, _ = state
        x, scale = here.x, jnp.maximum(jnp.abs(here.x), unit)
        held = ((x <= low) & (here.gradient > 0)) | ((x >= high) & (here.gradient < 0))
        step = solved(here, damping, held, jnp.zeros_like(x))
        # A bound is neared in stages: on it, an amplitude of 0 would hide its whole peak.
        gap = jnp.where(step < 0, low, high) - x
        crosses = jnp.abs(step) > jnp.abs(gap)
        moves = jnp.where(crosses, jnp.where(jnp.abs(gap) > 1e-3 * scale, 0.9, 2) * gap, 0)
        step = solved(here, damping, held | crosses, jnp.clip(x + moves, low, high) - x)
        step = jnp.where(crosses, moves, step)
        step = step / jnp.maximum(1, jnp.sqrt(jnp.mean((step / scale) ** 2)))
        there = local(jnp.clip(x + step, low, high))
        step = there.x - x
        promised = -step @ (here.gradient + 0.5 * here.hessian @ step)
        is_done = (jnp.abs(promised) <= 8 * eps * here.cost) | jnp.all(
            jnp.abs(step) <= eps * scale
        )
        is_better = (there.cost < here.cost + is_done * 8 * eps * here.cost) & jnp.isfinite(
            there.hessian
        ).all()
        is_good = is_better & (here.cost - there.cost > 0.25 * promised)
        here = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), there, here)
        damping = jnp.where(
            is_good, jnp.maximum(damping / 10, eps), jnp.maximum(damping * 10, 1e-3)
        )
        return here, damping, count + 1, is_done | (damping > 1e12) | (count + 1 >= budget)

    first = local(start)
    natural = jnp.sqrt(2 * first.cost / jnp.diag(first.hessian))
    unit = jnp.where(
        start != 0,
        jnp.abs(start),
        jnp.where(jnp.isfinite(natural) & (natural > 0), natural, 1),
    )
    state = first, jnp.asarray(1e-3, start.dtype), jnp.int32(1), ~jnp.isfinite(first.cost)
    last, _, count, _ = jax.lax.while_loop(lambda state: ~state[3], advance, state)
    return last.x, *getattr(programs, mode)(last.x), unit, count
