import jax
import jax.numpy as jnp
import numpy as np
import pytest

from leafwise import tree
from leafwise.testing import assert_equal
from tests.support import A, P, S


def member(number):
    return {
        "a": A(jnp.full(2, number), "s"),
        "p": P(number),
        "k": jax.random.key(number),
        "f": len,
        "n": 0.5,
    }


def test_round_trip():
    members = list(map(member, range(3)))
    batch = tree.stack(members)
    assert batch["p"].tolist() == list(P)
    assert batch["n"].shape == (3,)
    assert_equal(tree.unstack(batch), members)
    assert tree.unstack(batch)[1]["p"] is P.B


def test_equal_ints_and_bools_stay_unless_they_are_data_fields():
    batch = tree.stack([{"flag": True, "n": 3, "i": i, "s": S(0, "s")} for i in range(2)])
    assert (batch["flag"], batch["n"], batch["i"].shape, batch["s"].x.shape) == (
        True,
        3,
        (2,),
        (2,),
    )


def test_arrays_of_other_kinds_are_refused():
    with pytest.raises(TypeError, match=r"\.x is a ShapeDtypeStruct"):
        tree.stack([S(jax.ShapeDtypeStruct((), "f4"), 1)] * 2)


def test_axis_under_jit():
    members = [S(jnp.full(2, float(number)), "s") for number in range(3)]
    batch = jax.jit(lambda members: tree.stack(members, axis=-1))(members)
    assert batch.x.shape == (2, 3)
    assert jax.jit(lambda batch: tree.unstack(batch, axis=1))(batch) == members


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([], "nothing to stack"),
        ([S(np.int64(2**40), 1)] * 2, r"\.x holds an integer"),
        ([S(1, "a"), S(1, "a"), S(1, "b")], r"(?s)trees\[2\].*\.s"),
        ([S(jnp.ones(1), 1), S(jnp.ones(2), 1)], r"At \.x: .*f32\[1\].*f32\[2\]"),
    ],
)
def test_stack_errors(members, message):
    with pytest.raises(ValueError, match=message):
        tree.stack(members)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (["a"], "no array"),
        ([jnp.ones(2), jnp.ones(())], r"\[1\].*no axis"),
        ([jnp.ones(2), jnp.ones(3)], r"\[1\] is f32\[3\]"),
    ],
)
def test_unstack_errors(batch, message):
    with pytest.raises(ValueError, match=message):
        tree.unstack(batch)
