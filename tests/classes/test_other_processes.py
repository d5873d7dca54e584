"""Classes from `__main__`, which cloudpickle sends by value, as joblib and Dask do."""

import importlib
import pickle

import jax
import pytest

import leafwise as lw
from tests.support import run_python

cloudpickle = pytest.importorskip("cloudpickle")

SEND = """
import abc, dataclasses, functools
import attrs, jax, jax.numpy as jnp, numpy as np
import leafwise as lw

@lw.frozen(cache_hash=True)
class Layer(abc.ABC):
    w: object
    b: object = lw.array(default=0.5, bounds=(0, 1))
    sizes: list = lw.static(default=[1, 2])

    @functools.cached_property
    def total(self):
        return self.w + self.b

    def plain(self):
        return Plain(self.w)

class Plain(Layer):
    pass

@lw.frozen
class Middle(Layer):
    held: object = lw.array(default=2.0, trainable=False)

@lw.frozen
class Deep(Middle):
    sizes: list = [3]

@lw.define
class Box:
    value: object = lw.auto()
    n: int = lw.static(default=1, converter=int)

    def axes(self):
        return AXES

AXES = jax.tree.map(lambda _: 0, Box(np.ones(1)))

@attrs.define
class Crate(Box):
    extra: float = 4.0

@lw.frozen_static
class Config:
    scale: float

@dataclasses.dataclass
class Spring:
    length: float
    unit: str

lw.register_fieldz(Spring, meta_fields=["unit"])

class Damper:
    def __init__(self, rate, model):
        self.rate, self.model = rate, model

lw.register_generic(Damper, ["rate"], ["model"])

@dataclasses.dataclass(frozen=True)
class Record:
    scale: float

@attrs.frozen
class Options:
    scale: float

class Phase(lw.Enum):
    A = 3
    B = 5
    FIRST = 3

    def twice(self):
        return 2 * self.value

class Mode(lw.Enum, resolve=False):
    A = 0

enums = Phase.B, Phase(np.array([5, 3])), Mode.A

sent = dict(records=(Record, Options), enums=enums,
            Plain=Plain, Deep=Deep, Box=Box, Crate=Crate, Config=Config, Spring=Spring,
            damper=Damper(3.0, "a"), layer=Layer(1.0), axes=AXES,
            treedef=jax.tree.structure(Layer(1.0)))
"""

RECEIVE = """
import copy, pickle, sys
import attrs, jax, jax.numpy as jnp, numpy as np, pytest
import leafwise as lw
from leafwise.testing import check_pytree

for _ in range(2):  # A worker gets the same classes with every task.
    with open(sys.argv[1], "rb") as file:
        globals().update(pickle.load(file))
    leaves = jax.tree.leaves
    assert layer.total == 1.5
    assert lw.ravel(layer)[0].tolist() == [1.0, 0.5]
    assert lw.ravel(layer)[1].bounds()[1].tolist() == [float("inf"), 1]
    assert jax.tree.structure(layer) == treedef
    assert leaves(layer.plain()) == [1.0, 0.5] and type(layer.plain()) is Plain
    assert lw.ravel(Deep(1.0))[0].tolist() == [1.0, 0.5] and Deep(1.0).sizes == [3]
    assert leaves([Crate("a"), Config(2.0), Spring(2.0, "m"), damper]) == [4.0, 2.0, 3.0]
    for record in records:
        assert jax.tree.structure(Config(record(2))) != jax.tree.structure(Config(record(2.0)))
    assert hash(layer) == hash(copy.copy(layer))
    for each in (layer, Deep(1.0), Box(jnp.ones(2)), Crate("a"), Spring(2.0, "m"), damper):
        check_pytree(each)
    with pytest.raises(lw.StaticFieldError):
        Plain(1.0, sizes=jnp.ones(1))
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        layer.w = 2.0

    assert leaves(axes) == leaves(copy.copy(axes)) == leaves(Box(1).axes()) == [0]
    axes.value, axes.n = axes.value, "2"
    assert leaves(axes) == [] and axes.n == 2

    class Later(Box):
        pass

    assert leaves(Later(jnp.ones(1))) == [1]

    member, batch, mode = enums
    Phase, identity = type(member), jax.jit(lambda x: x)
    assert identity(member) is Phase.B and jax.jit(Phase.twice)(member) == 10
    assert identity(batch).tolist() == [Phase.B, Phase.FIRST]
    assert identity(mode) is not mode and identity(mode) == mode
    assert type(mode == mode) is np.bool_

with open(sys.argv[2], "rb") as file, pytest.raises(TypeError, match="Opaque.*import"):
    pickle.load(file)
"""


def test_classes_and_enums_work_in_a_fresh_process(tmp_path):
    @lw.define
    class Base:
        x: float

    @lw.define(pytree="none")
    class Opaque(Base):  # It can't stay opaque there, and so is refused.
        pass

    script = {"__name__": "__main__"}
    exec(SEND, script)
    enums = cloudpickle.dumps(script["enums"])
    assert b"leafwise._" not in enums
    assert cloudpickle.loads(enums)[0] is script["Phase"].B
    assert cloudpickle.loads(cloudpickle.dumps(Opaque)) is Opaque
    (tmp_path / "sent").write_bytes(cloudpickle.dumps(script["sent"]))
    (tmp_path / "opaque").write_bytes(cloudpickle.dumps(Opaque))
    run_python(RECEIVE, tmp_path / "sent", tmp_path / "opaque")


def test_shared_methods_pickle_by_name_whatever_is_imported():
    importlib.import_module("leafwise.compat.jarp")

    @lw.define
    class Sent:
        x: float

    for method in (Sent.__repr__, Sent.__subclasses__.__func__):
        assert pickle.loads(pickle.dumps(method)) is method


def test_dill_sends_a_class_by_value():
    dill = pytest.importorskip("dill")
    sent = lw.register_generic(type("Sent", (), {}), ["x"], ["unit"])()
    sent.x, sent.unit = 1.0, "m"
    loaded = dill.loads(dill.dumps(sent))
    assert type(loaded) is not type(sent)
    assert jax.tree.leaves(loaded) == [1.0]


def test_a_class_from_another_release_is_refused(monkeypatch):
    @lw.define
    class Sent:
        x: float = lw.array(default=1.0)

    with monkeypatch.context() as patch:
        patch.setattr(lw, "__version__", "9.9")
        sent = cloudpickle.dumps(Sent)
    # That release may keep its internals elsewhere.
    sent = sent.replace(b"fields._defaults", b"fields._DEFAULTS")
    with pytest.raises(ImportError, match=r"leafwise 9\.9 defined.*same release"):
        cloudpickle.loads(sent)


@pytest.mark.parametrize(
    "first_missing",
    [
        "_classes._define\n_settle",
        "_classes._registry\n_adopt",
        "_core._defaults\nArrayDefault",
        "_core._defaults\n_Snapshot",
    ],
)
def test_a_class_from_the_first_release_is_refused(first_missing):
    # Whole pickles hold bytecode, and so would suit only one version of Python.
    with pytest.raises(ImportError, match=r"leafwise 0\.1 defined.*same release"):
        cloudpickle.loads(f"cleafwise.{first_missing}\n.".encode())


JOBLIB = """
import enum, os
import jax, jax.numpy as jnp, joblib
import leafwise as lw

class Phase(lw.Enum):
    RUN = enum.auto()
    DONE = enum.auto()

@lw.frozen
class State:
    x: object
    phase: Phase = Phase.RUN
    gain: float = lw.static(default=2.0)
    extra: object = lw.auto(default="none")

@lw.filter_jit
def step(state):
    x = state.x * state.gain
    return lw.replace(state, x=x, phase=Phase.where(x > 5, Phase.DONE, Phase.RUN))

def task(state):
    return os.getpid(), step(state), lw.ravel(step(State(state.x + 1)))[0].tolist()

states = [State(jnp.float32(x)) for x in range(4)]
with joblib.Parallel(n_jobs=2) as parallel:
    pids, stepped, vectors = zip(*parallel(map(joblib.delayed(task), states)))
    direct = parallel(map(joblib.delayed(step), stepped))
assert os.getpid() not in pids
assert vectors == ([2.0], [4.0], [6.0], [8.0])
assert [each.phase for each in stepped] == [Phase.RUN] * 3 + [Phase.DONE]
assert stepped[3].phase is Phase.DONE and type(stepped[3]) is State
# The classes have been there and back, and must still work here.
assert list(stepped) == [step(state) for state in states]
assert direct == [step(state) for state in stepped]
assert len(jax.tree.leaves(State(1.0, extra=jnp.ones(1)))) == 3
"""


@pytest.mark.exhaustive
def test_joblib_workers_run_a_class_an_enum_and_a_jitted_function():
    pytest.importorskip("joblib")
    run_python(JOBLIB)
