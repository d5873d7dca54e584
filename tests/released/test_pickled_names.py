"""Pickles that name private modules of a release still open. New ones name none."""

import functools
import importlib
import io
import pickle

import jax
import numpy as np
import pytest

import leafwise as lw
from tests.fixtures import classes, named
from tests.support import ROOT, run_python

STORED = ROOT / "tests" / "fixtures" / "private_names" / "v0.1"
FORMATS = {
    "format 1": STORED,
    "format 2": ROOT / "tests" / "fixtures" / "format2" / "named",
}

each_module = pytest.mark.parametrize("suffix", [*named.MODULES, *named.OPTIONAL])


@pytest.fixture(scope="module")
def values():
    return named.values()


@pytest.fixture(params=[*FORMATS, "current"])
def load(request, values):
    if folder := FORMATS.get(request.param):
        return lambda name: pickle.loads((folder / f"{name}.pickle").read_bytes())
    return lambda name: pickle.loads(pickle.dumps(values[name]))


def private_modules(content):
    modules = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Listing(io.BytesIO(content)).load()
    return {name for name in modules if name.startswith("leafwise") and "._" in name}


def need(suffix):
    if suffix in named.OPTIONAL:
        pytest.importorskip(named.OPTIONAL[suffix])


@each_module
@pytest.mark.parametrize("folder", FORMATS.values(), ids=FORMATS)
def test_a_released_pickle_of_a_public_object_gives_that_object(suffix, folder):
    need(suffix)
    module = importlib.import_module(f"leafwise{suffix}")
    loaded = pickle.loads((folder / f"objects{suffix}.pickle").read_bytes())
    assert loaded
    for name, value in loaded.items():
        assert value is functools.reduce(getattr, name.split("."), module), name


@each_module
def test_a_public_object_pickles_by_a_public_name(suffix):
    need(suffix)
    for name, value in named.public_objects(suffix).items():
        assert not private_modules(pickle.dumps(value)), name
        assert pickle.loads(pickle.dumps(value)) is value


def test_what_the_public_functions_give_pickles_by_public_names(values):
    assert private_modules((STORED / "jitted.pickle").read_bytes()) == {"leafwise._jit"}
    for name, value in values.items():
        assert not private_modules(pickle.dumps(value)), name


def test_a_released_pickle_opens_before_leafwise_is_imported():
    code = """
        import pathlib, pickle, sys
        print(pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()))
    """
    assert "f32[2]" in run_python(code, STORED / "summary.pickle")


def test_functions(load):
    for jitted in load("jitted"):
        assert jitted(2.0, jax.numpy.ones(2), "m").tolist() == [2, 2]
    plain, choose = load("held_functions")
    assert plain.unit is lw.ravel
    assert choose(1.0, 2.0) == 1


def test_texts(load):
    assert load("summary") == lw.tree.summary({"w": np.ones(2, np.float32)})
    assert repr(load("fit_summary")).startswith("name ")
    assert load("differences") == lw.tree.diff({"a": 1.0}, {"a": 2.0})


def test_treedefs(load):
    vector, structure = lw.ravel(named.parameters())
    for name, node in [("structure", structure), ("packed", lw.pack(named.parameters()))]:
        leaves, treedef = jax.tree.flatten(node)
        assert load(f"{name}_treedef") == treedef
        loaded = load(f"{name}_treedef").unflatten(leaves)
        tree = loaded.unpack() if name == "packed" else loaded.unravel(vector)
        assert not lw.tree.diff(tree, named.parameters())


def test_fits(load):
    fits = load("fits")
    for name in ("least_squares", "minimize"):
        assert fits[name].success
        assert fits[name].params == pytest.approx({"a": 2, "b": 1, "held": 3}, rel=1e-3)
        assert "['held']" in fits[name].summary()
        assert "success: True" in repr(fits[name])
    assert fits["least_squares"].stderr["a"] == pytest.approx(0.03**0.5, rel=1e-3)
    assert fits["least_squares"].cov[0, 0] == pytest.approx(0.03, rel=1e-3)
    assert fits["root"].aux == pytest.approx(6)


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # torch's own pickle.
def test_a_torch_treespec():
    torch = pytest.importorskip("torch")
    from leafwise.torch import registered

    current = named.torch_values()["torch_treespec"]
    with registered(classes.Plain):
        assert not private_modules(current)
        stored = [
            (each / "torch_treespec.pickle").read_bytes() for each in FORMATS.values()
        ]
        for content in (*stored, current):
            plain = pickle.loads(content).unflatten([torch.ones(2), torch.zeros(1)])
            assert plain.unit == ("m", -0.0)
            assert plain.extra == [0, "relu", 0.5]
