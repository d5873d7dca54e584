import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise._core.leaves import path_text
from leafwise._select import prefix_places
from leafwise.optimize import minimize
from tests.foreign import each_library, network
from tests.select.test_selector import selected
from tests.support import Layer, Model, P, S, counted, model

WEIGHTS = tree.find(Layer, lambda layer: layer.w)


def is_matrix(value):
    return isinstance(value, jax.Array) and value.ndim > 1


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (WEIGHTS, [".layers[0].w", ".layers[1].w"]),
        (tree.find(is_matrix), [".layers[0].w"]),
        (tree.find(Layer | int, tree.find(is_matrix)), [".layers[0].w"]),
        (tree.find((int, Layer), Layer(False, True)), [".layers[0].b", ".layers[1].b"]),
        (tree.find(Model, lambda m: m.rate), [".rate"]),
        (
            tree.find(lambda x: getattr(x, "activation", "") == "relu", lambda x: x.b),
            [".layers[1].b"],
        ),
        (lambda m: WEIGHTS(m.layers[1:]), [".layers[1].w"]),
        (tree.find(str), []),
        (tree.find(bytes), []),
    ],
)
def test_what_is_found(selector, expected):
    assert selected(model(), selector) == expected


def test_only_the_outermost_match_counts():
    nested = [Layer(Layer(1.0)), P.A]
    assert tree.update(nested, WEIGHTS, 2.0) == [Layer(2.0), P.A]
    assert tree.update(nested, tree.find(P), P.B)[1] is P.B


@each_library
def test_statics_are_found_in_any_library(cls):
    edited = tree.apply(network(cls), tree.find(str), str.upper)
    assert (edited.name, edited.layers[0]["activation"]) == ("NET", "RELU")


def test_every_dropout_is_switched():
    net = [eqx.nn.Sequential([eqx.nn.Dropout(), eqx.nn.Identity()]), eqx.nn.Dropout(0.1)]
    switched = tree.update(net, tree.find(eqx.nn.Dropout, lambda d: d.inference), True)
    assert eqx.tree_equal(switched, eqx.nn.inference_mode(net))


def test_values_go_to_each_match():
    both = tree.find(S, lambda s: (s.x, s.s))
    assert tree.update([S(0, 0), S(1, 1)], both, (2, 3)) == [S(2, 3)] * 2
    assert (
        tree.update([S(0, 0), S(0, 1)], tree.find(S, lambda s: s.s), (2, 3))
        == [S(0, (2, 3))] * 2
    )


def test_under_jit_vmap_and_grad():
    def total(scale):
        scaled = tree.apply(model(), WEIGHTS, lambda w: scale * w)
        doubled = tree.apply(scaled, tree.find(is_matrix), lambda w: 2 * w)
        return sum(w.sum() for w in WEIGHTS(doubled))

    assert jax.jit(jax.vmap(jax.grad(total)))(jnp.ones(2)).tolist() == [18, 18]


@pytest.mark.parametrize(
    "match",
    [float, jax.Array, np.ndarray, eqx.is_array, lambda x: isinstance(x, float) and x > 0],
)
def test_a_search_that_a_trace_may_have_changed_is_refused(match):
    with pytest.raises(TypeError, match=r"can't tell whether \['dt'\] matches"):
        jax.jit(lambda t: tree.mask(t, tree.find(match)))({"dt": 0.5, "w": jnp.ones(2)})


@pytest.mark.parametrize("match", [(float, jax.Array), is_matrix, Layer, int, str])
def test_any_other_search_gives_the_same_in_a_trace_and_for_shapes(match):
    value = {"dt": 0.5, "k": jax.random.key(0), "layers": [Layer(jnp.ones((2, 2)))]}
    found = []
    shapes = jax.eval_shape(
        lambda t: found.append(selected(t, tree.find(match))) or t, value
    )
    assert (
        found == [selected(value, tree.find(match))] == [selected(shapes, tree.find(match))]
    )


def test_as_free():
    assert list(lw.ravel(model(), free=tree.find(is_matrix))[1].slices) == [".layers[0].w"]
    gradient = lw.filter_grad(lambda m: m.layers[1].w.sum() * m.rate, free=WEIGHTS)(model())
    assert [g.sum() for g in jax.tree.leaves(gradient)] == [0, 0, 2, 0, 0, 0]


def test_as_a_key_of_bounds():
    def loss(p):
        return sum((x + 1) ** 2 for x in jax.tree.leaves(p))

    start = {"layers": [Layer(1.0), Layer(2.0)], "c": 1.0}
    fit = minimize(loss, start, bounds={WEIGHTS: (0.5, None), "c": (0, None)})
    assert jax.tree.leaves(fit.params) == pytest.approx([0, 0.5, -1, 0.5, -1], abs=1e-3)


def test_keys_of_a_prefix_tree_may_be_selectors_but_not_overlap():
    def places(prefix):
        found = prefix_places(
            model(), prefix, lambda x: type(x) is int, "ints", partial=True
        )
        return {path_text(place.path): setting for place, setting in found}

    assert places({lambda m: m.rate: 1, tree.find(Layer): {"b": 2}}) == {
        ".rate": 1,
        ".layers[0].b": 2,
        ".layers[1].b": 2,
    }
    with pytest.raises(ValueError, match=r"\.layers\[.\]\.w is selected twice"):
        places({WEIGHTS: 1, "layers": 2})


def test_it_is_a_static_value():
    function, traces = counted(lambda m, s: tree.update(m, s, 0), lw.filter_jit)
    for _ in range(2):
        function(model(), tree.find(is_matrix))
    assert len(traces) == 1
    stored = pickle.dumps(tree.find(Layer, {"w": True, "b": False}))
    assert pickle.loads(stored) == tree.find(Layer, {"w": True, "b": False})
    assert b"_select" not in stored


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tree.find("Layer"), TypeError, "a class, a tuple of classes"),
        (lambda: tree.find(list[int]), TypeError, "a class, a tuple of classes"),
        (lambda: tree.find(Layer, "w"), TypeError, r"`lambda m: m\.w`"),
        (lambda: tree.find(lambda x: x.ndim > 1), TypeError, "the Model at the root"),
        (
            lambda: tree.find(lambda x: isinstance(x, jax.Array) and x > 0),
            TypeError,
            r"at \.layers\[0\]\.w",
        ),
        (
            lambda: tree.find(Layer, lambda x: x.v),
            AttributeError,
            r"\.layers\[0\] has no field 'v'",
        ),
        (
            lambda: tree.find(Layer, lambda x: x.activation),
            ValueError,
            r"\.layers\[0\]\.activation is static",
        ),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        tree.mask(model(), make())
