"""Train a small network with Optax. The whole state is one class, and `step` traces once."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import leafwise as lw


@lw.frozen
class Dense:
    """One layer."""

    weight: jax.Array
    bias: jax.Array
    activation: Callable[[jax.Array], jax.Array] | None = lw.static(default=None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ self.weight + self.bias
        return self.activation(y) if self.activation else y


@lw.frozen
class TrainState:
    """Everything that a step reads or changes."""

    layers: list[Dense]
    optimizer_state: optax.OptState
    optimizer: optax.GradientTransformation = lw.static()
    steps: jax.Array = lw.array(default=0)


def initial_state(key: jax.Array, sizes: tuple[int, ...] = (1, 32, 1)) -> TrainState:
    keys = jax.random.split(key, len(sizes) - 1)
    layers = [
        Dense(jax.random.normal(key, (m, n)) / m**0.5, jnp.zeros(n), jnp.tanh)
        for key, (m, n) in zip(keys, itertools.pairwise(sizes), strict=True)
    ]
    layers = lw.tree.update(layers, lambda layers: layers[-1].activation, None)
    optimizer = optax.adam(2e-2)
    return TrainState(layers, optimizer.init(layers), optimizer)


def loss(layers: list[Dense], x: jax.Array, y: jax.Array) -> jax.Array:
    for layer in layers:
        x = layer(x)
    return jnp.mean((x - y) ** 2)


@lw.filter_jit(donate_argnames="state", explain=True)
def step(state: TrainState, x: jax.Array, y: jax.Array) -> TrainState:
    gradient = lw.filter_grad(loss)(state.layers, x, y)
    updates, optimizer_state = state.optimizer.update(gradient, state.optimizer_state)
    layers = optax.apply_updates(state.layers, updates)
    return lw.replace(
        state, layers=layers, optimizer_state=optimizer_state, steps=state.steps + 1
    )


def main() -> TrainState:
    x = jnp.linspace(-3, 3, 128)[:, None]
    y = jnp.sin(x)
    state = initial_state(jax.random.key(0))
    for _ in range(500):
        state = step(state, x, y)
    print(lw.tree.summary(state.layers))
    print(f"loss after {state.steps} steps: {loss(state.layers, x, y):.2g}")
    return state


if __name__ == "__main__":
    main()
