"""A compiled call sees each change to a static, and makes each change that the eager call does."""

import dataclasses
import functools
import random
import types

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import leafwise as lw
from leafwise import lax
from tests.oracles import drawn
from tests.support import S, counted

ONE = jnp.ones(())


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def times(self, x):
        return self.dt * x

    __call__ = times
    compiled = lw.filter_jit(times)


@dataclasses.dataclass
class Record:
    table_cache: dict
    dt: float = dataclasses.field(compare=False, default=1.0)


# Each makes a static, and gives the mapping in it that holds a number, with its key.
PLACES = {
    "a plain object": (lambda: Plain(dt=1.0), lambda s: (vars(s), "dt")),
    "a cache by name": (lambda: Record({0: 1.0}), lambda s: (s.table_cache, 0)),
    "compare=False": (lambda: Record({}), lambda s: (vars(s), "dt")),
    "a long array": (lambda: types.SimpleNamespace(a=np.ones(8193)), lambda s: (s.a, 8000)),
    "beside a long list": (
        lambda: types.SimpleNamespace(items=[0] * 1018, inner=Plain(dt=1.0)),
        lambda s: (vars(s.inner), "dt"),
    ),
}


@pytest.mark.parametrize(("make", "locate"), PLACES.values(), ids=PLACES)
@pytest.mark.parametrize(
    "run",
    [
        lambda f, s: lw.filter_jit(f)(s),
        lambda f, s: lax.cond(True, f, f, s),
        lambda f, s: lax.while_loop(is_one, f, s),
    ],
)
def test_a_change_between_two_calls_is_seen(run, make, locate):
    def scale(s):
        holder, key = locate(s.s)
        return S(s.x * float(holder[key]), s.s)

    state = S(ONE, make())
    holder, key = locate(state.s)
    for value in (2.0, 3.0, 2.0):
        holder[key] = value
        assert run(scale, state).x == value


def is_one(s):
    return s.x == 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda plain: plain.compiled,
        lambda plain: lw.filter_jit(plain.times),
        lambda plain: lw.filter_jit(functools.partial(Plain.times, plain)),
        lw.filter_jit,
    ],
)
def test_a_change_to_the_owner_of_a_method_is_seen(wrap):
    plain = Plain()
    times = wrap(plain)
    for value in (1.0, 2.0, jnp.float32(3), jnp.float32(4)):
        plain.dt = value
        assert times(ONE) == value


class Simulation:
    calls = 0

    def __init__(self):
        self.dt, self.memo, self.log = 1.0, {}, []
        self.rng, self.items = np.random.default_rng(0), iter(range(99))

    def read(self):
        return self.dt

    def count(self):
        self.calls += 1
        return self.calls

    def reset(self):
        self.dt = 1.0
        return 0

    def remember(self):
        return self.memo.setdefault(self.dt, len(self.memo))

    def note(self):
        self.log.append(self.dt)
        return len(self.log)

    def draw(self):
        return int(self.rng.integers(99)) + next(self.items)

    def step(self, x, action):
        return x * getattr(self, action)()


def step_in_a_field(s, action):
    return s.s.step(s.x, action)


WAYS = {
    "an argument": lambda sim: functools.partial(lw.filter_jit(Simulation.step), sim),
    "an owner": lambda sim: lw.filter_jit(sim.step),
    "a field": lambda sim: lambda x, a: lw.filter_jit(step_in_a_field)(S(x, sim), a),
    "in place": lambda sim: functools.partial(
        lw.filter_jit(Simulation.step, mutate=True), sim
    ),
    "nested": lambda sim: lw.filter_jit(lw.filter_jit(sim.step)),
}
ACTIONS = st.sampled_from(["read", "count", "reset", "remember", "note", "draw", 1.0, 2.0])


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@drawn(3, 30, actions=st.lists(ACTIONS, min_size=2, max_size=4))
def test_any_calls_and_changes_do_what_they_do_eagerly(way, actions):
    assert_eager(way, actions)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_change_between_calls_is_seen(way):
    assert_eager(way, ["read", 2.0])


def assert_eager(way, actions):
    ours, eager = Simulation(), Simulation()
    step = way(ours)
    for action in actions * 2:
        if isinstance(action, float):
            ours.dt = eager.dt = action
        else:
            assert step(ONE, action) == eager.step(ONE, action)
        for name in ("dt", "calls", "memo", "log"):
            assert getattr(ours, name) == getattr(eager, name)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: rng.random()),
        (np.random.RandomState, lambda rng: rng.random()),
        (random.Random, lambda rng: rng.random()),
        (lambda _: iter([1, 2, 3]), next),
    ],
)
def test_a_generator_gives_the_eager_draws(make, draw):
    compiled = lw.filter_jit(lambda source: draw(source))
    for _ in range(2):  # The second one starts in a state that was seen before.
        ours, eager = make(0), make(0)
        assert [compiled(ours) for _ in range(3)] == [draw(eager) for _ in range(3)]


def test_a_running_generator_is_refused():
    with pytest.raises(lw.StaticFieldError, match=r"at items .*position can't be read"):
        lw.filter_jit(lambda items: next(items))(n for n in range(3))


@pytest.mark.parametrize(
    ("make", "memo"),
    [(lambda: Plain(anything={}), lambda s: s.anything), (dict, lambda s: s)],
)
def test_a_memo_settles_after_one_more_trace(make, memo):
    step, traces = counted(lambda s: s.x * memo(s.s).setdefault("k", 2.0), lw.filter_jit)
    state = S(ONE, make())
    assert [step(state) for _ in range(4)] == [2] * 4
    assert (len(traces), memo(state.s)) == (2, {"k": 2.0})


def test_a_change_through_a_closure_is_made_on_each_call():
    counter = S(0, "s")

    @lw.filter_jit
    def count():
        counter.x += 1
        return counter.x

    assert [count(), count(), counter.x] == [1, 2, 2]


def test_a_plain_object_that_a_call_makes_is_not_given_out_again_once_it_has_changed():
    make, traces = counted(lambda: Plain(items=[]), lw.filter_jit)
    assert (make().items, make().items, len(traces)) == ([], [], 1)
    make().items.append(1)
    assert make().items == []
