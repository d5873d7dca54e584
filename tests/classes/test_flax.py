import types

import jax
import jax.numpy as jnp
import pytest
from flax import serialization

import leafwise as lw
from leafwise.testing import assert_equal
from tests.support import A, Layer, Lazy, Model, P, S


class Child(S):
    pass


def x(n):
    return jnp.full(2, n, jnp.float32)


def restored(target, saved):
    return serialization.from_bytes(target, serialization.to_bytes(saved))


# Each gives trees of one structure, whose leaves differ with `n`.
TREES = {
    "nested": lambda n: {"model": Model([Layer(x(n)), Layer(x(n + 1), activation="relu")])},
    "subclass": lambda n: Child(x(n), "s"),
    "mixed": lambda n: A(None, ["relu", x(n), {"w": x(n + 1), "n": 1}]),
    "enums": lambda n: A([P(n), Lazy(n)], P([n, 2])),
    "partial": lambda n: lw.partial(max, x(n), "a", k=x(n)),
    "proxy": lambda n: lw.PyTreeProxy(types.SimpleNamespace(w=x(n), name="a")),
    "packed": lambda n: lw.pack([x(n), P(n), jax.random.key(n), "text"]),
}


@pytest.mark.parametrize("make", TREES.values(), ids=TREES)
def test_from_bytes_gives_what_was_saved(make):
    for target in (make(0), jax.eval_shape(lambda: make(0))):
        result = restored(target, make(1))
        assert jax.tree.structure(result) == jax.tree.structure(make(1))
        assert_equal(*(jax.device_get(jax.tree.leaves(t)) for t in (result, make(1))))


def test_an_enum_may_gain_a_member_at_its_end():
    longer = lw.Enum("P", "A B C D")
    assert restored(longer.A, P.C) is longer.C


@pytest.mark.parametrize(
    ("target", "saved", "message"),
    [
        (
            [A(1.0, "static")],
            [A(1.0, x(1))],
            r"A at \./0 has the parts \['x'\], but \['s', 'x'\]",
        ),
        (lw.Enum("P", "NEW A B C").A, P.B, r"numbers \['A', 'B', 'C'\] otherwise"),
        (lw.pack({"a": x(0), "c": x(0)}), lw.pack({"a": x(0), "b": x(0)}), r"\['b'\]"),
    ],
)
def test_another_layout_is_refused(target, saved, message):
    with pytest.raises(ValueError, match=message):
        restored(target, saved)
