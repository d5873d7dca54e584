"""Each transform gives the same under each of JAX's modes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import lax
from leafwise.testing import assert_equal
from tests.support import P, S

MODES = {
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
    "checking_leaks": jax.checking_leaks,
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "x64": lambda: jax.enable_x64(True),
    "strict dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict ranks": lambda: jax.numpy_rank_promotion("raise"),
}


def grown(s):
    return S({**s.x, "w": s.x["w"] + s.x["w"]}, s.s)


def grow(s):
    s.x["w"] += s.x["w"]
    s.x["phase"] = P.C


def in_place(s, **options):
    lw.filter_jit(lambda s: grow(s), mutate=True, **options)(s)
    return s


def loss(s):
    return jnp.sum(s.x["w"] * s.x["w"]), s.s


OPERATIONS = {
    "filter_jit": lambda s: lw.filter_jit(lambda s: grown(s))(s),
    "donation": lambda s: lw.filter_jit(lambda s, t: grown(s), donate_argnums=0)(s, s),
    "mutate": in_place,
    "mutate with donation": lambda s: in_place(s, donate_argnums=0),
    "filter_grad": lw.filter_grad(loss, has_aux=True),
    "jitted gradient": lw.filter_jit(lw.filter_value_and_grad(loss, has_aux=True)),
    "cond": lambda s: lax.cond(s.x["flag"], grown, lambda s: s, s),
    "switch": lambda s: lax.switch(s.x["n"], [lambda s: s, grown], s),
    "fori_loop": lambda s: lax.fori_loop(s.x["zero"], s.x["n"], lambda _, s: grown(s), s),
    "while_loop": lambda s: lax.while_loop(lambda s: s.x["w"] < s.x["limit"], grown, s),
    "scan": lambda s: lax.scan(lambda s, x: (grown(s), (x, "m")), s, s.x["steps"]),
    "first_true_index": lambda s: lax.first_true_index([s.x["mask"], s.x["flag"]]),
}


def state():
    arrays = {
        "w": jnp.float32(3),
        "limit": jnp.float32(9),
        "zero": jnp.int32(0),
        "n": jnp.int32(1),
        "flag": jnp.array(True),
        "mask": jnp.array([True, False]),
        "steps": jnp.arange(2),
    }
    return S({**arrays, "phase": P.B, "unit": "m"}, "s")


def the_same_in_jax(name, s):
    """Run what JAX's own control flow would, where that transfers in spite of the guard."""
    if name == "switch":
        jax.lax.switch(s.x["n"], [lambda: None] * 2)
    elif name == "cond":
        jax.lax.cond(s.x["flag"], lambda: None, lambda: None)
    elif name == "fori_loop":
        jax.lax.fori_loop(s.x["zero"], s.x["n"], lambda i, c: c, None)
    elif name == "scan":
        jax.lax.scan(lambda c, x: (c, x), None, s.x["steps"])
    elif name == "filter_grad":
        jax.grad(jnp.square)(s.x["w"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_the_result_is_the_same(name, mode):
    expected, s = OPERATIONS[name](state()), state()
    with MODES[mode]():
        try:
            the_same_in_jax(name, s)
        except jax.errors.JaxRuntimeError:
            with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
                OPERATIONS[name](s)
            return
        result = OPERATIONS[name](s)
    assert_equal(result, expected)


@pytest.mark.parametrize("mode", [jax.disable_jit, contextlib.nullcontext])
def test_a_numpy_argument_is_a_jax_array_inside(mode):
    def bump(x):
        x += 1
        return x.at[0].set(0)

    x = np.ones(2)
    with mode():
        assert_equal(lw.filter_jit(bump)(x), jnp.array([0.0, 2.0]))
    assert x.tolist() == [1, 1]


def test_a_nan_is_jaxs_error_and_nothing_is_written():
    def spoil(s):
        s.x["n"] += 1
        s.x["w"] = jnp.log(-s.x["w"])

    s = state()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        lw.filter_jit(spoil, mutate=True)(s)
    assert_equal(s, state())
