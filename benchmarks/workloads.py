"""What is timed. Each function prepares one library's work at a size, and returns it."""

import itertools
import subprocess
import sys
import tempfile
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.harness import Work, memory
from benchmarks.libraries import DATA, OURS, leafwise, module, node_class

STRINGS = ("a", "b", "c")
_SHAPES = [(3,), (2, 2), (), (8,), (4, 3)]


def _nodes(
    library: str, leaves: int, statics: tuple[Any, ...] = STRINGS, **kind: bool
) -> list[Any]:
    cls = node_class(library, **kind)
    count = round(leaves / len(DATA))
    return [
        cls(*jax.device_put([np.ones(3, "f4")] * len(DATA)), *statics) for _ in range(count)
    ]


def _small_leaves(count: int) -> dict[str, jax.Array]:
    shapes = itertools.islice(itertools.cycle(_SHAPES), count)
    return jax.device_put(
        {f"p{n:05}": np.full(shape, n / count, "f4") for n, shape in enumerate(shapes)}
    )


def _wait_for_last(tree: dict[str, jax.Array]) -> None:
    # Waiting for each leaf would add the same large cost to every contender.
    tree[next(reversed(tree))].block_until_ready()


def round_trip(library: str, leaves: int, *, vary: bool = False, **kind: Any) -> Work:
    nodes = _nodes(library, leaves, **kind)
    for n, node in enumerate(nodes if vary else ()):
        node.s0, node.s1, node.s2 = (n, 3), n + 0.5, bool(n % 2)

    def work() -> None:
        flat, treedef = jax.tree_util.tree_flatten(nodes)
        treedef.unflatten(flat)

    return work


def jit_call(library: str, leaves: int) -> Work:
    nodes, identity = _nodes(library, leaves), jax.jit(lambda nodes: nodes)
    return lambda: jax.block_until_ready(identity(nodes)[-1])


def enum_call(library: str, _: int) -> Work:
    class Phase(leafwise.Enum, resolve=library == OURS):
        START = 0
        DONE = 1

    identity = jax.jit(lambda value: value)
    if library == "bare array":
        array = jnp.ones((), jnp.int32)
        return lambda: identity(array)
    value = identity(Phase.DONE)
    return lambda: identity(value)


def filter_jit_call(library: str, _: int) -> Work:
    arrays = {"a": jnp.ones(3), "b": jnp.ones(3)}

    def add(tree: dict[str, Any]) -> jax.Array:
        return tree["a"] + tree["b"]

    if library == "jax.jit":
        function, tree = jax.jit(add), arrays
    else:
        jit = eqx.filter_jit if library == "Equinox" else module(library).filter_jit
        function, tree = jit(add), {**arrays, "name": "sum"}
    return lambda: function(tree).block_until_ready()


def _ravel(library: str, tree: Any) -> tuple[jax.Array, Any]:
    if library == "ravel_pytree":
        return ravel_pytree(tree)
    vector, structure = module(library).ravel(tree)
    return vector, structure.unravel


def ravel(library: str, leaves: int) -> Work:
    tree = _small_leaves(leaves)
    return lambda: _ravel(library, tree)[0].block_until_ready()


def unravel(library: str, leaves: int) -> Work:
    vector, undo = _ravel(library, _small_leaves(leaves))
    return lambda: _wait_for_last(undo(vector))


def ravel_and_unravel(library: str, leaves: int) -> Work:
    tree = _small_leaves(leaves)

    def work() -> None:
        vector, undo = _ravel(library, tree)
        _wait_for_last(undo(vector))

    return work


def large_leaf(library: str, floats: int) -> Work:
    tree = {"w": jnp.ones((floats // 1000, 1000)).block_until_ready()}
    return lambda: _ravel(library, tree)[0].block_until_ready()


def large_vector(library: str, floats: int) -> Work:
    vector, undo = _ravel(library, {"w": jnp.ones((floats // 1000, 1000))})
    vector.block_until_ready()
    return lambda: _wait_for_last(undo(vector))


def where(library: str, leaves: int) -> Work:
    x, y, condition = _small_leaves(leaves), _small_leaves(leaves), jnp.array(True)
    return lambda: _wait_for_last(module(library).tree.where(condition, x, y))


def step(library: str, leaves: int) -> Work:
    def advance(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: 0.5 * leaf + 1, tree)

    state, function = _small_leaves(leaves), jax.jit(advance, donate_argnums=0)
    if library == OURS:
        state = leafwise.pack(state)
        function = jax.jit(
            lambda packed: leafwise.pack(advance(packed.unpack())), donate_argnums=0
        )

    def work() -> None:
        nonlocal state
        state = function(state)
        jax.block_until_ready(state) if library == OURS else _wait_for_last(state)

    return work


def value_and_gradient(library: str, leaves: int) -> Work:
    from leafwise.optimize import Problem

    def loss(tree: dict[str, jax.Array]) -> jax.Array:
        return sum(jnp.sum((leaf - 1) ** 2) for leaf in tree.values())

    tree = _small_leaves(leaves)
    start = np.concatenate(list(tree.values()), axis=None).astype(float)
    # Two points in turn, since a Problem remembers its last one.
    points, function = itertools.cycle([start, start + 1]), None

    def prepare() -> Any:
        if library == OURS:
            return Problem(loss, tree).value_and_grad
        undo = ravel_pytree(tree)[1]
        jitted = jax.jit(jax.value_and_grad(lambda vector: loss(undo(vector))))
        return lambda x: [np.asarray(each, float) for each in jitted(x)]

    def work() -> None:
        nonlocal function
        function = function or prepare()
        function(next(points))

    return work


def walks(_: str, leaves: int) -> Work:
    cls, leaf = node_class(OURS), np.ones(3, "f4")
    a, b = ([cls(*[leaf] * 7, *STRINGS) for _ in range(leaves // 7)] for _ in range(2))

    def work() -> None:
        leafwise.tree.diff(a, b)
        leafwise.tree.summary(a)
        leafwise.tree.mask(a, lambda nodes: nodes[0])
        leafwise.tree.update(a, lambda nodes: [node.d0 for node in nodes], 0)

    return work


def construct(library: str, _: int, **kind: bool) -> Work:
    cls, values = node_class(library, **kind), (*range(7), *STRINGS)
    return lambda: cls(*values)


def define(library: str, _: int) -> Work:
    return lambda: node_class(library)


def start_python(library: str, _: int) -> Work:
    code = f"import {'leafwise' if library == OURS else 'jax, attrs'}"
    # With bytecode, as in an installed package, whatever the environment says.
    cache = f"pycache_prefix={tempfile.gettempdir()}/leafwise-benchmark"
    command = [sys.executable, "-E", "-X", cache, "-c", code]
    subprocess.run(command, check=True)
    return lambda: subprocess.run(command, check=True)


def growth_over_many_calls() -> float | None:
    """Give the bytes by which memory grows over 100,000 calls with fresh statics."""
    cls, leaf = node_class(OURS, auto=True), jnp.ones(3)
    function = leafwise.filter_jit(lambda node: node)

    def run(calls: int) -> float | None:
        for n in range(calls):
            node = function(cls(*[leaf] * 7, (1, float(n % 2)), [2], "c"))
            labels = jax.tree.map(lambda _: "label", leafwise.replace(node, s0=(n, 0.5)))
            leafwise.ravel([labels, leaf] if n % 100 == 0 else leaf)
        return memory()

    before, after = run(20_000), run(100_000)
    return after and before and after - before
