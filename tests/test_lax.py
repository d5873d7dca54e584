import dataclasses
import enum
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import leafwise as lw
from leafwise import lax, tree
from leafwise.testing import assert_equal
from tests.foreign import each_library, network
from tests.oracles import drawn
from tests.support import A, P, S


def faster(net):
    return tree.apply(net, lambda n: n.rate, lambda rate: 2 * rate)


@each_library
def test_static_leaves_are_carried(cls):
    net, expected = network(cls), network(cls, rate=2.0)
    assert_equal(lax.while_loop(lambda n: n.rate < 2, faster, net), expected)
    assert_equal(lax.fori_loop(0, 2, lambda _, n: faster(n), net), expected)
    assert_equal(lax.cond(False, lambda n: n, faster, faster(net)), expected)
    assert_equal(lax.switch(1, [lambda n: n, faster], operand=faster(net)), expected)
    carry, ys = lax.scan(
        lambda n, x: (faster(n), (x[0] * n.rate, x[1])), net, (jnp.ones(2), "unit")
    )
    assert_equal((carry, ys), (expected, (jnp.array([0.5, 1.0]), "unit")))


@pytest.mark.parametrize("name", ["cond", "switch", "while_loop", "fori_loop", "scan"])
def test_the_signatures_are_those_of_jax(name):
    ours, theirs = (
        list(inspect.signature(getattr(m, name)).parameters) for m in (lax, jax.lax)
    )
    assert ours == [parameter for parameter in theirs if not parameter.startswith("_")]


def test_numbers_are_traced_and_promoted():
    assert lax.fori_loop(0, 3, lambda i, c: (c[0] + 0.5, ~c[1], "s"), (0, True, "s")) == (
        1.5,
        False,
        "s",
    )


def test_vmap_and_grad():
    def count(n):
        return lax.while_loop(
            lambda c: c[0] < n, lambda c: (c[0] + 1, P.B, len), (0, P.A, len)
        )[1]

    assert jax.vmap(count)(jnp.arange(2)).tolist() == [P.A, P.B]
    assert (
        jax.grad(lambda x: lax.scan(lambda c, _: (c * x, None), 1.0, length=3)[0])(2.0)
        == 12
    )


def test_a_second_call_does_not_trace_again():
    traces = []

    def body(i, carry):
        traces.append(None)
        return carry

    for _ in range(3):
        lax.fori_loop(0, 2, body, [jnp.ones(1), "s"])
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: S(jnp.ones(2), "b"), r"\.s: static value differs: 'a' != 'b'"),
        (lambda: S(jnp.ones(3), "a"), r"\.x: shape differs: f32\[2\] != f32\[3\]"),
        (lambda: S(jnp.ones(2, int), "a"), r"\.x: dtype differs"),
        (lambda: S("text", "a"), r"\.x: type differs"),
        (lambda: None, "the root: type differs: S != None"),
    ],
)
@pytest.mark.parametrize(
    "run",
    [
        lambda f, s: lax.while_loop(lambda _: False, lambda _: f(), s),
        lambda f, s: lax.fori_loop(0, 1, lambda *_: f(), s),
        lambda f, s: lax.scan(lambda *_: (f(), None), s, length=1),
        lambda f, s: lax.cond(True, lambda: s, f),
        lambda f, s: lax.switch(0, [lambda: s, lambda: s, f]),
    ],
)
def test_the_error_is_the_diff(run, result, message):
    with pytest.raises(TypeError, match=message):
        run(result, S(jnp.ones(2), "a"))


def test_other_errors_pass_unchanged():
    with pytest.raises(TypeError, match="has no len"):
        lax.cond(True, lambda: len(1), lambda: 1)
    with pytest.raises(TypeError, match=r"[Pp]red"):
        lax.cond(jnp.ones(2, bool), lambda: 1, lambda: 1)


def test_first_true_index():
    assert lax.first_true_index([False, True, True]) == 1
    assert lax.first_true_index([]) == 0
    assert jax.jit(lax.first_true_index)([jnp.array([True, False]), False]).tolist() == [
        0,
        2,
    ]


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@pytest.mark.parametrize(
    "run",
    [
        lambda m: m.fori_loop(0, 3, lambda i, c: c + i, Level.LOW),
        lambda m: m.fori_loop(0, 3, lambda i, c: Level.HIGH, Level.LOW),
        lambda m: m.fori_loop(0, 3, lambda i, c: Level.HIGH, 0),
        lambda m: m.while_loop(lambda c: c < 5, lambda c: c.astype(int) * 2, Level.LOW),
        lambda m: m.scan(lambda c, x: (c + x, c), Level.LOW, jnp.arange(3)),
        lambda m: m.cond(False, lambda: Level.LOW, lambda: Level.HIGH),
        lambda m: m.switch(1, [lambda c: c, lambda c: c + jnp.int32(1)], Level.LOW),
    ],
)
def test_an_int_enum_that_varies_is_traced(run):
    assert_equal(run(lax), run(jax.lax))


def test_an_int_enum_that_does_not_vary_stays_static():
    def body(_, carry):
        return carry[0] + {Level.HIGH: 10}[carry[1]], carry[1]

    total, level = lax.fori_loop(0, 2, body, (0, Level.HIGH))
    assert (total, level is Level.HIGH) == (20, True)


def test_an_int_carry_inside_custom_vjp():
    @jax.custom_vjp
    def count(n, x):
        return lax.while_loop(lambda c: c < 5, lambda c: c + 1, n) * x

    count.defvjp(lambda n, x: (count(n, x), None), lambda _, g: (None, 5 * g))
    assert count(0, 2.0) == 10
    assert jax.value_and_grad(count, 1)(0, 2.0) == (10, 5)


NUMBERS = st.sampled_from(
    [0, 3, 1.5, 2j, True, np.float32(2), np.arange(2, dtype=np.int8), np.ones((2, 1))]
)
TREES = st.recursive(
    NUMBERS | st.just(None),
    lambda below: (
        st.lists(below, max_size=2)
        | st.tuples(below, below)
        | st.dictionaries(st.sampled_from("ba"), below)
        | st.builds(S, below, st.sampled_from(["s", (1, 2.0)]))
    ),
    max_leaves=4,
)
UPDATES = st.sampled_from(
    [
        lambda x, i: x,
        lambda x, i: x + x,
        lambda x, i: x * 0.5,
        lambda x, i: jnp.where(i % 2, x, x * x),
        lambda x, i: jnp.sum(x),
    ]
)


def control_flow(module, name, step, other, start, n):
    if name == "fori_loop":
        return module.fori_loop(1, n, lambda i, c: step(c, i), start)
    if name == "while_loop":
        return module.while_loop(
            lambda c: c[0] < n, lambda c: (c[0] + 1, step(c[1], c[0])), (0, start)
        )[1]
    if name == "cond":
        return module.cond(n > 1, step, other, start, n)
    if name == "switch":
        return module.switch(n - 1, [other, step], start, n)
    carry, ys = module.scan(
        lambda c, i: (step(c, i), other(c, i)[0]),
        start,
        jnp.arange(3),
        reverse=name == "scan back",
        unroll=2,
    )
    return (carry[0], ys), carry[1]


@pytest.mark.parametrize(
    "name", ["fori_loop", "while_loop", "cond", "switch", "scan", "scan back"]
)
@drawn(
    4,
    40,
    start=TREES,
    update=UPDATES,
    another=UPDATES,
    n=st.integers(0, 3),
    mode=st.sampled_from(["eager", "jit", "vmap"]),
)
def test_it_is_jax_lax_with_statics_beside(name, start, update, another, n, mode):
    def outcome(module, statics):
        def lift(update):
            return lambda c, i: (jax.tree.map(lambda x: update(x, i), c[0]), c[1])

        def run(n):
            steps = lift(update), lift(another)
            numbers, carried = control_flow(module, name, *steps, (start, statics), n)
            assert carried == statics
            return numbers

        try:
            if mode == "vmap":
                result = jax.vmap(run)(jnp.array([n, 1]))
            else:
                result = jax.jit(run)(n) if mode == "jit" else run(n)
        except TypeError:
            return "The types differ."
        leaves, treedef = jax.tree.flatten(result)
        return treedef, [(jax.typeof(x), np.asarray(x).tolist()) for x in leaves]

    assert outcome(lax, ["text", len, {3}]) == outcome(jax.lax, None)


@dataclasses.dataclass(frozen=True)
class Tag:
    note: str = dataclasses.field(compare=False)


def second(_, b):
    return {"inner": b}


def emit(carry, x):
    return carry, {"inner": x}


@pytest.mark.parametrize(
    "run",
    [
        lambda a, b: lax.cond(False, second, second, a, b),
        lambda a, b: lax.switch(0, [second], a, b),
        lambda a, b: lax.scan(emit, a, b)[1],
    ],
)
@pytest.mark.parametrize("hold", [lambda x, tag: [x, tag, P.A], S])
def test_a_result_has_the_callers_own_static_and_not_an_equal_one(run, hold):
    for note in ("first", "second"):
        x = jnp.arange(2.0)
        given = hold(x, Tag(note))
        inner = run(hold(-x, Tag("other")), given)["inner"]
        array, tag = (inner.x, inner.s) if hold is S else inner[:2]
        assert (array.tolist(), tag.note) == ([0, 1], note)


def test_branches_keep_their_own_arrays_beside_such_a_static():
    x, y, tag = jnp.float32(1), jnp.float32(2), Tag("")
    same, swapped = lambda x, y, t: (x, x, t), lambda x, y, t: (y, x, t)
    assert lax.cond(False, same, swapped, x, y, tag) == (2, 1, tag)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_scan_goes_through_a_batch_with_shared_leaves(transform):
    def step(total, row):
        return total + row["dt"] * row["x"] * (row["p"] == P.B), None

    run = transform(lambda batch: lax.scan(step, 0.0, batch)[0])
    assert run({"x": jnp.arange(4.0), "dt": 0.5, "p": P.B}) == 3


def test_scan_refuses_a_scalar_array_among_the_rows():
    with pytest.raises(ValueError, match=r"xs\['dt'\] is f32\[\], which has no axis"):
        lax.scan(lambda c, _: (c, None), 0, {"x": jnp.ones(4), "dt": jnp.float32(0.5)})


def test_a_class_that_checks_its_arrays_is_rebuilt_with_real_ones():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Checked:
        x: jax.Array
        tag: Tag = dataclasses.field(metadata={"static": True})

        def __post_init__(self):
            assert self.x.ndim == 1

    for note in ("first", "second"):
        given = Checked(jnp.ones(2), Tag(note))
        assert lax.cond(True, second, second, 0, given)["inner"].tag.note == note


def test_without_jit_a_numpy_carry_is_still_a_copy():
    def bump(state):
        state.x += 1
        return state

    start = S(np.zeros(1), "s")
    with jax.disable_jit():
        assert lax.fori_loop(0, 3, lambda _, s: bump(s), start).x == 3
        assert lax.while_loop(lambda s: s.x[0] < 2, bump, start).x == 2
        assert lax.cond(True, bump, bump, start).x == 1
        assert lax.cond(True, *[lambda s: s.x.at[0].set(5)] * 2, start) == 5
        _, rows = lax.scan(lambda s, _: (bump(s), s.x), start, length=3)
    assert rows.tolist() == [[1], [2], [3]]
    assert start.x == 0


def test_integers_that_jax_wraps_around_are_refused():
    wide = {"time": np.array([2**40])}
    for run in (
        lambda: lax.scan(lambda c, _: (c, None), 0, wide),
        lambda: lax.fori_loop(0, 1, lambda _, c: c, wide),
        lambda: lax.cond(True, lambda: wide, lambda: wide),
    ):
        with pytest.raises(ValueError, match=r"\['time'\] holds an integer"):
            run()


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, lw.filter_jit])
def test_scan_goes_through_the_rows_of_a_ref(outer):
    def total(module, ref):
        return module.scan(lambda c, row: (c + row[...].sum(), None), 0, ref)[0]

    ours = outer(functools.partial(total, lax))(jax.new_ref(jnp.arange(3)))
    assert ours == total(jax.lax, jax.new_ref(jnp.arange(3))) == 3


def test_switch_on_an_enum_names_its_method():
    with pytest.raises(TypeError, match=r"phase\.switch"):
        lax.switch(P.A, [lambda: 1, lambda: 2])


def test_a_static_with_numbers_may_be_returned_as_data():
    held = A(2.0, "unit")
    found, x = lax.cond(True, *[lambda s: (s.s, s.x)] * 2, S(jnp.float32(5), held))
    assert (found.x, found.s, x) == (2, "unit", 5)


def test_one_object_in_a_carry_may_become_two():
    def body(_, pair):
        return pair[0], S(pair[1].x + 1, "s")

    s = S(0, "s")
    assert [each.x for each in lax.fori_loop(0, 3, body, (s, s))] == [0, 3]
    pair = lax.cond(False, lambda pair: pair, functools.partial(body, 0), (s, s))
    assert [each.x for each in pair] == [0, 1]


def test_a_column_of_strings_is_not_given_whole_to_each_step():
    with pytest.raises(TypeError, match=r"xs\['name'\] holds <U1"):
        lax.scan(lambda c, _: (c, None), 0, {"x": jnp.ones(2), "name": np.array([*"ab"])})


def test_a_scan_over_a_list_of_numbers_names_the_repair():
    with pytest.raises(ValueError, match="make an array of it"):
        lax.scan(lambda c, x: (c + x, None), 0.0, [1.0, 2.0])


@pytest.mark.parametrize("step", [lambda i: 0.5, lambda i: 0.5 * i])
def test_a_loop_that_advances_a_static_number_has_a_repair(step):
    with pytest.raises(TypeError, match=r"\.s: .*\n.*changing number with array\(\)"):
        lax.fori_loop(0, 2, lambda i, a: A(a.x, a.s + step(i)), A(1.0, 0.0))
