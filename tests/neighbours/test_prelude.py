"""What the registration of bound methods changes for other libraries."""

import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import leafwise as lw
from tests.support import import_nnx, run_python


class Plain:
    def double(self, x):
        return 2 * x

    def mask(self, parameters):
        return jax.tree.map(lambda _: True, parameters)

    def axis(self, leaf):
        return 0

    def spec(self, leaf):
        return eqx.is_array(leaf)


def aliased(alias):
    nnx = import_nnx()

    class Aliased(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.float32(2))
            self.f = alias(self.g)

        def g(self):
            return self.w[...]

    return Aliased()


def as_function(method):
    return lambda *args: method(*args)


def optax_mask(wrap):
    optimizer, parameters = optax.masked(optax.sgd(1.0), wrap(Plain().mask)), [1.0]
    return optimizer.update(parameters, optimizer.init(parameters))[0] == [-1.0]


def equinox_filter_spec(wrap):
    return eqx.filter([jnp.ones(()), "a"], wrap(Plain().spec)) == [1, None]


def tree_of_methods(wrap):
    return jax.tree.map(lambda f, x: f(x), [wrap(Plain().double)], [1]) == [2]


def nnx_alias(wrap):
    nnx = import_nnx()
    return bool(nnx.merge(*nnx.split(aliased(wrap))).f() == 2)


def nnx_submodule_method(wrap):
    module = aliased(as_function)
    module.part = aliased(as_function)
    module.f = wrap(module.part.g)
    return bool(module.f() == 2)


def equinox_in_axes(wrap):
    return eqx.filter_vmap(jnp.sum, in_axes=wrap(Plain().axis))(jnp.ones((2, 3))).shape == (
        2,
    )


IN_NNX = [nnx_alias, nnx_submodule_method]
ELSEWHERE = [optax_mask, equinox_filter_spec, equinox_in_axes, tree_of_methods]
CHANGED = IN_NNX + ELSEWHERE


@pytest.mark.parametrize("case", CHANGED)
def test_the_prelude_makes_these_uses_of_methods_raise(case):
    with pytest.raises(ValueError, match=r"different types|Found data on value"):
        case(lambda method: method)


@pytest.mark.parametrize("cases", ["IN_NNX", "ELSEWHERE"])
def test_they_work_without_the_prelude(cases):
    if cases == "IN_NNX":
        import_nnx()
    code = f"""
        import jax
        from tests.neighbours.test_prelude import {cases}, Plain

        assert len(jax.tree.leaves(Plain().double)) == 1
        print([case.__name__ for case in {cases} if not case(lambda method: method)])
    """
    assert run_python(code, env={"LEAFWISE_PRELUDE": "0"}) == "[]\n"


def test_a_method_is_no_longer_a_leaf():
    assert jax.tree.leaves(Plain().double) == []


def test_equinox_differentiates_the_owner_of_a_stored_method():
    class Power(typing.NamedTuple):
        base: object

        def squared(self):
            return self.base**2

    gradient = eqx.filter_grad(lambda held: held[0]())([Power(jnp.float32(3)).squared])
    assert jax.tree.leaves(gradient) == [6]


@pytest.mark.parametrize("case", CHANGED)
def test_a_lambda_around_the_method_repairs_each(case):
    assert case(as_function)


def test_equinox_takes_a_plain_objects_method_as_before():
    method = Plain().double
    arrays, rest = eqx.partition([jnp.ones(2), method], eqx.is_array)
    assert eqx.combine(arrays, rest)[1] == method
    assert eqx.filter_jit(method)(jnp.float32(1)) == 2
    assert eqx.filter_jit(lambda f: f(1.0))(method) == 2


def test_equinox_traces_the_owner_of_our_methods():
    @lw.frozen
    class Gain:
        factor: object

        def apply(self, x):
            traces.append(None)
            return self.factor * x

    traces, call = [], eqx.filter_jit(lambda f: f(1.0))
    assert [call(Gain(jnp.float32(n)).apply) for n in (2, 3)] == [2, 3]
    assert len(traces) == 1
