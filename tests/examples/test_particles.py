import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw

pytest.importorskip("warp", reason="needs the extra leafwise[warp]")
particles = importlib.import_module("examples.particles")
Phase = particles.Phase


def plain_step(state):
    x, v, dt = state.position, state.velocity, state.dt
    speed = jnp.linalg.norm(v, axis=1, keepdims=True)
    v = v + dt * (jnp.array(particles.GRAVITY) - state.drag[:, None] * speed * v)
    moved = x + dt * v
    flying = moved[:, 2:] > 0
    return lw.replace(
        state,
        position=jnp.where(flying, moved, x.at[:, 2].set(0)),
        velocity=jnp.where(flying, v, 0),
        steps=state.steps + 1,
        phase=Phase.where(flying.any(), Phase.FALLING, Phase.LANDED),
    )


@jax.jit
def plain_settle(state):
    return jax.lax.while_loop(lambda s: s.phase == Phase.FALLING, plain_step, state)


def test_the_loop_matches_plain_jax():
    start = particles.fountain(32)
    final = particles.settle(start)
    assert final.phase is Phase.LANDED
    assert final.steps > 100
    assert lw.tree.diff(final, plain_settle(start), rtol=1e-4, atol=1e-5) == []


def test_lanes_land_at_their_own_times():
    starts = [particles.fountain(8, seed) for seed in range(3)]
    finals = lw.tree.unstack(jax.vmap(particles.settle)(lw.tree.stack(starts)))
    assert len({int(final.steps) for final in finals}) > 1
    for start, final in zip(starts, finals, strict=True):
        assert lw.tree.diff(final, plain_settle(start), rtol=1e-4, atol=1e-5) == []


def test_the_gradient_of_a_flight_matches_plain_jax():
    start = particles.fountain(8)

    def height(drag, step):
        state = lw.replace(start, drag=drag)
        return jax.lax.fori_loop(0, 20, lambda _, s: step(s), state).position[:, 2].sum()

    ours, plain = (jax.grad(height)(start.drag, f) for f in (particles.step, plain_step))
    assert (plain < 0).all()
    np.testing.assert_allclose(ours, plain, rtol=1e-4)


def test_main(capsys):
    particles.main()
    printed = capsys.readouterr().out
    assert "Phase.LANDED after" in printed
    assert "256 points of type vec3f" in printed
