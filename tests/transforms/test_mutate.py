import collections
import dataclasses
import functools
import pickle
import types

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import leafwise as lw
from leafwise import lax, tree
from leafwise.testing import assert_equal
from tests.oracles import drawn
from tests.support import Layer, P, S, counted, import_nnx

mutating = lw.filter_jit(mutate=True)


@lw.define
class Body:
    x: object
    v: object


@lw.define
class World:
    bodies: list
    named: dict
    pair: tuple
    layer: Layer
    phase: P = P.A
    extra: object = lw.auto(default="none")
    log: list = lw.static(factory=list)
    mode: object = lw.static(default="idle")

    @lw.filter_jit(mutate=True)
    def step(self, dt):
        for body in self.bodies:
            body.x += dt * body.v
        return self.bodies[0].x


def body(x):
    return Body(jnp.float32(x), jnp.float32(x + 1))


def world():
    named = {"z": body(3), "a": jnp.float32(4)}
    return World(
        [body(1), body(2)], named, (body(5), jnp.float32(6)), Layer(jnp.float32(7))
    )


def objects(w):
    return [w, w.bodies, *w.bodies, w.named, w.named["z"], w.pair[0], w.layer, w.log]


def move(w):
    w.bodies[0].x += w.bodies[-1].v


def swap(w):
    w.bodies[0], w.named["z"] = w.named["z"], w.bodies[0]


def spawn(w):
    w.bodies.append(Body(w.layer.w * 2, w.pair[1]))
    return w.bodies[-1]


def rename(w):
    w.named["b" if "a" in w.named else "a"] = w.named.pop("a" if "a" in w.named else "b")


def inside_a_tuple(w):
    w.pair[0].v *= 2
    return w


def new_tuple(w):
    w.pair = w.pair[0], w.pair[1] + 1


def statics(w):
    w.log.append(len(w.log))
    w.mode = {"z": np.arange(2), "a": P.C}


def phases(w):
    w.phase = P.where(w.phase == P.A, P.B, P.A)


def roles(w):
    w.extra = [w.layer.w, "m"] if isinstance(w.extra, str) else "none"


def in_an_auto_field(w):
    if isinstance(w.extra, list):
        w.extra[0] += 1


def frozen_part(w):
    w.layer = lw.replace(w.layer, w=w.layer.w + 1, activation="relu")


def reverse(w):
    w.bodies.reverse()
    return w.bodies


def shrink(w):
    return w.bodies.pop() if len(w.bodies) > 1 else None


STEPS = [move, swap, spawn, rename, inside_a_tuple, new_tuple, statics, phases, roles]
STEPS += [in_an_auto_field, frozen_part, reverse, shrink]


def check_against_eager(steps, jit):
    runs = []
    for wrap in (jit, lambda step: step):
        w = world()
        before = objects(w)
        results = [wrap(step)(w) for step in steps]
        seen = [*before, *objects(w), *filter(None, results)]
        identities = [next(i for i, y in enumerate(seen) if y is x) for x in seen]
        runs.append((w, list(w.named), repr(w.mode), identities))
    assert_equal(*runs)


@pytest.mark.parametrize("donate", [(), 0])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_does_what_it_does_without_jit(step, donate):
    check_against_eager([step, step], lw.filter_jit(mutate=True, donate_argnums=donate))


@drawn(
    8,
    100,
    steps=st.lists(st.sampled_from(STEPS), min_size=2, max_size=4),
    donate=st.sampled_from([(), 0]),
)
def test_so_do_steps_in_any_order_and_in_one_call(steps, donate):
    jit = lw.filter_jit(mutate=True, donate_argnums=donate)
    check_against_eager(steps, jit)
    check_against_eager([lambda w: [step(w) for step in steps][-1]], jit)


@pytest.mark.parametrize("step", STEPS)
def test_inside_another_trace(step):
    inner = lw.filter_jit(step, mutate=True, donate_argnums=0)
    check_against_eager([step], lambda f: mutating(lambda w: inner(w)) if f is step else f)


def advance(row):
    row.x += row.v
    return row


# Each gives an advanced copy of a batch, and leaves the batch as it is.
ON_COPIES = {
    "filter_vmap": lw.filter_vmap(advance),
    "filter_jit": lw.filter_jit(advance),
    "both": lw.filter_jit(lw.filter_vmap(advance)),
    "filter_grad": lambda b: lw.filter_grad(lambda b: (1.0, advance(b)), has_aux=True)(b)[
        1
    ],
    "cond": lambda b: lax.cond(True, advance, lambda b: b, b),
    "a carry": lambda b: lax.fori_loop(0, 1, lambda _, b: advance(b), b),
    "rows": lambda b: lax.scan(lambda _, row: (None, advance(row)), None, b)[1],
    "a member": lambda b: P.A.switch({P.A: advance}, b, default=advance),
    "mapped cond": lw.filter_vmap(lambda b: lax.cond(True, advance, advance, b)),
}
on_copies = pytest.mark.parametrize("inner", ON_COPIES.values(), ids=ON_COPIES)


def holder():
    return Body(Body(jnp.zeros(2), jnp.ones(2)), jnp.zeros(2))


@on_copies
def test_a_step_may_not_leave_a_change_on_the_copies_of_another_transform(inner):
    def dropped(h):
        h.v += 1
        h.x.x += 1
        inner(h.x)

    h = holder()
    assert inner(h.x).x.tolist() == [1, 1]  # The refusal holds for a cached trace too.
    for step, argument in [(inner, h.x), (dropped, h)] * 2:
        with pytest.raises(TypeError, match=r"mutate=True: \S+ changes \w+\.x, .*Assign"):
            mutating(step)(argument)
    assert_equal(h, holder())


@on_copies
def test_a_step_may_assign_that_result_or_use_it_or_work_on_a_copy(inner):
    def step(h):
        h.v = 2 * inner(h.x).x
        h.v += jax.vmap(lambda a: a * inner(h.x).x.sum())(h.v)
        h.x = inner(h.x)
        return inner(lw.replace(h.x))

    h = holder()
    assert mutating(step)(h).x.tolist() == [2, 2]
    assert (h.x.x.tolist(), h.v.tolist()) == ([1, 1], [6, 6])


def test_the_same_holds_for_a_constant_that_a_members_branch_assigns():
    def finish(w):
        w.phase = P.C
        return w

    def step(h, keep):
        h.v += 1
        finished = P.A.switch({P.A: finish}, h.x, default=finish)
        h.x = finished if keep else h.x

    h = Body(world(), jnp.zeros(()))
    with pytest.raises(TypeError, match=r"mutate=True: finish changes w\.phase"):
        mutating(step)(h, keep=False)
    mutating(step)(h, keep=True)
    assert (h.x.phase, h.v) == (P.C, 1)


def test_under_jaxs_transforms():
    def run(w, dt):
        w.step(dt)
        return lax.fori_loop(0, 2, lambda _, w: (w.step(dt), w)[1], w).bodies[0].x

    assert jax.jit(run)(world(), 0.5) == 4
    assert jax.grad(run, 1)(world(), 0.5) == 6
    assert jax.vmap(run, (None, 0))(world(), jnp.arange(2.0)).tolist() == [1, 7]


def test_methods_instances_and_keywords():
    w = world()
    assert [w.step(0.5), World.step(w, 0.5), pickle.loads(pickle.dumps(w.step))(0.5)] == [
        2,
        3,
        4,
    ]
    mutating(types.MethodType(move, w))()
    mutating(lw.partial(move, w))()
    mutating(move)(w=w)
    assert w.bodies[0].x == 12


@pytest.mark.parametrize("donate", [(), 0])
def test_a_warm_step_does_not_trace(donate):
    jit = lw.filter_jit(mutate=True, donate_argnums=donate)
    (step, traces), w, other = counted(move, jit), world(), world()
    for each in (w, other, w):
        step(each)
    assert (len(traces), w.bodies[0].x, other.bodies[0].x) == (1, 7, 4)


def test_only_donation_replaces_the_arrays_that_did_not_change():
    w = world()
    x, v = w.bodies[0].x, w.bodies[0].v
    mutating(move)(w)
    assert (x, w.bodies[0].v is v) == (1, True)
    x = w.bodies[0].x
    lw.filter_jit(move, mutate=True, donate_argnums=0)(w)
    assert x.is_deleted()
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(w))


@pytest.mark.parametrize("donate", [(), (0, 1)])
@pytest.mark.parametrize("warm", [False, True])
def test_an_object_that_comes_twice_is_changed_as_one(donate, warm):
    def push(a, others):
        others[0].x += 1
        a.x += others[1].v

    compiled = lw.filter_jit(push, mutate=True, donate_argnums=donate)
    if warm:
        compiled(body(0), [body(0), body(0)])
    ours, eager = body(1), body(1)
    compiled(ours, [ours, ours])
    push(eager, [eager, eager])
    assert_equal(ours, eager)


@pytest.mark.parametrize("donate", [(), 0])
def test_an_object_may_come_twice_if_it_is_only_read(donate):
    w = world()
    w.named["z"] = w.bodies[1]
    for _ in range(2):
        lw.filter_jit(move, mutate=True, donate_argnums=donate)(w)
    assert (w.bodies[0].x, w.named["z"].v, w.named["z"] is w.bodies[1]) == (7, 3, True)


def cycle(w, plain):
    w.bodies[0].v = w


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w, plain: plain.items.append(w.layer.w), r"traced array at plain\.items"),
        (lambda w, plain: setattr(w, "mode", w.layer.w), r"World\.mode is static"),
        (
            lambda w, plain: setattr(w, "extra", types.SimpleNamespace(x=w.layer.w)),
            r"stores a traced array at w\.extra\.x",
        ),
        (cycle, r"cycle: w\.bodies\[0\]\.v is the same World as w\."),
        (lambda w, plain: 1 / 0, "division"),
    ],
)
def test_nothing_is_changed_by_a_refused_call(change, message):
    @lw.filter_jit(mutate=True, donate_argnums=0)
    def step(w, plain):
        move(w)
        plain.n += 1
        change(w, plain)

    w, plain = world(), types.SimpleNamespace(n=0, items=[])
    with pytest.raises((TypeError, ValueError, ZeroDivisionError), match=message):
        step(w, plain)
    assert_equal(w, world())
    assert vars(plain) == {"n": 0, "items": []}


def test_a_step_that_returns_its_argument_copies_no_unchanged_array():
    step, b = (
        mutating(lambda b: setattr(b, "x", b.x + 1) or b),
        Body(jnp.ones(2), jnp.ones(7)),
    )
    assert "7xf32" not in step.lower(b).as_text()
    assert step(b) is b


def test_a_converter_runs_once():
    @lw.define
    class Doubling:
        x: object = attrs.field(converter=lambda x: 2 * x)

    doubling = Doubling(jnp.float32(1))
    mutating(lambda d: setattr(d, "x", d.x + 1))(doubling)
    assert doubling.x == 6


def test_other_containers_and_classes():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Record:
        x: object

    def step(record, proxy, ordered, holder):
        record.x += 1
        proxy.x += 1
        ordered.move_to_end("a")
        holder.s[0].add(2)
        holder.s[1][0] = 5
        holder.s[2].appendleft("first")

    def arguments():
        one = jnp.float32(1)
        held = {1}, np.zeros(2), collections.deque(["last"])
        proxy = lw.PyTreeProxy(types.SimpleNamespace(x=one))
        return Record(one), proxy, collections.OrderedDict(a=one, b=2 * one), S(None, held)

    ours, eager = arguments(), arguments()
    mutating(step)(*ours)
    step(*eager)
    assert not tree.diff(ours, eager)
    assert (list(ours[2]), ours[3].s[1][0], ours[1].__wrapped__.x) == (["b", "a"], 5, 2)


def test_a_flax_module():
    nnx = import_nnx()
    ours, eager = (nnx.BatchNorm(2, rngs=nnx.Rngs(0)) for _ in range(2))
    x = jnp.arange(4.0).reshape(2, 2)
    assert_equal(mutating(lambda norm: norm(x))(ours), eager(x), rtol=1e-5)
    assert_equal(ours.mean[...], eager.mean[...], rtol=1e-5)


def test_lowering_changes_nothing_and_the_compiled_step_does():
    w = world()
    compiled = w.step.lower(0.5).compile()
    assert (compiled.out_info.shape, w.bodies[0].x) == ((), 1)
    assert (compiled(0.5), w.bodies[0].x) == (2, 2)


def test_out_shardings_place_what_is_both_written_and_returned():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "i"), jax.P("i"))

    @lw.filter_jit(mutate=True, out_shardings=split)
    def step(b):
        b.x, b.v = b.x + 1, b.v * 3
        return b.x

    b = Body(jnp.ones(2), jnp.ones(2))
    assert step(b).sharding == b.x.sharding == split
    assert (b.x.tolist(), b.v.tolist()) == ([2, 2], [3, 3])


@pytest.mark.parametrize("kind", [dict, lambda x: collections.defaultdict(list, x)])
def test_a_step_goes_through_a_dict_in_the_callers_order(kind):
    def chain(state):
        previous = 0
        for each in state.x.values():
            previous = each.x = 2 * previous + each.x
        return list(state.x)

    step = mutating(chain)
    for names in ("zam", "amz", "zam", "mza"):
        ours, plain = (
            Body(kind({name: body(i + 1) for i, name in enumerate(names)}), None)
            for _ in range(2)
        )
        assert step(ours) == chain(plain) == list(ours.x)
        assert_equal(ours, plain)
    with pytest.raises(TypeError, match="another order"):
        step.lower(ours).compile()(Body(kind(dict(sorted(ours.x.items()))), None))


def serve_the_first(state):
    name = next(iter(state.x))
    state.x[name] = state.x.pop(name) + 1


def rotate(state):
    name = next(iter(state.x))
    state.x[name] = state.x.pop(name)


def rebuild(state):
    pairs = list(state.x.items())
    state.x = state.x.copy()
    state.x.clear()
    state.x.update(pairs[1:] + pairs[:1])


@pytest.mark.parametrize("donate", [(), 0])
@pytest.mark.parametrize("step", [serve_the_first, rotate, rebuild])
@pytest.mark.parametrize("kind", [dict, lambda pairs: collections.defaultdict(int, pairs)])
def test_a_step_that_moves_a_key_moves_it_for_the_caller(kind, step, donate):
    ours, plain = (
        Body(kind({name: jnp.float32(i) for i, name in enumerate("zam")}), None)
        for _ in range(2)
    )
    compiled = lw.filter_jit(step, mutate=True, donate_argnums=donate)
    for _ in range(4):
        compiled(ours)
        step(plain)
        assert list(ours.x.items()) == list(plain.x.items())
        assert_equal(ours, plain)


def test_a_key_moves_in_a_dict_that_is_held_twice():
    queue = {"z": jnp.float32(0), "a": jnp.float32(1)}
    mutating(rotate)(Body(queue, queue))
    assert list(queue.items()) == [("a", 1), ("z", 0)]


def test_donation_leaves_a_numpy_double_exact():
    b = Body(jnp.zeros(()), np.array([1700000001.0]))
    lw.filter_jit(lambda b: setattr(b, "x", b.x + 1), mutate=True, donate_argnums=0)(b)
    assert (b.x, b.v.tolist()) == (1, [1700000001.0])


@pytest.mark.parametrize("outer", [jax.vmap, jax.grad])
def test_donation_inside_an_eager_transform_deletes_nothing(outer):
    def move(each):
        each.x += each.v

    step = lw.filter_jit(move, mutate=True, donate_argnums=0)

    def twice(each):
        step(each)
        step(each)
        return (each.x * each.v).sum()

    def plain(each):
        return ((each.x + 2 * each.v) * each.v).sum()

    start = Body(jnp.arange(2.0), jnp.ones(2))
    assert_equal(outer(twice)(start), outer(plain)(start))


def test_a_dict_with_statics_in_an_auto_field_keeps_its_order():
    state = world()
    state.extra = {"z": jnp.ones(1), "m": "text", "a": {"y": jnp.ones(1), "b": 2}}
    names = mutating(lambda w: [*w.extra, *w.extra["a"]])(state)
    assert "".join(names) == "zmayb"


@pytest.mark.parametrize("donate", [(), 0])
@pytest.mark.parametrize("slots", [True, False])
def test_a_step_drops_the_cached_values_of_what_it_changes(slots, donate):
    @lw.define(slots=slots)
    class Particle:
        v: object

        @functools.cached_property
        def energy(self):
            return self.v**2 / 2

    @lw.define(slots=slots)
    class Gas:
        particles: list

        @functools.cached_property
        def energy(self):
            return sum(particle.energy for particle in self.particles)

        @lw.filter_jit(mutate=True, donate_argnums=donate)
        def kick(self):
            self.particles[0].v += self.energy
            del self.particles[0].energy, self.energy

    moved, still = Particle(jnp.float32(2)), Particle(jnp.float32(2))
    gas = Gas([moved, still])
    assert gas.energy == 4
    kept = still.energy
    gas.kick()
    assert (moved.v, moved.energy, gas.energy) == (6, 18, 20)
    gas.kick()
    gas.kick()  # Nothing is cached this time.
    assert (moved.v, moved.energy) == (366, 366**2 / 2)
    assert still.energy is kept


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda w: mutating(move)(w), "w"),
        (lambda w: mutating(move)(w=w), "w"),
        (lambda w: w.step(0.5), "self"),
        (lambda w: mutating(types.MethodType(move, w))(), "self"),
        (lambda w: mutating(lambda *worlds: None)(1, w), r"worlds\[1\]"),
    ],
)
def test_a_cycle_in_an_argument_is_named_by_its_parameter(call, name):
    w = world()
    cycle(w, None)
    message = rf"cycle: {name}\.bodies\[0\]\.v is the same World as {name}\."
    with pytest.raises(ValueError, match=message):
        call(w)
