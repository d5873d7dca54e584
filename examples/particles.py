"""Drop particles through air until all have landed, with a Warp kernel in `while_loop`."""

import enum

import jax
import jax.numpy as jnp
import warp as wp

import leafwise as lw
from leafwise.warp import jax_kernel, to_warp

GRAVITY = (0.0, 0.0, -9.81)


class Phase(lw.Enum):
    """Whether any particle is still in the air."""

    FALLING = enum.auto()
    LANDED = enum.auto()


@lw.frozen
class Particles:
    """The state of the simulation. The ground is at z = 0."""

    position: jax.Array
    velocity: jax.Array
    drag: jax.Array
    steps: jax.Array = lw.array(default=0)
    phase: Phase = Phase.FALLING
    # Static, since Warp takes plain numbers by value.
    dt: float = lw.static(default=0.01)


@jax_kernel(num_outputs=2)
@wp.kernel
def advance(
    position: wp.array[wp.vec3],
    velocity: wp.array[wp.vec3],
    drag: wp.array[float],
    gravity: wp.vec3,
    dt: float,
    new_position: wp.array[wp.vec3],
    new_velocity: wp.array[wp.vec3],
) -> None:
    """Take a semi-implicit Euler step. A particle sticks where it meets the ground."""
    i = wp.tid()
    v = velocity[i] + dt * (gravity - drag[i] * wp.length(velocity[i]) * velocity[i])
    x = position[i] + dt * v
    if x[2] > 0.0:
        new_position[i] = x
        new_velocity[i] = v
    else:
        new_position[i] = wp.vec3(position[i][0], position[i][1], 0.0)
        new_velocity[i] = wp.vec3()


def step(state: Particles) -> Particles:
    position, velocity = advance(
        state.position, state.velocity, state.drag, GRAVITY, state.dt
    )
    phase = Phase.where(jnp.any(position[:, 2] > 0), Phase.FALLING, Phase.LANDED)
    return lw.replace(
        state, position=position, velocity=velocity, steps=state.steps + 1, phase=phase
    )


@jax.jit
def settle(state: Particles) -> Particles:
    return jax.lax.while_loop(lambda s: s.phase == Phase.FALLING, step, state)


def fountain(count: int = 256, seed: int = 0) -> Particles:
    spray, size = jax.random.split(jax.random.key(seed))
    upward = jnp.array([0.0, 0.0, 6.0], jnp.float32)
    return Particles(
        position=jnp.zeros((count, 3), jnp.float32).at[:, 2].set(1.0),
        velocity=upward + jax.random.normal(spray, (count, 3), jnp.float32),
        drag=jax.random.uniform(size, (count,), jnp.float32, 0.01, 0.2),
    )


def main() -> None:
    final = settle(fountain())
    reach = jnp.linalg.norm(final.position, axis=1).max()
    print(f"{final.phase} after {final.steps} steps, up to {reach:.2f} m from the source")

    # The same class, holding Warp arrays, for Warp code outside of jit.
    points = to_warp(final, {"position": wp.vec3, "velocity": wp.vec3}).position
    print(f"Warp sees {len(points)} points of type {points.dtype.__name__}")


if __name__ == "__main__":
    main()
