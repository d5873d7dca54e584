"""Fits keep to domains and held entries. The oracle is the estimate in closed form."""

import numpy as np
import pytest
from jax.scipy.special import xlogy

import leafwise as lw
from leafwise.optimize import Problem, curve_fit, least_squares, minimize


def declaring(domain):
    @lw.frozen
    class Model:
        value: object = lw.array(domain=domain)

    return Model


Shares = declaring(lw.domains.simplex)


def multinomial(counts, **options):
    start = Shares(np.full(len(counts), 1 / len(counts)))
    return minimize(
        lambda p, n: -xlogy(n, p.value + 1e-300).sum(),
        start,
        (np.array(counts, float),),
        errordef=0.5,
        **options,
    )


def test_weights_and_their_errors():
    fit = multinomial([345, 190, 65])
    shares = np.array([345, 190, 65]) / 600
    assert fit.success
    np.testing.assert_allclose(fit.params.value, shares, rtol=1e-7)
    np.testing.assert_allclose(fit.stderr.value, np.sqrt(shares * (1 - shares) / 600), 1e-5)
    # The profile of one share is that of a binomial.
    for end in fit.interval(lambda p: p.value):
        rise = 600 * (
            xlogy(shares, shares / end) + xlogy(1 - shares, (1 - shares) / (1 - end))
        )
        np.testing.assert_allclose(rise, 0.5, rtol=1e-3)


@pytest.mark.parametrize("counts", [[0, 30, 10], [30, 0, 10], [30, 10, 0], [40, 0, 0]])
def test_an_optimum_on_the_edge_is_a_success(counts):
    fit = multinomial(counts)
    assert fit.success, fit.message
    np.testing.assert_allclose(fit.params.value, np.array(counts) / 40, atol=1e-7)
    assert "edge" in fit.summary()


@pytest.mark.parametrize("start", np.eye(3))
@pytest.mark.parametrize("target", [[0.6, -0.4, 0.6], [-0.4, 0.6, 0.6]])
def test_a_start_in_a_corner_finds_the_right_edge(start, target):
    fit = least_squares(lambda p: p.value - np.array(target), Shares(start))
    assert fit.success
    np.testing.assert_allclose(fit.params.value, np.greater(target, 0) / 2, atol=1e-7)


@pytest.mark.parametrize("jac", [None, "2-point"])
@pytest.mark.parametrize(
    ("domain", "start", "target", "nearest"),
    [
        (lw.domains.increasing, [0.0, 1, 2], [1.0, 3, 2], [1, 2.5, 2.5]),
        (lw.domains.unit_vector, [1.0, 0, 0], [-2.0, 1, -2], np.array([-2, 1, -2]) / 3),
        (lw.domains.positive_definite, np.eye(2), [[1.0, 2], [2, 1]], np.full((2, 2), 1.5)),
        (lw.domains.correlation, np.eye(2), [[5, -0.3], [-0.3, 2]], [[1, -0.3], [-0.3, 1]]),
    ],
)
def test_the_nearest_point_of_each_domain(domain, start, target, nearest, jac):
    start = declaring(domain)(np.array(start))
    fit = least_squares(lambda p: p.value - np.array(target), start, jac=jac)
    assert fit.success, fit.message
    np.testing.assert_allclose(fit.params.value, nearest, atol=1e-5)


def test_a_held_entry_of_a_complex_leaf():
    target, free = np.array([2 + 1j, 1 + 4j]), np.array([True, False])
    fit = least_squares(lambda p: p - target, np.array([1j, 3j]), free=free, bounds=(-9, 9))
    assert fit.params == pytest.approx([2 + 1j, 3j])
    assert fit.stderr == pytest.approx([1 + 1j, 0])
    assert fit.names == ["[0].real", "[0].imag"]


def test_a_batch_a_problem_and_a_start_outside():
    y = np.random.default_rng(0).dirichlet([5, 5, 5], 4)
    fits = least_squares(lambda p, y: p.value - y, Shares(y[::-1]), (y,), in_axes=0)
    np.testing.assert_allclose(fits.params.value, y)
    problem = Problem(lambda p: p.value[0], Shares(y[0]))
    assert problem.unravel(problem.bounds.ub / 3).value.sum() == pytest.approx(1)
    with pytest.raises(ValueError, match=r"\.value"):
        minimize(lambda p: p.value[0], Shares(np.ones(3)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"jac": "3-point"},
        {"in_axes": (0, None, None), "jac": "3-point"},
        pytest.param({"in_axes": (0, None, None)}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_held_entry_is_as_a_held_leaf(options):
    x = np.linspace(-1, 2, 20)
    y, start = np.cos(x), np.array([1.0, 0.3, 1.0])

    def model(c, x):
        return c[0] + c[1] * x + c[2] * x**2

    free, bounds = [True, False, True], (np.array([0, -9, -0.5]), None)
    apart = curve_fit(
        model, start.tolist(), x, y, free=free, bounds=[(a, None) for a in bounds[0]]
    )
    start = np.stack([start + 1, start]) if "in_axes" in options else start
    fit = curve_fit(model, start, x, y, free=np.array(free), bounds=bounds, **options)
    np.testing.assert_allclose(np.atleast_2d(fit.params)[-1], apart.params, rtol=1e-6)
    np.testing.assert_allclose(np.atleast_2d(fit.stderr)[-1], apart.stderr, rtol=1e-5)
    assert fit.names == ["[0]", "[2]"]
