"""The bridge decides the role of an auto field as the core does."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

import torch.utils._pytree as pytree  # noqa: E402

from leafwise.torch import registered, to_jax  # noqa: E402
from tests.torch import classes as c  # noqa: E402

# Each array has its own number, so that the leaves tell which were chosen, and in what order.
ARRAYS = st.integers(0, 99).flatmap(
    lambda n: st.sampled_from([torch.tensor(n, dtype=torch.int32), np.array(n, np.int32)])
)
STATICS = st.sampled_from([None, 1, 2.5, True, "relu", len, (), [], {}, b"x"])


def containers(items):
    dicts = st.dictionaries(st.sampled_from("cab"), items)
    return st.one_of(
        st.lists(items, max_size=3),
        st.lists(items, max_size=3).map(tuple),
        st.builds(c.Pair, items, items),
        dicts,
        dicts.map(collections.OrderedDict),
        dicts.map(lambda d: collections.defaultdict(list, d)),
        items.map(lambda item: c.Outer(torch.tensor(100, dtype=torch.int32), (), item)),
    )


@given(st.recursive(ARRAYS | STATICS, containers, max_leaves=8))
def test_both_choose_the_same_leaves(value):
    obj = c.Outer((), (), value)
    with registered(c.Outer):
        keyed, spec = pytree.tree_flatten_with_path(obj)
        zeros = spec.unflatten([0] * len(keyed))
        assert pytree.tree_structure(zeros) == spec
    ours = jax.tree.leaves_with_path(to_jax(obj))
    assert sorted((pytree.keystr(path), int(leaf)) for path, leaf in keyed) == sorted(
        (jax.tree_util.keystr(path), int(leaf)) for path, leaf in ours
    )
