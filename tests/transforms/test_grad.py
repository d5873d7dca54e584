import types

import jax
import jax.numpy as jnp
import optax
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal
from tests.foreign import each_library, network
from tests.support import P


@lw.frozen
class Net:
    w: jax.Array = lw.array(default=3.0)
    fixed: jax.Array = lw.array(default=2.0, trainable=False)
    count: jax.Array = lw.array(default=5)
    phase: P = P.C
    key: object = None


def loss(net):
    return net.fixed * net.w**2 * (net.phase == P.C) + net.count


def test_only_free_floats_are_differentiated():
    value, gradient = lw.filter_value_and_grad(loss)(Net())
    assert value == 23
    assert jax.tree.leaves(gradient) == [12, 0, 0, 0]
    assert jax.tree.leaves(lw.filter_grad(loss, free=lambda n: n.fixed)(Net())) == [
        0,
        9,
        0,
        0,
    ]


@each_library
def test_any_library_with_aux_under_jit(cls):
    @lw.filter_jit
    @lw.filter_grad(has_aux=True, free=lambda n: n.layers)
    def gradient(net, scale):
        return scale * net.rate * net.layers[1]["w"].sum(), {
            "name": net.name,
            "rate": net.rate,
        }

    found, aux = gradient(network(cls), scale=4)
    assert (found.layers[1]["w"].tolist(), found.rate, found.layers[0]["activation"]) == (
        [2, 2],
        0,
        None,
    )
    assert aux == {"name": "net", "rate": 0.5}


def train(net, optimizer):
    state = optimizer.init(net)
    for _ in range(3):
        updates, state = optimizer.update(lw.filter_grad(loss)(net), state, net)
        net = optax.apply_updates(net, updates)
    return net


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adam(0.1)])
def test_optax_takes_the_gradient_as_it_is(optimizer):
    trained = train(Net(), optimizer)
    assert trained.w < 2.8
    assert_equal(lw.replace(trained, w=Net().w), Net())


def test_a_mask_spares_large_integers_and_fixed_fields_from_weight_decay():
    net = Net(count=jnp.int32(2**24 + 1))
    trained = train(
        net, optax.masked(optax.adamw(0.1, weight_decay=0.5), tree.mask(net, None))
    )
    assert trained.w < 2.8
    assert_equal(lw.replace(trained, w=net.w), net)


def test_a_key_gets_none():
    net, optimizer = Net(key=jax.random.key(1)), optax.adam(0.1)
    params = lw.replace(net, key=None)  # Optax itself can't hold a typed key.
    updates, _ = optimizer.update(lw.filter_grad(loss)(net), optimizer.init(params))
    assert optax.apply_updates(params, updates).w == pytest.approx(2.9)


def test_complex_leaves_follow_jax():
    def function(z):
        return jnp.abs(z) ** 2

    assert lw.filter_grad(function)(1 + 2j) == jax.grad(function)(1 + 2j)


def test_errors():
    with pytest.raises(ValueError, match="no free float"):
        lw.filter_grad(lambda x: 1.0 * x)(1)
    with pytest.raises(TypeError, match=r"\(value, aux\)"):
        lw.filter_grad(lambda x: x, has_aux=True)(1.0)


def test_a_tracer_inside_a_plain_object_of_aux_is_told():
    def with_metrics(x, scale):
        return x**2, {"metrics": types.SimpleNamespace(twice=scale * x if scale else 0.0)}

    gradient = lw.filter_grad(with_metrics, has_aux=True)
    with pytest.warns(lw.LeafwiseWarning, match=r"aux\['metrics'\]\.twice.*no pytree"):
        gradient(3.0, 2)
    assert gradient(3.0, 0) == (6, {"metrics": types.SimpleNamespace(twice=0.0)})


def test_an_option_in_the_place_of_the_function_is_refused():
    with pytest.raises(TypeError, match="Give options by keyword"):
        lw.filter_grad(True)


def test_a_python_int_that_free_names_is_told():
    gradient = lw.filter_grad(lambda t: t[0] * t[1], free=lambda t: (t[0], t[1]))
    with pytest.warns(lw.LeafwiseWarning, match=r"selects \[1\].*Write 3\.0 for 3"):
        assert gradient([2.0, 3]) == [3, 0]
