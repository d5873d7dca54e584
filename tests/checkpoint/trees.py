"""Trees of everything that a checkpoint holds, and the oracle."""

import collections
import dataclasses
import functools
import pathlib
import types
import typing

import equinox as eqx
import flax.core
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import sparse

import leafwise as lw
from tests.support import A, Layer, Lazy, Model, P, S


class Pair(typing.NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Settings:
    dt: float = 0.1


@flax.struct.dataclass
class Struct:
    x: object
    size: int = flax.struct.field(pytree_node=False)


DTYPES = [
    *["bool", "int8", "uint16", "int32", "float16", "bfloat16", "float32", "complex64"],
    *["float8_e4m3fn", "float8_e5m2", "int4"],
]
HOST_DTYPES = [*DTYPES, "int64", "uint64", "float64", "complex128", "longdouble", ">f4"]


def x(n):
    return jnp.asarray(np.full(2, n, np.float32))


def traceable(n):
    """Trees of one structure, whose leaves differ with `n`, and that `eval_shape` takes."""
    key = jax.random.key(n)
    return {
        "nested": Model([Layer(x(n)), Layer(x(n + 1), activation="relu")]),
        "dtypes": [jnp.asarray(np.full((2, 1), n).astype(dtype)) for dtype in DTYPES],
        "empty": [jnp.zeros((0, 3)), np.zeros((2, 0), bool), key[None][:0], [], {}, None],
        "doubles": [np.float64(1700000000.25 + n), np.array([2**30 + n, 1])],
        "numbers": [0.1 + n, n, n == 1, 1j * n, -0.0],
        "weak": [jnp.asarray(n + 0.5), jnp.full((2, 2), n)],
        "auto": [A(x(0), x(n)), A(x(n), (2, 3)), A(x(n), None), A(x(n), 1.5)],
        "mixed": A(x(0), ["relu", x(n), None, {"w": x(n + 1), "n": 1}]),
        "enums": [P(n), Lazy(n), P(jnp.array([n, 2])), Lazy(jnp.array([0, n]))],
        "keys": [key, jax.random.split(jax.random.key(n, impl="rbg"))],
        "partial": lw.partial(jnp.add, x(n), k="a"),
        "packed": lw.pack({"w": x(n), "phase": P(n), "key": key}),
        "optax": jax.tree.map(lambda v: v + n, optax.adam(0.1).init(A(x(0), [x(0), "a"]))),
        "libraries": [eqx.nn.Linear(2, 1, key=key), Struct(x(n), 2)],
        "opaque": [flax.core.freeze({"w": x(n)}), sparse.BCOO.fromdense(x(n + 1))],
        "containers": [
            Pair(x(n), (n,)),
            collections.OrderedDict(b=x(n), a=x(2)),
            collections.defaultdict(list, {3: x(n)}),
            {"a/b": x(n), "..": x(n + 1), "é ü.w": x(n + 2)},
        ],
        "statics": [
            S(x(n), value)
            for value in [
                (jnp.tanh, jax.nn.relu, jnp.float32, np.dtype("int8"), P.B, -0.0),
                Settings(0.5),
                types.SimpleNamespace(table=(1, 2.0)),
                np.arange(3.0),
                functools.partial(jax.nn.gelu, approximate=False),
                pathlib.Path("a/b"),
            ]
        ],
    }


def everything(n):
    hosted = [np.full((2, 3), n).astype(dtype) for dtype in HOST_DTYPES]
    return traceable(n) | {
        "hosted": [*hosted, hosted[3].T, hosted[3][:, ::2], np.array(1.5 * n)],
        "other dtypes": [np.datetime64(n, "s"), np.array(["a", str(n)]), np.complex128(n)],
        "others": [2**100 + n, float("nan"), "text", jnp.sin],
        "pinned": jax.tree.map(lambda _: 0.5 * n, A(x(0), [x(0), 2.0])),
        "unsorted": {"b": x(n), "a": x(2)},
    }


def _bits(leaf):
    if isinstance(leaf, jax.Array):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        return "jax", leaf.dtype, leaf.shape, leaf.aval.weak_type, data.tobytes()
    if isinstance(leaf, (np.ndarray, np.generic)):
        # The padding of a long double is undefined.
        values = leaf.tolist() if leaf.dtype == np.longdouble else leaf.tobytes()
        return type(leaf), leaf.dtype, leaf.shape, values
    return type(leaf), repr(leaf)


def assert_same(loaded, saved):
    """Hold two trees to the same structure, and their leaves to the same types and bits."""
    assert jax.tree.structure(loaded) == jax.tree.structure(saved), lw.tree.diff(
        loaded, saved
    )
    pairs = zip(jax.tree.leaves_with_path(loaded), jax.tree.leaves(saved), strict=True)
    for (where, leaf), expected in pairs:
        assert _bits(leaf) == _bits(expected), jax.tree_util.keystr(where)
