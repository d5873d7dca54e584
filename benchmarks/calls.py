"""Single calls that a program repeats. Each function prepares one contender's job at a size."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.harness import Job
from benchmarks.libraries import DATA, module, node_class
from benchmarks.models import NETWORKS

_STRINGS = ("a", "b", "c")


def _nodes(library: str, leaves: int, **kind: bool) -> list[Any]:
    cls = node_class(library, **kind)
    arrays = np.arange(3 * leaves, dtype="f4").reshape(-1, len(DATA), 3)
    return [cls(*jax.device_put(list(row)), *_STRINGS) for row in arrays]


def _fields(nodes: list[Any]) -> list[Any]:
    return [[getattr(node, name) for node in nodes for name in DATA]]


def round_trip(library: str, leaves: int, **kind: bool) -> Job:
    nodes = _nodes(library, leaves, **kind)

    def run() -> Any:
        flat, treedef = jax.tree_util.tree_flatten(nodes)
        return treedef.unflatten(flat)

    return Job(run, _fields)


def jit_call(library: str, leaves: int) -> Job:
    nodes, identity = _nodes(library, leaves), jax.jit(lambda nodes: nodes)

    def run() -> Any:
        result = identity(nodes)
        result[-1].d0.block_until_ready()
        return result

    return Job(run, _fields)


def filter_jit_call(library: str, _: int) -> Job:
    jit = eqx.filter_jit if library == "Equinox" else module(library).filter_jit
    function = jit(lambda tree: tree["a"] + tree["b"])
    tree = {"a": jnp.ones(3), "b": jnp.arange(3.0), "name": "sum"}
    return Job(lambda: function(tree).block_until_ready())


def ravel_and_unravel(library: str, leaves: int) -> Job:
    layers = NETWORKS["residual network"].parameters(leaves)

    def run() -> Any:
        if library == "ravel_pytree":
            vector, unravel = ravel_pytree(layers)
        else:
            vector, structure = module(library).ravel(layers)
            unravel = structure.unravel
        result = unravel(vector)
        result[-1]["weight"].block_until_ready()
        return vector, result

    return Job(run, list)


def construct(library: str, _: int, **kind: bool) -> Job:
    cls, values = node_class(library, **kind), (*[jnp.ones(3)] * len(DATA), *_STRINGS)
    return Job(lambda: cls(*values), lambda node: _fields([node]))
