import types

import jax
import jax.numpy as jnp
import numpy as np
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


def test_a_tracer_inside_a_plain_object_of_aux_is_refused():
    def with_metrics(x, scale):
        return x**2, {"metrics": types.SimpleNamespace(twice=scale * x if scale else 0.0)}

    gradient = lw.filter_grad(with_metrics, has_aux=True)
    with pytest.raises(TypeError, match=r"result\[1\]\['metrics'\]\.twice.*no pytree"):
        gradient(3.0, 2)
    assert gradient(3.0, 0) == (6, {"metrics": types.SimpleNamespace(twice=0.0)})


def test_an_option_in_the_place_of_the_function_is_refused():
    with pytest.raises(TypeError, match="Give options by keyword"):
        lw.filter_grad(True)


def test_a_python_int_that_free_names_is_refused():
    gradient = lw.filter_grad(lambda t: t[0] * t[1], free=lambda t: (t[0], t[1]))
    with pytest.raises(TypeError, match=r"selects .*\[1\].*Write 3\.0 for 3"):
        gradient([2.0, 3])


@pytest.mark.parametrize("outer", [lambda f: f, lw.filter_jit])
def test_a_boolean_array_holds_single_entries(outer):
    free = {"c": np.array([True, False, True]), "d": True}
    gradient = outer(lw.filter_grad(lambda p: p["d"] * jnp.sqrt(p["c"]).sum(), free=free))
    # The held entry's own derivative is infinite.
    found = gradient({"c": jnp.array([1.0, 0.0, 4.0]), "d": jnp.float32(2)})
    assert (found["c"].tolist(), found["d"]) == ([1, 0, 0.5], 3)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("key", [None, jax.random.key(0)])
def test_a_packed_tree_has_the_gradient_of_the_tree(outer, key):
    gradient = outer(lw.filter_grad(lambda held: loss(held[0].unpack())))
    found = gradient([lw.pack(Net(key=key))])[0]
    assert jax.tree.leaves(found)[0].tolist() == [12, 0]


def test_an_argument_that_is_given_twice_is_differentiated_once():
    def product(a, b):
        return a.w * b.w

    net = Net()
    assert lw.filter_grad(product)(net, net).w == 3
