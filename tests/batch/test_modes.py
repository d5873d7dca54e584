"""Each operation on batches and enums gives the same result in each of JAX's modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal
from tests.support import A, Lazy, P

MODES = {
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
    "checking_leaks": jax.checking_leaks,
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "x64": lambda: jax.enable_x64(True),
    "strict_dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict_ranks": lambda: jax.numpy_rank_promotion("raise"),
}


def operations():
    """Make all inputs now, since making an array is itself a transfer."""
    rows = [
        {"a": A(jnp.full(2, n, "f4"), "s"), "p": P(n % 3), "k": jax.random.key(n), "n": 3}
        for n in range(10)
    ]
    batch, mask, index = tree.stack(rows), jnp.arange(10) > 4, jnp.array([3, 1])
    phases, x, yes = batch["p"], jnp.ones(2), jnp.array(True)
    branches = {P.A: jnp.negative}
    return {
        "stack": lambda: tree.stack(rows),
        "unstack": lambda: (tree.unstack(batch), tree.unstack(x)),
        "traced unstack": lambda: lw.filter_jit(lambda b: tree.unstack(b))(batch),
        "concatenate": lambda: tree.concatenate([batch, batch | {"p": P.A}]),
        "take": lambda: [tree.take(batch, i) for i in (1, slice(2, 4), [1], index, mask)],
        "put": lambda: [tree.put(batch, i, rows[0]) for i in (1, slice(2, 4), index)],
        "put shared": lambda: tree.put(batch | {"p": P.A}, 0, rows[1]),
        "where": lambda: (tree.where(mask, rows[0], batch, axis=0), tree.where(yes, x, x)),
        "select": lambda: P.select([mask], [P.B], P.C),
        "vmap": lambda: lw.filter_vmap(lambda row, x: (row, x), (0, None))(batch, x),
        "lookup": lambda: [
            p.lookup({P.B: rows[1]["a"]}, rows[0]["a"]) for p in (phases, P.A)
        ],
        "lazy lookup": lambda: Lazy.A.lookup({Lazy.A: x}, x),
        "switch": lambda: jax.jit(lambda p, x: p.switch(branches, x, default=abs))(P.A, x),
        "enum": lambda: (phases[1], list(phases), P(phases.value), phases.tolist()),
        "compare": lambda: jax.jit(lambda p: (p < P.B, p == P.B, p.isin(P.A)))(phases),
    }


@pytest.mark.parametrize("mode", MODES)
def test_every_operation(mode):
    for operation in operations().values():
        expected = operation()
        with MODES[mode]():
            found = operation()
        assert_equal(found, expected)


@pytest.mark.parametrize("mode", sorted(set(MODES) - {"transfer_guard"}))
def test_python_numbers_and_numpy_arrays(mode):
    batch = {"x": np.arange(2.0), "dt": 0.5}
    with MODES[mode]():
        found = [
            tree.stack([{"x": 0.0, "dt": 0.5}, {"x": 1.0, "dt": 0.5}]),
            tree.put(batch, 1, {"x": 1.0, "dt": 0.5}),
            tree.concatenate([tree.take(batch, [0]), tree.take(batch, [1])]),
            tree.where(np.array([False, True]), {"x": 1.0, "dt": 0.5}, batch),
            P(np.arange(2)).lookup({P.A: {"x": 0.0, "dt": 0.5}}, {"x": 1.0, "dt": 0.5}),
        ]
        found = [jax.device_get(tree.unstack(each)) for each in found]
    for rows in found:
        assert rows == [{"x": 0, "dt": 0.5}, {"x": 1, "dt": 0.5}]


def test_switch_under_x64_with_strict_promotion(x64):
    branches = {P.A: lambda: 1, P.B: lambda: 2, P.C: lambda: 3}
    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(lambda p: p.switch(branches))(P.B) == 2


def test_jaxs_own_errors_come_through():
    mixed = [{"x": jnp.ones(1, "f4")}, {"x": jnp.ones(1, "i4")}]
    promotion_error = getattr(
        jax.dtypes, "TypePromotionError", ValueError
    )  # Not in 0.10.0.
    refused = pytest.raises(promotion_error, match=r"At \['x'\]")
    with jax.numpy_dtype_promotion("strict"), refused:
        tree.stack(mixed)
    nans = jnp.full(40, np.nan)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        tree.unstack(nans)
