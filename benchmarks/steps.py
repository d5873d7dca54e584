"""Gradients and steps. Each function prepares one contender's job at a size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from benchmarks.harness import Job
from benchmarks.libraries import OURS, leafwise, nnx
from benchmarks.models import NETWORKS

TREE = "the plain tree"
SCAN = "scan"


def _layers(stacked: Any) -> list[Any]:
    """Unstack with NumPy, so that an answer does not rest on the code that it checks."""
    arrays = jax.device_get(stacked)
    rows = zip(*arrays.values(), strict=True)
    return [dict(zip(arrays, row, strict=True)) for row in rows]


def gradient(contender: str, leaves: int, *, network: str) -> Job:
    model = NETWORKS[network]
    start = model.parameters(leaves)
    if contender == SCAN:
        function = jax.jit(jax.value_and_grad(model.stacked_loss))
        stacked = leafwise.tree.stack(start)
        return Job(lambda: function(stacked), lambda out: [out[0], _layers(out[1])])
    if contender == OURS:
        vector, structure = leafwise.ravel(start)
        unravel = structure.unravel
    else:
        vector, unravel = ravel_pytree(start)
    function = jax.jit(jax.value_and_grad(lambda vector: model.loss(unravel(vector))))
    return Job(lambda: jax.block_until_ready(function(vector)), list)


def adam(contender: str, leaves: int, *, network: str, recipe: str) -> Job:
    """Step with the `whole` state packed, the `parameters` packed, or layers under `scan`."""
    model, optimizer = NETWORKS[network], optax.adam(1e-3, eps=1e-5)
    start = model.parameters(leaves)
    before = jax.tree.map(np.array, start)
    recipe = recipe if contender == OURS else contender

    def step(loss: Callable[[Any], jax.Array], state: Any) -> Any:
        parameters, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(parameters), moments)
        return optax.apply_updates(parameters, updates), moments

    loss, as_layers = model.loss, lambda parameters: parameters
    if recipe == "parameters":
        start, as_layers = leafwise.pack(start), leafwise.Packed.unpack
        loss = lambda packed: model.loss(packed.unpack())  # noqa: E731
    elif recipe == SCAN:
        start, as_layers, loss = leafwise.tree.stack(start), _layers, model.stacked_loss
    state, advance = (start, optimizer.init(start)), functools.partial(step, loss)
    if recipe == "whole":
        state = leafwise.pack(state)
        advance = lambda packed: leafwise.pack(step(loss, packed.unpack()))  # noqa: E731
    jitted = jax.jit(advance, donate_argnums=0)

    def run() -> Any:
        nonlocal state
        state = jitted(state)
        # One array is enough. To wait for each would slow the tree down unfairly.
        jax.block_until_ready(state if recipe == "whole" else state[1][0].count)
        return state

    def answer(state: Any) -> list[Any]:
        parameters, (moments, _) = state.unpack() if recipe == "whole" else state
        after = jax.device_get(as_layers(parameters))
        return [jax.tree.map(np.subtract, after, before), as_layers(moments.mu)]

    return Job(run, answer)


def unstack(contender: str, rows: int) -> Job:
    x = jnp.arange(3.0 * rows).reshape(rows, 3)
    batch = jax.block_until_ready({"id": jnp.arange(rows), "v": -x, "x": x})

    def by_lists(batch: dict[str, jax.Array]) -> list[Any]:
        columns = map(list, batch.values())
        return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]

    function = leafwise.tree.unstack if contender == OURS else by_lists

    def run() -> Any:
        result = function(batch)
        jax.block_until_ready(result[-1])
        return result

    return Job(run)


def step_in_place(contender: str, count: int) -> Job:
    @leafwise.define
    class Body:
        x: jax.Array
        v: jax.Array

    class FlaxBody(nnx.Module):
        def __init__(self, x: jax.Array, v: jax.Array) -> None:
            self.x, self.v = nnx.Variable(x), nnx.Variable(v)

    @leafwise.filter_jit(mutate=True)
    def step(bodies: list[Body]) -> None:
        for body in bodies:
            body.v = body.v - 0.01 * body.x
            body.x = body.x + 0.01 * body.v

    @nnx.jit
    def flax_step(bodies: list[FlaxBody]) -> None:
        for body in bodies:
            body.v[...] = body.v[...] - 0.01 * body.x[...]
            body.x[...] = body.x[...] + 0.01 * body.v[...]

    cls, function = (Body, step) if contender == OURS else (FlaxBody, flax_step)
    read = (lambda array: array) if contender == OURS else nnx.Variable.get_value
    bodies = [cls(jnp.full(3, n + 1.0, "f4"), jnp.zeros(3)) for n in range(count)]

    def run() -> None:
        function(bodies)
        read(bodies[-1].x).block_until_ready()

    return Job(run, lambda _: [[read(b.x) for b in bodies], [read(b.v) for b in bodies]])
