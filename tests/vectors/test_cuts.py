import itertools

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from leafwise._vectors._cuts import Cuts


def cuts_of(sizes):
    return Cuts((0, *itertools.accumulate(sizes)))


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 1, 1, 2, 3, 8, 90]), min_size=1, max_size=60))
@example([0] * 30)
@example([1] + [0] * 30)
@example([1] * 64)
@example([500, 1] * 15)
@example([500] + [1] * 30)
def test_the_pieces_are_those_of_numpy(sizes):
    cuts = cuts_of(sizes)
    vectors = np.arange(2 * sum(sizes), dtype="f4").reshape(2, sum(sizes))
    pieces = jax.jit(cuts.apply)(vectors, cuts.arguments())
    expected = np.split(vectors, cuts.offsets[1:-1], axis=-1)
    assert [piece.tolist() for piece in pieces] == [piece.tolist() for piece in expected]


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_derivatives_pass_through_windows(jacobian):
    cuts = cuts_of([1, 2] * 15)
    pieces = jax.jit(jacobian(cuts.apply))(np.ones(45, "f4"), cuts.arguments())
    np.testing.assert_array_equal(np.concatenate(pieces), np.eye(45))


def test_small_pieces_share_their_hidden_numbers():
    assert len(cuts_of([3, 4, 1, 8, 12] * 200)._numbers) < 200
