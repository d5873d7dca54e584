import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from leafwise.optimize import curve_fit, least_squares
from tests.optimize.errors.decay import START, T, Y, decay, fitted, lmfits


@pytest.mark.parametrize("jac", [None, "2-point", "3-point"])
def test_the_covariance_is_lmfits(jac):
    fit, theirs = fitted(jac), lmfits()
    order = [theirs.var_names.index(name) for name in sorted(START)]
    np.testing.assert_allclose(fit.cov, theirs.covar[np.ix_(order, order)], rtol=1e-3)
    assert fit.corr[0, 2] == pytest.approx(theirs.params["a"].correl["tau"], rel=1e-3)


@pytest.mark.parametrize("jac", [None, "2-point", "3-point"])
def test_a_product_is_determined_although_its_factors_are_not(jac):
    found = curve_fit(lambda p, t: p[0] * p[1] * t + p[2], [1.0, 2.0, 0.5], T, Y, jac=jac)
    expected = np.sqrt(np.polyfit(T, Y, 1, cov=True)[1].diagonal())
    assert found.stderr == [np.inf, np.inf, pytest.approx(expected[1], rel=1e-5)]
    assert found.propagate(lambda p: p[0] * p[1])[1] == pytest.approx(expected[0], rel=1e-5)
    assert found.dof == T.size - 2
    assert "not determined" in found.summary()


@pytest.mark.parametrize("pattern", [None, np.ones((T.size, 3))])
def test_equal_bounds_hold_a_parameter(pattern):
    held = curve_fit(decay, START, T, Y, free=lambda p: (p["a"], p["tau"]))
    found = curve_fit(decay, START, T, Y, bounds={"c": (0.3, 0.3)}, jac_sparsity=pattern)
    assert found.stderr == pytest.approx(held.stderr, rel=1e-5)
    assert (found.dof, found.aic) == pytest.approx((held.dof, held.aic))


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_errors_are_free_of_units(unit):
    found = curve_fit(lambda p, t: p[0] * t / unit + p[1], [unit, 1.0], T, Y)
    expected = np.sqrt(np.polyfit(T, Y, 1, cov=True)[1].diagonal()) * [unit, 1]
    np.testing.assert_allclose(found.stderr, expected)


def test_a_lifetime_that_runs_away_is_not_determined():
    # Over so short a time the curve is a line, which fixes only a / tau and a + c.
    start = {"a": -1e9, "tau": 2e9, "c": 1e9}
    line = decay(start, T, np)
    fit = curve_fit(decay, start, T, line, 0.1, absolute_sigma=True, x64=True)
    assert fit.stderr["tau"] == np.inf
    band = np.sqrt(np.polyfit(T, line, 1, w=np.full(T.size, 10), cov="unscaled")[1][1, 1])
    assert fit.propagate(decay, 0.0)[1] == pytest.approx(band, rel=1e-4)


def test_a_sparse_covariance_of_strongly_correlated_parameters():
    years = np.arange(2015.0, 2025)
    y = 0.1 * (years - 2020) ** 2 + 0.05 * np.sin(years)
    values, covariance = np.polyfit(years - 2020, y, 2, cov=True)
    fit = curve_fit(jnp.polyval, np.ones(3), years, y, jac_sparsity=np.ones((10, 3)))
    assert (fit.x[0], fit.cov[0, 0]) == pytest.approx((values[0], covariance[0, 0]), 3e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("size", "parts"), [(20, 1), (700, 1), (600, 3)])
def test_sparse_degrees_of_freedom_count_only_what_is_determined(size, parts, dtype):
    # Differences leave one offset open in each connected part.
    i = np.r_[: size - parts, : size - 2 * parts]
    j = np.r_[parts:size, 2 * parts : size]
    data, eye = np.sin(i * j), scipy.sparse.eye_array(size, format="csr")
    fit = least_squares(
        lambda u: u[j] - u[i] - data, np.zeros(size, dtype), jac_sparsity=eye[j] - eye[i]
    )
    assert fit.dof == i.size - (size - parts)
