import functools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import leafwise as lw
from leafwise.optimize import curve_fit
from tests.optimize.errors.decay import T, decay, fitted, lmfits


@pytest.fixture
def fit():
    return fitted()


@pytest.mark.parametrize("jac", [None, "2-point", "3-point"])
def test_a_band_is_lmfits(jac):
    fit, grid = fitted(jac), np.linspace(0, 5, 10_000)
    curve, band = fit.propagate(functools.partial(decay, xp=np if jac else jnp), grid)
    # lmfit widens its band by Student's t.
    widening = scipy.stats.t.ppf(scipy.stats.norm.cdf(1), fit.dof)
    np.testing.assert_allclose(curve, lmfits().eval(t=grid), rtol=1e-6)
    expected = lmfits().eval_uncertainty(t=grid, dscale=1e-4) / widening
    np.testing.assert_allclose(band, expected, rtol=1e-3)


def test_a_numpy_function_after_a_traced_fit(fit):
    found = fit.propagate(lambda p: np.log(p["tau"]), jac="3-point")
    assert found == pytest.approx((np.log(fit.x[2]), fit.stderr["tau"] / fit.x[2]))


def test_differences_at_a_value_of_zero():
    fit = curve_fit(lambda c, _: c, 1.0, None, [-1.0, 1.0], jac="2-point")
    assert fit.propagate(lambda c: 100 + c) == pytest.approx((100, 1), rel=1e-4)


class TestPropagate:
    def test_any_tree_of_results(self, fit):
        value, error = fit.propagate(
            lambda p, n: {
                "z": [p["tau"] * np.log(n), "s"],
                "a": p["a"] + 1j * p["c"],
                "n": n,
            },
            2,
        )
        errors = np.sqrt(np.diag(fit.cov))
        assert list(value) == ["z", "a", "n"]
        assert value["z"] == [pytest.approx(fit.x[2] * np.log(2)), "s"]
        assert error["z"][0] == pytest.approx(errors[2] * np.log(2))
        assert error["a"] == pytest.approx(errors[0] + 1j * errors[1])
        assert (value["n"], error["n"]) == (2, 0)

    def test_a_band_of_a_polynomial_over_calendar_years(self):
        years = np.arange(2015.0, 2025)
        y = 0.1 * (years - 2020) ** 2 + np.sin(years)
        found = curve_fit(jnp.polyval, np.ones(3), years, y, x64=True)
        centered = np.vander(years - 2020, 3)
        covariance = np.polyfit(years - 2020, y, 2, cov=True)[1]
        expected = np.sqrt(np.einsum("ij,jk,ik->i", centered, covariance, centered))
        np.testing.assert_allclose(
            found.propagate(jnp.polyval, years)[1], expected, rtol=1e-6
        )


def test_propagate_takes_x_as_curve_fit_does(fit):
    np.testing.assert_allclose(fit.propagate(decay, T.tolist()), fit.propagate(decay, T))
    assert fit.propagate(lambda p, k: p["a"] * len(k + k), [1, 2])[0] == 4 * fit.x[0]


def test_a_held_default_stays_exact():
    @lw.frozen
    class Clock:
        rate: float
        epoch: float = lw.array(default=2460000.37, trainable=False)

    fit = curve_fit(lambda p, t: p.rate * (t - p.epoch), Clock(1.0), 2460000.37 + T, 2 * T)
    assert fit.propagate(lambda p: p.rate * (p.epoch - 2460000))[0] == pytest.approx(0.74)
