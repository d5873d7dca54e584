"""Fits that SciPy alone would end early, and call a success."""

import jax.numpy as jnp
import numpy as np
import pytest

from leafwise.optimize import least_squares, minimize

X = np.arange(5.0)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("scale", [1, 1e7, 1e12])
@pytest.mark.parametrize("start", [0.0, 1e-8, 1.0])
def test_a_start_on_a_bound_or_far_below_the_solution(start, scale, x64):
    def misfit(p, x, y):
        return p["a"] * x + p["b"] - y

    data = X, scale * (3 * X + 2)
    fit = least_squares(
        misfit, {"a": start, "b": start}, data, bounds={"a": (0, None)}, x64=x64
    )
    assert fit.success
    assert fit.x / scale == pytest.approx([3, 2], rel=1e-4)


def test_a_decay_from_a_tiny_start():
    y = 2.5 * np.exp(-1.3 * X) + 0.5
    fit = least_squares(lambda p: p[0] * jnp.exp(-p[1] * X) + p[2] - y, np.full(3, 1e-8))
    assert not fit.success or fit.x == pytest.approx([2.5, 1.3, 0.5], rel=1e-3)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP", "CG"])
def test_parameters_of_very_different_sizes(method, x64):
    def loss(p):
        return (p["E"] / 2e11 - 1) ** 2 + (p["nu"] - 0.3) ** 2

    fit = minimize(loss, {"E": 1e11, "nu": 0.2}, method=method, x64=x64)
    assert fit.success
    assert fit.x == pytest.approx([2e11, 0.3], rel=1e-2)


def test_a_loss_that_rose_or_is_not_finite_is_no_success():
    fit = minimize(lambda s: jnp.log(s) + 1e-4 / s**2, 0.5, method="L-BFGS-B")
    assert not fit.success or fit.x == pytest.approx(2e-4**0.5, rel=1e-2)
    with np.errstate(all="ignore"):
        assert not minimize(lambda x: -x, 1.0, method="Powell").success


@pytest.mark.parametrize("kind", ["eq", "ineq"])
def test_a_broken_constraint_is_no_success(kind):
    assert not minimize(
        jnp.square, 1.0, constraints={"type": kind, "fun": lambda x: -(x**2) - 1}
    ).success


@pytest.mark.parametrize("loss", [lambda x: x**4, jnp.abs, lambda x: (x - 1) ** 2 + 1e3])
def test_flat_kinked_and_raised_minima_stay_a_success(loss):
    assert minimize(loss, 2.0, method="L-BFGS-B").success
