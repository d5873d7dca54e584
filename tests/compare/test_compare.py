import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from tests.foreign import each_library, network
from tests.support import A, Lazy, P, S


@each_library
def test_every_difference_is_listed(cls):
    assert tree.equal(network(cls), network(cls)) is True
    found = tree.diff(network(cls), network(cls, 1.5, 1.0, "other"))
    assert list(map(str, found)) == [
        ".layers[0]['w']: value differs: 128 of 128 entries, by up to 0.5",
        ".rate: value differs: f32[] 0.5 != f32[] 1.0",
        ".name: static value differs: 'net' != 'other'",
    ]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([1], (1,), [("", "type")]),
        ([None], [np.ones(1)], [("[0]", "type")]),
        (["a"], [1.0], [("[0]", "type")]),
        ({"a": 1}, {"b": 1}, [("['a']", "structure"), ("['b']", "structure")]),
        ([1], [1, 2], [("[1]", "structure")]),
        (A(1, "a"), A(1, np.ones(1)), [(".s", "structure")]),
        (A(1, [np.ones(1), 2]), A(1, [np.ones(1), 2.0]), [(".s[1]", "static")]),
        (S(1, 0.0), S(1, -0.0), [(".s", "static")]),
        (np.ones(2, "f4"), np.ones(3, "i4"), [("", "shape"), ("", "dtype")]),
        (np.ones(2, "f4"), np.ones(2, "f8"), [("", "dtype")]),
        (1, 1.0, [("", "dtype")]),
        (2**70, 2**70 + 1, [("", "value")]),
        (np.uint8(1), np.uint8(2), [("", "value")]),
        (np.inf, -np.inf, [("", "value")]),
        (P.A, P.B, [("", "value")]),
        (P.A, Lazy.A, [("", "type")]),
        (
            collections.OrderedDict(a=1, b=2),
            collections.OrderedDict(b=2, a=1),
            [("", "static")],
        ),
        (lw.partial(max, "a"), lw.partial(max, "b"), [("._self_args[0]", "static")]),
        (lw.partial(max), lw.partial(min), [(".__wrapped__", "static")]),
        (0.1, np.float32(0.1), []),
        (np.array([np.nan, np.inf]), np.array([np.nan, np.inf]), []),
        (jax.ShapeDtypeStruct((1,), "f4"), jax.ShapeDtypeStruct((1,), "f4"), []),
    ],
)
def test_kinds(a, b, expected):
    assert [(found.path, found.kind) for found in tree.diff(a, b)] == expected
    assert tree.equal(a, b) is (not expected)


def test_keys():
    assert tree.equal(jax.random.key(0), jax.random.key(0))
    assert not tree.equal(jax.random.key(0), jax.random.key(1), atol=10)


def test_tolerances():
    a, b = jnp.array([1.0, 100.0]), jnp.array([1.0, 101.0])
    assert [
        tree.equal(a, b, **t) for t in ({"rtol": 0.01}, {"rtol": 0.001}, {"atol": 1})
    ] == [True, False, True]
    assert not tree.equal(1.0, np.inf, rtol=1)
    assert not tree.equal(S(1, 1.0), S(1, 1.001), rtol=1)
    for exact in ((P.A, P.B), (True, False), (np.int64(2**60 + 1), np.int64(2**60))):
        assert not tree.equal(*exact, atol=1 if type(exact[0]) is not np.int64 else 0.5)
    assert not tree.equal(
        np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 3], mask=[0, 0])
    )
    with pytest.raises(ValueError, match="negative"):
        tree.equal(a, b, -1)


def test_a_class_that_was_defined_twice():
    def make():
        @lw.define
        class Cell:
            x: float

        return Cell(1.0)

    [found] = tree.diff([make()], [make()])
    assert "[0]: type differs: the class Cell was defined twice" in str(found)


def test_under_jit_all_but_the_values_can_be_compared():
    @jax.jit
    def kinds(a, b):
        assert tree.equal(a, a)
        return S(None, [found.kind for found in tree.diff(a, b)])

    assert kinds(S(jnp.ones(1), "a"), S(jnp.ones(2), "b")).s == ["shape", "static"]
    with pytest.raises(TypeError, match=r"\.x is traced"):
        kinds(S(1.0, "a"), S(1.0, "a"))


@pytest.mark.parametrize(
    ("make", "other"),
    [
        (lambda: np.array(["a", "b"]), np.array(["a", "c"])),
        (lambda: np.datetime64("2020-01-01"), np.datetime64("2020-01-02")),
    ],
)
def test_numpy_leaves_that_are_no_numbers_compare_by_contents(make, other):
    assert lw.tree.equal([make()], [make()])
    assert [each.kind for each in lw.tree.diff([make()], [other])] == ["static"]
