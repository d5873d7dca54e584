"""Single entries that `free=` holds. The oracle is NumPy's boolean indexing."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import leafwise as lw
from tests.support import Model, counted

MASK = np.array([True, False, True])


@given(hnp.arrays(bool, hnp.array_shapes(min_dims=0, max_side=3)), st.booleans())
def test_the_vector_has_the_marked_entries(mask, unconstrained):
    leaf = np.arange(1.0, mask.size + 1).reshape(mask.shape) / 3
    vector, structure = lw.ravel(
        Model([np.array([-1.0])], leaf),
        free={"layers": True, "rate": mask, "scale": False},
        unconstrained=unconstrained,
    )
    names = [f".rate[{','.join(map(str, at))}]" for at in np.argwhere(mask)]
    assert structure.names[1:] == (names if mask.ndim else [".rate"] * int(mask))
    high = np.inf if unconstrained else 10
    assert structure.bounds().ub.tolist() == [np.inf] + [high] * mask.sum()
    free = np.log(leaf / (10 - leaf)) if unconstrained else leaf
    np.testing.assert_allclose(vector, [-1, *free[mask]])
    restored = pickle.loads(pickle.dumps(structure))
    assert restored == structure
    batch = restored.unravel(np.stack([vector, 0 * vector])).rate
    np.testing.assert_allclose(batch, [leaf, np.where(mask, 5 * unconstrained, leaf)])


def test_held_entries_are_data_of_the_structure():
    def loss(vector, structure):
        return jnp.prod(structure.unravel(vector)["c"])

    gradient, traces = counted(jax.grad(loss))
    for held in (2.0, 5.0):
        start = {"c": jnp.array([1, held, 3])}
        vector, structure = lw.ravel(start, free={"c": MASK})
        assert gradient(vector, structure).tolist() == [3 * held, held]
    assert len(traces) == 1
    assert structure.unravel(vector, like={"c": jnp.zeros(3)})["c"].tolist() == [1, 0, 3]
    assert jax.jit(structure.ravel)({"c": jnp.arange(3.0)}).tolist() == [0, 2]
    assert jax.jit(lambda t: lw.ravel(t, free={"c": MASK})[0])(start).tolist() == [1, 3]


def test_it_agrees_with_filter_grad():
    start, free = {"c": jnp.array([1.0, 2, 3])}, {"c": MASK}
    gradient = lw.filter_grad(lambda t: jnp.prod(t["c"]), free=free)(start)
    assert gradient["c"].tolist() == [6, 0, 2]
    assert lw.ravel(start, free=free)[1].ravel(gradient).tolist() == [6, 2]


@pytest.mark.parametrize("dtype", ["i4", "c8", jnp.bfloat16])
def test_each_dtype_comes_back(dtype):
    vector, structure = lw.ravel([jnp.array([1, 2, 3], dtype), 0.5], free=[MASK, True])
    found = structure.unravel(2 * vector)[0]
    assert (found.dtype, found.tolist()) == (dtype, [2, 2, 6])


def test_a_batch_with_the_shape_of_a_bare_leaf():
    structure = lw.ravel(np.ones((2, 2)), free=np.eye(2, dtype=bool))[1]
    assert structure.unravel(np.zeros((2, 2))).tolist() == [[[0, 1], [1, 0]]] * 2


@pytest.mark.parametrize(
    "axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit]
)
def test_a_sharded_leaf(axis_type):
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",), (axis_type,)), jax.P("x"))
    start = Model([], jax.device_put(np.arange(1, 5, dtype="f4"), sharding))
    free = {"layers": False, "rate": np.arange(4) > 1, "scale": False}
    for unconstrained in (False, True):
        vector, structure = lw.ravel(start, free=free, unconstrained=unconstrained)
        found = structure.unravel(vector).rate
        assert found.sharding == sharding
        np.testing.assert_allclose(found, [1, 2, 3, 4], 1e-6)
