import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise._core import _static
from tests.support import P, S, counted, round_trip


@dataclasses.dataclass(frozen=True)
class Config:
    scale: object


class Meters(float):
    pass


Pair = collections.namedtuple("Pair", "a b")


def test_the_type_of_a_static_reaches_the_result():
    function = jax.jit(lambda s: s.x * s.s)
    assert function(S(jnp.int8(100), 2)) == -56
    assert function(S(jnp.int8(100), 2.0)) == 200.0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (0.0, -0.0),
        (Meters(0.0), Meters(-0.0)),
        ((2,), (2.0,)),
        (1, True),
        ([1], (1,)),
        ((1, 2), Pair(1, 2)),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({1: 0}, {True: 0}),
        ({1}, {1.0}),
        (0j, complex(0, -0.0)),
        (np.float32(1), np.float64(1)),
        (np.zeros(2), np.zeros((2, 1))),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 1])),
        (np.array([1, "a"], object), np.array([1.0, "a"], object)),
        (Config(2), Config(2.0)),
        (S(None, 2), S(None, 2.0)),
        (slice(1), slice(True)),
        (collections.defaultdict(list), collections.defaultdict(set)),
        (P.A, P.B),
        (jnp.float32, np.dtype("float32")),
    ],
    ids=repr,
)
def test_unlike_statics_compile_twice(first, second):
    function, traces = counted(lambda s: s)
    for value in (first, second, first, second):
        assert repr(function(S(None, value)).s) == repr(value)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: float("nan"),
        lambda: np.arange(3),
        lambda: {"a": [np.array([np.nan]), {1, 2}]},
        lambda: Config((float("nan"), [1])),
        lambda: types.SimpleNamespace(a=1),
    ],
)
def test_equal_statics_compile_once(make):
    function, traces = counted(lambda s: s.x)
    for _ in range(3):
        function(S(1.0, make()))
    assert len(traces) == 1


def test_a_list_changed_in_place_gives_the_new_result():
    function, s = jax.jit(lambda s: sum(s.s)), S(None, [1])
    assert function(s) == 1
    s.s.append(10)
    assert function(s) == 11
    assert function(S(None, [1])) == 1


def test_a_treedef_never_aliases_a_mutable_value():
    original = S(None, ([1], np.zeros(1)))
    treedef = jax.tree.structure(original)
    for each in (original, treedef.unflatten([])):
        each.s[0].append(2)
        each.s[1][0] = 5
    assert treedef.unflatten([]) == S(None, ([1], np.zeros(1)))


def test_other_objects_keep_their_identity():
    handle = object()
    assert round_trip(S(None, [handle])).s[0] is handle
    assert round_trip(S(None, P.B)).s is P.B


def test_an_eq_that_raises_costs_a_retrace():
    function, traces = counted(lambda s: s.s.a.sum())
    assert function(S(None, types.SimpleNamespace(a=np.ones(2)))) == 2
    assert function(S(None, types.SimpleNamespace(a=np.zeros(2)))) == 0
    assert len(traces) == 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: (1, {"a": x}),
        Config,
        lambda x: S(x, 1),
        lambda x: lw.partial(len, x),
    ],
)
def test_a_jax_array_or_tracer_is_refused_at_construction(wrap):
    with pytest.raises(
        lw.StaticFieldError, match=r"S\.s is static\(\) but holds a JAX array f32\[3\]"
    ):
        S(None, wrap(jnp.ones(3)))
    with pytest.raises(lw.StaticFieldError, match=r"S\.s"):
        jax.jit(lambda x: S(None, wrap(x)))(1.0)


def test_an_assigned_jax_array_is_refused_at_flatten():
    s = S(None, 1)
    s.s = jnp.ones(3)
    with pytest.raises(lw.StaticFieldError, match=r"S\.s"):
        jax.tree.leaves(s)


def test_a_cycle_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match=r"S\.s holds a cycle"):
        S(None, loop)


def test_the_cache_of_keys_is_bounded():
    for number in range(3 * _static._MAX_RECENT):
        assert round_trip(S(None, (number, 0.5))).s == (number, 0.5)
    assert len(_static.recent) <= _static._MAX_RECENT
