import functools

import jax
import jax.numpy as jnp
import pytest

import leafwise as lw


@pytest.fixture(params=["slots", "dict", "subclass", "generic"])
def spring(request):
    class Spring:
        k: float

        @functools.cached_property
        def omega(self):
            Spring.computed += 1
            return {"value": jnp.sqrt(self.k)}

    if request.param == "generic":
        Spring.__init__ = lambda self, k: setattr(self, "k", k)
        cls = lw.register_generic(Spring, ["k"])
    else:
        cls = lw.frozen(Spring, slots=request.param != "dict")
    if request.param == "subclass":
        cls = type("Child", (cls,), {"omega": vars(Spring)["omega"]})
    Spring.computed = 0
    return cls(jnp.float32(4)), lambda: Spring.computed


def test_a_trace_that_closes_over_the_instance_leaves_nothing_behind(spring):
    spring, computed = spring
    with jax.checking_leaks():
        assert jax.jit(lambda x: x * spring.omega["value"])(3.0) == 6
    assert spring.omega["value"] == spring.omega["value"] == 2
    assert computed() == 2


def test_a_loop_body_reads_it_before_the_function_around_it(spring):
    spring, computed = spring

    @jax.jit
    def run(spring):
        x = jax.lax.fori_loop(0, 2, lambda _, x: x * spring.omega["value"], jnp.float32(1))
        before = computed()
        total = x + spring.omega["value"] + spring.omega["value"]
        assert computed() == before + 1  # In the instance's own trace, it is cached.
        return total

    assert run(spring) == 8


def test_a_value_need_not_be_a_valid_pytree():
    @lw.frozen
    class Table:
        @functools.cached_property
        def names(self):
            return {1: "a", "b": 2}

    table = Table()
    assert table.names is table.names
