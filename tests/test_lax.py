import inspect

import jax
import jax.numpy as jnp
import pytest

from leafwise import lax, tree
from leafwise.testing import assert_equal
from tests.foreign import each_library, network
from tests.support import P, S


def faster(net):
    return tree.apply(net, lambda n: n.rate, lambda rate: 2 * rate)


@each_library
def test_static_leaves_are_carried(cls):
    net, expected = network(cls), network(cls, rate=2.0)
    assert_equal(lax.while_loop(lambda n: n.rate < 2, faster, net), expected)
    assert_equal(lax.fori_loop(0, 2, lambda _, n: faster(n), net), expected)
    assert_equal(lax.cond(False, lambda n: n, faster, faster(net)), expected)
    assert_equal(lax.switch(1, [lambda n: n, faster], operand=faster(net)), expected)
    carry, ys = lax.scan(
        lambda n, x: (faster(n), (x[0] * n.rate, x[1])), net, (jnp.ones(2), "unit")
    )
    assert_equal((carry, ys), (expected, (jnp.array([0.5, 1.0]), "unit")))


@pytest.mark.parametrize("name", ["cond", "switch", "while_loop", "fori_loop", "scan"])
def test_the_signatures_are_those_of_jax(name):
    ours, theirs = (
        list(inspect.signature(getattr(m, name)).parameters) for m in (lax, jax.lax)
    )
    assert ours == [parameter for parameter in theirs if not parameter.startswith("_")]


def test_numbers_are_traced_and_promoted():
    assert lax.fori_loop(0, 3, lambda i, c: (c[0] + 0.5, ~c[1], "s"), (0, True, "s")) == (
        1.5,
        False,
        "s",
    )


def test_vmap_and_grad():
    def count(n):
        return lax.while_loop(
            lambda c: c[0] < n, lambda c: (c[0] + 1, P.B, len), (0, P.A, len)
        )[1]

    assert jax.vmap(count)(jnp.arange(2)).tolist() == [P.A, P.B]
    assert (
        jax.grad(lambda x: lax.scan(lambda c, _: (c * x, None), 1.0, length=3)[0])(2.0)
        == 12
    )


def test_a_second_call_does_not_trace_again():
    traces = []

    def body(i, carry):
        traces.append(None)
        return carry

    for _ in range(3):
        lax.fori_loop(0, 2, body, [jnp.ones(1), "s"])
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: S(jnp.ones(2), "b"), r"\.s: static value differs: 'a' != 'b'"),
        (lambda: S(jnp.ones(3), "a"), r"\.x: shape differs: f32\[2\] != f32\[3\]"),
        (lambda: S(jnp.ones(2, int), "a"), r"\.x: dtype differs"),
        (lambda: S("text", "a"), r"\.x: type differs"),
        (lambda: None, "the root: type differs: S != None"),
    ],
)
@pytest.mark.parametrize(
    "run",
    [
        lambda f, s: lax.while_loop(lambda _: False, lambda _: f(), s),
        lambda f, s: lax.fori_loop(0, 1, lambda *_: f(), s),
        lambda f, s: lax.scan(lambda *_: (f(), None), s, length=1),
        lambda f, s: lax.cond(True, lambda: s, f),
        lambda f, s: lax.switch(0, [lambda: s, lambda: s, f]),
    ],
)
def test_the_error_is_the_diff(run, result, message):
    with pytest.raises(TypeError, match=message):
        run(result, S(jnp.ones(2), "a"))


def test_other_errors_pass_unchanged():
    with pytest.raises(TypeError, match="has no len"):
        lax.cond(True, lambda: len(1), lambda: 1)
    with pytest.raises(TypeError, match=r"[Pp]red"):
        lax.cond(jnp.ones(2, bool), lambda: 1, lambda: 1)


def test_first_true_index():
    assert lax.first_true_index([False, True, True]) == 1
    assert lax.first_true_index([]) == 0
    assert jax.jit(lax.first_true_index)([jnp.array([True, False]), False]).tolist() == [
        0,
        2,
    ]
