import jax
import pytest

import leafwise as lw
from leafwise import tree
from tests.foreign import Dataclass, Flax, network


def identity(value):
    return value


def ravel_and_back(value):
    vector, structure = lw.ravel(value)
    return structure.unravel(vector)


@pytest.mark.parametrize("padding", [0, 300], ids=["few nodes", "many nodes"])
@pytest.mark.parametrize(
    "cached",
    [
        lw.filter_jit(identity),
        ravel_and_back,
        lambda value: lw.pack(value).unpack(),
        lambda value: lw.lax.cond(True, identity, identity, value),
        lambda value: tree.combine(*jax.jit(identity)(tree.partition(value))),
    ],
)
def test_classes_whose_treedefs_compare_equal_share_no_cache_entry(cached, padding):
    for cls in (Flax, Dataclass, Flax):
        assert type(cached([[()] * padding, network(cls)])[1]) is cls


def test_such_classes_do_not_match_each_other():
    with pytest.raises(ValueError, match="Flax != Dataclass"):
        tree.stack([network(Flax), network(Dataclass)])
    with pytest.raises(ValueError, match="Flax != Dataclass"):
        lw.ravel(network(Flax))[1].ravel(network(Dataclass))
