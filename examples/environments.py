"""A batch of environments with an enum phase, auto-reset and a replay buffer.

In each environment a drone drifts along a corridor. It flies until it reaches the landing
pad, hits a wall or runs out of time.
"""

import enum

import jax
import jax.numpy as jnp

import leafwise as lw
from leafwise import tree


class Phase(lw.Enum):
    """Where an episode stands. It is over from `LANDED` on."""

    CRUISING = enum.auto()
    APPROACHING = enum.auto()
    LANDED = enum.auto()
    CRASHED = enum.auto()
    TIMED_OUT = enum.auto()


THRUST = {Phase.CRUISING: 0.5, Phase.APPROACHING: 0.125}
REWARD = {Phase.LANDED: 10.0, Phase.CRASHED: -10.0}


@lw.frozen
class Drone:
    """The state of one environment. The landing pad is at position 0."""

    key: jax.Array
    position: jax.Array
    steps: jax.Array = lw.array(default=0)
    phase: Phase = Phase.CRUISING
    wall: float = lw.static(default=2.0)
    max_steps: int = lw.static(default=6)


@lw.frozen
class Transition:
    """One step of one environment, as a learner sees it."""

    position: jax.Array
    action: jax.Array
    reward: jax.Array
    outcome: Phase


@lw.frozen
class Replay:
    """A ring buffer: new transitions replace the oldest."""

    rows: Transition
    added: jax.Array = lw.array(default=0)

    @classmethod
    def empty(cls, capacity: int) -> "Replay":
        zero = jnp.zeros(())
        blank = Transition(zero, zero, zero, Phase.CRUISING)
        return cls(lw.filter_vmap(lambda: blank, axis_size=capacity)())

    def add(self, batch: Transition) -> "Replay":
        count, capacity = len(batch.outcome), len(self.rows.outcome)
        if count > capacity:
            raise ValueError(f"{count} transitions don't fit a buffer of {capacity}.")
        slots = (self.added + jnp.arange(count)) % capacity
        return Replay(tree.put(self.rows, slots, batch), self.added + count)

    def sample(self, key: jax.Array, count: int) -> Transition:
        filled = jnp.minimum(self.added, len(self.rows.outcome))
        return tree.take(self.rows, jax.random.randint(key, (count,), 0, filled))


def reset(key: jax.Array) -> Drone:
    key, start = jax.random.split(key)
    return Drone(key, jax.random.uniform(start, minval=1.0, maxval=2.0))


def step(drone: Drone) -> tuple[Drone, Transition]:
    key, gust = jax.random.split(drone.key)
    action = -jnp.sign(drone.position) * drone.phase.lookup(THRUST, default=0.0)
    position = drone.position + action + 0.4 * jax.random.normal(gust)
    distance, steps = jnp.abs(position), drone.steps + 1
    phase = Phase.select(
        [distance < 0.125, distance > drone.wall, steps >= drone.max_steps, distance < 0.5],
        [Phase.LANDED, Phase.CRASHED, Phase.TIMED_OUT, Phase.APPROACHING],
        default=Phase.CRUISING,
    )
    reward = phase.lookup(REWARD, default=-1.0)
    moved = lw.replace(drone, key=key, position=position, steps=steps, phase=phase)
    return moved, Transition(drone.position, action, reward, phase)


@lw.filter_jit
def collect(drones: Drone, replay: Replay, steps: int) -> tuple[Drone, Replay]:
    """Step all environments, store their transitions, and restart those that are over."""

    def advance(_: jax.Array, carry: tuple[Drone, Replay]) -> tuple[Drone, Replay]:
        drones, replay = carry
        drones, transitions = lw.filter_vmap(step)(drones)
        fresh = lw.filter_vmap(reset)(drones.key)
        over = drones.phase >= Phase.LANDED
        return tree.where(over, fresh, drones, axis=0), replay.add(transitions)

    return lw.lax.fori_loop(0, steps, advance, (drones, replay))


def main() -> None:
    drones = lw.filter_vmap(reset)(jax.random.split(jax.random.key(0), 16))
    drones, replay = collect(drones, Replay.empty(512), 50)
    for phase in Phase:
        print(f"{phase.name}: {(replay.rows.outcome == phase).sum()} transitions")
    print(replay.sample(jax.random.key(1), 4))


if __name__ == "__main__":
    main()
