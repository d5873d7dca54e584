import contextlib

import jax
import pytest

from examples import simulator
from examples.simulator import Phase


def plain_loop(restitution, steps, dt=0.01):
    height, velocity, bounces = 1.0, 0.0, 0
    for _ in range(steps):
        velocity -= 9.81 * dt
        height += velocity * dt
        if height < 0:
            height, velocity = 0.0, -restitution * velocity
            if velocity > 0.5:
                bounces += 1
            else:
                velocity = 0.0
    return height, velocity, bounces


@pytest.mark.parametrize("mode", [contextlib.nullcontext, jax.disable_jit])
def test_the_callers_balls_follow_a_plain_loop(mode):
    world = simulator.drop()
    balls = dict(world.balls)
    with mode():
        for _ in range(100):
            world.step()
    assert (world.steps, world.phase) == (100, Phase.BOUNCING)
    for name, restitution in [("clay", 0.13), ("rubber", 0.79), ("wood", 0.47)]:
        ball = balls[name]
        found = float(ball.height), float(ball.velocity), int(ball.bounces)
        assert found == pytest.approx(plain_loop(restitution, 100), abs=1e-4)


def test_it_comes_to_rest_when_the_plain_loop_does(capsys):
    steps = next(n for n in range(1, 1000) if plain_loop(0.79, n)[:2] == (0, 0))
    simulator.main()
    assert capsys.readouterr().out == (
        f"At rest after {steps / 100:.2f} s. "
        f"The rubber ball bounced {plain_loop(0.79, steps)[2]} times.\n"
    )
