import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import lax


class Plain:
    def __init__(self, data):
        self.data = data

    def total(self, x):
        return x + self.data.sum()

    __call__ = total


@lw.define
class Model:
    data: object
    hook: object = lw.static(default=None)

    def total(self, x):
        if self.hook:
            x = self.hook(x)
        return x + self.data.sum()

    __call__ = total


def total(data, x):
    return x + data.sum()


def closure(data):
    return lambda x: x + data.sum()


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Hide all older objects from `gc.collect`, which would go through them each time."""
    gc.freeze()
    yield
    gc.unfreeze()


def survivors(use, count):
    references = []
    for _ in range(count):
        data = np.ones(3, np.float32)
        references.append(weakref.ref(data))
        use(data)
    del data
    gc.collect()
    return sum(reference() is not None for reference in references)


CALLABLES = {
    "partial": lambda data: functools.partial(total, data),
    "method": lambda data: Plain(data).total,
    "instance": Plain,
    "closure": closure,
    "gradient": lambda data: lw.filter_grad(closure(data)),
    "jitted": lambda data: jax.jit(closure(data)),
    "pytree": Model,
    "pytree method": lambda data: Model(data).total,
    "pytree partial": lambda data: lw.partial(total, data),
}


@pytest.mark.parametrize("make", CALLABLES.values(), ids=CALLABLES)
def test_a_dropped_function_frees_its_data(make):
    assert survivors(lambda data: lw.filter_jit(make(data))(jnp.ones(())), 2) == 0


@pytest.mark.parametrize("make", CALLABLES.values(), ids=CALLABLES)
def test_a_dropped_branch_frees_its_data(make):
    assert survivors(lambda data: lax.cond(True, make(data), make(data), 1.0), 1) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda hook: Model(jnp.ones(1), hook),
        lambda hook: Model(jnp.ones(1), hook).total,
        lw.partial,
    ],
)
def test_a_class_keeps_the_statics_of_only_a_few_instances(make):
    assert survivors(lambda data: lw.filter_jit(make(closure(data)))(jnp.ones(())), 10) <= 8


@pytest.mark.parametrize(
    "pick", [lambda p: p.total, lambda p: p, lambda p: lw.filter_grad(lambda x: x * p(0))]
)
def test_wrapping_again_sees_a_changed_plain_object(pick):
    plain = Plain(None)
    for value in (1.0, 2.0):
        plain.data = np.array([value])
        assert lw.filter_jit(pick(plain))(jnp.zeros(())) == value


def test_wrapping_again_reuses_the_compilation():
    traces = []

    def function(x):
        traces.append(None)
        return x

    assert [lw.filter_jit(function)(jnp.ones(())) for _ in range(3)] == [1, 1, 1]
    assert len(traces) == 1
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


def test_the_gradient_of_a_method_is_not_stale():
    model = Model(None, hook=None)
    for value in (1.0, 2.0):
        model.data = jnp.array([value])
        both = lw.filter_jit(lw.filter_value_and_grad(model.total))
        assert both(jnp.zeros(())) == (value, 1)


@pytest.mark.parametrize(
    "wrap",
    [
        lw.filter_grad,
        lw.filter_value_and_grad,
        lambda f: lw.filter_grad(lw.filter_grad(f), free=True),
        lambda f: Model(jnp.ones(1), f),
        lambda f: Model(jnp.ones(1), f).total,
    ],
)
def test_a_call_written_anew_traces_once(wrap):
    traces = []

    def square(x):
        traces.append(None)
        return x**2

    for x in jnp.arange(3.0):
        assert lw.filter_jit(wrap(square))(x) == wrap(lambda x: x**2)(x)
        gc.collect()
    assert len(traces) == 1


def test_the_options_of_a_gradient_tell_it_apart():
    def function(p):
        return p["a"] * p["b"]

    p = {"a": jnp.float32(2), "b": jnp.float32(3)}
    for a, b in [(True, True), (True, False), (False, True)]:
        gradient = lw.filter_jit(lw.filter_grad(function, free={"a": a, "b": b}))(p)
        assert gradient == {"a": 3 * a, "b": 2 * b}


def test_many_live_instances_each_keep_their_code():
    traces = []
    models = [Model(jnp.ones(1), lambda x: traces.append(None) or x) for _ in range(10)]
    for model in models * 2:
        assert lw.filter_jit(model)(jnp.ones(())) == 2
    assert len(traces) == 10


@pytest.mark.parametrize("hold", [lambda hook: hook, lambda hook: Model(jnp.ones(1), hook)])
def test_a_dropped_function_frees_the_statics_that_it_took_and_gave(hold):
    def use(data):
        lw.filter_jit(lambda held, x: (held, x))(hold(closure(data)), jnp.ones(()))

    assert survivors(use, 2) == 0


@lw.define
class Spring:
    stiffness: object
    power: int = lw.static(default=2)

    def energy(self, x):
        return self.stiffness[0] * x**self.power

    __call__ = energy


DERIVED = {
    "filter_grad": lw.filter_grad,
    "of a method": lambda spring: lw.filter_grad(spring.energy),
    "of a jitted model": lambda spring: lw.filter_grad(lw.filter_jit(spring)),
    "jax.grad": jax.grad,
    "twice": lambda spring: lw.filter_grad(lw.filter_grad(spring)),
    "mapped": lambda spring: lw.filter_vmap(lw.filter_grad(spring), None, axis_size=1),
}


@pytest.mark.parametrize("xp", [np, pytest.param(jnp, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_a_function_derived_from_a_model_follows_its_changes(derive, xp):
    spring, x = Spring(xp.ones(1)), jnp.float32(3)
    eager = derive(spring)
    jitted = lw.filter_jit(eager)
    first = jitted(x)
    spring.stiffness *= 2
    assert jitted(x) == eager(x) == 2 * first
    spring.power = 3
    assert jitted(x) == lw.filter_jit(eager)(x) == eager(x) != 2 * first


def test_an_unchanged_model_below_a_wrapper_is_constant_and_traced_once():
    seen = []

    @lw.define
    class Recording(Spring):
        def __call__(self, x):
            seen.append(float(self.stiffness[0]))
            return self.energy(x)

    force = lw.filter_jit(lw.filter_grad(Recording(np.array([0.5]))))
    assert [force(jnp.float32(x)) for x in (1, 2)] == [1, 2]
    assert seen == [0.5]


@pytest.mark.parametrize("derive", [lw.filter_grad, jax.grad])
def test_a_model_below_a_wrapper_is_freed(derive):
    assert survivors(lambda d: lw.filter_jit(derive(Model(d)))(jnp.float32(1)), 3) == 0


def test_a_large_array_of_a_model_below_a_wrapper_can_be_replaced():
    spring = Spring(np.ones(10_000))
    force = lw.filter_jit(lw.filter_grad(spring))
    assert force(jnp.float32(3)) == 6
    spring.stiffness = 2 * spring.stiffness
    assert force(jnp.float32(3)) == 12
