import collections
import copyreg
import dataclasses
import enum
import inspect
import pickle

import attrs
import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from tests.support import COPIERS, run_python

torch = pytest.importorskip("torch")

import torch.utils._pytree as pytree  # noqa: E402

from leafwise.torch import (  # noqa: E402
    make_flattening_function_for_dataclass,
    register_class_flattening,
    registered,
    unregister_class_flattening,
)
from tests.torch import classes as c  # noqa: E402
from tests.torch.classes import Phase, assert_same, outer  # noqa: E402


def round_trip(tree):
    return pytree.tree_unflatten(*pytree.tree_flatten(tree))


def paths(tree):
    return [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(tree)]


def test_the_seven_steps_from_own_callbacks_to_unregistering():
    class Features(dict):
        pass

    def take_apart(features):
        return list(features.values()), list(features)

    def with_keys(features):
        return [(pytree.MappingKey(k), v) for k, v in features.items()], list(features)

    def rebuild(values, context, output_type=None):
        return Features(zip(context, values, strict=True))

    assert register_class_flattening(Features, take_apart, rebuild, with_keys) is True
    assert register_class_flattening(Features, take_apart, rebuild, with_keys) is False
    assert Features in pytree.SUPPORTED_NODES

    features = Features(tokens=torch.zeros(2, 5, 8), pooled=torch.ones(2, 8))
    leaves, spec = pytree.tree_flatten(features)
    assert [leaf.shape for leaf in leaves] == [(2, 5, 8), (2, 8)]
    back = pytree.tree_unflatten(leaves, spec)
    assert type(back) is Features
    assert list(back) == ["tokens", "pooled"]
    assert back["pooled"] is features["pooled"]

    @dataclasses.dataclass
    class TextFeatures2:
        tokens: torch.Tensor
        pooled: torch.Tensor

    supported = set()
    made = make_flattening_function_for_dataclass(TextFeatures2, supported)
    assert [function.__name__ for function in made] == [
        "flatten_text_features2",
        "flatten_with_keys_text_features2",
        "unflatten_text_features2",
    ]
    assert supported == {TextFeatures2}
    assert register_class_flattening(TextFeatures2, made[0], made[2], made[1])
    record = TextFeatures2(**features)
    assert paths(record) == [".tokens", ".pooled"]
    assert_same(round_trip(record), record)

    for cls in (Features, TextFeatures2):
        assert unregister_class_flattening(cls)
        assert cls not in pytree.SUPPORTED_NODES


def test_mistakes_are_refused_and_register_nothing():
    flatten, with_keys, unflatten = make_flattening_function_for_dataclass(c.Record, set())
    with pytest.raises(TypeError, match=r"f_unflatten for Record .* in that order"):
        register_class_flattening(c.Record, flatten, with_keys, unflatten)
    with pytest.raises(TypeError, match=r"f_unflatten for Record .* got None"):
        register_class_flattening(c.Record, flatten)
    with pytest.raises(TypeError, match=r"Pass type\(obj\)"):
        register_class_flattening(c.Record(1))
    with pytest.raises(TypeError, match="register_generic"), registered(c.Record, complex):
        pass
    assert c.Record not in pytree.SUPPORTED_NODES


def test_callbacks_without_keys_still_export():
    register_class_flattening(
        c.Record, lambda r: ([r.x], r.unit), lambda v, u: c.Record(*v, u)
    )
    try:
        record = c.Record(torch.ones(2), "km")
        program = torch.export.export(c.Call(lambda r: r.x + 1), (record,))
        assert_same(program.module()(record), record.x + 1)
    finally:
        unregister_class_flattening(c.Record)


def test_registered_nests_and_cleans_up_after_an_exception():
    def fail():
        with registered(c.Outer, c.Checked):
            with registered(c.Outer, c.Inner, c.Generic):
                assert c.Inner in pytree.SUPPORTED_NODES
            assert c.Inner not in pytree.SUPPORTED_NODES
            assert paths(outer(extra=[torch.ones(1), "relu"]))[-1] == ".extra[0]"
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert not {c.Outer, c.Checked} & pytree.SUPPORTED_NODES.keys()


def test_what_others_registered_is_left_alone():
    with registered(dict):
        assert not unregister_class_flattening(dict)
    assert dict in pytree.SUPPORTED_NODES


def state():
    methods = [f for cls in c.EVERY for f in vars(cls).values() if inspect.isfunction(f)]
    tables = (
        pytree.SUPPORTED_NODES,
        pytree.SUPPORTED_SERIALIZED_TYPES,
        pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE,
        torch.fx._pytree.SUPPORTED_NODES,
        copyreg.dispatch_table,
        *map(vars, (*c.EVERY, *methods)),
        c.Biased.__init__.__globals__,
    )
    queue = list(pytree._cxx_pytree_pending_imports)
    return list(map(dict, tables)), set(torch.serialization.get_safe_globals()), queue


def test_unregistering_leaves_torch_and_the_classes_as_they_were():
    before = state()
    with registered(*c.EVERY):
        assert state() != before
    assert state() == before


@pytest.mark.parametrize("optree", ["with", "without"])
def test_dynamo_imports_after_unregistering(optree):
    if optree == "with":
        pytest.importorskip("optree")
    code = """
        import importlib.metadata, sys

        if sys.argv[1] == "without":
            # Hide the installed package from both of the ways in which torch looks for it.
            sys.modules["optree"] = None
            discover = importlib.metadata.Distribution.discover
            importlib.metadata.Distribution.discover = staticmethod(
                lambda **query: iter(()) if query.get("name") == "optree" else discover(**query)
            )

        import torch
        import torch.utils._pytree as pytree
        from leafwise.torch import registered
        from tests.torch import classes as c

        assert pytree._cxx_pytree_exists == (sys.argv[1] == "with")
        for _ in range(2):
            with registered(*c.EVERY):
                pass
        assert "torch._dynamo" not in sys.modules
        with registered(c.Phase):
            import torch._dynamo

            run = torch.compile(lambda p: p == c.Phase.RUN, fullgraph=True, backend="eager")
            make = lambda: pytree.tree_map(lambda leaf: leaf.repeat(2), c.Phase.RUN)
            run(make())
            with torch.compiler.set_stance("fail_on_recompile"):
                assert run(make()).all()

        trees = [pytree]
        if sys.argv[1] == "with":
            import torch.utils._cxx_pytree

            trees.append(torch.utils._cxx_pytree)
        value = c.outer(extra=[torch.ones(1), c.Phase.RUN, "relu"])
        for _ in range(2):
            with registered(*c.EVERY):
                for tree in trees:
                    assert len(tree.tree_leaves(value)) == 4
                    c.assert_same(tree.tree_map(lambda leaf: leaf, value), value)
            assert all(len(tree.tree_leaves(value)) == 1 for tree in trees)
    """
    run_python(code, optree)


@pytest.fixture
def every():
    with registered(*c.EVERY):
        yield


@pytest.mark.parametrize("leaf", [0, None, "text", object(), torch.ones(())])
def test_any_leaves_keep_the_structure(every, leaf):
    t = torch.ones(1)
    extras = [t, [t, t], [t, "relu"], {"b": [t, None], "a": 1}, c.Pair(2.0, t), Phase.RUN]
    tree = [*(outer(extra=e) for e in extras), c.Checked(t), c.Attrs(t), c.Bag(a=t)]
    spec = pytree.tree_structure(tree)
    filled = spec.unflatten([leaf] * spec.num_leaves)
    assert pytree.tree_structure(filled) == spec
    if isinstance(leaf, (int, str)):
        assert all(pytree.tree_structure(clone(filled)) == spec for clone in COPIERS)


def test_assignment_decides_a_role_afresh(every):
    zeros = pytree.tree_map(lambda _: 0, outer(extra=torch.ones(1)))
    assert paths(zeros)[-1] == ".extra"
    zeros.extra = 0
    assert paths(zeros) == [".x", ".inner.w"]


def test_a_mixed_container_keeps_its_type_order_and_paths(every):
    t = torch.ones(1)
    extra = collections.defaultdict(list, z=c.Pair("relu", t), a=(None, t))
    assert paths(outer(extra=extra))[2:] == [".extra['a'][1]", ".extra['z'].second"]
    back = round_trip(outer(extra=extra)).extra
    assert repr(back) == repr(extra)


def test_statics_compare_by_type_and_are_not_aliased(every):
    specs = [pytree.tree_structure(c.Inner(0, v)) for v in (1, 1.0, True, (1,), [1], [1.0])]
    assert all((a == b) == (a is b) for a in specs for b in specs)
    value = [1]
    spec = pytree.tree_structure(c.Inner(0, value))
    value.append(2)
    spec.unflatten([0]).scale.append(3)
    assert spec == specs[4]
    assert all(clone(spec.context) == spec.context for clone in COPIERS)


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: {"k": (t,)}, c.Record, c.Inner])
def test_a_tensor_in_a_static_field_is_refused(every, wrap):
    with pytest.raises(lw.tree.StaticFieldError, match=r"Inner\.scale .* tensor f32\[2\]"):
        pytree.tree_flatten(c.Inner(0, wrap(torch.ones(2))))


def test_an_attribute_that_would_be_lost_is_refused(every):
    record = c.Record(torch.ones(1))
    record.note = "kept?"
    with pytest.raises(AttributeError, match=r"Record\.note is not a field"):
        pytree.tree_flatten(record)


def test_a_custom_filter_decides_and_tensors_count_as_data():
    class Knob:
        def __init__(self, value):
            setattr(self, "odd 'name'", value)

    lw.register_generic(Knob, auto_fields=["odd 'name'"], filter_spec=lambda v: v == 1.5)
    with registered(Knob):
        counts = [len(pytree.tree_leaves(Knob(v))) for v in (1.5, 2.5, torch.ones(2))]
        assert vars(round_trip(Knob(2.5))) == {"odd 'name'": 2.5}
    assert counts == [1, 0, 1]


def test_dict_subclasses_keep_their_attributes():
    class Dotted(dict):
        def __init__(self, *, required):
            self["required"] = required
            self.__dict__ = self

    class Counts(collections.defaultdict):
        pass

    bag = c.Bag(b=1, a=2)
    bag.unit = "m"
    with registered(Dotted, Counts, c.Bag):
        tree = [Dotted(required=1), Counts(list, k=1), bag]
        dotted, counts, back = pytree.tree_map(lambda n: n + 1, tree)
        bag.unit = torch.ones(1)
        with pytest.raises(lw.tree.StaticFieldError, match=r"Bag\.unit"):
            pytree.tree_flatten(bag)
    assert dotted.required == dotted["required"] == 2
    assert (type(counts), counts["k"], counts["new"]) == (Counts, 2, [])
    assert (type(back), list(back.items()), back.unit) == (c.Bag, [("b", 2), ("a", 3)], "m")


def test_an_enum_is_one_int32_leaf(caplog):
    class Lazy(lw.Enum, resolve=False):
        A = enum.auto()

    pytree.log.addHandler(caplog.handler)
    try:
        with registered(Phase, Lazy):
            assert paths(Phase.RUN) == [".value"]
            assert_same(pytree.tree_leaves(Phase.RUN), [torch.tensor(1, dtype=torch.int32)])
            assert round_trip(Phase.RUN) is Phase.RUN
            assert round_trip(Lazy.A) is not Lazy.A
            assert round_trip(Lazy.A) == Lazy.A
    finally:
        pytree.log.removeHandler(caplog.handler)
    assert not caplog.records


def test_classes_keep_working_in_jax(every):
    value = c.Outer(jnp.ones(2), c.Inner(jnp.ones(2), 2.0), [jnp.ones(1), "relu"])
    assert jax.jit(c.step)(value) == c.step(value)
    assert jax.jit(lambda x: c.Biased(x))(1.0).bias == 0.5
    assert jax.jit(lambda phase: phase)(Phase.RUN) is Phase.RUN
    assert not lw.is_data(torch.ones(1))
    assert b"leafwise" not in pickle.dumps(
        [c.Inner(1), Phase.RUN, c.Checked(torch.ones(1))]
    )
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        value.inner.w = 0
