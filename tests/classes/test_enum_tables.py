import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal
from tests.support import A, Lazy, P, S

E = lw.Enum("E", {"UP": 7, "DOWN": -3, "STOP": 2**31 - 1})


def entry(number):
    return {
        "a": A(jnp.arange(2.0) + number, "s"),
        "p": P(number),
        "k": jax.random.key(number),
    }


@pytest.mark.parametrize("transform", [lambda f: f, lw.filter_jit])
@pytest.mark.parametrize(
    "keys",
    [
        [E.STOP, E.DOWN],
        pytest.param([E.STOP, E.DOWN, E.UP], marks=pytest.mark.exhaustive),
        [],
    ],
)
def test_lookup_gives_what_the_dict_gives(transform, keys):
    table, default = dict(zip(keys, map(entry, range(3)), strict=False)), entry(2)
    lookup = transform(lambda e, table: e.lookup(table, default=default))
    for member in E:
        assert_equal(lookup(member, table), table.get(member, default))
    lanes = [[E.STOP, E.UP], [E.DOWN, E.UP]]
    expected = tree.stack(tree.stack(table.get(e, default) for e in row) for row in lanes)
    batch = tree.stack(map(tree.stack, lanes))
    assert_equal(lookup(batch, table), expected)
    assert_equal(lw.filter_vmap(lookup, (0, None))(batch, table), expected)


def test_lookup_has_one_shape_and_dtype_for_all_members():
    table = {P.A: 0, P.B: jnp.array([0.5, 1.5]), P.C: True}
    assert_equal(P.A.lookup(table), jnp.zeros(2))
    assert_equal(jax.jit(P.lookup)(P.A, table), jnp.zeros(2))
    dx, dy = P(np.arange(3)).lookup({P.A: (0, 1)}, default=(0, -1))
    assert (dx.tolist(), dy.tolist()) == ([0, 0, 0], [1, -1, -1])
    assert (P.A.lookup({P.A: 1.0}, 2.0) * jnp.ones((), "f2")).dtype == "f2"


def test_lookup_is_differentiable_by_its_table():
    table = {P.A: 1.0, P.B: np.inf, P.C: 3.0}
    gradient = jax.grad(lambda t: (P(np.array([0, 2, 2])).lookup(t) ** 2).sum())(table)
    assert gradient == {P.A: 2, P.B: 0, P.C: 12}


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        ({P.A: 1}, ValueError, r"no entry for P\.B, P\.C.*default="),
        ({P.A: 1, P.B: 1, Lazy.A: 1}, TypeError, "Expected a P"),
        ([1, 2, 3], TypeError, "dict keyed by members of P"),
        ({P.A: S(1, 1), P.B: S(1, 1), P.C: S(1, 2)}, ValueError, r"(?s)P\.A and P\.C.*\.s"),
        ({P.A: ["a"], P.B: ["b"], P.C: ["a"]}, ValueError, r"At \[0\], P\.A and P\.B"),
        ({p: [np.ones(p.value + 1)] for p in P}, ValueError, r"At \[0\]"),
    ],
)
def test_lookup_errors(table, error, message):
    for lookup in (lambda p: p.lookup(table), jax.jit(lambda p: p.lookup(table))):
        with pytest.raises(error, match=message):
            lookup(P.A)


def test_switch_with_a_default_and_statics():
    def advance(e, state):
        return e.switch(
            {E.DOWN: lambda s: s | {"x": s["x"] ** 2}}, state, default=lambda s: s
        )

    state = {"x": jnp.float32(3), "unit": "m"}
    expected = [state, {"x": 9.0, "unit": "m"}, state]
    for each in (advance, lw.filter_jit(advance)):
        assert [each(member, state) for member in E] == expected
    mapped = lw.filter_vmap(advance, (0, None))(tree.stack(E), state)
    assert tree.unstack(mapped) == expected
    slope = lw.filter_grad(lambda s, e: advance(e, s)["x"])
    assert lw.filter_jit(slope)(state, E.DOWN)["x"] == 6


def test_a_traced_value_that_is_no_member_gets_the_default():
    table = dict.fromkeys(P, 1)
    assert jax.jit(lambda n: P(n).lookup(table, default=-1))(9) == -1
    branches = dict.fromkeys(P, lambda: 1)
    assert jax.jit(lambda n: P(n).switch(branches, default=lambda: -1))(9) == -1


def test_branches_that_disagree_are_named():
    with pytest.raises(TypeError, match=r"(?s)\.s.*the branch for P\.B"):
        jax.jit(lambda p: p.switch({P.B: lambda: S(1, "a")}, default=lambda: S(1, "b")))(
            P.A
        )


@pytest.mark.parametrize("index", [np.int64(3), jnp.array(3), np.array([0, -4])])
def test_no_concrete_index_of_a_batch_is_clamped(index):
    with pytest.raises(IndexError, match="out of bounds"):
        P(jnp.arange(3))[index]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_batch_as_its_own_entry_stands_for_each_row(transform):
    def advance(e):
        return e.lookup({E.UP: [E.DOWN, 1.0]}, default=[e, 0.0])

    rows = [[E.UP, E.STOP], [E.DOWN, E.UP]]
    expected = tree.stack(tree.stack(map(advance, row)) for row in rows)
    assert_equal(transform(advance)(E(rows)), expected)
    assert expected[0].tolist() == [[E.DOWN, E.STOP], [E.DOWN, E.DOWN]]


def test_an_entry_is_rounded_only_to_the_common_dtype():
    table = {E.UP: 0.1, E.DOWN: jnp.float16(1), E.STOP: jnp.float32(2)}
    with jax.numpy_rank_promotion("raise"):
        found = tree.stack(list(E)).lookup(table)
    assert_equal(found, jnp.array([0.1, 1, 2], jnp.float32))
