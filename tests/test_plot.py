import dataclasses
import io
import itertools
import re
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from tests.foreign import each_library, network
from tests.support import A, Layer, Model, P, S, model, run_python

matplotlib = pytest.importorskip("matplotlib", reason="needs the extra leafwise[plot]")

from matplotlib.backends.backend_agg import FigureCanvasAgg  # noqa: E402

from leafwise.plot import flattening  # noqa: E402


def lines(figure):
    """Read the figure as a person would: one string per line, left to right."""
    texts = sorted(figure.axes[0].texts, key=lambda text: text.get_position()[::-1])
    by_line = itertools.groupby(texts, lambda text: text.get_position()[1])
    return [" | ".join(text.get_text() for text in line) for _, line in by_line]


def read(obj, **options):
    return "\n".join(lines(flattening(obj, **options)))


def places(figure):
    """Give the slice of the vector that each drawn leaf has, by its path."""
    found = re.findall(
        r"leaf \S+ \| (\S+) \| .* \| \[(\d+):(\d+)\]", "\n".join(lines(figure))
    )
    return {path: slice(int(start), int(stop)) for path, start, stop in found}


def wide():
    return Model([Layer(np.ones(3), 0.0) for _ in range(1002)])


def deep():
    tree = np.ones(3)
    for _ in range(200):
        tree = {"inner": tree, "own": 1.0}
    return tree


def bushy(levels=6):
    return {key: bushy(levels - 1) for key in "abc"} if levels else np.ones(2)


def awkward():
    return {
        "$x^{$ \\frac\n": S(1.0, "$\\undefined$\ttab"),
        "long" * 100: S(1.0, "text " * 1000),
        "温度\x00": type("Odd$Name$\n" * 20, (), {})(),
    }


def test_a_class_of_ours():
    text = read(model())
    assert (
        ".layers | list\n[0] | Layer\n.w | leaf 0 | .layers[0].w | f32[2,3] | [0:6]" in text
    )
    assert ".activation | static | .layers[1].activation | 'relu' | in the treedef" in text
    assert ".scale | leaf 5 | .scale | f32[] | left out: trainable=False" in text
    assert "6 leaves, 3 statics | f32[11]" in text
    assert "the Model from the vector's 11 entries, 1 left-out leaf and the treedef" in text
    assert "olded" not in text
    assert {"flatten", "unflatten", "ravel", "unravel"} <= set(re.findall(r"\w+", text))


@dataclasses.dataclass
class Reordered:
    a: object
    b: object


jax.tree_util.register_dataclass(Reordered, ["b", "a"], [])


@pytest.mark.parametrize(
    "make",
    [
        model,
        lambda: {"z": np.ones(2), "a": 0.5, "n": 3, "e": P.B, "none": jnp.ones(0)},
        lambda: A(jnp.arange(3), ["relu", jnp.ones(2)]),
        lambda: Reordered(jnp.ones(2), jnp.ones(3)),
        lambda: eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)),
        lambda: lw.partial(jnp.add, jnp.ones(2), "text", x=2.0),
    ],
)
def test_places_are_those_of_ravel(make):
    obj = make()
    assert places(flattening(obj)) == lw.ravel(obj)[1].slices


def test_bars_are_to_scale():
    axes = flattening([np.ones(1), np.ones(3)]).axes[0]
    track, first, _, _, second = axes.patches[-5:]
    assert first.get_x() == track.get_x()
    assert first.get_width() == pytest.approx(track.get_width() / 4)
    assert second.get_x() == pytest.approx(first.get_x() + first.get_width())
    assert second.get_width() == pytest.approx(3 * first.get_width())


@each_library
def test_static_fields_of_any_library(cls):
    assert ".name | static | .name | 'net'" in read(network(cls))


class Plain:
    pass


class Broken:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("obj", "expected"),
    [
        (np.ones((3, 4), "f"), "array | leaf 0 | the root | f32[3,4] | [0:12]"),
        (Plain(), "Plain | leaf 0 | the root | <Plain> | left out: not numeric"),
        (Broken(), "<Broken>"),
        ({}, "dict | empty | the root | {}"),
        ([None], "[0] | empty | [0] | None"),
        ([3], "3 | left out: Python int"),
        ([P.B], "P.B | left out: enum"),
        ([jax.random.key(0)], "left out: PRNG key"),
        (jax.tree_util.Partial(len, 1.0), "(aux data) | static | the root | <built-in"),
        (lw.partial(len, 1.0), "static | .__wrapped__ | <built-in function len>"),
        (lw.PyTreeProxy(types.SimpleNamespace(n="cube")), "static | .n | 'cube'"),
        (lw.PyTreeProxy([np.ones(2), "relu"]), "static | [1] | 'relu'"),
        ([jnp.ones(2, jnp.float8_e4m3fn), 1.0], "ravel refuses this tree"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_any_object(obj, expected):
    assert expected in read(obj)


def test_tracers_abstract_and_deleted_arrays_have_the_same_places():
    expected = lw.ravel(model())[1].slices
    figures = [flattening(jax.eval_shape(model))]
    jax.jit(lambda tree: figures.append(flattening(tree)))(model())
    gone = model()
    gone.layers[0].w.delete()
    figures.append(flattening(gone))
    assert [places(figure) for figure in figures] == [expected] * 3
    huge = jax.ShapeDtypeStruct((10**6, 10**6), "f")
    assert places(flattening([huge, 1.0]))["[1]"] == slice(10**12, 10**12 + 1)


def test_a_wide_tree_says_what_it_folds():
    fold = ".layers[2] … [1000] | 1,998 leaves, 999 statics | [8:4004]"
    figure = flattening(wide(), max_rows=18)
    text = "\n".join(lines(figure))
    assert f"… 999 more | folded | {fold}" in text
    assert "Folded into 1 row: 1,998 leaves, 999 statics." in text
    assert places(figure)[".layers[1001].w"] == slice(4004, 4007)


def test_a_deep_tree_says_what_it_folds():
    assert "189 leaves in 188 levels | [0:191]" in read(deep())


@pytest.mark.parametrize("make", [deep, bushy, lambda: [bushy(2)] * 30])
@pytest.mark.parametrize("max_rows", [5, 6, 23, 40])
def test_folded_rows_still_cover_the_vector(make, max_rows):
    found = lines(flattening(make(), max_rows=max_rows))
    first = next(n for n, line in enumerate(found) if line.startswith("unflatten")) + 1
    rows = found[first:-2]
    assert len(rows) <= max_rows
    ends = [int(n) for pair in re.findall(r"\[(\d+):(\d+)\]", "".join(rows)) for n in pair]
    assert ends[0] == 0
    assert ends[1:-1:2] == ends[2::2]
    assert ends[-1] == sum(map(np.size, jax.tree.leaves(make())))


def test_a_tree_that_fits_is_not_folded():
    assert "olded" not in read([1.0] * 39)
    assert "… 2 more" in read([1.0] * 40)


@pytest.mark.parametrize("make", [model, wide, deep, bushy, awkward, dict, Plain])
def test_no_text_overlaps_or_leaves_the_figure(make):
    figure = flattening(make())
    renderer = FigureCanvasAgg(figure).get_renderer()
    boxes = [text.get_window_extent(renderer) for text in figure.axes[0].texts]
    low, high = np.moveaxis([box.get_points() for box in boxes], 1, 0)
    begins_before = (low[:, None] <= high).all(-1)
    assert (begins_before & begins_before.T).sum() == len(boxes)  # Each meets only itself.
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert max(figure.get_size_inches()) < 18


def test_text_stays_text_whatever_the_style():
    settings = {"text.usetex": True, "font.size": 30, "figure.autolayout": True}
    with matplotlib.rc_context(settings):
        figure = flattening(awkward())
        for kind in ("png", "svg"):
            figure.savefig(io.BytesIO(), format=kind)
    text = "\n".join(lines(figure))
    assert r"['$x^{$ \\frac\n'].s | '$\\undefined$\ttab'" in text
    assert r"['\u6e29\u5ea6\x00']" in text
    assert re.search(r"\['longlong\w*…\w*long'\]", text)


def test_a_notebook_can_show_it():
    assert flattening([1.0])._repr_png_().startswith(b"\x89PNG")


def test_mistakes():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match=r"cycle: \[0\]"):
        flattening(loop)
    with pytest.raises(ValueError, match="max_rows is 2"):
        flattening([], max_rows=2)


def test_neither_torch_nor_pyplot_is_imported():
    code = """
        import sys
        from leafwise.plot import flattening

        flattening({"a": 1.0})
        assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
    """
    run_python(code)


def test_a_warp_array_is_a_static_handle():
    wp = pytest.importorskip("warp", reason="needs the extra leafwise[warp]")
    assert "[0] | static | [0] | array(shape=(3,)" in read([wp.zeros(3)])


def test_tensors_and_classes_that_only_torch_knows():
    torch = pytest.importorskip("torch", reason="needs the extra leafwise[torch]")
    pytree = torch.utils._pytree

    class Output(dict):
        pass

    class Keyless(list):
        pass

    pytree.register_pytree_node(
        Output,
        lambda d: (list(d.values()), list(d)),
        lambda values, keys: Output(zip(keys, values, strict=True)),
        flatten_with_keys_fn=lambda d: ([(pytree.MappingKey(k), d[k]) for k in d], list(d)),
    )
    pytree.register_pytree_node(
        Keyless, lambda x: (list(x), "tag"), lambda x, _: Keyless(x)
    )
    inner = Layer(torch.ones(2, dtype=torch.bfloat16), Keyless([torch.ones(4)]))
    output = Output(z=torch.zeros(2, 5, 8), a=inner)
    figure = flattening(output)
    assert places(figure) == {
        "['z']": slice(0, 80),
        "['a'].w": slice(80, 82),
        "['a'].b[0]": slice(82, 86),
    }
    text = "\n".join(lines(figure))
    assert "Output\n['z'] | leaf 0 | ['z'] | Tensor f32[2,5,8]" in text
    assert text.count("(aux data)") == text.count("'tag'") == 1
    assert "would have as JAX arrays" in text
    output["again"] = [output]
    with pytest.raises(ValueError, match="Output holds a cycle"):
        flattening(output)
