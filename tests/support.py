"""Classes and helpers that many tests share."""

import copy
import enum
import importlib
import os
import pathlib
import pickle
import subprocess
import sys
import textwrap

import jax
import pytest

import leafwise as lw

ROOT = pathlib.Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"


@lw.define
class A:
    x: object
    s: object = lw.auto()


@lw.define
class S:
    x: object
    s: object = lw.static()


@lw.frozen
class Layer:
    w: object
    b: object = lw.array(default=0.0)
    activation: str = lw.static(default="tanh")


@lw.frozen
class Model:
    layers: list
    rate: object = lw.array(default=1.0, bounds=(0.0, 10.0))
    scale: object = lw.array(default=2.0, trainable=False)
    name: str = lw.static(default="model")


class P(lw.Enum):
    A = enum.auto()
    B = enum.auto()
    C = enum.auto()


class Lazy(lw.Enum, resolve=False):
    A = enum.auto()
    B = enum.auto()


COPIERS = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


def model():
    layers = [
        Layer(jax.numpy.ones((2, 3))),
        Layer(jax.numpy.full(2, 3.0), activation="relu"),
    ]
    return Model(layers)


def round_trip(tree):
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(leaves)


def paths(tree):
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def counted(function, jit=jax.jit):
    """Jit `function`, and give a list that grows by one with each trace."""
    traces = []

    def traced(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return jit(traced), traces


def import_nnx():
    """Give Flax's NNX. Skip only where it needs a private name that this JAX has dropped."""
    try:
        return importlib.import_module("flax.nnx")
    except ImportError as error:
        if not str(error.name).startswith("jax._src"):
            raise
        pytest.skip(f"NNX does not support JAX {jax.__version__}", allow_module_level=True)


def run_python(code, *arguments, flags=(), env=None, timeout=300):
    """Run `code` in a fresh process that can import `tests`, and give what it printed."""
    done = subprocess.run(
        [sys.executable, *flags, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
