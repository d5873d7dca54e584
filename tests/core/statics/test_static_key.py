"""The static key against a naive deep comparison, over pairs that differ in one place."""

import collections
import dataclasses

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw
from tests.support import P, S, round_trip  # noqa: F401  The recipes name P.

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


class Tagged(np.ndarray):
    pass


class Name(str):
    pass


class Options(dict):
    __getattr__ = dict.__getitem__


def tagged(value, tag):
    vars(value)["tag"] = tag
    return value


# A recipe is a tuple of a builder's name and its parts, so that it builds fresh values.
ATOMS = [
    *["None", "True", "False", "0", "1", "1.0", "0.0", "-0.0", "float('nan')", "1j", "..."],
    *["'a'", "''", "b'a'", "len", "int", "P.A", "P.B", "range(1)", "Name('a')"],
    *["np.float32(1)", "np.float64(1)", "np.int8(1)", "np.dtype('f4')", "np.str_('a')"],
]
ARRAYS = [
    "np.ones(1)",
    "np.ones((1, 1))",
    "np.ones(1, 'f4')",
    "np.zeros(1)",
    "-np.zeros(1)",
]
BUILDERS = {
    "tuple": tuple,
    "frozenset": frozenset,
    "pair": lambda parts: Pair(tuple(parts[:1]), tuple(parts[1:])),
    "box": lambda parts: Box(tuple(parts)),
    "set": set,
    "list": list,
    "deque": collections.deque,
    "dict": lambda parts: dict(enumerate(parts)),
    "keys": dict.fromkeys,
    "ordered": lambda parts: collections.OrderedDict(enumerate(parts)),
    "options": lambda parts: Options(enumerate(parts)),
    "array": lambda parts: tagged(np.ones(1).view(Tagged), parts),
    "name": lambda parts: tagged(Name("a"), parts),
    "attribute": lambda parts: tagged(Options(), parts),
}
# A set drops or reorders equal items, so its own `==` must be safe to run on them.
SET_ITEMS = st.sampled_from(ATOMS[:14])
SETS = ("set", "frozenset", "keys")


def nodes(parts):
    others = st.sampled_from([name for name in BUILDERS if name not in SETS])
    return st.tuples(others, st.lists(parts, max_size=3)) | st.tuples(
        st.sampled_from(SETS), st.lists(SET_ITEMS, max_size=3)
    )


RECIPES = st.recursive(st.sampled_from(ATOMS + ARRAYS), nodes, max_leaves=6)


def build(recipe):
    if type(recipe) is str:
        return eval(recipe)
    return BUILDERS[recipe[0]]([build(part) for part in recipe[1]])


@st.composite
def changed(draw, recipe):
    """Replace, add or drop one part, or change the kind of one node."""
    if type(recipe) is str:
        return draw(st.sampled_from(ATOMS + ARRAYS))
    kind, parts = recipe
    at = draw(st.integers(0, len(parts)))
    new = SET_ITEMS if kind in SETS else changed(parts[at] if parts[at:] else "0")
    edit = draw(st.sampled_from(["replace", "replace", "drop", "kind"]))
    if edit == "kind":
        return draw(st.sampled_from([k for k in BUILDERS if k not in SETS])), parts
    return kind, [
        *parts[:at],
        *([draw(new)] if edit == "replace" else []),
        *parts[at + 1 :],
    ]


def spelled(value):
    """Write out all of a value, with the type of each part."""
    cls = type(value)
    if isinstance(value, np.ndarray):
        content = value.dtype.str, value.shape, repr(value.tolist())
    elif isinstance(value, (set, frozenset)):
        content = sorted(map(spelled, value))
    elif isinstance(value, dict):
        content = [(spelled(key), spelled(item)) for key, item in value.items()]
    elif isinstance(value, (tuple, list, collections.deque)):
        content = list(map(spelled, value))
    else:
        content = "" if cls is Box else repr(value)
    attributes = spelled(vars(value)) if cls in (Box, Tagged, Name, Options) else None
    return f"{cls.__name__}({content}, {attributes})"


@settings(max_examples=400)
@given(RECIPES, st.data())
def test_keys_are_equal_exactly_if_the_values_are_the_same(recipe, data):
    first, again, other = map(build, (recipe, recipe, data.draw(changed(recipe))))
    ours, same, theirs = (jax.tree.structure(S(None, v)) for v in (first, again, other))
    assert ours == same
    assert (ours == theirs) == (spelled(first) == spelled(other))


@settings(max_examples=200)
@given(RECIPES)
def test_a_static_comes_back_whole(recipe):
    original = S(None, build(recipe))
    back = round_trip(round_trip(original))
    assert spelled(back.s) == spelled(build(recipe))
    assert jax.tree.structure(back) == jax.tree.structure(original)


@given(RECIPES)
def test_any_static_serves_as_a_default(recipe):
    cls = lw.define(type("WithDefault", (), {"s": lw.static(default=build(recipe))}))
    first = cls()
    assert spelled(first.s) == spelled(build(recipe))
    if isinstance(first.s, (list, set, dict, collections.deque)):
        type(first.s).clear(first.s)
    assert spelled(cls().s) == spelled(build(recipe))
