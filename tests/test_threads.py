"""Threads define, flatten and unflatten classes at the same time."""

import concurrent.futures
import enum
import itertools
import pickle
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise._core.fields import _auto
from tests.support import A, P, S, paths, round_trip

THREADS = 8
X = np.ones(2)


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


def together(work):
    """Start `work(n)` in all threads at once. Give the results, or raise what it raised."""
    barrier = threading.Barrier(THREADS)

    def run(n):
        barrier.wait(timeout=60)
        return work(n)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def fresh_class(**options):
    @lw.define(**options)
    class Fresh:
        x: object
        unit: object = lw.static(default=(1.0, "m"))
        extra: object = lw.auto(default="none")

    return Fresh


def test_classes_of_one_name_keep_their_own_fields():
    def work(n):
        for turn in range(10):
            data, static = f"x{n}_{turn}", f"s{n}_{turn}"
            these = {data: lw.auto(), static: lw.static()}
            cls = lw.define(type("Same", (), {}), these=these, frozen=turn % 2 == 0)
            copy = round_trip(cls(X, [n]))
            assert paths(copy) == [f".{data}"]
            assert getattr(copy, static) == [n]
            with pytest.raises(lw.StaticFieldError, match=static):
                cls(X, jnp.ones(1))

    together(work)


def test_subclasses_of_one_parent():
    parent = fresh_class()

    def work(n):
        for _ in range(5):

            class Plain(parent):
                pass

            @lw.define(slots=n % 2 == 0)
            class Extended(Plain):
                y: object = n

            assert type(round_trip(Plain(X))) is Plain
            assert paths(Extended(X)) == [".x", ".y"]
            assert round_trip(Extended(X)).y == n

    together(work)


def test_enums():
    def work(n):
        for _ in range(5):

            class Phase(lw.Enum, resolve=n % 2 == 0):
                FIRST = n
                SECOND = enum.auto()

            assert jax.tree.leaves(Phase.SECOND) == [n + 1]
            assert round_trip(Phase.SECOND) == Phase.SECOND

    together(work)


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": False}], ids=str)
def test_the_first_flatten_of_one_class(options):
    classes = [fresh_class(**options) for _ in range(10)]
    classes += [type("Sub", (cls,), {}) for cls in classes]

    def work(n):
        trees = [cls(X, extra=[X, "relu"]) for cls in classes]
        for tree in trees:
            if n % 2:
                assert paths(tree) == [".x", ".extra[0]"]
            assert round_trip(tree) == tree
        return jax.tree.structure(trees)

    assert len(set(together(work))) == 1


def test_one_thread_wins_a_registration():
    class Bag:
        def __init__(self):
            self.x = X

    def work(_):
        try:
            return lw.register_generic(Bag, ["x"])
        except ValueError as error:
            return str(error).partition(",")[0]

    results = together(work)
    assert results.count(Bag) == 1
    assert results.count("Bag is already a pytree") == THREADS - 1
    assert paths(round_trip(Bag())) == [".x"]


@pytest.mark.parametrize("weakref_slot", [True, False])
def test_pinned_roles_stay_with_their_instances(weakref_slot):
    cls = fresh_class(weakref_slot=weakref_slot)
    treedef = jax.tree.structure(cls(X, extra=X))

    def work(n):
        for turn in range(300):
            # Instances die all the time, so that their ids are reused across threads.
            pinned = [treedef.unflatten([n, turn]) for _ in range(8)]
            assert all(jax.tree.leaves(each) == [n, turn] for each in pinned)
            assert jax.tree.leaves(cls(n, extra=turn)) == [n]

    together(work)


def test_a_paused_release_of_pins_spares_a_new_instance():
    """One thread stops just before it releases a dead instance, whose id another reuses."""
    cls = fresh_class(weakref_slot=False)
    treedef = jax.tree.structure(cls(X, extra=X))
    alive, paused = [], []

    def churn():
        alive.extend(treedef.unflatten([0, 1]) for _ in range(2000))

    def pause(frame, event, function):
        releasing = getattr(function, "__self__", None) is _auto.pins
        if event == "c_call" and releasing and function.__name__ == "pop" and not paused:
            paused.append(threading.Thread(target=churn))
            paused[0].start()
            paused[0].join(timeout=60)

    sys.setprofile(pause)
    try:
        for _ in itertools.takewhile(lambda _: not paused, range(100_000)):
            treedef.unflatten([0, 1])
    finally:
        sys.setprofile(None)
    assert len(alive) == 2000
    assert all(jax.tree.structure(each) == treedef for each in alive)


def test_pickles_keep_pinned_roles():
    treedef = jax.tree.structure(A(X, [X, "relu"]))

    def work(n):
        for _ in range(50):
            copy = pickle.loads(pickle.dumps(treedef.unflatten([n, n])))
            assert jax.tree.flatten(copy) == ([n, n], treedef)

    together(work)


def test_statics_do_not_mix():
    def work(n):
        for turn in range(1000):  # Enough to make the cache of statics start over.
            assert round_trip(S(X, (n, float(turn)))).s == (n, turn)

    together(work)


def test_steps_in_place_each_change_their_own_objects():
    @lw.filter_jit(mutate=True)
    def step(s):
        s.x = lw.lax.cond(s.x > 3, lambda x: x * s.s, lambda x: x + 1, s.x)

    def work(n):
        s = S(jnp.float32(n), 2 + n % 2)
        step(s)
        return s.x

    assert together(work) == [1, 2, 3, 4, 8, 15, 12, 21]


def test_one_jitted_function():
    step = jax.jit(lambda s: (s.x * s.s, P.where(s.x > 3, P.B, P.A)))
    results = together(lambda n: step(S(float(n), float(n % 2))))
    assert results == [(n * (n % 2), P.B if n > 3 else P.A) for n in range(THREADS)]
