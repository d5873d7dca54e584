"""A load into `like` gives what was saved, or lists the differences."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from leafwise import checkpoint
from tests.checkpoint.trees import assert_same, x
from tests.support import A, Layer, Model, P, S


def refusal(file, like, **options):
    with pytest.raises(ValueError, match=file.name) as caught:
        checkpoint.load(file, like, **options)
    return str(caught.value)


def test_one_error_lists_every_difference_with_both_values(path):
    saved = {
        "dt": S(x(1), 1.0),
        "rate": 2.75,
        "clock": np.float64(1700000000.25),
        "best": x(1),
        "shape": x(1),
        "old": x(1),
        "kind": A(x(1), x(1)),
        "key": jax.random.key(0),
        "role": A(x(1), 1.0),
        "table": {1: x(1)},
    }
    like = {
        "dt": S(x(1), 1000.0),
        "rate": jnp.int32(0),
        "clock": jnp.float32(0),
        "best": None,
        "shape": jnp.zeros(3),
        "new": x(1),
        "kind": [x(1), x(1)],
        "key": jax.random.key(0, impl="rbg"),
        "role": A(x(1), jnp.float32(1)),
        "table": {"1": x(1)},
    }
    checkpoint.save(path, saved)
    lines = refusal(path, like).splitlines()
    assert {
        "  dt.s: saved 1.0, like has 1000.0",
        "  rate: saved the number 2.75, like has int32[]",
        "  clock: saved float64[], like has float32[]",
        "  best: saved float32[2], like has None",
        "  shape: saved float32[2], like has float32[3]",
        "  old: saved float32[2], like has nothing",
        "  new: saved nothing, like has float32[2]",
        "  kind: saved a A, like has a list",
        "  key: saved key<threefry2x32>[], like has key<rbg>[]",
        "  role.s: saved 1.0, like has float32[]",
        "  table: saved the key 1, like has '1'",
    } <= set(lines)


PARTS = st.sampled_from(
    [
        *(x(1), jnp.ones(3), jnp.ones(2, int), None, "a", "b", [], (), [x(1)], P.A),
        *(S(x(1), 1), S(x(1), 1.0), S(x(1), True), S(x(1), jnp.sin), S(x(1), jnp.cos)),
        *(A(x(1), 1), A(x(1), x(1)), {"x": x(1), "s": x(1)}, {1: x(1)}, {"1": x(1)}),
    ]
)


@given(saved=st.tuples(PARTS, PARTS), like=st.tuples(PARTS, PARTS), side=st.booleans())
def test_a_load_is_refused_exactly_if_the_trees_differ(saved, like, side, file):
    like = (saved[0], like[1]) if side else like
    checkpoint.save(file, saved)
    if lw.tree.diff(saved, like):
        assert "differs from `like`" in refusal(file, like)
    else:
        assert_same(checkpoint.load(file, like), saved)


def test_statics_says_which_side_wins(file):
    checkpoint.save(file, [S(x(1), 1.0), A(x(1), [x(1), jnp.tanh])])
    like = [S(x(0), 2.0), A(x(0), [x(0), jnp.sin])]
    saved, own = (checkpoint.load(file, like, statics=s) for s in ("saved", "like"))
    assert_same(saved, [S(x(1), 1.0), A(x(1), [x(1), jnp.tanh])])
    assert_same(own, [S(x(1), 2.0), A(x(1), [x(1), jnp.sin])])


def test_members_load_by_name(path):
    old = lw.Enum("Phase", "WARMUP TRAIN DONE")
    new = lw.Enum("Phase", "SETUP WARMUP TRAIN")
    checkpoint.save(path, [old.TRAIN, old(jnp.array([1, 0])), old(np.array([0], "int32"))])
    like = [new.SETUP, new(jnp.zeros(2, int)), new(jnp.zeros(1, int))]
    member, batch, hosted = checkpoint.load(path, like)
    assert member is new.TRAIN
    assert batch.tolist() + hosted.tolist() == [new.TRAIN, new.WARMUP, new.WARMUP]
    checkpoint.save(path, {"phases": old(jnp.array([2, 0]))})
    assert "phases holds DONE" in refusal(path, {"phases": like[1]})


def test_a_packed_tree_loads_by_the_names_of_its_leaves(file):
    before, after = (
        lw.frozen(type("Pair", (), {"__annotations__": dict.fromkeys(names, object)}))
        for names in ("ab", "ba")
    )
    checkpoint.save(file, lw.pack(before(a=x(1), b=x(2))))
    loaded = checkpoint.load(file, lw.pack(after(x(0), x(0))))
    assert_same(loaded, lw.pack(after(a=x(1), b=x(2))))
    assert_same(checkpoint.load(file, after(x(0), x(0))), after(a=x(1), b=x(2)))


def test_only_loads_some_parts_and_keeps_the_rest(path):
    checkpoint.save(path, Model([Layer(x(1)), Layer(x(2))], name="old"))
    like = Model([Layer(x(0)), Layer(jnp.zeros(5)), Layer(x(0))], name=threading.Lock())
    loaded = checkpoint.load(path, like, only=lambda m: m.layers[0])
    assert_same(loaded, lw.tree.update(like, lambda m: m.layers[0].w, x(1)))
    assert loaded.layers[1] is like.layers[1]
    assert "layers.1.w: saved" in refusal(path, like, only=lambda m: m.layers[:2])


@pytest.mark.parametrize(
    "rename",
    [
        {"net": "layers", "net.1": "head", "scale": None},
        {"net.0.": "layers.0.", "net.1": "head", "scale": None},
        lambda name: (
            None
            if name == "scale"
            else name.replace("net.1", "head").replace("net", "layers")
        ),
    ],
)
def test_rename(rename, file):
    checkpoint.save(file, {"net": [Layer(x(1)), Layer(x(2))], "scale": 1.0, "netto": x(3)})
    like = {"layers": [Layer(x(0))], "head": Layer(x(0))}
    other = "layersto" if callable(rename) else "netto"
    loaded = checkpoint.load(file, like | {other: x(0)}, rename=rename)
    assert_same(loaded, {"layers": [Layer(x(1))], "head": Layer(x(2)), other: x(3)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"wieght": "w"}}, "Did you mean 'weight'"),
        ({"rename": {"weight": "bias"}}, "both 'weight' and 'bias'"),
        ({"statics": "mine"}, "'check', 'saved' or 'like'"),
        ({"like": None, "only": lambda m: m}, "need a tree as like="),
    ],
)
def test_bad_arguments(options, message, file):
    tree = {"weight": x(1), "bias": x(2)}
    checkpoint.save(file, tree)
    with pytest.raises(ValueError, match=message):
        checkpoint.load(file, **{"like": tree, **options})


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_arrays_are_placed_as_like_says(kind, path):
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType[kind],))
    rows = jax.NamedSharding(mesh, jax.P("rows"))

    def state(n):
        keys = jax.random.split(jax.random.key(n), 4)
        tree = {"w": jnp.arange(8.0) * n, "keys": keys, "weak": jnp.full(4, 1.0 * n)}
        return jax.device_put(tree | {"phases": P(jnp.full(4, n))}, rows)

    checkpoint.save(path, state(1))
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=rows), state(0)
    )
    loaded = [checkpoint.load(path, state(0)), checkpoint.load(path, shapes)]
    with jax.set_mesh(mesh):
        traced = checkpoint.load(path, jax.eval_shape(lambda tree: tree, state(0)))
    for tree in [*loaded, traced]:
        assert_same(tree, state(1))
    for tree in [*loaded, *[traced] * (kind == "Explicit")]:
        assert all(a.sharding.is_equivalent_to(rows, 1) for a in jax.tree.leaves(tree))


def test_a_selection_of_nothing_is_refused():
    like = {"w": jnp.zeros(2)}
    with pytest.raises(ValueError, match="only= selects no part"):
        checkpoint.from_dict(like, {"w": jnp.ones(2)}, only=lambda _: [])


def test_a_part_is_taken_out_of_a_state(tmp_path):
    checkpoint.save(
        path := tmp_path / "s.safetensors", {"m": {"w": jnp.ones(2)}, "step": 1}
    )
    loaded = checkpoint.load(path, {"w": jnp.zeros(2)}, rename={"m": "", "": None})
    assert loaded["w"].tolist() == [1, 1]
