"""Nothing is lost, and no file runs code."""

import json
import os
import random
import socket
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import leafwise as lw
from leafwise import checkpoint
from tests.checkpoint import training
from tests.checkpoint.trees import Settings, assert_same, everything, x
from tests.support import ROOT, A, P, S, run_python


def activation(v):
    return v


class Plain:
    def __init__(self, dt):
        self.dt = dt


def description(file):
    with safetensors.safe_open(file, "numpy") as opened:
        return opened.metadata()["leafwise"]


def describe(file, text):
    safetensors.numpy.save_file(safetensors.numpy.load_file(file), file, {"leafwise": text})


@pytest.mark.parametrize(
    "value", [activation, os.system, jnp.save, jnp.load, subprocess.Popen, eval]
)
def test_a_file_brings_only_allowed_functions(value, file):
    checkpoint.save(file, S(x(1), value))
    for options in ({}, {"like": S(x(1), 0), "statics": "saved"}):
        with pytest.raises(ValueError, match=f"{value.__name__}.*allow="):
            checkpoint.load(file, **options)
        assert checkpoint.load(file, allow=[value], **options).s is value


def test_a_transformed_function_is_not_taken_for_the_one_that_it_wraps(file):
    slope = jax.grad(jnp.tanh)
    checkpoint.save(file, S(x(1), slope))
    for options in ({}, {"like": S(x(1), jnp.sin), "statics": "saved"}):
        with pytest.raises(ValueError, match=r"tanh \(wrapped\).*allow="):
            checkpoint.load(file, **options)
        assert checkpoint.load(file, allow=[slope], **options).s is slope


def test_a_plain_object_is_compared_and_is_rebuilt_only_if_allowed(file):
    checkpoint.save(file, S(x(1), Plain(0.5)))
    assert checkpoint.load(file, S(x(0), Plain(0.5))).x[0] == 1
    with pytest.raises(ValueError, match="differs"):
        checkpoint.load(file, S(x(0), Plain(1.0)))
    with pytest.raises(ValueError, match=r"Plain.*allow="):
        checkpoint.load(file)
    assert checkpoint.load(file, allow=[Plain]).s.dt == 0.5


def test_a_file_imports_no_module(file):
    checkpoint.save(file, S(x(1), Settings()))
    describe(file, description(file).replace("tests.checkpoint.trees", "this"))
    with pytest.raises(ValueError, match=r"this:Settings.*import it first"):
        checkpoint.load(file)
    assert "this" not in sys.modules


def test_a_local_class_is_found_if_it_was_defined_once(file):
    def make(*fields):
        @lw.frozen
        class Local:
            __annotations__ = dict.fromkeys(fields, object)

        return Local

    first = make("a")
    checkpoint.save(file, first(x(1)))
    assert_same(checkpoint.load(file), first(x(1)))
    second = make("a", "b")
    with pytest.raises(ValueError, match="not just once"):
        checkpoint.load(file)
    with pytest.raises(ValueError, match=r"fields \['a'\], but here it has \['a', 'b'\]"):
        checkpoint.load(file, allow=[second])


def deleted():
    array = x(1)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": S(x(1), threading.Lock())}, "a.s can't be serialized"),
        (lambda: {"a": np.ma.masked_array([1.0])}, "a can't be serialized"),
        (lambda: {"a": np.array([None])}, "a has the dtype object"),
        (lambda: {"a.b": x(1), "a": {"b": x(2)}}, "the name 'a.b'"),
        (lambda: {"a": deleted()}, "a is deleted"),
        (lambda: {"a": jax.ShapeDtypeStruct((), "int32")}, "a is abstract"),
    ],
)
def test_a_refused_save_leaves_the_previous_checkpoint(make, message, path):
    checkpoint.save(path, [x(1)])
    with pytest.raises((TypeError, ValueError), match=message):
        checkpoint.save(path, make())
    assert_same(checkpoint.load(path), [x(1)])
    assert list(path.parent.iterdir()) == [path]


def test_a_kill_at_any_step_leaves_a_whole_checkpoint(tmp_path):
    # A copy of the folder before each change to it is what a kill there would leave.
    code = """
        import os, pathlib, shutil, sys
        import numpy as np
        from leafwise import checkpoint

        root, copies = pathlib.Path(sys.argv[1]), []

        def copy_as_it_lies(event, arguments):
            if event in ("os.rename", "shutil.rmtree") and str(live) in str(arguments[0]):
                copies.append(root / f"copy{len(copies)}")
                shutil.copytree(live, copies[-1])

        live = root / "live"
        for name in ("state", "state.safetensors"):
            checkpoint.save(live / name, np.array(1))
        sys.addaudithook(copy_as_it_lies)
        for name in ("state", "state.safetensors"):
            checkpoint.save(live / name, np.array(2))
    """
    run_python(code, tmp_path)
    copies = sorted(tmp_path.glob("copy*"), key=lambda folder: int(folder.name[4:]))
    assert any(not (copy / "state").exists() for copy in copies)
    for name in ("state", "state.safetensors"):
        values = [int(checkpoint.load(copy / name)) for copy in copies]
        assert values == sorted(values)
        assert set(values) == {1, 2}
        for copy, value in zip(copies, values, strict=True):
            # A save that fails after the kill loses nothing either.
            with pytest.raises(TypeError, match="can't be serialized"):
                checkpoint.save(copy / name, iter([]))
            assert checkpoint.load(copy / name) == value
            checkpoint.save(copy / name, 3)
            assert checkpoint.load(copy / name) == 3
            assert not (copy / f".{name}.saving").exists()


def test_save_replaces_only_a_checkpoint(tmp_path):
    (tmp_path / "empty").mkdir()
    checkpoint.save(tmp_path / "empty", x(1))
    checkpoint.save(tmp_path / "empty", x(2))
    (tmp_path / "empty" / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "empty", tmp_path / "empty" / "notes.txt"):
        with pytest.raises(FileExistsError, match=target.name):
            checkpoint.save(target, x(3))
    assert (tmp_path / "empty" / "notes.txt").read_text() == "mine"
    assert_same(checkpoint.load(tmp_path / "empty"), x(2))


def test_a_truncated_or_foreign_file_is_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        checkpoint.load(path)
    checkpoint.save(path, {"x": jnp.arange(1000.0)})
    files = [path] if path.is_file() else [f for f in path.rglob("*") if f.is_file()]
    for damage in (lambda data: data[: len(data) // 2], lambda _: b"PK\3\4 not ours"):
        for file in files:
            file.write_bytes(damage(file.read_bytes()))
        with pytest.raises(ValueError, match=rf"{path.name}\. It is cut short, damaged"):
            checkpoint.load(path)


def test_a_newer_format_says_to_upgrade(file):
    checkpoint.save(file, x(1))
    describe(file, description(file).replace('"version":1', '"version":2'))
    with pytest.raises(ValueError, match=rf"{file.name}.*version 2.*Upgrade"):
        checkpoint.load(file)


@pytest.mark.parametrize("rounds", [60, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_fuzzed_metadata_loads_or_is_refused_with_the_files_name(rounds, file):
    keys = "auto", "mixed", "enums", "numbers", "statics", "packed", "containers"
    tree = {key: part for key, part in everything(1).items() if key in keys}
    checkpoint.save(file, tree)
    original, rng, refused = description(file), random.Random(0), 0
    odd = [None, -1, 10**9, 1.5, "", "O", "node", "key", [], [[]], {}, ["a"], [10**9], True]

    def mutated(node):
        if isinstance(node, str) and node.startswith("[") and rng.random() < 0.8:
            return json.dumps(mutated(json.loads(node)))
        if not (node and isinstance(node, (list, dict))) or rng.random() < 0.05:
            return rng.choice(odd)
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if rng.random() < 0.1:
            del node[key]
        else:
            node[key] = mutated(node[key])
        return node

    for _ in range(rounds):
        document = json.loads(original)
        part = rng.choice(["entries", "entries", "entries", "places"])
        describe(file, json.dumps(document | {part: mutated(document[part])}))
        for like in (None, tree):
            try:
                loaded = checkpoint.load(file, like)
            except ValueError as error:
                assert file.name in str(error)  # noqa: PT017
                refused += 1
            else:
                assert type(loaded) is dict
    assert rounds < refused < 2 * rounds


def test_a_manager_saves_in_the_background_and_keeps_the_last(tmp_path):
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    table = np.zeros(3)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in range(3):
            manager.save(step, args=checkpoint.Save(S([table, P(step)], "m")))
            table += 1  # While it is being written.
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.all_steps() == [1, 2]
        loaded = manager.restore(2, args=checkpoint.Restore(S([table, P.A], "m")))
        assert_same(loaded, S([np.full(3, 2.0), P.C], "m"))
        with pytest.raises(ValueError, match="saved 'm', like has 'km'"):
            manager.restore(2, args=checkpoint.Restore(S([table, P.A], "km")))
        assert manager.restore(1, args=checkpoint.Restore()).x[1] is P.B
    assert checkpoint.load(tmp_path / "1").x[1] is P.B


def test_save_and_restore_swapped_name_the_right_one(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        with pytest.raises(TypeError, match=r"args=checkpoint\.Save\(tree\)"):
            manager.save(0, args=checkpoint.Restore(x(1)))
        manager.save(1, args=checkpoint.Save(x(1)))
        manager.wait_until_finished()
        with pytest.raises(TypeError, match=r"args=checkpoint\.Restore\(like\)"):
            manager.restore(1, args=checkpoint.Save(x(0)))
        assert manager.all_steps() == [1]


def test_a_checkpoint_of_plain_orbax_is_checked_as_far_as_it_allows(tmp_path):
    def state(n):
        parts = [x(n), "relu"], P(n), jax.random.key(n), lw.pack([x(n), x(2)]), None
        return {"a": A(parts[1:], parts[0]), "step": n, "clock": np.array(n + 0.1)}

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", state(1))
    assert_same(checkpoint.load(tmp_path / "old", state(0)), state(1))
    assert checkpoint.load(tmp_path / "old")["a.s.0"].tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"(?s)clock: saved float64.*step: saved int64"):
        checkpoint.load(tmp_path / "old", state(0) | {"step": None, "clock": x(0)[0]})


def test_a_resumed_run_ends_bit_for_bit(tmp_path):
    training.run(training.start(lw.Enum("Phase", "WARMUP TRAIN")), 9, tmp_path)
    # The enum has gained a member at its front since.
    start = training.start(lw.Enum("Phase", "SETUP WARMUP TRAIN"))
    _, unbroken = training.ending(start)
    for name in training.NAMES:
        resumed = checkpoint.load(tmp_path / name, jax.eval_shape(lambda: start))
        assert training.ending(resumed) == (7, unbroken)


@pytest.mark.exhaustive
def test_a_killed_run_resumes_bit_for_bit_in_a_new_process(tmp_path):
    def run(members):
        command = [sys.executable, "-m", training.__name__, tmp_path, members]
        return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)

    assert run("WARMUP TRAIN").returncode == -9
    lines = run("SETUP WARMUP TRAIN").stdout.splitlines()
    starts, ends = zip(*map(str.split, lines), strict=True)
    assert starts == ("0", "7", "7")
    assert len(set(ends)) == 1


def test_an_array_that_was_saved_by_rows_loads_by_columns(tmp_path):
    mesh, values = jax.make_mesh((2,), ("d",)), np.arange(16, dtype="float32").reshape(4, 4)
    rows, columns = (jax.NamedSharding(mesh, s) for s in (jax.P("d"), jax.P(None, "d")))
    checkpoint.save(tmp_path / "state", jax.device_put(values, rows))
    loaded = checkpoint.load(tmp_path / "state", jax.device_put(0 * values, columns))
    assert [s.data[1].tolist() for s in loaded.addressable_shards] == [[4, 5], [6, 7]]


@pytest.mark.exhaustive
def test_two_processes_with_sharded_arrays(tmp_path):
    code = """if True:
        import sys
        import jax, jax.numpy as jnp, numpy as np
        jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
        from leafwise import checkpoint
        from tests.support import P, S

        def state(values, spec):
            sharding = jax.NamedSharding(jax.make_mesh((2,), ("d",)), spec)
            w = jax.make_array_from_callback((4, 4), sharding, lambda index: values[index])
            return S([w, jnp.float32(values[0, 1]), P(int(values[0, 1]))], "m")

        values = np.arange(16, dtype="float32").reshape(4, 4)
        checkpoint.save(sys.argv[3], state(0 * values, jax.P("d")))
        checkpoint.save(sys.argv[3], state(values, jax.P("d")))
        try:
            checkpoint.save(sys.argv[3], {"rank": jnp.array(jax.process_index())})
        except ValueError as error:
            print("different values" in str(error))
        w, local, phase = checkpoint.load(sys.argv[3], state(0 * values, jax.P(None, "d"))).x
        print(w.addressable_shards[0].data[1].tolist(), local, phase)
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code, address, str(rank), tmp_path / "state"],
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env={k: v for k, v in os.environ.items() if "proxy" not in k.lower()},
        )
        for rank in range(2)
    ]
    try:
        printed = [each.communicate(timeout=240)[0].splitlines()[-2:] for each in processes]
    finally:
        for each in processes:
            each.kill()
    assert printed == [["True", "[4.0, 5.0] 1.0 P.B"], ["True", "[6.0, 7.0] 1.0 P.B"]]


def test_a_wrong_path_gets_the_right_one(tmp_path):
    checkpoint.save(tmp_path / "model.safetensors", {"w": 1})
    with pytest.raises(ValueError, match=r"It holds \['model.safetensors'\]"):
        checkpoint.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        checkpoint.load(tmp_path / "model")
    with pytest.raises(TypeError, match="Give the path first"):
        checkpoint.save({"w": 1}, tmp_path / "model")
