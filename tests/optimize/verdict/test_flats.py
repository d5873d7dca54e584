"""Points at which the local model is blind: bent valleys, plateaus, poles and walls."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from leafwise.optimize import curve_fit, minimize


def least_chi2(basis, y, limits):
    """Solve for the linear parameters exactly, and search for the one that is not."""

    def chi2(value):
        columns = np.stack(basis(value), axis=1)
        columns /= np.linalg.norm(columns, axis=0)
        return np.sum((columns @ np.linalg.lstsq(columns, y)[0] - y) ** 2)

    return scipy.optimize.minimize_scalar(chi2, bounds=limits, options={"xatol": 1e-10}).fun


@pytest.mark.parametrize("start", [(1.0, 3.0, 0.0), (1.0, 4.0, 1.0)])
def test_a_power_law_whose_amplitude_shrinks_by_many_orders(start):
    x = np.linspace(1e9, 1e10, 30)
    y = 1e-15 * x**1.6 + 1 + 0.05 * np.random.default_rng(0).normal(size=x.size)
    fit = curve_fit(lambda p, x: p[0] * x ** p[1] + p[2], np.array(start), x, y)
    assert fit.success
    assert fit.chi2 == pytest.approx(least_chi2(lambda b: (x**b, x**0), y, (1, 2)))


def test_a_spectrum_from_a_temperature_at_which_it_has_died_out():
    def radiance(wavelength, kelvin, xp):
        return 1.19e-16 / wavelength**5 / xp.expm1(0.014388 / wavelength / kelvin)

    x = np.linspace(3e-7, 2e-6, 50)
    y = radiance(x, 5800, np) * 2e-5 + 5e6 * np.random.default_rng(0).normal(size=x.size)
    fit = curve_fit(lambda p, x: p[0] * radiance(x, p[1], jnp), np.array([1.0, 300]), x, y)
    assert fit.success
    assert fit.chi2 == pytest.approx(
        least_chi2(lambda kelvin: [radiance(x, kelvin, np)], y, (3e3, 1e4))
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("penalty", [np.inf, 1e10])
def test_a_wall_along_one_parameter_does_not_hide_the_slope_of_another(seed, penalty):
    waits = 3 + np.random.default_rng(seed).exponential(2, 200)

    def nll(p):
        inside = waits.size * jnp.log(p[1]) + jnp.sum(waits - p[0]) / p[1]
        return jnp.where(p[0] <= waits.min(), inside, penalty)

    fit = minimize(nll, np.array([1.0, 1.0]))
    best = [waits.min(), waits.mean() - waits.min()]
    assert not fit.success
    assert "moving [0] would lower the loss" in fit.message
    assert fit.x == pytest.approx(best, rel=0.03)
    bounded = minimize(nll, fit.x, bounds=(None, np.array([best[0], 9])), x64=True)
    assert bounded.success
    assert bounded.x == pytest.approx(best)


@pytest.mark.parametrize("seed", range(4))
def test_a_likelihood_that_has_a_pole_has_no_maximum(seed):
    lives = 10 + 5 * np.random.default_rng(seed).weibull(0.6, 60)

    def nll(p):
        shape, origin, scale = p
        z = (lives - origin) / scale
        return -jnp.sum(jnp.log(shape / scale) + (shape - 1) * jnp.log(z) - z**shape)

    fit = minimize(nll, np.array([1.0, 5.0, 5.0]))
    assert not fit.success
    assert fit.x[1] == pytest.approx(lives.min())


@pytest.mark.parametrize("start", [1e-12, 1e-10, 1e-9, -1e-9])
def test_a_shape_that_starts_where_its_formula_cancels(start):
    peaks = scipy.stats.genextreme.rvs(-0.2, 30, 8, size=200, random_state=0)

    def nll(p):
        shape, place, scale = p
        t = 1 + shape * (peaks - place) / scale
        return jnp.sum(jnp.log(scale) + (1 + 1 / shape) * jnp.log(t) + t ** (-1 / shape))

    fit = minimize(nll, np.array([start, 30.0, 8.0]))
    assert fit.success
    assert fit.x * [-1, 1, 1] == pytest.approx(scipy.stats.genextreme.fit(peaks), rel=1e-3)


def test_a_loss_that_levels_off_as_two_parameters_grow_is_no_success():
    x = np.linspace(1, 5, 20)
    fit = curve_fit(lambda p, x: p[0] * x / (p[1] + x), np.ones(2), x, 2 * x + 0.1 * x**2)
    assert not fit.success
    assert "has grown a millionfold" in fit.message


def test_a_product_of_two_parameters_that_grow_a_millionfold_is_a_success():
    x = np.linspace(1, 5, 20)
    fit = curve_fit(lambda p, x: p[0] * p[1] * x, np.ones(2), x, 1e16 * (x + np.sin(x)))
    assert fit.success
    assert fit.x.prod() == pytest.approx(1e16 * (x + np.sin(x)) @ x / (x @ x))


@pytest.mark.parametrize("seed", [0, 4, 5])
def test_a_pole_is_found_wherever_rounding_ends_the_fall(seed):
    data = scipy.stats.genpareto.rvs(0.3, scale=2, size=300, random_state=seed)
    fit = minimize(lambda a: jnp.sum(0.6 * jnp.log(data - a) + 0.01 * (data - a)), -1e-3)
    assert not fit.success
    assert "falls steeply" in fit.message
