import jax
import jax.numpy as jnp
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


def test_axis_under_jit():
    members = [S(jnp.full(2, float(number)), "s") for number in range(3)]
    batch = jax.jit(lambda members: tree.stack(members, axis=-1))(members)
    assert batch.x.shape == (2, 3)
    assert jax.jit(lambda batch: tree.unstack(batch, axis=1))(batch) == members


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([], "nothing to stack"),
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
