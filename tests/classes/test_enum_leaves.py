import concurrent.futures

import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from leafwise import tree
from tests.support import Lazy, P, S


@pytest.fixture(params=[jax.jit, lw.filter_jit])
def advance(request):
    def step(state):
        return jax.tree.map(lambda leaf: (leaf + 1) % 3, state)

    return request.param(step, donate_argnums=0)


def test_an_earlier_partition_survives(advance):
    leaves, aux = tree.partition(S(P.A, "s"))
    for _ in range(3):
        assert advance(S(P.A, "s")).x is P.B
    assert tree.combine(leaves, aux).x is P.A


def test_a_member_survives_the_donation_of_an_alias_of_its_leaf(advance):
    for _ in range(3):
        advance(jax.device_put(tree.partition(P.A)[0], jax.devices()[0]))
        assert advance(P.A) is P.B


@pytest.mark.parametrize("jit", [jax.jit, lw.filter_jit])
def test_an_earlier_trace_survives(advance, jit):
    constant = jit(lambda x: (x, P.A))
    assert constant(jnp.ones(()))[1] is P.A
    for _ in range(3):
        advance(S(P.A, "s"))
    assert jit(lambda x: constant(x))(jnp.ones(()))[1] is P.A
    assert constant(jnp.ones(()))[1] is P.A


def test_a_member_may_come_many_times(advance):
    for _ in range(3):
        assert advance([P.A] * 20) == [P.B] * 20


def test_threads_donate_at_once(advance):
    def work(_):
        return {advance(S(P.A, "s")).x for _ in range(200)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{P.B}] * 4


def test_each_flatten_gives_a_leaf_of_its_own():
    leaves = jax.tree.leaves([P.B] * 50)
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == 50
    for leaf in leaves:
        leaf.delete()
    assert jax.tree.leaves(P.B) == [1]


def test_equinox_donates_a_member_twice():
    eqx = pytest.importorskip("equinox")
    assert eqx.filter_jit(lambda a, b: (b, a), donate="all")(P.A, P.A) == (P.A, P.A)


def test_a_placed_member_is_donated(advance):
    for cls in (P, Lazy):
        placed, kept = jax.device_put(cls.A), jax.device_put(cls.A)
        assert advance(placed) == cls.B
        assert kept == advance(advance(advance(cls.A))) == cls.A


def test_a_member_flattens_while_jit_is_disabled():
    with jax.disable_jit():
        assert jax.tree.leaves([P.C] * 100) == [2] * 100
