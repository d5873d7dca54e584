"""Step a mutable simulator of bouncing balls in place, with and without `jit` alike."""

import enum

import jax
import jax.numpy as jnp

import leafwise as lw

GRAVITY = 9.81
RESTING_SPEED = 0.5


class Phase(lw.Enum):
    """Whether any ball still moves."""

    BOUNCING = enum.auto()
    AT_REST = enum.auto()


@lw.define
class Ball:
    """A ball above a floor at height 0."""

    height: jax.Array
    restitution: jax.Array
    velocity: jax.Array = lw.array(default=0.0)
    bounces: jax.Array = lw.array(default=0)

    def advance(self, dt: float) -> None:
        self.velocity -= GRAVITY * dt
        self.height += self.velocity * dt
        hit = self.height < 0
        rebound = -self.restitution * self.velocity
        bounced = hit & (rebound > RESTING_SPEED)
        self.velocity = jnp.where(hit, jnp.where(bounced, rebound, 0.0), self.velocity)
        self.height = jnp.maximum(self.height, 0.0)
        self.bounces += bounced


@lw.define
class Simulator:
    """The balls and the clock. The counter is an array, since a Python int would be static."""

    balls: dict[str, Ball]
    steps: jax.Array = lw.array(default=0)
    phase: Phase = Phase.BOUNCING
    dt: float = lw.static(default=0.01)

    @lw.filter_jit(mutate=True, donate_argnames="self")
    def step(self) -> None:
        moving = jnp.array(False)
        for ball in self.balls.values():
            ball.advance(self.dt)
            moving |= (ball.height > 0) | (ball.velocity > 0)
        self.steps += 1
        self.phase = Phase.where(moving, Phase.BOUNCING, Phase.AT_REST)


def drop(height: float = 1.0) -> Simulator:
    restitutions = {"clay": 0.13, "rubber": 0.79, "wood": 0.47}
    return Simulator(
        {
            name: Ball(jnp.float32(height), jnp.float32(e))
            for name, e in restitutions.items()
        }
    )


def main() -> None:
    simulator = drop()
    rubber = simulator.balls["rubber"]  # It stays the simulator's own ball.
    while simulator.phase is Phase.BOUNCING:
        simulator.step()
    seconds = simulator.steps * simulator.dt
    print(f"At rest after {seconds:.2f} s. The rubber ball bounced {rubber.bounces} times.")


if __name__ == "__main__":
    main()
