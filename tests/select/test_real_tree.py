"""A selector function selects what it picks on the real tree, or is refused."""

import collections
import dataclasses
import itertools
import operator
import sys
import types

import equinox as eqx
import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw
from leafwise import tree
from tests.select.test_selector import selected
from tests.support import A, P, S


@lw.frozen
class Dense:
    w: object = lw.auto()
    b: object = None
    name: str = lw.static(default="dense")
    act: object = lw.static(default=jnp.tanh)
    on: bool = lw.static(default=False)


def layers(make):
    return [
        Dense(make(), name="embed", act="relu"),
        Dense(make(), make(), on=True),
        Dense(3, make(), act=jnp.sin),
    ]


SHARED = jnp.ones(2)
CONDITIONS = {
    "not in a set": (lambda d: d.name not in {"embed"}, [1, 2]),
    "unequal": (lambda d: d.name != "embed", [1, 2]),
    "a method": (lambda d: d.name.startswith("emb"), [0]),
    "is": (lambda d: d.act is jnp.tanh, [1]),
    "str": (lambda d: str(d.act) == "relu", [0]),
    "format": (lambda d: f"{d.name}" == "embed", [0]),
    "callable": (lambda d: callable(d.act), [1, 2]),
    "is_data": (lambda d: lw.is_data(d.w), [0, 1]),
    "type": (lambda d: type(d) is Dense, [0, 1, 2]),
    "truth": (lambda d: d.on, [1]),
    "hasattr": (lambda d: hasattr(d.w, "T"), [0, 1]),
    "ndim": (lambda d: np.ndim(d.w) == 1, [0, 1]),
    "None": (lambda d: d.b is None, [0]),
}


@pytest.mark.parametrize("jit", [lambda f: f, lw.filter_jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "make", [lambda: jnp.ones(2), lambda: SHARED, lambda: np.ones(2)], ids=range(3)
)
@pytest.mark.parametrize(("condition", "expected"), CONDITIONS.values(), ids=CONDITIONS)
def test_a_condition_sees_the_real_value(condition, expected, make, jit):
    def edit(m):
        return tree.update(m, lambda m: [d.w for d in m if condition(d)], "new")

    edited = jit(edit)(layers(make))
    assert [i for i, d in enumerate(edited) if isinstance(d.w, str)] == expected


def test_a_field_is_taken_by_name_with_getattr():
    model = S(layers(lambda: SHARED), "s")
    assert selected(model, lambda m: getattr(m.x[1], "B".lower())) == [".x[1].b"]
    with pytest.raises(TypeError, match=r"getattr\(m, name\)"):
        selected(model, lambda m: m["x"])


@pytest.mark.parametrize("on", [False, True])
@pytest.mark.parametrize(
    "selector",
    [
        lambda m: m.w if m.on else m.b,
        lambda m: m.w if m.act.name == "B" else m.b,
        lambda m: m.w if m.act == P.B else m.b,
    ],
)
def test_any_value_may_choose_a_single_part(selector, on):
    layer = Dense(SHARED, SHARED, act=P(int(on)), on=on)
    assert selected(layer, selector) == [".w" if on else ".b"]


def test_leaves_with_is_leaf_as_equinox_users_write():
    def is_dropout(value):
        return isinstance(value, eqx.nn.Dropout)

    def flags(m):
        return [d.inference for d in jax.tree.leaves(m, is_dropout) if is_dropout(d)]

    linear = eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0))
    dropout = eqx.nn.Dropout()
    net = {"a": eqx.nn.Sequential([linear, dropout]), "b": dropout, "flag": False}
    assert eqx.tree_equal(tree.update(net, flags, True), eqx.nn.inference_mode(net))


def test_equal_objects_in_two_places_are_told_apart():
    value = A([0.0, 0.0, 1, 1, None, None], jnp.tanh)
    for i in (0, 2, 4):
        edited = tree.update(value, lambda a, i=i: a.x[i + (a.s is jnp.tanh)], "new")
        assert edited.x.index("new") == i + 1


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (lambda m: m["a"] if m["a"] is not None else m["b"], "unclear from where"),
        (lambda m: None, r"as at \['a'\], but it is unclear"),
        (lambda m: len(m["list"]), r"as at \['n'\], but it is unclear"),
        (lambda m: m["w"].ndim, "unclear from where"),
        (lambda m: SHARED, "from outside its argument"),
        (lambda m: m["config"].w, "from outside its argument"),
        (lambda m: m["list"].pop(), r"changes \['list'\]"),
        (lambda m: m["counts"]["new"], r"changes \['counts'\]"),
    ],
)
def test_an_object_that_is_only_the_same_as_a_part_is_refused(selector, message):
    value = {"a": None, "b": None, "n": 1, "w": SHARED, "list": [2]}
    value |= {"config": types.SimpleNamespace(w=SHARED)}
    value |= {"counts": collections.defaultdict(int), "s": S(1, 2)}
    with pytest.raises(TypeError, match=message):
        tree.update(value, selector, 5)
    assert (value["list"], value["counts"]) == ([2], {})


def test_a_selector_that_varies_from_call_to_call_is_refused():
    turns = itertools.count()
    with pytest.raises(TypeError, match="unclear from where"):
        tree.mask([1.0, 2.0], lambda m: m[min(next(turns), 1)])


def test_an_object_may_be_tested_in_one_place_and_returned_from_another():
    rows = [{"b": None, "c": None}, {"b": None, "c": 1}]
    edited = tree.update(rows, lambda m: [r["b"] for r in m if r["c"] is None], 5)
    assert edited == [{"b": 5, "c": None}, rows[1]]
    with pytest.raises(TypeError, match="unclear from where"):  # Too many to try each.
        tree.update(rows * 334, lambda m: [r["b"] for r in m if r["c"] is None], 5)


def test_the_selectors_own_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        tree.mask([1.0], lambda m: m[1 // (len(m) - 1)])


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (lambda m: m.values(), ["['a']", "['b'][0]", "['b'][1]"]),
        (lambda m: m.get("a"), ["['a']"]),
        (lambda m: reversed(m["b"][1:]), ["['b'][1]"]),
        (lambda m: m["b"][:], ["['b'][0]", "['b'][1]"]),
        (lambda m: filter(lambda x: x > 2, jax.tree.leaves(m)), ["['b'][1]"]),
        (lambda m: [max(m["b"])], ["['b'][1]"]),
        (lambda m: (), []),
        (operator.itemgetter("a"), ["['a']"]),
    ],
)
def test_any_python_may_list_the_parts(selector, expected):
    assert selected({"a": 1.0, "b": (1.0, 3.0), "c": ()}, selector) == expected


def test_an_iterator_in_the_tree_is_a_part_and_is_not_run():
    counter = itertools.count()
    assert tree.update([counter, 1], lambda m: m[0], 2) == [2, 1]
    assert next(counter) == 0


def test_nodes_that_wrap_their_parts_on_each_read():
    params = flax.core.freeze({"a": {"x": {"w": 1.0}}, "b": {"x": {"w": 1.0}}})
    assert selected(params, lambda p: p["b"]) == ["['b']['x']['w']"]
    assert selected(params, lambda p: p["a"]["x"]) == ["['a']['x']['w']"]
    assert selected(params, lambda p: p["a"]["x"]["w"]) == ["['a']['x']['w']"]


def test_nodes_that_copy_their_containers_when_built():
    assert selected(lw.partial(max, 1.0, k=1.0), lambda p: p.args) == ["._self_args[0]"]
    assert tree.update(lw.partial(dict, k=1.0), lambda p: p.keywords, {"j": 2})() == {
        "j": 2
    }


def test_mutable_records_that_are_no_pytrees():
    @dataclasses.dataclass
    class Plain:
        a: object
        b: object

    value = [Plain(1, 1), Plain(2, 1)]
    edited = tree.update(value, lambda m: [p.b for p in m if p.a == 2], 5)
    assert edited == [Plain(1, 1), Plain(2, 5)]
    with pytest.raises(TypeError, match="unclear from where"):
        tree.update(Plain(None, None), lambda p: p.a if p.a is not None else p.b, 5)
    graph = [Plain(n, None) for n in range(30)]
    for node in graph:
        node.b = graph
    assert tree.update(graph[0], lambda p: p.a, 5).a == 5


def test_enums_and_their_values():
    value = [S(1, P.A), S(1, P.B), P.B, P.B]
    assert selected(value, lambda m: [s.x for s in m[:2] if s.s is P.B]) == ["[1].x"]
    assert selected(value, lambda m: m[3]) == ["[3].value"]
    assert selected(value, lambda m: m[2].value) == ["[2].value"]
    assert selected(value, lambda m: jax.tree.leaves(m)[3]) == ["[3].value"]
    assert selected(value, lambda m: jax.tree.leaves(m[1:3])) == ["[1].x", "[2].value"]


def test_plain_records_may_refer_to_their_parents():
    @dataclasses.dataclass(frozen=True)
    class Config:
        steps: int
        owners: list = dataclasses.field(compare=False)

    config = Config(1, [])
    config.owners.append(config)
    edited = tree.update(S(1, config), lambda s: s.s.steps, 2).s
    assert (edited.steps, edited.owners[0].steps) == (2, 1)


def lines_run(function):
    events = []

    def trace(*_):
        events.append(None)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return len(events)


@pytest.mark.parametrize(
    "selector",
    [
        lambda d: [d[key] for key in d],
        lambda d: [d.get(key) for key in d.keys() if int(key) % 2],  # noqa: SIM118
        lambda d: [v for v in d.values() if v > 0],
        tree.find(float),
        tree.find(float, lambda x: x),
    ],
)
def test_the_work_is_linear_in_the_keys(selector):
    def work(count):
        value = dict.fromkeys(map(str, range(count)), 1.0)
        return lines_run(lambda: tree.update(value, selector, 2.0))

    assert work(500) < 11 * work(50)


def test_the_work_of_replace_is_linear_in_the_fields():
    def work(count):
        names = [f"x{i}" for i in range(count)]
        cls = lw.frozen(type("Wide", (), {name: lw.field() for name in names}))
        wide = cls(*range(count))
        return lines_run(lambda: lw.replace(wide, **dict.fromkeys(names, 0)))

    assert work(200) < 11 * work(20)


# The oracle: the same program, run on the tree with a path carried beside each value.
VALUES = st.sampled_from(
    [None, True, False, 0, 1, 1.5, "embed", "relu", (), jnp.tanh, SHARED, np.ones(1), P.A]
)
FIELDS = st.sampled_from(["a", "b", "c"])
TESTS = st.sampled_from(
    [
        lambda v: True,
        lambda v: v is None,
        lambda v: v is not False,
        lambda v: v is jnp.tanh,
        lambda v: v is P.A,
        lambda v: type(v) is int,
        lambda v: isinstance(v, str) and v not in {"embed"},
        lambda v: isinstance(v, float) and v > 1,
        lambda v: str(v) == "relu",
        lw.is_data,
        callable,
    ]
)


@lw.frozen
class Record:
    a: object
    b: object = lw.auto()
    c: object = lw.auto()


@settings(max_examples=300)
@given(
    st.lists(st.tuples(VALUES, VALUES, VALUES), min_size=1, max_size=3),
    st.tuples(TESTS, FIELDS, FIELDS, st.none() | FIELDS),
    st.booleans(),
)
def test_against_the_real_tree(rows, program, through_leaves):
    test, tested, first, second = program
    records = [Record(*row) for row in rows]

    def field_for(record):
        return first if test(getattr(record, tested)) else second

    def selector(m):
        found = jax.tree.leaves(m, lambda x: type(x) is Record) if through_leaves else m
        return [getattr(r, field_for(r)) for r in found if field_for(r)]

    expected = [(i, field_for(r)) for i, r in enumerate(records) if field_for(r)]
    try:
        edited = tree.update(records, selector, [f"new{n}" for n in range(len(expected))])
    except TypeError as error:
        # Allowed only if the selector tests the very place that it picks.
        assert "unclear from where" in str(error)  # noqa: PT017
        assert any(name == tested for _, name in expected)
        return
    changed = {
        getattr(new, name): (i, name)
        for i, (old, new) in enumerate(zip(records, edited, strict=True))
        for name in "abc"
        if getattr(new, name) is not getattr(old, name)
    }
    assert changed == {f"new{n}": place for n, place in enumerate(expected)}
