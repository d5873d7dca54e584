import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from tests.support import COPIERS, A, Layer, P, S, counted, model, round_trip


@lw.frozen(cache_hash=True)
class Cached:
    x: object
    s: str = lw.static(default="s")


@lw.frozen
class Scale:
    factor: object

    def __call__(self, x):
        return self.factor * x


def test_arrays_give_a_bool():
    a = A(jnp.ones(2), jnp.array([np.nan, 1]))
    assert (a == a) is True
    assert (a == A(np.ones(2, "f4"), jnp.array([np.nan, 1]))) is True
    assert (a == A(jnp.ones(2), jnp.zeros(2))) is False
    assert (a != A(jnp.ones(3), a.s)) is True
    assert a != S(a.x, 1)


def test_statics_and_dtypes_count():
    assert S(1.0, 2) != S(1.0, 2.0)
    assert S(jnp.ones(1), 2) != S(jnp.ones(1, int), 2)


def test_eq_options_are_honoured_at_depth():
    @lw.frozen
    class Inner:
        name: str = lw.static(eq=str.lower)
        note: object = lw.array(eq=False)

    @lw.frozen(eq=False)
    class Unique:
        x: float

    assert Layer(Inner("a", 1)) == Layer(Inner("A", 2))
    assert hash(Layer(Inner("a", 1))) == hash(Layer(Inner("A", 2)))
    assert Layer(Unique(1.0)) != Layer(Unique(1.0))


def test_a_users_own_eq_stays():
    @lw.define
    class C:
        x: float

        def __eq__(self, other):
            return "mine"

    assert (C(1) == C(2)) == "mine"


@pytest.mark.parametrize(
    "value",
    [model(), Layer(0.1), Layer(P.B), Layer(float("nan")), Layer(jax.random.key(0))],
)
def test_equal_instances_hash_alike(value):
    result = jax.jit(lambda x: x)(value)
    assert result == value
    assert hash(result) == hash(value)


def test_mutable_instances_have_no_hash():
    with pytest.raises(TypeError, match="unhashable"):
        hash(A(1, 2))


@pytest.mark.parametrize("copier", [round_trip, *COPIERS])
def test_a_cached_hash_survives(copier):
    original = Cached(jnp.ones(2))
    assert hash(original) == hash(copier(original))
    assert hash(lw.replace(original, s="t")) == hash(Cached(jnp.ones(2), "t"))


def test_tracers_are_refused_by_path():
    with pytest.raises(TypeError, match=r"\.x is traced"):
        jax.jit(lambda a, b: a == b)(S(1.0, 1), S(1.0, 1))


def test_jit_of_a_frozen_callable_is_never_stale():
    for factor in (jnp.ones(2), jnp.full(2, 3.0), 2, 2.0):
        scale = Scale(factor)
        result, expected = jax.jit(scale)(jnp.int8(100)), scale(jnp.int8(100))
        assert result.tolist() == expected.tolist()


def test_jit_of_a_callable_that_holds_a_tracer():
    function, _ = counted(lambda w: jax.jit(Scale(w))(2.0) + jax.jit(Scale(3 * w))(2.0))
    assert jax.grad(function)(1.0) == 8


def test_tables_compare_by_labels_and_values():
    frame = pytest.importorskip("pandas").DataFrame(
        {"x": [1.0, np.nan], "name": ["a", "b"]}
    )
    for table in (frame, frame["x"], frame["name"]):
        assert S(table, "s") == S(table.copy(), "s")
        assert S(table, "s") != S(table.set_axis([5, 6]), "s")
        assert S(table, "s") != S(table[::-1].set_axis([0, 1]), "s")


def test_a_hash_outlasts_a_change_to_a_plain_static():
    settings = type("Settings", (), {})()
    layer = Layer(1.0, activation=settings)
    known = {layer: "found"}
    settings.dt = 2.0
    assert known[layer] == "found"
