import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from leafwise.compat import jarp

X = np.array([-1.0, 2.0], np.float32)


@pytest.fixture
def logged(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.name == "leafwise"]


@pytest.mark.parametrize(
    "untraceable",
    [
        lambda x: x[1:] if x[0] < 0 else x[:1],
        lambda x: x[x > 0],
        lambda x: np.asarray(x)[1:],
        lambda x: x[1:] * [0, 1][(x > 0).sum()],
    ],
    ids=["bool", "mask", "numpy", "index"],
)
def test_each_set_of_statics_is_traced_once(untraceable, logged):
    runs = []

    @jarp.fallback_jit
    def pick(x, how):
        runs.append((how, isinstance(x, jax.core.Tracer)))
        return untraceable(x) if how else x[1:]

    for how in (1, 1, 0, 0, True, 1):
        assert pick(jnp.asarray(X), how=how).tolist() == [2]
    assert [traced for _, traced in runs] == [True, False, False, True, True, False, False]
    assert [type(how) for how, _ in runs[4:]] == [bool, bool, int]
    assert len(logged()) == 2
    assert "pick can't be traced" in logged()[0]


def test_methods_instances_and_options(logged):
    @jarp.define
    class Clip:
        limit: jax.Array
        exact: bool = jarp.static()

        def __call__(self, x):
            return min(x, self.limit) if self.exact else jnp.minimum(x, self.limit)

        method = jarp.fallback_jit(inline=True)(__call__)

    for exact in (False, True):
        clip = Clip(jnp.array(1.0), exact)
        assert clip.method(3.0) == jarp.fallback_jit(clip)(3.0) == 1
        assert Clip(jnp.array(2.0), exact).method(3.0) == 2
        assert len(logged()) == 2 * exact


def test_other_errors_are_not_caught(logged):
    runs = []

    def add(x):
        runs.append(x)
        return x + jnp.ones(3)

    with pytest.raises((TypeError, ValueError), match="shapes"):
        jarp.fallback_jit(add)(X)
    assert (len(runs), logged()) == (1, [])


def test_the_fallback_has_gradients_but_cannot_help_inside_jit():
    magnitude = jarp.fallback_jit(lambda x: x if x > 0 else -x)
    assert [jax.grad(magnitude)(x) for x in (-2.0, 2.0)] == [-1, 1]
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.jit(magnitude)(1.0)


def test_a_trace_is_tried_again_inside_jit():
    first = jarp.fallback_jit(lambda x: x[0] if x.ndim else float(x))
    assert first(jnp.array(3.0)) == 3
    assert jax.jit(first)(X) == -1


def halve_even(n):
    return n // 2 if n % 2 == 0 else 3 * n + 1


def halve_even_traced(n):
    return jnp.where(n % 2 == 0, n // 2, 3 * n + 1)


def negate(n):
    return -n


def above_one(n):
    return n > 1


FLOWS = {
    "cond": (lambda f, _: jarp.cond(jnp.array(True), f, negate, 6), 3),
    "else": (lambda f, _: jarp.cond(False, f, negate, operand=6), -6),
    "switch": (lambda f, _: jarp.switch(jnp.array(7), [negate, f], 5), 16),
    "below": (lambda f, _: jarp.lax.switch(-1, [f, negate], 5), 16),
    "while": (lambda f, _: jarp.while_loop(above_one, f, jnp.array(6)), 1),
    "fori": (lambda _, g: jarp.fori_loop(1, jnp.array(4), g, 6), 5),
    "unroll": (lambda _, g: jarp.fori_loop(1, 4, g, init_val=6, unroll=2), 5),
}


@pytest.mark.parametrize(("flow", "expected"), FLOWS.values(), ids=FLOWS)
def test_control_flow(flow, expected, logged):
    def functions(step):
        def counted(n):
            traces.extend([n] * isinstance(n, jax.core.Tracer))
            return step(n)

        return counted, lambda i, n: counted(n) + i

    traces = []
    assert jax.jit(lambda: flow(*functions(halve_even_traced)))() == expected
    assert not logged()
    plain = functions(halve_even)
    assert flow(*plain) == expected
    traces.clear()
    assert flow(*plain) == expected
    assert (len(logged()), traces) == (1, [])


def test_control_flow_keeps_no_closure_and_few_statics_alive():
    class Setting:
        pass

    def run():
        data, setting = np.arange(3.0), Setting()
        carry = jarp.fori_loop(0, 3, lambda i, c: (c[0] + data[i], c[1]), (0.0, setting))
        assert carry == (3, setting)
        return weakref.ref(data), weakref.ref(setting)

    arrays, settings = zip(*(run() for _ in range(24)), strict=True)
    jax.clear_caches()
    gc.collect()
    assert sum(ref() is not None for ref in arrays) == 0
    assert sum(ref() is not None for ref in settings) <= 16


def test_a_traced_enum_as_a_key_or_a_condition_falls_back():
    class Phase(jarp.Enum):
        START = 0
        RUN = 1
        DONE = 2

    after = {Phase.START: Phase.RUN, Phase.RUN: Phase.DONE}
    last = jarp.while_loop(lambda p: p != Phase.DONE, lambda p: after[p], Phase.START)
    assert last is Phase.DONE
    assert jarp.fallback_jit(lambda p: p in {Phase.RUN})(Phase.RUN) is True
    assert jarp.fallback_jit(lambda p: (p or Phase.DONE).name)(Phase.RUN) == "RUN"
