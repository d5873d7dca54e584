import dataclasses
import functools
import logging
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import lax
from tests.support import P, S


@dataclasses.dataclass
class Plain:
    x: object

    def bump(self):
        self.x += 1
        return self.x


@lw.define
class Counter:
    n: object = lw.array(default=0)
    inner: object = None
    log: list = lw.static(factory=list)

    @lw.filter_jit
    def bump(self):
        self.n += 1
        return self.n


def one():
    return jnp.ones(())


def state():
    return Counter(inner={"a": [Counter(), one()], "phase": P.A})


def test_a_method_that_does_not_return_self_is_told_once():
    counter = Counter()
    with pytest.warns(
        lw.LeafwiseWarning, match=r"bump changes self\.n, .*mutate"
    ) as caught:
        assert [counter.bump() for _ in range(3)] == [1, 1, 1]
    assert [warning.filename for warning in caught] == [__file__]


CHANGES = {
    r"s\.n,": lambda s: setattr(s, "n", s.n + 1),
    r"s\.log,": lambda s: s.log.append("x"),
    r"s\.inner\['a'\],": lambda s: s.inner["a"].append(s.n),
    r"s\.inner\['a'\]\[1\],": lambda s: s.inner["a"].__setitem__(1, s.n),
    r"s\.inner\['a'\]\[0\]\.n,": lambda s: setattr(s.inner["a"][0], "n", s.n),
    r"s\.inner\['b'\],": lambda s: s.inner.update(b=1),
    r"s\.inner\['phase'\],": lambda s: s.inner.update(phase=P.B),
    r"s\.inner\['a'\], but": lambda s: s.inner.pop("a") and None,
}


@pytest.mark.parametrize(("path", "change"), CHANGES.items())
@pytest.mark.parametrize(
    "run",
    [
        lambda f: lw.filter_jit(f)(state()),
        lambda f: lw.filter_jit(f)(s=state()),
        lambda f: lax.cond(True, f, lambda s: False, state()),
        lambda f: lax.switch(0, [lambda s: False, f], state()),
        lambda f: lax.while_loop(f, lambda s: s, state()),
    ],
)
def test_a_lost_change_is_told_by_path(run, path, change):
    with pytest.warns(lw.LeafwiseWarning, match=f"changes {path}"):
        run(lambda s: change(s) or False)


@pytest.mark.parametrize("change", CHANGES.values())
@pytest.mark.parametrize(
    "give",
    [
        lambda s: s,
        lambda s: (1, {"state": s}),
        lw.replace,
        lambda s: jax.tree.map(lambda leaf: leaf * 1, s),
        lambda s: lax.fori_loop(0, 2, lambda _, s: s, s),
    ],
)
def test_a_change_that_is_returned_is_silent(change, give):
    def function(s):
        change(s)
        return give(s)

    assert not lw.tree.diff(
        *(jax.tree.map(np.float32, f(state())) for f in (lw.filter_jit(function), function))
    )


def test_another_object_of_the_class_does_not_excuse_a_change():
    def split(rng, other):
        key, sub = jax.random.split(rng.n)
        rng.n = key
        return Counter(sub), other

    with pytest.warns(lw.LeafwiseWarning, match=r"rng\.n"):
        lw.filter_jit(split)(Counter(jax.random.key(0)), Counter())


def test_what_changes_nothing_is_silent(caplog):
    class Lazy:
        def __init__(self):
            self.table, self.memo = None, {}

        @functools.cached_property
        def size(self):
            return 3

    def function(s, lazy, logger):
        s.log, s.inner = list(s.log), dict(s.inner)
        lazy.table, lazy.memo[lazy.size] = np.arange(2), 1
        logger.warning("traced")
        return s.n + 1

    assert lw.filter_jit(function)(state(), Lazy(), logging.getLogger("user")) == 1
    assert caplog.messages == ["traced"]


def test_another_librarys_node_may_keep_a_cache():
    @jax.tree_util.register_pytree_node_class
    class Node:
        def __init__(self, x):
            self.x, self.doubled = x, None

        def tree_flatten(self):
            return ([self.x],), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(children[0][0])

    assert lw.filter_jit(lambda n: setattr(n, "doubled", 2 * n.x))(Node(one())) is None
    with pytest.warns(lw.LeafwiseWarning, match=r"n\.x"):
        lw.filter_jit(lambda n: setattr(n, "x", 2 * n.x))(Node(one()))


def test_a_proxy_and_starred_arguments_are_watched():
    proxy = lw.PyTreeProxy(Plain(one()))
    with pytest.warns(lw.LeafwiseWarning, match=r"rest\[1\]\.__wrapped__\.x"):
        lw.filter_jit(lambda first, *rest: rest[1].bump())(0, 0, proxy)


@pytest.mark.parametrize(
    "run",
    [
        lambda plain: lw.filter_jit(plain.bump)(),
        lambda plain: lw.filter_jit(Plain.bump)(plain),
        lambda plain: lw.filter_jit(functools.partial(Plain.bump, plain))(),
        lambda plain: lw.filter_jit(lambda s: s.s[0].bump())(S(None, (plain,))),
        lambda plain: lax.cond(True, plain.bump, lambda: 0),
    ],
)
def test_a_change_to_a_plain_object_is_told(run):
    with pytest.warns(lw.LeafwiseWarning, match=r"\.x, which happens once"):
        run(Plain(0))


def test_a_tracer_stored_in_a_plain_object_is_told():
    with pytest.warns(lw.LeafwiseWarning, match=r"p\.x, .*class Plain is no pytree"):
        lw.filter_jit(lambda p, x: setattr(p, "x", [x]))(Plain(None), one())


def test_a_cached_property_is_told_only_if_it_keeps_a_tracer():
    class Mesh:
        size = functools.cached_property(lambda self: 3)
        points = functools.cached_property(lambda self: jnp.ones(self.size) * 2)

    proxy = Mesh()
    proxy.x = one()
    assert lw.filter_jit(lambda mesh: mesh.points)(lw.PyTreeProxy(proxy))[0] == 2
    assert lax.cond(True, lambda mesh: mesh.size, lambda _: 0, Mesh()) == 3
    with pytest.warns(lw.LeafwiseWarning, match=r"changes mesh\.points,"):
        lw.filter_jit(lambda mesh: mesh.points)(Mesh())


@pytest.mark.parametrize(
    "make", [np.random.default_rng, np.random.RandomState, random.Random]
)
def test_a_draw_from_a_random_generator_is_told(make):
    rng = make(0)
    with pytest.raises(TypeError, match="changes rng, which can't"):
        lw.filter_jit(lambda rng: rng.random(), mutate=True)(rng)
    with pytest.warns(lw.LeafwiseWarning, match="changes rng, which happens once"):
        assert lw.filter_jit(lambda rng: rng.random())(rng) == make(0).random()


@pytest.mark.parametrize("start", [int, lambda: jnp.zeros(()), lambda: np.zeros(2)])
@pytest.mark.parametrize(
    "run",
    [
        lambda f, s: lax.fori_loop(0, 10, lambda _, s: f(s), s),
        lambda f, s: lax.while_loop(lambda _: False, f, s),
        lambda f, s: lax.scan(lambda s, _: (f(s), None), s, length=10),
        lambda f, s: lax.cond(False, f, lambda s: s, s),
    ],
)
def test_control_flow_refuses_to_count_in_a_plain_object(run, start):
    def body(s):
        s.x += 1
        return s

    plain = Plain(start())
    for _ in range(2):
        with pytest.raises(TypeError, match=r"\.x.* class Plain is no pytree"):
            run(body, plain)
        assert np.all(plain.x == 0)


def test_a_carry_may_be_changed_in_place():
    def body(carry, x):
        carry.n += x.pop("step")
        return Counter(jnp.maximum(carry.n, 0)), None

    assert lax.scan(body, Counter(), {"step": jnp.arange(4)})[0].n == 6


@pytest.mark.parametrize(
    ("path", "hide"),
    [
        (r"result\.x", Plain),
        (r"result\[1\]\.x\['a'\]\[0\]", lambda x: (x, Plain({"a": [x]}))),
        (r"result\.s\.x", lambda x: S(x, types.SimpleNamespace(x=x))),
        (r"result\.x\.x", lambda x: Plain(S(x, "s"))),
        (r"result\.x", lambda x: Plain(P(x.astype(int)))),
        (r"result\[0\]\['a'\]", lambda x: {"a": x}.values()),
        (r"result\[0\]\[0\]", ValueError),
        (r"result\[0\]\[0\]\[0\]\[0\]", lambda x: map(abs, [x])),
        (r"result\.__self__\.x", lambda x: Plain(x).bump),
    ],
)
@pytest.mark.parametrize(
    "run", [lambda f: lw.filter_jit(f)(one()), lambda f: lax.cond(True, f, f, 1.0)]
)
def test_a_hidden_tracer_is_refused(run, path, hide):
    with pytest.raises(TypeError, match=f"traced array at {path},"):
        run(lambda x: hide(2 * x))


def test_a_tracer_in_a_returned_closure_is_told():
    with pytest.warns(lw.LeafwiseWarning, match=r"result\.x, .*leafwise\.partial"):
        lw.filter_jit(lambda x: lambda: x)(one())
    assert lw.filter_jit(lambda x: jax.vjp(jnp.square, x)[1])(one())(one()) == (2,)


def test_a_tracer_of_an_outer_transform_may_ride_along():
    def outer(x):
        plain = types.SimpleNamespace(x=x)
        _, plain = lax.fori_loop(0, 2, lambda _, c: c, (0, plain))
        return lw.filter_jit(lambda y: Plain(plain.x))(x).x ** 2

    assert jax.jit(jax.grad(outer))(3.0) == 6


@pytest.mark.parametrize(
    "run",
    [
        lambda f, s: lw.filter_jit(f)(0, s),
        lambda f, s: lax.fori_loop(0, 2, f, s),
        lambda f, s: lax.cond(True, f, f, 0, s),
    ],
)
def test_a_tracer_error_names_the_users_function_and_argument(run):
    def users_body(i, carry):
        return carry if carry["state"].x > 0 else None

    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        run(users_body, {"a": one(), "label": "text", "state": S(one(), "s")})
    assert f"function users_body at {__file__}" in str(caught.value)
    assert "argument carry['state'].x." in str(caught.value)


def test_a_static_that_is_returned_is_the_callers_own():
    @dataclasses.dataclass(frozen=True)
    class Tag:
        note: str = dataclasses.field(compare=False)

    identity = lw.filter_jit(lambda *args: args)

    def body(_, carry):
        return carry

    for note in "ab":
        plain, tag = Plain(1), Tag(note)
        given = S(one(), (tag,)), {"plain": plain}
        looped, chosen = (
            lax.fori_loop(0, 2, body, given),
            lax.cond(True, body, body, 0, given),
        )
        for state, named in (identity(*given), looped, chosen):
            assert state.s[0].note == note
            assert named["plain"] is plain


def test_a_counter_that_starts_as_a_default_of_a_plain_class_is_told():
    class Tally:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x

    with pytest.warns(lw.LeafwiseWarning, match=r"changes self\.calls, which happens once"):
        lw.filter_jit(Tally())(one())
    with pytest.raises(TypeError, match=r"self\.calls, which can't be written back"):
        lw.filter_jit(Tally(), mutate=True)(one())


def test_a_successor_is_not_told_where_tracers_keep_no_record():
    @lw.filter_jit
    def step(counter):
        counter.n += 1
        return Counter(2 * counter.n)

    with jax.disable_jit():
        assert jax.vmap(step)(Counter(jnp.arange(2))).n.tolist() == [2, 4]


def test_unravel_is_no_change():
    vector, structure = lw.ravel(S(jnp.ones(2), "s"))
    assert lw.filter_jit(structure.unravel)(2 * vector).x.tolist() == [2, 2]


def test_a_pop_is_told_since_each_call_would_get_the_same_entry():
    def serve(queue):
        return queue.pop("first")

    queue = {"first": one(), "second": 2 * one()}
    with pytest.warns(lw.LeafwiseWarning, match=r"queue\['first'\]"):
        assert lw.filter_jit(serve)(queue) == 1
    assert lw.filter_jit(lambda queue: serve(dict(queue)))(queue) == 1


LOOPS = [
    lambda f, s: lax.fori_loop(0, 3, lambda _, s: f(s), s),
    lambda f, s: lax.while_loop(lambda s: s.x < 8, f, s),
    lambda f, s: lax.scan(lambda s, _: (f(s), None), s, length=3)[0],
    lambda f, s: lax.cond(True, lambda s: f(f(f(s))), f, s),
    lambda f, s: lw.filter_jit(lambda s: f(f(f(s))))(s),
]


@pytest.mark.parametrize("run", LOOPS)
@pytest.mark.parametrize("decorate", [dataclasses.dataclass, lambda cls: cls])
def test_a_static_object_may_build_its_table_on_first_use(run, decorate):
    @decorate
    class Basis:
        _built: bool = False
        _table: object = None

        def factor(self):
            if not self._built:
                self._table, self._built = np.array([2.0]), True
            return self._table[0]

    basis = Basis()
    result = run(lambda s: S(s.x * s.s.factor(), s.s), S(one(), basis))
    assert result.x == 8
    assert result.s is basis


@pytest.mark.parametrize("run", LOOPS[:3])
def test_a_count_in_a_static_field_of_a_carry_is_told_but_not_refused(run):
    def body(s):
        s.s.x += 1
        return S(2 * s.x, s.s)

    with pytest.warns(lw.LeafwiseWarning, match=r"\.s\.x, which happens once"):
        assert run(body, S(one(), Plain(0))).x == 8


def test_a_private_flag_alone_is_no_cache():
    def finish(s):
        s._done = True
        return s

    with pytest.raises(TypeError, match=r"changes s\._done"):
        lax.cond(False, finish, lambda s: s, types.SimpleNamespace(_done=False))
