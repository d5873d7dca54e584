"""A load gives what was saved."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import linen
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import leafwise as lw
from leafwise import checkpoint
from tests.checkpoint.trees import assert_same, everything, traceable, x
from tests.support import A, P, S, counted


def test_everything_comes_back_with_and_without_like(path):
    checkpoint.save(path, everything(1))
    for like in (None, everything(0)):
        loaded = checkpoint.load(path, like)
        assert_same(loaded, everything(1))
        assert list(loaded["unsorted"]) == ["b", "a"]
        assert loaded["enums"][0] is P.B


def test_like_may_be_abstract(path):
    checkpoint.save(path, traceable(1))
    like = jax.eval_shape(lambda tree: tree, traceable(0))
    loaded = checkpoint.load(path, like)
    assert_same(loaded, traceable(1))
    assert list(loaded) == list(traceable(1)) != list(like)


LEAVES = st.one_of(
    arrays.arrays(
        arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
    ),
    arrays.arrays(np.float32, 2).map(jnp.asarray),
    st.sampled_from([None, *P]),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
)
STATICS = st.one_of(st.integers(), st.text(max_size=3), st.tuples(st.floats()))
TREES = st.recursive(
    LEAVES,
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.tuples(parts, parts),
        st.dictionaries(st.text("ab/%é", min_size=1, max_size=2), parts, max_size=3),
        st.builds(S, parts, STATICS),
        st.builds(A, parts, STATICS | st.just([x(1), "relu"])),
    ),
    max_leaves=8,
)


@given(tree=TREES)
def test_any_tree_comes_back(tree, file):
    checkpoint.save(file, tree)
    assert_same(checkpoint.load(file), tree)
    assert_same(checkpoint.load(file, tree), tree)


@pytest.mark.parametrize("tree", [x(1), 2.5, {}, P.C, lw.pack(x(1))], ids=repr)
def test_a_root_that_is_no_container(tree, path):
    checkpoint.save(path, tree)
    assert_same(checkpoint.load(path), tree)


def test_every_kind_of_dict_keeps_its_order(file):
    def dicts(keys):
        items = {key: x(1) if key == "w" else "relu" for key in keys}
        return A(collections.defaultdict(list, dict.fromkeys(keys, x(1))), items)

    checkpoint.save(file, dicts("wa"))
    for like in (None, dicts("wa"), dicts("aw")):
        loaded = checkpoint.load(file, like)
        assert_same(loaded, dicts("wa"))
        assert list(loaded.x) == list(loaded.s) == ["w", "a"]


def test_a_resumed_step_does_not_compile_again(path):
    step, traces = counted(lambda state: jax.tree.map(lambda leaf: leaf * 2, state))
    state = step(step({"t": 0.5, "n": 1, "x": x(1), "grid": jnp.full(3, 1.0)}))
    checkpoint.save(path, state)
    loaded = checkpoint.load(path, {"t": 0.0, "n": 0, "x": x(0), "grid": jnp.zeros(3)})
    assert not any(leaf.committed for leaf in loaded.values())
    assert step(loaded)["t"] == 4
    assert len(traces) == 1


def test_a_batch_of_packed_trees(file):
    def rows(n):
        return jax.vmap(lambda v: lw.pack({"a": v, "b": v[0]}))(jnp.stack([x(n), x(2)]))

    checkpoint.save(file, rows(1))
    assert_same(checkpoint.load(file), rows(1))
    assert_same(checkpoint.load(file, jax.eval_shape(lambda: rows(0))), rows(1))


def test_packed_moments_that_are_more_precise_than_their_parameters(file):
    def moments(value, names="ab"):
        packed = lw.pack(collections.OrderedDict.fromkeys(names, jnp.ones(2, jnp.bfloat16)))
        return jax.tree.map(lambda buffer: jnp.full(buffer.shape, value, "float32"), packed)

    checkpoint.save(file, moments(1.0001))
    assert_same(checkpoint.load(file, moments(0)), moments(1.0001))
    with pytest.raises(ValueError, match="<order>"):
        checkpoint.load(file, moments(0, "ba"), statics="like")


def test_a_flax_train_state_with_its_closures(file):
    def state(seed):
        model = linen.Dense(2)
        params = model.init(jax.random.key(seed), x(1))
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))

    checkpoint.save(file, state(1))
    like = state(0)
    loaded = checkpoint.load(file, like)
    assert_same(loaded.params, state(1).params)
    assert loaded.tx is like.tx


def test_a_proxy_needs_like(file):
    def proxy(n):
        return lw.PyTreeProxy(types.SimpleNamespace(w=x(n), name="a"))

    checkpoint.save(file, proxy(1))
    assert_same(checkpoint.load(file, proxy(0)), proxy(1))
    with pytest.raises(ValueError, match=r"PyTreeProxy.*like="):
        checkpoint.load(file)


def test_64_bit_jax_arrays_are_never_narrowed(path):
    with jax.enable_x64(True):
        state = {"t": jnp.array(1700000000.25), "z": jnp.array([1j], jnp.complex128)}
        checkpoint.save(path, state)
        assert_same(checkpoint.load(path), state)
    with pytest.raises(ValueError, match=r"t is a JAX array of float64.*jax_enable_x64"):
        checkpoint.load(path)


def test_safetensors_itself_opens_the_file(file):
    checkpoint.save(file, everything(1))
    plain = safetensors.numpy.load_file(file)
    assert plain["nested.layers.1.w"].tolist() == [2, 2]
    assert plain["packed.w"].tolist() == [1, 1]
    (file.parent / "usual").touch()
    assert file.stat().st_mode == (file.parent / "usual").stat().st_mode
