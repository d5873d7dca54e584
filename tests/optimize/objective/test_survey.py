import jax
import jax.numpy as jnp
import numpy as np
import pytest

from leafwise.optimize._objective._trace import Trace


def survey(function):
    return Trace.of(lambda x: [function(x)], [jax.typeof(jnp.ones(3))], 1).survey


def callback(x):
    return jax.pure_callback(np.exp, x, x)


@pytest.mark.parametrize(
    ("function", "flags"),
    [
        (lambda x: jnp.where(np.arange(3) > 0, x, 0), set()),
        (jax.nn.relu, {"hides_rules"}),
        (callback, {"hides_rules", "holds_objects"}),
    ],
)
def test_what_a_trace_shows(function, flags):
    found = survey(function)
    names = "hides_rules", "holds_objects"
    assert {name for name in names if getattr(found, name)} == flags
    assert (found.key == survey(function).key) == (not found.holds_objects)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x**2, lambda x: x**3),
        (lambda x: x[:2] - x[1:], lambda x: x[1:] - x[:2]),
        (jax.jit(lambda x: x * 2.0), jax.jit(lambda x: x * 3.0)),
        (jax.jit(lambda x: x - np.zeros((9, 3))), jax.jit(lambda x: x - np.ones((9, 3)))),
    ],
)
def test_other_computations_have_other_keys(first, second):
    assert survey(first).key != survey(second).key
