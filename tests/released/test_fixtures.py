"""Files that earlier releases stored still open, and hold nothing private."""

import pickle
import pickletools
import re

import jax
import orbax.checkpoint as ocp
import pytest

import leafwise as lw
from leafwise import checkpoint
from tests.fixtures import classes
from tests.support import ROOT, run_python

RELEASES = sorted((ROOT / "tests" / "fixtures").glob("v*"))
PICKLES = sorted((ROOT / "tests" / "fixtures").glob("*/pickles/*"))

each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)

PRIVATE = re.compile(rb"leafwise(\.\w+)*\._|leafwise generated|_leafwise|_attrs_")
SOURCE_PATH = re.compile(rb"\.py\b|site-packages|/(home|Users|root|tmp|usr|opt|var)/")
# What JAX, NumPy and the standard library write for their own objects.
FOREIGN = {"_reconstruct", "_reconstruct_array", "_reconstructor", "_frombuffer"}


def assert_same(loaded, expected):
    assert jax.tree.structure(loaded) == jax.tree.structure(expected)
    assert not lw.tree.diff(loaded, expected)


def stored(folder, name):
    return pickle.loads((folder / "pickles" / f"{name}.pickle").read_bytes())


def test_each_value_is_stored():
    assert {file.stem for file in PICKLES} == classes.pickled_values().keys()


@pytest.mark.parametrize("file", PICKLES, ids=lambda file: f"{file.parts[-3]}-{file.stem}")
def test_a_pickle_opens(file):
    assert_same(pickle.loads(file.read_bytes()), classes.pickled_values()[file.stem])


@each_release
def test_what_was_unpickled_works(folder):
    assert stored(folder, "members")[0] is classes.Phase.DONE
    assert set(stored(folder, "frozen")) == set(classes.pickled_values()["frozen"])
    assert stored(folder, "partial")(2.0).tolist() == [0, 2]
    assert stored(folder, "structure").unravel([1, 2, 3, 4])["mixed"].extra[0][1] == 4
    assert stored(folder, "packed").unpack()["key"] == jax.random.key(7)
    assert lw.tree.combine([1, 2, None, None], stored(folder, "aux_data"))[1:] == [
        "leaf",
        2,
    ]
    treedef = stored(folder, "treedef")
    assert treedef.unflatten(range(treedef.num_leaves))[0].extra == [1, "relu", 0.5]


@each_release
def test_the_checkpoint_opens(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(folder / "checkpoint", classes.state())
    assert_same(restored, classes.saved_state())
    assert_same(checkpoint.load(folder / "checkpoint", classes.state()), restored)


@each_release
def test_the_program_runs(folder):
    solver = jax.export.deserialize(bytearray((folder / "solver.exported").read_bytes()))
    start = classes.state(target=9.0)
    result = solver.call(start)
    assert result.x == 3
    assert result.phase is classes.Phase.DONE
    assert_same(result, classes.solve(start))


def assert_nothing_private(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    contents = {str(file.relative_to(folder)): file.read_bytes() for file in files}
    solver = jax.export.deserialize(bytearray(contents["solver.exported"]))
    contents["the program's text"] = solver.mlir_module().encode()
    for name, content in contents.items():
        assert not PRIVATE.search(name.encode() + b" " + content), name
        assert not SOURCE_PATH.search(content), name
        assert str(folder).encode() not in content, name
        assert b"\x28\xb5\x2f\xfd" not in content, f"{name} is compressed"
        if name.endswith(".pickle"):
            words = {x for _, x, _ in pickletools.genops(content) if type(x) is str}
            assert {word for word in words if re.match("_[^_]", word)} <= FOREIGN, name


@each_release
def test_the_stored_files_hold_nothing_private(folder):
    assert_nothing_private(folder)


def test_what_this_release_writes_opens_here_and_holds_nothing_private(tmp_path):
    code = """
        import pathlib, sys
        from tests.fixtures.write import write
        write(pathlib.Path(sys.argv[1]))
    """
    run_python(code, tmp_path)
    assert_nothing_private(tmp_path)
    for name, expected in classes.pickled_values().items():
        assert_same(stored(tmp_path, name), expected)
    test_what_was_unpickled_works(tmp_path)
    test_the_checkpoint_opens(tmp_path)
    test_the_program_runs(tmp_path)
