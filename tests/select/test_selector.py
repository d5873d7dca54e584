import collections

import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from leafwise import tree
from tests.support import Layer, Model, model


def selected(value, selector):
    mask = tree.mask(value, selector)
    return [
        jax.tree_util.keystr(path) for path, on in jax.tree.leaves_with_path(mask) if on
    ]


@lw.frozen
class Stack:
    layers: list

    @property
    def head(self):
        return self.layers[-1]

    def __getitem__(self, index):
        return self.layers[index]

    def __call__(self):
        pass


@jax.tree_util.register_pytree_node_class
class Keyless:
    def __init__(self, a, b):
        self.a, self.b = a, b

    def tree_flatten(self):
        return (self.a, self.b), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (lambda s: s.head, [".layers[1]"]),
        (lambda s: s[0].w, [".layers[0].w"]),
        (
            lambda s: [each.w for each in s.layers if isinstance(each, Layer)],
            [".layers[0].w"],
        ),
        (lambda s: (s.layers[i] for i in range(1, len(s.layers))), [".layers[1]"]),
        (Stack([False, True]), [".layers[1]"]),
        (lambda s: (), []),
    ],
)
def test_what_a_selector_may_do(selector, expected):
    assert selected(Stack([Layer(1.0, 2.0), 3.0]), selector) == expected


def test_dicts_named_tuples_and_nodes_without_keys():
    pair = collections.namedtuple("Pair", "a b")(1, {"x": 2, "y": 3})
    assert selected(pair, lambda p: (p[0], [v for k, v in p.b.items() if k != "x"])) == [
        ".a",
        ".b['y']",
    ]
    assert tree.update(Keyless(1, [2]), lambda k: k.b[0], 5).b == [5]


@pytest.mark.parametrize(
    ("selector", "error", "message"),
    [
        (
            lambda m: m.layers[0].activaton,
            AttributeError,
            r"\.layers\[0\] has no field 'activaton'\. Did you mean 'activation'",
        ),
        (lambda m: m.layers[2], IndexError, "selector for the root"),
        (lambda m: m.layers[0].w[0], TypeError, "no part of the tree. Return whole parts"),
        (lambda m: m.rate * 2, TypeError, "no part of the tree"),
        (lambda m: jnp.ones(1), TypeError, "no part of the tree"),
        (lambda m: None, TypeError, "no part of the tree"),
        (
            lambda m: m.layers[0].w.at[0].set(1.0),
            TypeError,
            r"no part of the tree.*tree\.apply\(.*lambda w: w\.at\[0\]\.set",
        ),
        ("rate", TypeError, r"A name is no selector.*`lambda m: m\.rate`"),
        (["rate", "scale"], TypeError, r"`lambda m: \(m\.rate, m\.scale\)`"),
        (3, TypeError, "prefix tree of bools"),
        (Model(True), TypeError, r"bools, got .* at \.rate"),
        ({"rat": True}, ValueError, "Did you mean 'rate'"),
        ({"rate": True}, ValueError, r"lacks \.layers"),
        (Model([True], True, True), ValueError, r"lacks \.layers\[1\]"),
    ],
)
def test_errors_name_the_path(selector, error, message):
    with pytest.raises(error, match=message):
        tree.mask(model(), selector)


def test_is_none_and_shapes_may_choose():
    layers = [Layer(jnp.ones((2, 2)), None), Layer(jnp.ones(2), 1.0)]
    assert selected(layers, lambda ls: [each.w for each in ls if each.b is not None]) == [
        "[1].w"
    ]
    assert selected(layers, lambda ls: [each.w for each in ls if each.w.ndim > 1]) == [
        "[0].w"
    ]
    assert tree.update(layers, lambda ls: [each.b for each in ls], 5)[0].b == 5
    optional = [None, Layer(1.0)]
    assert selected(optional, lambda ls: [x.w for x in ls if x is not None]) == ["[1].w"]
    with pytest.raises(TypeError, match="with `is`"):
        tree.update(layers, lambda ls: [each.b for each in ls if each.b is None], 5)


def test_a_misspelt_key_gets_a_suggestion():
    with pytest.raises(LookupError, match="Did you mean 'weight'"):
        tree.update({"weight": 1}, lambda d: d["wieght"], 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda d: tree.update(d, "w", 2.0),
        lambda d: lw.ravel(d, free=["w"]),
        lambda d: lw.filter_grad(lambda d: d["w"], free="w")(d),
    ],
)
def test_a_key_as_a_selector_gets_its_function(use):
    with pytest.raises(TypeError, match=r"`lambda m: m\['w'\]`"):
        use({"w": 1.0})
