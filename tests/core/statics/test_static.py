import argparse
import collections
import dataclasses
import functools
import gc
import types
import weakref

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise._core.statics import _static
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
        ({"a"}, {"a", None}),
        (set(), {None}),
        ({float("nan")}, {float("nan"), float("nan")}),
        (functools.partial(int, 2), functools.partial(int, 2.0)),
        (functools.partial(dict, ("a", 1)), functools.partial(dict, a=1)),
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
)
def test_unlike_statics_compile_twice(first, second):
    def shown(value):  # Equal sets may print in different orders.
        return sorted(map(repr, value)) if type(value) is set else repr(value)

    function, traces = counted(lambda s: s)
    for value in (first, second, first, second):
        assert shown(function(S(None, value)).s) == shown(value)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: float("nan"),
        lambda: np.arange(3),
        lambda: (slice(1, 2), slice(None, None, -1)),
        lambda: {"a": [np.array([np.nan]), {1, 2}]},
        lambda: Config((float("nan"), [1])),
        lambda: types.SimpleNamespace(a=1),
        lambda: np.ma.array([1, 2], mask=[0, 1]),
        lambda: functools.partial(jax.nn.gelu, approximate=False),
        lambda: functools.partial(jnp.sum, axis=(0, 1), dtype=jnp.float32),
        lambda: (functools.partial(map, functools.partial(np.add, 0.5)),),
        lambda: jax.tree_util.Partial(max, 1),
        lambda: functools.partial(map, jax.nn.relu),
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


@dataclasses.dataclass
class Settings:
    scale: object


@attrs.define
class Options:
    scale: object


each_record = pytest.mark.parametrize(
    "record", [Settings, Options, types.SimpleNamespace, argparse.Namespace]
)


@each_record
@pytest.mark.parametrize("jit", [jax.jit, lw.filter_jit])
def test_a_mutable_record_changed_in_place_gives_the_new_result(record, jit):
    function, traces = counted(lambda s: S(s.x * s.s.scale, s.s), jit)
    x, settings = jnp.int8(100), record(scale=1)
    for scale, expected in [(1, 100), (2, -56), (2.0, 200), (2.0, 200), (1, 100)]:
        settings.scale = scale
        result = function(S(x, settings))
        assert result.x == expected
        assert result.s is settings
    assert len(traces) == 3
    settings.scale = 5
    assert function(S(x, record(scale=1))) == S(x, record(scale=1))


@each_record
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [1], lambda part: part.append(2)),
        (lambda: {"a": ({1},)}, lambda part: part["a"][0].add(2)),
        (lambda: np.zeros(2), lambda part: part.fill(1)),
        (lambda: Settings(1), lambda part: setattr(part, "scale", jnp.ones(2))),
        (lambda: collections.UserDict(a=0.0), lambda part: part.update(a=-0.0)),
    ],
)
def test_a_change_deep_in_a_mutable_record_is_seen(record, make, change):
    s = S(None, record(scale=make()))
    before = jax.tree.structure(s)
    assert jax.tree.structure(s) == before
    change(s.s.scale)
    assert jax.tree.structure(s) != before


def test_a_mutable_record_may_hold_anything():
    settings = Settings(None)
    settings.scale = [settings, jnp.ones(2), np.ones(10**5), [0] * 10**4, float("nan")]
    function, traces = counted(lambda s: s)
    assert all(function(S(1.0, settings)).s is settings for _ in range(2))
    assert len(traces) == 1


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


def test_the_cache_of_keys_is_bounded():
    for number in range(3 * _static._MAX_RECENT):
        assert round_trip(S(None, (number, 0.5))).s == (number, 0.5)
    assert len(_static.recent) <= _static._MAX_RECENT


def with_unit(base, content, slots):
    def make(unit):
        value = np.asarray(content).view(cls) if base is np.ndarray else cls(content)
        value.unit = unit
        return value

    cls = type("WithUnit", (base,), {"__slots__": ("unit",)} if slots else {})
    return make


@pytest.mark.parametrize(
    ("base", "content", "slots"),
    [
        *[(np.ndarray, [1.0], slots) for slots in (False, True)],
        (np.ndarray, [None], False),
        (np.ma.MaskedArray, [1.0], False),
        *[(base, {1: 2}, True) for base in (dict, list, set, frozenset)],
        *[(base, {1: 2}, False) for base in (dict, tuple, frozenset, collections.deque)],
        (collections.OrderedDict, {2: 1, 1: 2}, False),
        (collections.defaultdict, list, False),
        *[(base, 1, False) for base in (int, float, complex, str, bytes, bytearray)],
        (float, 1, True),
    ],
)
def test_the_attributes_of_a_subclass_count_and_come_back(base, content, slots):
    make = with_unit(base, content, slots)
    function, traces = counted(lambda s: s)
    for unit in ("m", "km", "m"):
        result = function(S(None, make(unit)))
        assert (result.s.unit, repr(result.s)) == (unit, repr(make(unit)))
        assert jax.tree.structure(result) == jax.tree.structure(S(None, make(unit)))
    assert len(traces) == 2
    changed = S(None, make("m"))
    function(changed)
    changed.s.unit = "mm"
    assert function(changed).s.unit == "mm"


def test_a_quantity():
    units = pytest.importorskip("astropy.units")
    function, traces = counted(lambda s: S(s.x * s.s.to_value("m"), s.s))
    for unit, meters in (("m", 2), ("km", 2000), ("m", 2)):
        result = function(S(1.0, units.Quantity(2.0, unit)))
        assert (result.x, result.s.unit) == (meters, unit)
    assert len(traces) == 2
    assert "2. m" in repr(result)


class ByGetItem(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


class ByGet(collections.OrderedDict):
    __getattr__ = dict.get


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(dict):
    def __init__(self, *, rate, values):
        super().__init__(rate=rate, values=values)

    def __getattr__(self, name):
        return self[name]

    def __setitem__(self, key, value):
        raise TypeError


@pytest.mark.parametrize("cls", [ByGetItem, ByGet, OwnDict, ReadOnly])
@pytest.mark.parametrize("jit", [jax.jit, lw.filter_jit])
def test_dicts_with_attribute_access(cls, jit):
    def make(rate):
        return cls(rate=1, values=[cls(rate=rate, values=None)])

    function, traces = counted(lambda s, t: S(s.x * s.s["values"][0].rate, s.s), jit)
    for rate in (2, 3, 2):
        given = S(1, make(rate))
        result = function(given, lw.partial(len, make(rate)))
        assert (result.x, type(result.s), result.s.rate) == (rate, cls, 1)
        assert result.s == given.s
        assert result.s["values"] is not given.s["values"]
    assert len(traces) == 2
    dict.update(result.s, rate=5)
    assert result.s.rate == 5
    assert lw.tree.diff(result, given)[-1].path == ".s"
    assert "rate" in repr(given)
    assert "rate" in str(lw.tree.summary(given))


def test_constants_that_refer_to_each_other_keep_their_identity():
    side = type("Side", (str,), {})
    left, right = side("left"), side("right")
    left.other, right.other = right, left
    assert round_trip(S(None, [left])).s[0] is left
    assert round_trip(S(None, [np.ma.masked])).s[0] is np.ma.masked


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self):
        return self.factor


@pytest.mark.parametrize(
    "bind",
    [
        functools.partial,
        lambda scale: functools.partial(scale.__call__),
        lambda scale: functools.partial(Scale.__call__, scale),
        lambda scale: functools.partial(dict.get, vars(scale), "factor"),
        lambda scale: functools.partial(jnp.sum, jnp.asarray(scale.factor)),
    ],
)
def test_a_fresh_partial_of_something_that_changes_is_traced_again(bind):
    function, scale = jax.jit(lambda s: s.s()), Scale(1)
    for scale.factor in (1, 2):
        bound = bind(scale)
        assert function(S(None, bound)) == scale.factor
        assert round_trip(S(None, [bound])).s[0] is bound


def test_dropped_closures_are_freed():
    holders = [
        lambda array: (lambda: array,),
        lambda array: frozenset({(1, lambda x=array: x)}),
        lambda array: Pair(type("Local", (), {"array": array}), 1),
        lambda array: functools.partial(max, lambda: array),
    ]
    watched = []
    for hold in holders * 100:
        array = np.ones(1)
        watched.append(weakref.ref(array))
        s = S(None, hold(array))
        round_trip(round_trip(s))
    del s, array
    gc.collect()
    assert sum(ref() is not None for ref in watched) <= 20


def test_large_values_are_not_remembered():
    for value in (b"x" * 100_000, ("x" * 100_000,), np.str_("x" * 100_000)):
        round_trip(S(None, value))
        assert id(value) not in _static.recent
