"""An assignment to a field reaches the caller, or is an error."""

import dataclasses
import functools
import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import leafwise as lw
from leafwise import lax, tree
from leafwise.testing import assert_equal
from tests.oracles import drawn
from tests.support import P, S, counted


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
    return Counter(one(), {"a": [Counter(), one()], "phase": P.A})


def first_row(batch):
    return jax.tree.map(lambda x: x[0], batch)


def switch(phase, f, s):
    return phase.switch({P.A: f}, s, default=f)


# Each calls `f(s)` once, and gives its result.
TRANSFORMS = {
    "filter_jit": lambda f, s: lw.filter_jit(f)(s),
    "by keyword": lambda f, s: lw.filter_jit(f)(s=s),
    "filter_vmap": lambda f, s: lw.filter_vmap(f, None, None, axis_size=2)(s),
    "filter_grad": lambda f, s: lw.filter_grad(lambda s: (1.0, f(s)), has_aux=True)(s)[1],
    "cond": lambda f, s: lax.cond(True, f, f, s),
    "switch": lambda f, s: lax.switch(1, [f, f], s),
    "scan": lambda f, s: first_row(
        lax.scan(lambda _, s: (None, f(s)), None, jax.tree.map(lambda x: x[None], s))[1]
    ),
    "a member": functools.partial(switch, P.A),
    "a traced enum": lambda f, s: lw.filter_jit(lambda p, s: switch(p, f, s))(P.A, s),
}
each_transform = pytest.mark.parametrize("run", TRANSFORMS.values(), ids=TRANSFORMS)

# By the path that the error names. None of them undoes another.
CHANGES = {
    r"s\.n\b": lambda s: setattr(s, "n", s.n + 1),
    r"s\.log\b": lambda s: s.log.append("x"),
    r"s\.inner\['a'\]": lambda s: s.inner["a"].append(3 * s.n),
    r"s\.inner\['a'\]\[1\]": lambda s: s.inner["a"].__setitem__(1, s.n - 5),
    r"s\.inner\['a'\]\[0\]\.n": lambda s: setattr(s.inner["a"][0], "n", s.n + 7),
    r"s\.inner\['phase'\]": lambda s: s.inner.update(phase=P.B),
    r"s\.inner\b": lambda s: s.inner.update(b=s.inner.pop("b", one()) * 2),
}
NO_CHANGES = [
    lambda s: setattr(s, "n", s.n),
    lambda s: setattr(s, "log", list(s.log)),
    lambda s: setattr(s, "inner", dict(s.inner)),
    lambda s: setattr(lw.replace(s), "n", s.n + 1),
]
CARRIERS = [
    lambda s: s,
    lambda s: (s.n, {"state": s}),
    lw.replace,
    lambda s: jax.tree.map(lambda leaf: leaf * 1, s),
    lambda s: tree.where(s.n > 99, s, s),
    lambda s: lax.fori_loop(0, 2, lambda _, s: s, s),
]
DROPPERS = [lambda s: None, lambda s: 2 * s.n, lambda s: S(s.n, "another class")]


@each_transform
@drawn(
    6,
    60,
    steps=st.lists(st.sampled_from([*CHANGES.values(), *NO_CHANGES]), max_size=3),
    give=st.sampled_from(CARRIERS + DROPPERS),
)
def test_a_call_gives_what_the_eager_call_does_or_refuses_to_lose_a_change(
    run, steps, give
):
    def function(s):
        for step in steps:
            step(s)
        return give(s)

    ours, eager = state(), state()
    expected = function(eager)
    if give in DROPPERS and not tree.equal(eager, state()):
        with pytest.raises(TypeError, match="only on a copy of its argument"):
            run(function, ours)
    else:
        assert_equal(run(function, ours), expected)
    assert_equal(ours, state())


@pytest.mark.parametrize(("path", "change"), CHANGES.items())
def test_a_lost_change_is_named_by_its_path(path, change):
    for run in (
        *TRANSFORMS.values(),
        lambda f, s: lax.while_loop(f, lambda s: s, s),
        lambda f, s: lax.fori_loop(0, 1, lambda _, s: f(s), s),
    ):
        with pytest.raises(TypeError, match=f"changes {path}, but only on a copy"):
            run(lambda s: change(s) or False, state())


def test_the_repair_under_filter_grad_is_aux():
    def loss(s):
        s.x *= 2
        return s.x**2

    with pytest.raises(
        TypeError, match=r"s\.x, .*changed object in aux, with has_aux=True"
    ):
        lw.filter_grad(loss)(S(one(), "s"))
    gradient, s = lw.filter_grad(lambda s: (loss(s), s), has_aux=True)(S(one(), "s"))
    assert (gradient.x, s.x) == (8, 2)


def test_so_it_is_for_a_later_argument():
    def loss(w, s):
        s.x += w
        return w * s.x, s

    with pytest.raises(TypeError, match=r"s\.x, .*change a copy.*in aux"):
        lw.filter_grad(loss, has_aux=True)(1.0, S(one(), "s"))
    on_a_copy = lw.filter_grad(lambda w, s: loss(w, lw.replace(s)), has_aux=True)
    gradient, s = on_a_copy(1.0, S(one(), "s"))
    assert (gradient, s.x) == (3, 2)


def test_a_method_that_does_not_return_self_is_refused_each_time():
    counter = Counter()
    for _ in range(2):
        with pytest.raises(TypeError, match=r"bump changes self\.n, .*mutate=True"):
            counter.bump()


@each_transform
def test_another_object_of_the_class_does_not_excuse_a_change(run):
    def draw(s):
        s.n, new = 2 * s.n, 3 * s.n
        return Counter(new)

    with pytest.raises(TypeError, match=r"changes s\.n,"):
        run(draw, Counter(one()))


@each_transform
def test_a_bare_dict_is_a_copy_as_under_jax_jit(run):
    def loss(s):
        s["x"] = 2 * s["x"]
        return s.pop("y") + s["x"]

    batch = {"x": one(), "y": one()}
    assert run(loss, batch) == jax.jit(loss)(batch) == 3
    assert batch == {"x": 1, "y": 1}


def increment(s):
    s.x += 1


def test_a_branch_of_an_enum_does_the_same_with_and_without_jit():
    def step(phase, s):
        return phase.switch({P.A: lambda s: increment(s) or s}, s, default=lambda s: s), s

    for call in (step, jax.jit(step), lw.filter_jit(step)):
        assert [each.x for each in call(P.A, S(one(), "s"))] == [2, 1]


@pytest.mark.parametrize("mutate", [True, False])
@pytest.mark.parametrize("value", [lambda s: 0, lambda s: jnp.zeros(()), lambda s: 0 * s.x])
@pytest.mark.parametrize(
    "run",
    [
        lambda s, reset: lax.cond(s.x > 100, reset, lambda: None),
        lambda s, reset: lax.cond(s.x > 100, jax.jit(reset), lambda: None),
        lambda s, reset: lax.cond(s.x > 100, jax.checkpoint(reset), lambda: None),
        lambda s, reset: P.where(s.x > 100, P.B, P.A).switch(
            {P.A: lambda: None}, default=reset
        ),
        lambda s, reset: lax.while_loop(lambda x: x > 100, lambda x: reset() or x, s.x),
        lambda s, reset: lax.scan(lambda c, _: (c, reset()), None, length=0),
    ],
)
def test_a_branch_may_not_assign_to_the_arguments_of_its_step(run, value, mutate):
    @lw.filter_jit(mutate=mutate)
    def step(s):
        run(s, lambda: setattr(s, "x", value(s)))
        return s

    s = S(5 * one(), "s")
    with pytest.raises(TypeError, match=r"s\.x, .*Pass the object as an argument"):
        step(s)
    assert s.x == 5


def test_nor_to_a_dict_that_the_step_writes_back():
    def step(d):
        lax.cond(d["x"] > 100, lambda: d.update(x=0), lambda: None)

    with pytest.raises(TypeError, match=r"changes d\['x'\], which would happen once"):
        lw.filter_jit(step, mutate=True)({"x": one()})


@each_transform
def test_a_tracer_may_not_stay_in_an_object_of_a_closure(run):
    model = S(one(), "s")
    with pytest.raises(TypeError, match=r"stores a traced array at .*model\.x"):
        lw.filter_jit(lambda s: run(lambda s: setattr(model, "x", 2 * s.x), s))(
            S(one(), "s")
        )
    assert model.x == 1


@pytest.mark.parametrize("transform", [lw.filter_grad, lw.filter_vmap])
def test_nor_without_jit(transform):
    model = S(one(), "s")
    with pytest.raises(TypeError, match=r"stores a traced array at model\.x"):
        transform(lambda x: setattr(model, "x", x) or x.sum())(jnp.ones(2))
    assert model.x == 1


def test_an_object_that_is_passed_twice_is_one_object():
    def others(a, bodies):
        return sum(b.x for b in bodies if b is not a)

    a, b, c = (S(one(), "s") for _ in range(3))
    for run in (lw.filter_jit(others), lambda *args: lax.cond(True, others, others, *args)):
        for bodies in ([a, b, c], [b, c, b], [b, a, a]):
            assert run(a, bodies) == others(a, bodies)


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

    assert lw.filter_jit(function)(state(), Lazy(), logging.getLogger("user")) == 2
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
    with pytest.raises(TypeError, match=r"n\.x"):
        lw.filter_jit(lambda n: setattr(n, "x", 2 * n.x))(Node(one()))


def test_a_proxy_and_starred_arguments_are_watched():
    proxy = lw.PyTreeProxy(Plain(one()))
    with pytest.raises(TypeError, match=r"rest\[1\]\.__wrapped__\.x"):
        lw.filter_jit(lambda first, *rest: rest[1].bump())(0, 0, proxy)


def test_a_tracer_may_not_stay_in_a_plain_object():
    plain = Plain(None)
    with pytest.raises(TypeError, match=r"p\.x, .*class Plain is no pytree"):
        lw.filter_jit(lambda p, x: setattr(p, "x", [x]))(plain, one())
    assert plain.x is None


def test_a_cached_property_keeps_no_tracer():
    class Mesh:
        size = functools.cached_property(lambda self: 3)
        points = functools.cached_property(lambda self: jnp.ones(self.size) * 2)

    proxy = Mesh()
    proxy.x = one()
    assert lw.filter_jit(lambda mesh: mesh.points)(lw.PyTreeProxy(proxy))[0] == 2
    assert lax.cond(True, lambda mesh: mesh.points[0], lambda _: 0.0, Mesh()) == 2
    mesh, (points, traces) = Mesh(), counted(lambda mesh: mesh.points, lw.filter_jit)
    assert [points(mesh)[0] for _ in range(4)] == [2] * 4
    assert (len(traces), mesh.points.tolist()) == (2, [2, 2, 2])


@pytest.mark.parametrize("start", [int, lambda: jnp.zeros(())])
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
        assert plain.x == 0


@pytest.mark.parametrize(
    ("static", "change"),
    [
        (Plain(np.zeros(2)), Plain.bump),
        (np.random.default_rng(0), lambda rng: rng.random()),
        (iter([1, 2, 3]), next),
    ],
)
def test_a_loop_refuses_a_change_that_is_no_assignment(static, change):
    with pytest.raises(TypeError, match="changes s, which would happen once"):
        lax.fori_loop(0, 2, lambda _, s: (change(s), s)[1], static)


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
        (r"result\..*\['a'\]", lambda x: {"a": x}.values()),
        (r"result\..*\[0\]", ValueError),
        (r"result\..*\[0\]", lambda x: map(abs, [x])),
        (r"result\.__self__\.x", lambda x: Plain(x).bump),
    ],
)
@pytest.mark.parametrize(
    "run", [lambda f: lw.filter_jit(f)(one()), lambda f: lax.cond(True, f, f, 1.0)]
)
def test_a_hidden_tracer_is_refused(run, path, hide):
    with pytest.raises(TypeError, match=f"traced array at {path},"):
        run(lambda x: hide(2 * x))


def test_a_tracer_in_a_returned_closure_is_refused():
    with pytest.raises(TypeError, match=r"result\.x, .*leafwise\.partial"):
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


def test_a_successor_is_accepted_where_tracers_keep_no_record():
    @lw.filter_jit
    def step(counter):
        counter.n += 1
        return Counter(2 * counter.n)

    with jax.disable_jit():
        assert jax.vmap(step)(Counter(jnp.arange(2))).n.tolist() == [2, 4]


def test_unravel_is_no_change():
    vector, structure = lw.ravel(S(jnp.ones(2), "s"))
    assert lw.filter_jit(structure.unravel)(2 * vector).x.tolist() == [2, 2]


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
def test_a_loop_refuses_to_count_in_a_static_field(run):
    def body(s):
        s.s.x += 1
        return S(2 * s.x, s.s)

    with pytest.raises(TypeError, match=r"\.s\.x, which would happen once"):
        run(body, S(one(), Plain(0)))


def test_a_loop_refuses_a_memo_that_never_fills():
    def body(_, plain):
        plain.x[len(plain.x)] = 1
        return plain

    with pytest.raises(TypeError, match=r"plain\.x, which would happen once"):
        lax.fori_loop(0, 2, body, Plain({}))


def test_a_branch_may_not_count_in_an_owner_that_has_no_static_key():
    plain = Plain(0)
    plain.batches = (n for n in range(3))
    with pytest.raises(TypeError, match=r"changes self\.x, which would happen once"):
        lax.cond(False, plain.bump, lambda: 0)


def test_a_private_flag_alone_is_no_cache():
    def finish(s):
        s._done = True
        return s

    with pytest.raises(TypeError, match=r"changes s\._done"):
        lax.cond(False, finish, lambda s: s, types.SimpleNamespace(_done=False))
