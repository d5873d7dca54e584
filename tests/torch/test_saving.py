import dataclasses
import enum
import io
import pathlib
import re
import zipfile

import pytest

import leafwise as lw
from tests.support import ROOT, run_python

torch = pytest.importorskip("torch")

import torch.utils._pytree as pytree  # noqa: E402

from leafwise._encoding import dumps, loads  # noqa: E402
from leafwise.torch import (  # noqa: E402
    make_flattening_function_for_dataclass,
    register_class_flattening,
    registered,
    unregister_class_flattening,
)
from tests.torch import classes as c  # noqa: E402
from tests.torch import saved_program  # noqa: E402

FIXTURE = pathlib.Path(__file__).with_name("saved_program.pt2")
PRIVATE = re.compile(rb"leafwise[\w.]*\._")


def contents(file):
    with zipfile.ZipFile(file) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


def test_new_programs_and_the_fixture_run_in_a_fresh_process_without_full_pickle(tmp_path):
    files = [tmp_path / "strict.pt2", tmp_path / "non_strict.pt2"]
    with registered(*c.EVERY):
        for file, strict in zip(files, (True, False), strict=True):
            torch.export.save(saved_program.export(strict), file)
            assert not PRIVATE.search(contents(file))
    code = """
        import sys
        import torch
        from leafwise.torch import registered
        from tests.torch import classes as c
        from tests.torch.saved_program import STATICS, example

        with registered(*c.EVERY):
            for file in sys.argv[1:]:
                program = torch.export.load(file)
                c.assert_same(program.example_inputs[0][0], example())
                other = example(5, c.Phase.RUN)
                result = program.module()(other)
                c.assert_same(result, c.step(other))
                assert repr(result.name) == repr(STATICS)
                assert result.extra[0]["b"].phase is c.Phase.RUN
    """
    # With this variable, the fall-back reads as strictly as the first try, and fails too.
    run_python(code, FIXTURE, *files, env={"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"})


def test_the_fixture_holds_no_private_name_and_no_path():
    stored = contents(FIXTURE)
    assert b"leafwise.torch\nload_node" in stored
    assert not PRIVATE.search(stored)
    assert str(ROOT).encode() not in stored
    assert b"site-packages" not in stored


def save(value):
    file = io.BytesIO()
    torch.export.save(torch.export.export(c.Call(lambda v: v), (value,)), file)
    file.seek(0)
    return file


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"scale": lambda x: x}, r"Inner\.scale"),
        ({"extra": object()}, r"Outer\.extra"),
        ({"extra": [torch.ones(1), object()]}, r"Outer\.extra\[1\]"),
    ],
)
def test_a_static_that_cannot_be_saved_is_refused_by_field(options, field):
    with (
        registered(*c.EVERY),
        pytest.raises(Exception, match=f"{field} can't be serialized"),
    ):
        save(c.outer(**options))


@pytest.mark.parametrize("value", [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")])
def test_torch_values_are_saved_as_statics(value):
    with registered(c.Inner):
        spec = pytree.tree_structure(c.Inner(0, value))
        assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec


@pytest.mark.parametrize("generated", [True, False])
def test_given_callbacks_save_their_context_exactly(generated):
    flatten, _, unflatten = make_flattening_function_for_dataclass(c.Record, set())
    if not generated:
        flatten, unflatten = lambda r: ([r.x], r.unit), lambda v, unit: c.Record(*v, unit)
    register_class_flattening(c.Record, flatten, unflatten)
    try:
        record = c.Record(torch.ones(2), (1.0, ("m",)))
        assert torch.export.load(save(record)).module()(record).unit == (1.0, ("m",))
    finally:
        unregister_class_flattening(c.Record)


def point(*fields):
    return dataclasses.make_dataclass("Point", fields)


def test_a_class_whose_fields_changed_is_refused():
    with registered(old := point("x", "y")):
        text = pytree.treespec_dumps(pytree.tree_structure(old(0, 0)))
        assert pytree.treespec_loads(text).type is old
    with (
        registered(point("y", "x")),
        pytest.raises(ValueError, match="Point was saved with"),
    ):
        pytree.treespec_loads(text)


def test_an_enum_whose_values_changed_is_refused():
    def mode(start):
        class Mode(lw.Enum):
            A = start
            B = enum.auto()

        return Mode

    with registered(old := mode(0)):
        text = pytree.treespec_dumps(pytree.tree_structure(old.A))
    with registered(mode(1)), pytest.raises(ValueError, match="Mode was saved with"):
        pytree.treespec_loads(text)


def test_the_later_of_two_classes_with_one_name_owns_it():
    old, new = point("x"), point("x")
    with registered(old):
        spec = pytree.tree_structure(old(0))
        with registered(new), pytest.raises(TypeError, match="another class of that name"):
            pytree.treespec_dumps(spec)
        assert pytree.treespec_loads(pytree.treespec_dumps(spec)).type is old


def test_a_built_in_function_of_torch_is_stored_by_name():
    assert loads(dumps(torch.relu, "Layer.activation")) is torch.relu
