"""A model in NumPy gives what the same model gives when it is traced, and compiles nothing."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.sparse
import scipy.special

from leafwise.optimize import curve_fit, least_squares
from tests.optimize.routes import compilations

T = np.linspace(0, 4, 30)
Y = 2.5 * np.exp(-1.3 * T) + 0.01 * np.sin(17 * T)


@pytest.mark.parametrize(("unit", "offset"), [(1.0, 0.0), (1e-12, 1.0), (1e9, 1e-12)])
@pytest.mark.parametrize("bounds", [None, {"rate": (0, None)}])
def test_the_traced_fit_is_the_oracle(unit, offset, bounds):
    def results(xp, **options):
        def model(p, t):
            return p["height"] * xp.exp(-p["rate"] / unit * t) + p["offset"]

        start = {"rate": unit, "height": 1.0, "offset": offset}
        fit = curve_fit(model, start, T, Y, bounds=bounds, **options)
        assert fit.success, fit.message
        band = fit.propagate(model, T[:3])[1]
        return [*fit.x, *fit.stderr.values(), *fit.interval(lambda p: p["rate"]), *band]

    with compilations() as seen:
        found = [results(np, jac=jac) for jac in ("2-point", "3-point")]
    assert not seen
    np.testing.assert_allclose(found, [results(jnp)] * 2, rtol=2e-4)


def test_scipys_functions_ties_and_aux():
    def model(p, t):
        ode = scipy.integrate.solve_ivp(
            lambda _, y: -p[1] * y, (0, 4), [p[0]], t_eval=t, rtol=1e-9, atol=1e-12
        )
        return ode.y[0], {"gamma": scipy.special.gamma(p[2])}

    def tie(p):
        return [p[0], p[1], np.exp(p[1])]

    y = 2.5 * np.exp(-1.3 * T)
    fit = curve_fit(model, [1.0, 1.0, 0.0], T, y, jac="2-point", tie=tie, has_aux=True)
    assert fit.success
    assert fit.params == pytest.approx([2.5, 1.3, np.exp(1.3)])
    assert fit.aux["gamma"] == pytest.approx(math.gamma(np.exp(1.3)))


@pytest.mark.parametrize("jac", ["2-point", "3-point"])
def test_no_step_leaves_the_bounds(jac):
    seen = []

    def residuals(p):
        seen.append(p.copy())
        return [p - [-1, 3], p[0] - p[1]]

    fit = least_squares(residuals, np.array([0.0, 1]), bounds=(0, 1), jac=jac)
    assert (fit.success, fit.x.tolist()) == (True, [0, 1])
    assert (np.min(seen), np.max(seen)) == (0, 1)
    np.testing.assert_allclose(fit.jac, [[1, 0], [0, 1], [1, -1]], atol=1e-6)


def test_a_step_at_which_the_function_raises_is_shortened():
    fit = least_squares(lambda a: math.log(a - 1) + 5, 9.0, jac="2-point")
    assert fit.x == pytest.approx(1 + math.exp(-5))
    with pytest.raises(ValueError, match=r"math domain|positive"):
        least_squares(math.log, -1.0, jac="2-point")


def test_a_step_at_which_the_residuals_turn_complex_is_shortened():
    fit = least_squares(lambda a: float(a - 1) ** 0.5 - 0.01, 9.0, jac="2-point")
    assert fit.success
    assert fit.x == pytest.approx(1.0001, rel=1e-9)


def test_jax_inside_the_model_draws_the_numbers_that_it_draws_outside():
    def residuals(a, key):
        return np.asarray(a - jax.random.uniform(key), float)

    fit = least_squares(residuals, 1.0, (jax.random.key(0),), jac="2-point")
    assert fit.success
    assert fit.x == pytest.approx(float(jax.random.uniform(jax.random.key(0))))


def test_a_model_may_change_its_arguments_in_place():
    def residuals(p, t, y):
        t -= p["center"]
        p["held"] *= t
        return p["held"] - y

    start = {"center": 0.5, "held": np.full(30, 2.0)}
    options = {"jac": "2-point", "free": lambda p: p["center"]}
    fit = least_squares(residuals, start, (T, 2 * (T - 3)), **options)
    assert fit.x == pytest.approx(3)
    assert (T[0], fit.params["held"][0]) == (0, 2)


def test_residuals_that_change_in_number_are_refused():
    with pytest.raises(ValueError, match=r"gave 8 residuals at the start.*np\.where"):
        least_squares(lambda a: (a - 3) * np.ones(30)[a > T], 1.0, jac="2-point")


def test_a_pattern_with_entries_on_opposite_bounds():
    target, pattern = np.array([-1.0, 0.5, 2]), scipy.sparse.eye_array(3)
    options = {"jac": "2-point", "jac_sparsity": pattern, "bounds": (0, 1)}
    fit = least_squares(lambda u: 2 * (u - target), np.array([0.0, 1, 1]), **options)
    np.testing.assert_allclose(fit.x, [0, 0.5, 1], atol=1e-7)
    np.testing.assert_allclose(fit.jac.diagonal(), 2, rtol=1e-6)


def test_a_sparse_pattern_spares_calls():
    calls, target = [], np.linspace(1, 2, 300)

    def residuals(u):
        calls.append(None)
        return u**3 - target

    pattern = scipy.sparse.eye_array(300)
    fit = least_squares(residuals, np.ones(300), jac="2-point", jac_sparsity=pattern)
    np.testing.assert_allclose(fit.x, np.cbrt(target))
    assert len(calls) < 300


def test_diff_step_steps_over_a_table():
    fit = least_squares(
        lambda a: np.round(a, 6) * T - Y, 1.0, jac="3-point", diff_step=1e-2
    )
    assert fit.x == pytest.approx(T @ Y / (T @ T), abs=1e-5)


@pytest.mark.parametrize("jac", ["2-point", "3-point"])
@pytest.mark.parametrize(
    ("offset", "width"), [(3.8e14, 3e5), (3.8e14, 1e9), (2460000.0, 0.01), (1.7e9, 2.0)]
)
@pytest.mark.parametrize(("height", "drift"), [(1.0, 0.0), (0.0, 0.1)])
def test_a_shifted_parameter_gives_the_same_fit(jac, offset, width, height, drift):
    def model(p, t):
        u = (t - p[0]) / p[1]
        return p[2] * np.exp(-u * u) + drift * u

    def results(shift):
        start = [shift + 0.2 * width, 1.2 * width, height]
        fit = curve_fit(model, start, shift + t, y, jac=jac)
        assert fit.success, fit.message
        band = fit.propagate(model, shift + t[12:15])[1]
        return [fit.params[0] - shift, *fit.params[1:], *fit.stderr, *band]

    t = (T - 2) * 2 * width
    y = model([0.1 * width, width, 2], t) + 0.05 * np.sin(17 * T)
    np.testing.assert_allclose(results(offset), results(0.0), rtol=1e-3)


@pytest.mark.parametrize("noise", [1e-10, 1e-7, 1e-5])
@pytest.mark.parametrize("branches", [3, 10**6])
def test_the_steps_outgrow_the_noise_of_a_model(noise, branches):
    def fitted(noise):
        def model(p, t):
            # An adaptive solver jumps between smooth branches.
            branch = np.random.default_rng(np.array(p).view(np.uint64)).integers(branches)
            rng = np.random.default_rng(branch)
            return p[0] * np.exp(-p[1] * t) + noise * rng.normal(size=t.size)

        fit = curve_fit(model, [1.0, 1.0], T, Y, jac="2-point")
        assert fit.success, fit.message
        return [*fit.params, *fit.stderr]

    np.testing.assert_allclose(fitted(noise), fitted(0.0), rtol=3e-3)


def test_a_failure_names_the_repairs_for_noise():
    fit = least_squares(lambda a: np.round(a) * T - Y, 3.0, jac="2-point", diff_step=1e-8)
    assert not fit.success
    assert "rtol, or set diff_step" in fit.message
