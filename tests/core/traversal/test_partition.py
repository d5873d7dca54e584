import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from tests.support import COPIERS, P, S, counted


class Plain:
    def method(self):
        pass


@pytest.mark.parametrize(
    ("value", "data", "leaf"),
    [
        (np.ones(1), True, True),
        (np.bool_(True), True, True),
        (np.ones(1, jnp.bfloat16), True, True),
        (None, True, True),
        (S(1, 2), True, False),
        (P.A, True, False),
        ({"a": [S(1, 2)]}, True, False),
        *[
            (v, False, False)
            for v in (1, 1.0, "a", len, (), [None], np.str_("a"), Plain(), Plain().method)
        ],
    ],
)
def test_is_data_and_is_leaf(value, data, leaf):
    assert (lw.is_data(value), tree.is_leaf(value)) == (data, leaf)


def test_partition_and_combine():
    original = {"a": jnp.ones(2), "b": "text", "c": 3, "d": None}
    leaves, aux = tree.partition(original)
    assert leaves[1:] == [None, None]
    assert aux.meta_leaves == (None, "text", 3)
    assert tree.equal(tree.combine(leaves, aux), original)
    for copier in COPIERS:
        assert copier(aux) == aux
        assert hash(copier(aux)) == hash(aux)


def test_aux_data_crosses_jit_by_the_rules_for_statics():
    function, traces = counted(
        lambda leaves, aux: tree.combine(leaves, aux)[1] * jnp.int8(100)
    )
    assert [function(*tree.partition([jnp.ones(1), s])) for s in (2, 2.0, 2)] == [
        -56,
        200,
        -56,
    ]
    assert len(traces) == 2


def test_leaves_that_do_not_fit_are_refused():
    data, meta = tree.partition_leaves([jax.random.key(0), "a"])
    assert tree.combine_leaves(data, meta)[1] == "a"
    with pytest.raises(ValueError, match="Expected 2 leaves, got 1"):
        tree.combine_leaves(data[:1], meta)
    with pytest.raises(ValueError, match="Leaf 1"):
        tree.combine_leaves([1.0, 2.0], meta)
