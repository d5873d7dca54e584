import flax.linen as nn
import flax.serialization
import flax.struct
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

import leafwise as lw
from tests.support import A, Layer, P, paths


@lw.frozen_static
class Options:
    width: int


@flax.struct.dataclass
class Holder:
    content: object
    options: Options = flax.struct.field(pytree_node=False, default=Options(2))


class Cell(nn.Module):
    options: Options

    @nn.compact
    def __call__(self, carry, x):
        gain = self.param("gain", lambda _: Layer(jnp.ones(self.options.width)))
        return A(carry.x + gain.w * x, carry.s), nn.Dense(1)(carry.x)


def test_structs_and_our_classes_nest_both_ways():
    nested = A(P.B, Holder(A(jnp.ones(2), [jnp.ones(2), "relu"])))
    assert paths(nested) == [".x.value", ".s.content.x", ".s.content.s[0]"]
    assert jax.jit(lambda tree: tree)(nested) == nested
    vector, structure = lw.ravel(nested)
    assert structure.unravel(2 * vector).s.content.x.tolist() == [2, 2]


def test_train_state_with_our_parameters():
    parameters = A(jnp.ones(2), [jnp.ones(2), "relu"])
    state = TrainState.create(
        apply_fn=None, params={"model": parameters}, tx=optax.sgd(0.5)
    )
    state = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)
    assert state.params["model"] == A(jnp.full(2, 0.5), [jnp.full(2, 0.5), "relu"])


def test_train_state_needs_a_dict_around_our_parameters():
    with pytest.raises(TypeError, match=r"'A' is not (a container or )?iterable"):
        TrainState.create(apply_fn=None, params=A(1.0, None), tx=optax.sgd(0.5))


def test_linen_with_our_options_parameters_and_carry():
    scanned = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False})
    cell, carry, xs = scanned(Options(2)), A(jnp.zeros(2), [P.B, "tag"]), jnp.ones(3)
    variables = cell.init(jax.random.key(0), carry, xs)
    assert jax.jit(cell.apply)(variables, carry, xs)[0] == A(jnp.full(2, 3.0), [P.B, "tag"])
    gradient = jax.grad(lambda v: cell.apply(v, carry, xs)[0].x.sum())(variables)
    assert gradient["params"]["gain"] == Layer(jnp.full(2, 3.0))


def test_flax_serialization_takes_the_class_or_its_leaves():
    layer = Layer(jnp.ones(2))
    stored = flax.serialization.to_bytes(layer)
    assert (
        jax.device_put(flax.serialization.from_bytes(Layer(jnp.zeros(2)), stored)) == layer
    )
    leaves, treedef = jax.tree.flatten(layer)
    loaded = flax.serialization.from_bytes(leaves, flax.serialization.to_bytes(leaves))
    assert jax.device_put(treedef.unflatten(loaded)) == layer
