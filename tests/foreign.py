"""The same small network in each class library."""

import dataclasses

import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import pytest

import leafwise as lw


@lw.frozen
class Ours:
    layers: list
    rate: jax.Array
    name: str = lw.static()


class Equinox(eqx.Module):
    layers: list
    rate: jax.Array
    name: str = eqx.field(static=True)


@flax.struct.dataclass
class Flax:
    layers: list
    rate: jax.Array
    name: str = flax.struct.field(pytree_node=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dataclass:
    layers: list
    rate: jax.Array
    name: str = dataclasses.field(metadata={"static": True})


each_library = pytest.mark.parametrize("cls", [Ours, Equinox, Flax, Dataclass])


def network(cls, w=1.0, rate=0.5, name="net"):
    layers = [{"w": jnp.full((64, 2), w), "activation": "relu"}, {"w": jnp.ones(2)}]
    return cls(layers, jnp.float32(rate), name)
