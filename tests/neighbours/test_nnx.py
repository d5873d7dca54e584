import jax
import jax.numpy as jnp
import optax
import pytest

import leafwise as lw
from tests.support import A, P, import_nnx

nnx = import_nnx()


@lw.frozen_static
class Options:
    width: int


class Net(nnx.Module):
    def __init__(self):
        self.layer = nnx.Param(A(jnp.float32(1), [jnp.float32(2), "relu"]))
        self.state = nnx.data(A(jnp.float32(0), P.A))
        self.options = Options(2)

    def __call__(self):
        layer = self.layer.get_value()
        return layer.x * layer.s[0]


def test_nnx_splits_and_merges():
    net = nnx.merge(*nnx.split(Net()))
    assert net() == 2
    assert net.state.s is P.A
    assert net.options == Options(2)


def test_nnx_updates_our_state_under_jit():
    @nnx.jit
    def step(net):
        net.state = A(net.state.x + 1, P.where(net.state.x > 0, P.C, P.B))

    net = Net()
    step(net)
    step(net)
    assert net.state == A(jnp.float32(2), P.C)


def test_nnx_trains_our_class_in_a_param():
    net = Net()
    optimizer = nnx.Optimizer(net, optax.sgd(0.25), wrt=nnx.Param)
    optimizer.update(net, nnx.grad(lambda net: net())(net))
    assert net.layer.get_value() == A(jnp.float32(0.5), [jnp.float32(1.75), "relu"])


def test_nnx_wants_data_around_an_attribute_with_arrays():
    with pytest.raises(ValueError, match=r"nnx\.data"):
        Net().other = A(jnp.ones(2), None)


def test_an_nnx_module_inside_our_class():
    a = A(jnp.ones(2), nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    gradient = jax.jit(jax.grad(lambda a: a.s(a.x).sum()))(a)
    assert gradient.s.kernel[...].tolist() == [[1], [1]]
