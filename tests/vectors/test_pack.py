import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.testing import assert_equal, check_pytree
from tests.support import COPIERS, Lazy, P, counted, model, paths


def state():
    return {
        "model": model(),
        "big": jnp.array([2**31 - 1, -(2**31)]),
        "odd": jnp.array([np.nan, -0.0, np.inf], jnp.bfloat16),
        "flags": np.array([True, False]),
        "keys": [jax.random.split(jax.random.key(0)), jax.random.key(1, impl="rbg")],
        "enums": [P.C, Lazy.B, P(jnp.array([0, 1]))],
        "other": ["text", 3, 0.5, 1j, None],
    }


@pytest.mark.parametrize("pack", [lw.pack, lw.filter_jit(lw.pack)], ids=["eager", "jit"])
def test_the_tree_comes_back_exactly(pack):
    packed = pack(state())
    assert sorted(paths(packed)) == [
        "['bf16']",
        "['bool']",
        "['c64']",
        "['f32']",
        "['i32']",
        "['u32']",
    ]
    assert_equal(packed.unpack(), state())
    assert_equal(lw.filter_jit(lw.Packed.unpack)(packed), state())
    assert packed.unpack()["enums"][0] is P.C


def test_a_donating_step_traces_once():
    def advance(packed):
        return lw.pack(
            lw.tree.apply(packed.unpack(), lambda s: s["model"].rate, lambda x: x + 1)
        )

    step, traces = counted(advance, lambda f: jax.jit(f, donate_argnums=0))
    original = state()
    first = lw.pack(original)
    assert step(step(step(first))).unpack()["model"].rate == 4
    assert len(traces) == 1
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first))
    assert_equal(original, state())


def test_scan_stacks_packed_results():
    _, history = jax.lax.scan(
        lambda x, _: (x + 1, lw.pack([x, jnp.full(2, x)])), 0.0, length=3
    )
    assert history.unpack()[1].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_gradients_pass_through():
    gradient = jax.grad(lambda p: p.unpack()[1].sum())(lw.pack([1.0, jnp.ones(2)]))
    assert_equal(gradient.unpack(), [0.0, jnp.ones(2)])


@pytest.mark.parametrize("copier", COPIERS)
def test_copies(copier):
    assert_equal(copier(lw.pack(state())).unpack(), state())


def test_it_keeps_the_laws():
    check_pytree(lw.pack(state()))
    assert lw.pack({"a": "text"}).unpack() == {"a": "text"}


def test_refusals():
    with pytest.raises(ValueError, match=r"\['n'\] holds an integer"):
        lw.pack({"n": np.array([2**40])})
    with pytest.raises(ValueError, match="axis of 2"):
        jax.tree.map(jnp.sum, lw.pack([1.0, 2.0])).unpack()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_gradient_of_integer_buffers_unpacks_to_zeros(transform):
    state = {"w": jnp.arange(2.0), "count": jnp.arange(3), "done": jnp.array(True)}
    gradient = jax.grad(lambda packed: jnp.sum(packed.unpack()["w"] ** 2), allow_int=True)
    found = transform(lambda packed: gradient(packed).unpack())(lw.pack(state))
    assert jax.tree.map(lambda leaf: leaf.tolist(), found) == {
        "w": [0, 2],
        "count": [0, 0, 0],
        "done": False,
    }


def test_filter_grad_spares_the_fields_that_are_not_trainable():
    def loss(model):
        return model.rate * model.scale

    gradient = lw.filter_grad(lambda p: loss(p["packed"].unpack()))(
        {"packed": lw.pack(model())}
    )
    assert_equal(gradient["packed"].unpack(), lw.filter_grad(loss)(model()))
    assert gradient["packed"].unpack().scale == 0
