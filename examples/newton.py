"""A Newton solver whose phase is an enum, carried through `while_loop` and `vmap`."""

import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp

import leafwise as lw


class Phase(lw.Enum):
    """Where the solver stands."""

    RUNNING = enum.auto()
    CONVERGED = enum.auto()
    DIVERGED = enum.auto()
    OUT_OF_STEPS = enum.auto()


@lw.frozen
class Newton:
    """The state of one solve."""

    x: jax.Array
    steps: jax.Array = lw.array(default=0)
    phase: Phase = Phase.RUNNING
    tolerance: float = lw.static(default=1e-6)
    max_steps: int = lw.static(default=40)


def solve(function: Callable[[jax.Array], jax.Array], start: Newton) -> Newton:
    def advance(state: Newton) -> Newton:
        value, slope = jax.value_and_grad(function)(state.x)
        x, steps = state.x - value / slope, state.steps + 1
        settled = jnp.abs(x - state.x) <= state.tolerance * jnp.abs(x)
        phase = Phase.select(
            [~jnp.isfinite(x), settled, steps >= state.max_steps],
            [Phase.DIVERGED, Phase.CONVERGED, Phase.OUT_OF_STEPS],
            default=Phase.RUNNING,
        )
        return lw.replace(state, x=x, steps=steps, phase=phase)

    return jax.lax.while_loop(lambda state: state.phase == Phase.RUNNING, advance, start)


@jax.jit
def square_root(number: jax.Array) -> Newton:
    return solve(lambda x: x**2 - number, Newton(jnp.ones(())))


def main() -> None:
    one = square_root(2.0)
    if one.phase is Phase.CONVERGED:
        print(f"sqrt(2) = {one.x:.6f} after {one.steps} steps")
    print(jax.vmap(square_root)(jnp.array([1.0, 2.0, 1e6, -1.0, -2.0])))


if __name__ == "__main__":
    main()
