"""The three laws, over generated classes and trees."""

import copy
import struct

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal, check_pytree
from tests.oracles import drawn
from tests.support import Lazy, P, S, counted, round_trip

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 2),
    st.sampled_from([0.0, -0.0, 1.0, 2.0, float("nan"), 1j, "", "a", b"a", len, ...]),
)
hashables = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2).map(tuple), max_leaves=3
)
keys = st.sampled_from("abc")


def containers(inner):
    items = st.lists(inner, max_size=3)
    return items | items.map(tuple) | st.dictionaries(keys, inner, max_size=2)


numpy_arrays = st.builds(
    np.full,
    st.sampled_from([(), (2,), (1, 2)]),
    st.integers(0, 1),
    st.sampled_from(["f4", "i4", "?"]),
)
statics = st.recursive(hashables | numpy_arrays | st.sets(keys), containers, max_leaves=4)
arrays = numpy_arrays | numpy_arrays.map(jnp.asarray)
enums = st.sampled_from([P.A, P.C, Lazy.B])


@st.composite
def instances(draw, data):
    """An instance of a new class, with drawn roles, options and base."""
    decorate = draw(st.sampled_from([lw.define, lw.frozen]))
    slots = draw(st.booleans())
    autos = st.recursive(scalars | data, containers, max_leaves=4)
    choices = [(lw.array, data), (lw.static, statics), (lw.auto, autos)]
    cls, values = object, {}
    for level in range(draw(st.integers(1, 2))):
        body = {}
        for index, (specifier, strategy) in enumerate(
            draw(st.lists(st.sampled_from(choices), max_size=3))
        ):
            name = f"f{level}{index}"
            body[draw(st.sampled_from(["", "_"])) + name] = specifier()
            values[name] = draw(strategy)
        cls = decorate(type(f"Level{level}", (cls,), body), slots=slots)
    return cls(**values)


def wrappers(inner):
    return st.builds(
        lambda x, s: lw.partial(max, x, s, key=len), inner, hashables
    ) | st.builds(lambda x: lw.PyTreeProxy([x, "label"]), inner)


trees = st.recursive(
    arrays | enums,
    lambda inner: containers(inner) | instances(inner) | wrappers(inner),
    max_leaves=5,
)
roots = instances(trees)
placeholders = st.sampled_from(
    [
        0,
        1,
        True,
        1.5,
        "label",
        object(),
        len,
        jax.ShapeDtypeStruct((2,), "f4"),
        jax.P("x"),
        np.ones(2),
        np.int32(1),
    ]
)


def spelled(value):
    """Spell out a static value by types and bits, independently of the library."""
    if isinstance(value, np.ndarray):
        return "ndarray", str(value.dtype), value.shape, value.tolist()
    if isinstance(value, dict):
        return "dict", [(key, spelled(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), list(map(spelled, value))
    return type(value), struct.pack("d", value) if type(value) is float else value


@drawn(30, 300, root=roots, data=st.data())
def test_any_leaves(root, data):
    treedef = jax.tree.structure(root)
    leaves = [data.draw(placeholders) for _ in range(treedef.num_leaves)]
    rebuilt = treedef.unflatten(leaves)
    for each in (rebuilt, copy.copy(rebuilt), round_trip(rebuilt)):
        again, structure = jax.tree.flatten(each)
        assert structure == treedef
        assert all(
            a is b for a, b in zip(leaves, again, strict=True) if type(a) is not np.int32
        )


@drawn(25, 300, values=st.lists(statics, min_size=2, max_size=4))
def test_statics_share_a_trace_exactly_when_they_are_alike(values):
    function, traces = counted(lambda each: S(None, spelled(each.s)))
    distinct = []
    for value in [*values, *copy.deepcopy(values)]:
        assert function(S(None, value)).s == spelled(value)
        if spelled(value) not in distinct:
            distinct.append(spelled(value))
    assert len(traces) == len(distinct)


@drawn(40, 300, root=roots)
def test_nothing_is_lost_by_either_flatten_callback(root):
    keyed, treedef = jax.tree.flatten_with_path(root)
    assert treedef == jax.tree.structure(root)
    assert len({path for path, _ in keyed}) == treedef.num_leaves
    rebuilt = round_trip(root)
    assert_equal(rebuilt, root)
    assert rebuilt == root
    for field in attrs.fields(type(root)):
        if field.metadata["static"] is True:
            assert spelled(getattr(rebuilt, field.name)) == spelled(
                getattr(root, field.name)
            )


@drawn(20, 200, root=roots)
def test_jit_ravel_and_pack_lose_nothing(root):
    check_pytree(root)
    vector, structure = lw.ravel(root)
    assert_equal(structure.unravel(vector), root)
    assert_equal(lw.pack(root).unpack(), root)
    assert_equal(tree.combine(*tree.partition(root)), root)
