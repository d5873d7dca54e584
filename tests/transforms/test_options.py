import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from tests.support import S


@pytest.fixture
def shardings():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    return jax.NamedSharding(mesh, jax.P("i")), jax.NamedSharding(mesh, jax.P())


def first(x, y, unit):
    return x + 1, unit


@pytest.mark.parametrize("keep", [False, True])
def test_keep_unused(keep):
    lowered = lw.filter_jit(first, keep_unused=keep).lower(jnp.ones(2), jnp.ones(7), "m")
    assert ("tensor<7xf32>" in lowered.as_text()) == keep


@pytest.mark.parametrize("inline", [False, True])
def test_inline(inline):
    function = lw.filter_jit(inline=inline)(first)
    oracle = jax.jit(first, inline=inline, static_argnums=2)
    ours = jax.make_jaxpr(lambda x: function(x, x, None)[0])(1.0)
    assert str(ours) == str(jax.make_jaxpr(lambda x: oracle(x, x, None)[0])(1.0))


def test_out_shardings_pass_over_static_leaves(shardings):
    split, whole = shardings

    def function(x):
        return {"a": S([x, "text"], "m"), "b": x, "c": "text"}

    result = lw.filter_jit(function, out_shardings=split)(jnp.ones(4))
    assert (result["a"].x[0].sharding, result["b"].sharding) == (split, split)
    prefix = {"a": S(whole, "m"), "b": split, "c": None}
    result = lw.filter_jit(function, out_shardings=prefix)(jnp.ones(4))
    assert (result["a"].x[0].sharding, result["b"].sharding) == (whole, split)
    assert result["a"].x[1] == result["c"] == "text"
    with pytest.raises(ValueError, match="out_shardings must be"):
        lw.filter_jit(function, out_shardings=(split, split))(jnp.ones(4))


@pytest.mark.parametrize("donate", [(), 1])
def test_in_shardings(shardings, donate):
    split, whole = shardings
    function = lw.filter_jit(
        lambda a, b, *, c: (a[1] + 1, b + c),
        in_shardings=[whole, split],
        donate_argnums=donate,
    )
    b = jax.device_put(jnp.ones(4), split)
    x, y = function(["text", np.ones(4)], b, c=jnp.ones(()))
    assert (x.sharding, y.sharding, y.tolist()) == (whole, split, [2] * 4)
    assert b.is_deleted() == (donate == 1)
    assert function(["text", np.ones(4)], np.ones(4), c=1)[1].sharding == split


def test_bad_options_are_refused_at_once():
    with pytest.raises(TypeError, match="inlined"):
        lw.filter_jit(first, inlined=True)
    with pytest.raises(TypeError, match="static already"):
        lw.filter_jit(first, static_argnames="unit")


def test_a_lowered_function_describes_its_result():
    lowered = lw.filter_jit(lambda x: S(x, "m")).lower(jnp.ones(2))
    assert (lowered.out_info.x.shape, lowered.out_info.s) == ((2,), "m")
    assert lowered.out_tree == jax.tree.structure(S(0, "m"))
    assert lowered.compile().output_shardings.x == jnp.ones(2).sharding
