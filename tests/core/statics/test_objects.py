"""Objects of any class as statics. The oracle is the eager call."""

import array
import dataclasses
import datetime as dt
import decimal
import enum
import functools
import io
import itertools
import logging
import pickle
import random
import re
import threading
import types
import weakref

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wrapt

import leafwise as lw
from leafwise._core.statics import freeze, thaw
from tests.support import S, counted, round_trip

each_jit = pytest.mark.parametrize("jit", [jax.jit, lw.filter_jit])


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def read(self):
        return self.dt


class Slotted:
    __slots__ = ("__dt", "unset")

    def __init__(self, dt):
        self.dt = dt

    dt = property(
        lambda self: self.__dt, lambda self, dt: setattr(self, "_Slotted__dt", dt)
    )


class Forgetful(Plain):
    def __getstate__(self):
        return {}

    def __reduce__(self):
        return Forgetful, ()


class OnlyEq(Plain):
    __hash__ = None

    def __eq__(self, other):
        return True


@dataclasses.dataclass(unsafe_hash=True)
class Uncompared:
    dt: object = dataclasses.field(compare=False)


@attrs.define
class Keyed:
    dt: object = attrs.field(eq=type)


@dataclasses.dataclass
class Record:
    dt: object
    table_cache: object = None


RECORDS = [Uncompared, Keyed, Record, OnlyEq, types.SimpleNamespace]
OWNERS = [Plain, Slotted, Forgetful, *RECORDS]
# How a static holds the owner, and how to read `dt` through it.
ROUTES = [
    (lambda o: o, lambda s: s.dt),
    (lambda o: Record([0] * 1018, {"a": (o,)}), lambda s: s.table_cache["a"][0].dt),
    (lambda o: functools.partial(getattr, o), lambda s: s("dt")),
    (lambda o: lw.partial(getattr, o), lambda s: s("dt")),
    (lambda o: types.MethodType(Plain.read, o), lambda s: s()),
    (lambda o: {"a": o}.get, lambda s: s("a").dt),
    (lambda o: types.MappingProxyType({"a": o}), lambda s: s["a"].dt),
    (lambda o: Plain(lock=threading.Lock(), inner=o), lambda s: s.inner.dt),
    (lambda o: np.array([None, o]), lambda s: s[1].dt),
]


@pytest.mark.parametrize("cls", OWNERS)
@pytest.mark.parametrize(("hold", "read"), ROUTES)
def test_an_entry_follows_a_change_by_any_route(cls, hold, read):
    owner = cls(dt=1.0)
    static = hold(owner)
    before = freeze(static)
    assert freeze(static) == before
    assert hash(freeze(static)) == hash(before)
    assert read(thaw(before)) == 1
    owner.dt = 2.0
    assert freeze(static) != before
    assert read(thaw(freeze(static))) == 2
    owner.dt = 1.0
    assert freeze(static) == before


@each_jit
@pytest.mark.parametrize("cls", [Plain, Uncompared])
def test_jit_follows_a_change(jit, cls):
    function, traces = counted(lambda s: S(s.x * s.s.dt, s.s), jit)
    state = S(jnp.ones(()), cls(dt=1.0))
    for state.s.dt in (1.0, 2.0, 2.0, 1.0):
        result = function(state)
        assert (result.x, result.s) == (state.s.dt, state.s)
        assert result.s is state.s
    assert len(traces) == 2


@each_jit
@pytest.mark.parametrize(
    ("cls", "dtype", "shape"),
    [(Plain, np.float64, 2), (Record, np.int64, 2), (Record, np.float64, ())],
)
def test_jit_follows_an_array_that_jax_has_converted(jit, cls, dtype, shape):
    state = S(jnp.ones(2), cls(dt=np.ones(shape, dtype)))
    function = jit(lambda s: s.x * s.s.dt)
    assert function(state)[0] == 1
    state.s.dt += 1
    assert function(state)[0] == 2
    state.s.dt += 1
    assert jit(lambda s: s.s.dt * s.x)(state)[0] == 3


@each_jit
@pytest.mark.parametrize("cls", [Plain, Record])
def test_a_trace_is_not_reused_after_the_memory_that_it_shares_has_changed(jit, cls):
    state = S(jnp.ones(2), cls(dt=np.ones(2, np.float32)))
    function, traces = counted(lambda s: (s.x * s.s.dt).sum(), jit)
    assert function(state) == 2
    first, state.s.dt = state.s.dt, state.s.dt.copy()
    assert (function(state), len(traces)) == (2, 1)
    first += 1
    assert jax.grad(function)(state).x[0] == 1


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: np.zeros(8193), lambda x: x.put(5000, 1)),
        (lambda: np.broadcast_to(np.zeros(9000), (2, 9000)), lambda x: x.base.fill(1)),
        (lambda: array.array("d", [1]), lambda x: x.append(1)),
        (lambda: np.random.default_rng(0), lambda x: x.normal()),
        (lambda: np.random.RandomState(0), lambda x: x.normal()),
        (lambda: random.Random(0), lambda x: x.random()),
        (lambda: enumerate([1, 2]), next),
        (itertools.count, next),
        (lambda: enum.Enum("Sizes", {"ALL": [1]}).ALL, lambda x: x.value.append(2)),
        (lambda: Plain(w=jnp.ones(2)), lambda x: setattr(x, "w", x.w + 1)),
        (lambda: (o := Plain(), weakref.ref(o))[::-1], lambda x: setattr(x[1], "a", 1)),
    ],
)
def test_state_outside_python_attributes_counts(make, change):
    part = make()
    static = types.SimpleNamespace(part=part)
    before = freeze(static)
    assert freeze(static) == before
    change(part)
    assert freeze(static) != before


def test_a_data_frame_equals_itself_until_it_changes():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0], "b": ["x", "y"]})
    before = freeze(frame)
    assert freeze(frame) == before
    assert thaw(before) is frame
    frame.loc[0, "a"] = 5.0
    assert freeze(frame) != before


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
        (range(1), range(0, 1, 2)),
        (re.compile("a"), re.compile("b")),
        (
            dt.datetime(2020, 1, 1, 0, tzinfo=dt.UTC),
            dt.datetime(2020, 1, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=1))),
        ),
    ],
)
def test_values_of_native_classes_compare_strictly(first, second):
    assert freeze(first) != freeze(second)
    assert freeze(second) == freeze(pickle.loads(pickle.dumps(second)))


def test_two_plain_objects_stay_apart_as_they_do_in_python():
    first, second = Plain(dt=1), Plain(dt=1)
    function = jax.jit(lambda s: S(s.s is first, s.s))
    for each in (first, second):
        result = function(S(None, each))
        assert result.x == (each is first)
        assert result.s is each


@each_jit
@pytest.mark.parametrize("cls", RECORDS)
def test_a_record_that_changed_is_not_handed_to_the_next_caller(jit, cls):
    def make():
        record = cls(dt=[1.0])
        record.dt.append((record, functools.partial(max, record.dt)))
        return record

    (function, traces), first = counted(lambda s: s, jit), make()
    function(S(1.0, first))
    first.dt[0] = 2.0
    back = function(S(1.0, make())).s
    assert (type(back), back.dt[0], len(traces)) == (cls, 1.0, 1)
    assert back.dt[1][0] is back
    assert back.dt[1][1].args[0] is back.dt
    assert freeze(back) == freeze(make())


def test_a_memo_settles_after_one_more_trace():
    function, traces = counted(lambda s: s.x * s.s.memo.setdefault("factor", 2.0))
    state = S(1.0, Plain(memo={}))
    assert [function(state) for _ in range(4)] == [2] * 4
    assert len(traces) == 2


@pytest.mark.parametrize("frozen", [dataclasses.dataclass(frozen=True), attrs.frozen])
def test_a_cached_property_of_a_frozen_class_may_fill_inside_a_loop(frozen):
    @frozen
    class Grid:
        size: int

        @functools.cached_property
        def step(self):
            return 1 / self.size

    start = S(0.0, Grid(4))
    assert jax.lax.fori_loop(0, 2, lambda _, s: S(s.x + s.s.step, s.s), start).x == 0.5


def test_a_random_generator_gives_the_eager_draws():
    function, state = jax.jit(lambda s: s.s.normal()), S(None, np.random.default_rng(0))
    expected = np.random.default_rng(0).normal(size=3)
    np.testing.assert_allclose([function(state) for _ in range(3)], expected, 1e-6)


@pytest.mark.parametrize("make", [lambda: (n for n in [1]), lambda: itertools.cycle([1])])
def test_an_iterator_that_can_not_be_read_is_refused(make):
    with pytest.raises(lw.StaticFieldError, match=r"S\.s is static, but holds a.*__hash__"):
        S(None, Plain(draws=map(float, make())))


def test_handles_and_code_go_by_identity():
    log, stream = logging.getLogger("leafwise.tests"), io.StringIO()
    helper, cached = jax.jit(jnp.tanh), functools.cache(abs)
    static = Plain(parts=[log, stream, threading.RLock(), np, np.tanh, helper, cached])
    before = freeze(static)
    log.debug("%s", (stream.write("a"), helper(1.0), cached(1)))
    assert freeze(static) == before
    static.parts[2] = threading.RLock()
    assert freeze(static) != before


def test_a_class_with_its_own_eq_and_hash_is_taken_at_its_word():
    class Named(Plain):
        def __eq__(self, other):
            return self.name == other.name

        def __hash__(self):
            return hash(self.name)

    named = Named(name="a", draws=(n for n in [1]))
    before = freeze(named)
    assert freeze(Named(name="a", other=1)) == before
    named.name = "b"
    assert freeze(named) != before


def test_a_tracer_in_a_plain_object_acts_as_in_a_closure():
    inner = jax.jit(lambda s: s.s.w**2)
    slope = jax.grad(lambda w: inner(S(None, Plain(w=w))))
    assert (slope(2.0), slope(3.0)) == (4, 6)


def test_a_jax_array_in_a_field_that_eq_ignores_counts():
    @dataclasses.dataclass(frozen=True)
    class Table:
        values: object = dataclasses.field(compare=False)

    total = jax.jit(lambda s: s.s.values.sum())
    assert [total(S(None, Table(jnp.ones(n)))) for n in (1, 2)] == [1, 2]


def test_a_large_read_only_table_is_neither_read_nor_copied():
    table = np.zeros(1 << 28)  # 2 GiB that are never touched.
    with pytest.raises(ValueError, match=r"S\.s is static, and holds over.*setflags"):
        S(None, table)
    table.setflags(write=False)
    assert round_trip(S(None, table)).s is table
    assert freeze(Record(table)) == freeze(Record(table[:]))


def test_a_table_that_became_writable_is_read_again():
    table = np.zeros(10_000)
    table.setflags(write=False)
    before = freeze(table)
    assert before == freeze(table.copy())
    table.setflags(write=True)
    table[0] = 1
    assert freeze(table) != before


def test_shared_parts_are_read_once_and_equal_their_copies():
    def doubled():
        return functools.reduce(lambda part, _: [part, (part,)], range(50), 0.5)

    assert freeze(doubled()) == freeze(doubled())
    assert freeze([[0]] * 2) == freeze([[0], [0]])


def test_cycles_are_compared_and_come_back():
    def loop(item):
        inner = [item]
        inner.append({"outer": (inner,)})
        return inner

    assert freeze(loop(1)) == freeze(loop(1)) != freeze(loop(2))
    back = round_trip(S(None, loop(1))).s
    assert back[1]["outer"][0] is back


def test_a_long_chain_of_objects_is_read_to_its_end():
    last = Plain(dt=1)
    chain = functools.reduce(lambda rest, _: Plain(rest=rest), range(3000), last)
    before = freeze(chain)
    last.dt = 2
    assert freeze(chain) != before
    assert "before it was changed" in repr(before)


def test_the_limits_are_refused_with_the_repair():
    def nested(levels):
        return functools.reduce(lambda inner, _: [inner], range(levels), 0)

    assert jax.jit(lambda s: s)(S(1.0, nested(250))).s == nested(250)
    with pytest.raises(ValueError, match=r"S\.s nests deeper than 256 levels\. Keep"):
        S(None, nested(300))
    with pytest.raises(ValueError, match=r"S\.s is static, and holds over 1,000,000"):
        S(None, Plain(samples=[0] * 1_000_001))


@pytest.mark.parametrize(
    ("make", "view"),
    [
        (lambda: {0: 1}, dict.values),
        (lambda: bytearray(1), memoryview),
        (lambda: [1], wrapt.ObjectProxy),
        (lambda: [1], lw.PyTreeProxy),
    ],
)
def test_a_view_or_a_proxy_follows_what_it_shows(make, view):
    shown = make()
    static = view(shown)
    before = freeze(static)
    assert freeze(static) == before
    shown[0] = 2
    assert freeze(static) != before


def test_a_handle_inside_native_state_keeps_its_identity():
    table = {"lock": threading.Lock()}
    before = freeze(table.get)
    assert freeze(table.get) == before
    table["lock"] = threading.Lock()
    assert freeze(table.get) != before


@pytest.mark.parametrize("frozen", [attrs.frozen, attrs.frozen(slots=False)])
def test_a_field_that_replaces_a_cached_property_counts(frozen):
    @frozen
    class Base:
        @functools.cached_property
        def step(self):
            return 1.0

    @frozen
    class Fixed(Base):
        step: float

    assert freeze(Fixed(1.0)) == freeze(Fixed(1.0)) != freeze(Fixed(2.0))


def test_instances_are_equal_if_their_statics_share_compiled_code():
    def holding(array):
        return S(None, types.SimpleNamespace(a=array, f=lw.partial(max, 1.0, key=abs)))

    ones = jnp.ones(2)
    assert holding(np.ones(2)) == holding(np.ones(2)) != holding(np.zeros(2))
    assert holding(ones) == holding(ones) != holding(2 * ones)
    cls = lw.define(type("C", (), {"s": lw.static(default=holding(ones).s)}))
    assert cls() == cls()
    assert cls().s is not cls().s
