import types

import jax.numpy as jnp
import numpy as np
import pytest

from leafwise.optimize import least_squares, minimize


def test_a_float64_array_that_changed_in_place():
    data = np.array([1.0, 2.0])

    def loss(x):
        return jnp.sum((x - data) ** 2)

    assert minimize(loss, 0.0).params == pytest.approx(1.5)
    data += 5
    assert minimize(
        lambda x, d: jnp.sum((x - d) ** 2), 0.0, (data,)
    ).params == pytest.approx(6.5)
    assert minimize(loss, 0.0).params == pytest.approx(6.5)


def test_a_retry_in_x64_with_data_that_are_closed_over():
    x = np.arange(5.0) + 0.1

    def misfit(a):
        return a * x - np.pi * x

    assert least_squares(misfit, 1.0).params == pytest.approx(np.pi)
    assert abs(least_squares(misfit, 1.0, x64=True).params - np.pi) < 1e-14


def test_settings_in_containers_and_in_plain_arguments():
    config, holder = {"n": 1, "mode": "plus"}, types.SimpleNamespace(shift=np.zeros(()))

    def loss(x, holder):
        return (
            x - holder.shift - config["n"] * (1 if config["mode"] == "plus" else -1)
        ) ** 2

    found = []
    for change in ({}, {"n": 2}, {"mode": "minus"}):
        config.update(change)
        found.append(minimize(loss, 9.0, (holder,)).params)
    holder.shift = np.array(7.0)
    assert [*found, minimize(loss, 9.0, (holder,)).params] == pytest.approx([1, 2, -2, 5])


def test_what_the_function_itself_changes_causes_no_retrace():
    calls = {"count": 0}

    def misfit(x, y):
        calls["count"] += 1
        return x - y

    least_squares(misfit, 0.0, (1.0,))
    first = calls["count"]
    assert least_squares(misfit, 0.0, (2.0,)).params == 2
    assert calls["count"] == first


def test_an_array_that_is_both_an_argument_and_closed_over():
    def loss(x, unused):
        return (x - y) ** 2

    for y in (jnp.float32(1), jnp.float32(2)):
        assert minimize(loss, 0.0, (y,)).params == pytest.approx(float(y))
