import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import leafwise as lw
from leafwise.optimize import least_squares
from tests import nist

X = np.linspace(0, 4, 30)
Y = 2.5 * np.exp(-1.3 * X) + 0.5 + 0.01 * np.sin(17 * X)


@lw.frozen
class Decay:
    amplitude: float = 1.0
    rate: float = lw.array(default=1.0, bounds=(0, None))
    offset: float = lw.array(default=0.5, trainable=False)

    def __call__(self, x):
        return self.amplitude * jnp.exp(-self.rate * x) + self.offset


def residuals(model, x, y):
    return model(x) - y


def reference():
    return scipy.optimize.curve_fit(lambda x, a, r: a * np.exp(-r * x) + 0.5, X, Y, [1, 1])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.exhaustive if number % 3 else ())
        for number, name in enumerate(nist.MODELS)
    ],
)
def test_nist_with_default_settings(name):
    data = nist.load(name)

    def misfit(b, x, y):
        return nist.MODELS[name](b, x) - y

    for start in data.starts:
        fit = least_squares(misfit, start, (data.x, data.y), x64=True)
        assert fit.success
        assert nist.digits(fit.params, data.certified) >= 6
        assert name == "Lanczos1" or nist.digits(fit.stderr, data.deviations) >= 4


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("method", [None, "trf", "dogbox", "lm"])
def test_every_method_agrees_with_curve_fit(method, x64):
    fit = least_squares(residuals, Decay(), (X, Y), method, bounds=(None, None), x64=x64)
    values, covariance = reference()
    assert fit.success
    assert isinstance(fit, scipy.optimize.OptimizeResult)
    np.testing.assert_allclose([fit.params.amplitude, fit.params.rate], values, rtol=1e-4)
    np.testing.assert_allclose(fit.cov, covariance, rtol=1e-3)
    assert fit.stderr.rate == pytest.approx(covariance[1, 1] ** 0.5, rel=1e-3)
    assert (fit.params.offset, fit.stderr.offset) == (0.5, 0)


def test_x64_leaves_the_global_mode_and_keeps_the_digits():
    fit = least_squares(lambda p: p - np.pi, jnp.float32(1), x64=True)
    assert abs(fit.params - np.pi) < 1e-14
    assert jnp.ones(1).dtype == np.float32


def test_residuals_may_be_any_tree_and_complex():
    def misfit(p):
        return {
            "z": p["z"] - jnp.array([1 + 2j, 3j]),
            "rest": [p["x"] - 4, None, 0.0],
        }, "note"

    fit = least_squares(misfit, {"z": np.zeros(2, complex), "x": 0.0}, has_aux=True)
    np.testing.assert_allclose(fit.params["z"], [1 + 2j, 3j], atol=1e-6)
    assert fit.params["x"].dtype == np.float64
    assert (fit.names[1:3], fit.aux) == (["['z'][0].real", "['z'][0].imag"], "note")


def test_fewer_residuals_than_parameters():
    fit = least_squares(lambda p: p.sum() - 3, np.zeros(3))
    assert fit.params.sum() == pytest.approx(3)
    assert np.isinf(fit.stderr).all()


def test_an_undetermined_parameter_has_an_infinite_error():
    fit = least_squares(lambda p: (p[0] + p[1]) * X + p[2] - Y, [1.0, 1.0, 1.0, 1.0])
    assert [bool(np.isinf(error)) for error in fit.stderr] == [True, True, False, True]


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_the_scale_of_the_residuals_does_not_matter(scale):
    fit = least_squares(lambda m: scale * (m(X) - Y), Decay())
    assert fit.params.rate == pytest.approx(reference()[0][1], rel=1e-4)


def test_a_start_on_a_plateau_is_no_solution():
    fit = least_squares(lambda p: jnp.exp(-p) - 0.5, 200.0)
    assert fit.success == (fit.x == pytest.approx(np.log(2)))


def test_a_start_at_the_solution_is_a_success():
    first = least_squares(residuals, Decay(), (X, Y))
    assert least_squares(residuals, first.params, (X, Y)).success
    assert least_squares(lambda p: p - 1, 1.0).success


def test_options_reach_scipy():
    outliers = Y + 5 * (np.arange(30) == 3)
    fit = least_squares(residuals, Decay(), (X, outliers), loss="cauchy", f_scale=0.05)
    assert fit.params.rate == pytest.approx(1.3, abs=0.02)
    assert not least_squares(residuals, Decay(), (X, Y), max_nfev=2).success


def test_summary():
    fit = least_squares(residuals, Decay(), (X, Y), bounds={"amplitude": (0, 2)})
    rows = [
        line.split(None, 3)
        for line in pickle.loads(pickle.dumps(fit)).summary().splitlines()
    ]
    assert rows[0] == ["name", "value", "error", "note"]
    assert (rows[2][:2], rows[2][3]) == ([".amplitude", "2"], "at upper bound")
    assert float(rows[3][2]) == pytest.approx(float(fit.stderr.rate), rel=0.05)
    assert rows[4] == [".offset", "0.5", "fixed"]
    assert "params: Decay(" in repr(fit)


def test_the_summary_keeps_the_fitted_digits_and_a_counter_has_no_error():
    y = 1234567.891 + 1e-4 * np.sin(X)
    fit = least_squares(lambda p: p[0] - y, [1.0, jnp.int32(7)], x64=True)
    assert "1234567.891" in fit.summary()
    assert (fit.params[1], fit.stderr[1]) == (7, 0)


def test_equal_bounds_hold_a_parameter():
    fit = least_squares(residuals, Decay(), (X, Y), bounds={"rate": (1, 1)})
    held = least_squares(residuals, Decay(), (X, Y), free=lambda p: p.amplitude)
    assert fit.x == pytest.approx([held.x[0], 1])


def test_a_function_without_forward_mode():
    square = jax.custom_vjp(jnp.square)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))
    assert least_squares(
        lambda p: square(p) - jnp.full(3, 4.0), 1.0
    ).params == pytest.approx(2)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (
            lambda m: {"a": m.rate, "b": jnp.log(-m.rate)},
            {},
            r"residual at \['b'\] is not finite",
        ),
        (lambda m: jnp.sqrt(m.rate - 1), {}, r"derivative by \.\w+ is not finite"),
        (lambda m: (m.rate, "note"), {}, r"at \[1\].*has_aux"),
        (lambda m: None, {}, "no residuals"),
        (lambda m: m.rate, {"method": "lm"}, r"\.rate has bounds"),
        (lambda m: m.rate, {"jac": "cs"}, "2-point"),
        (lambda m: m.rate, {"max_nfevs": 3}, "Did you mean 'max_nfev'"),
        (lambda m: m.rate, {"max_nfev": 0}, "max_nfev is 0"),
        (lambda m: m.rate, {"loss": "huber", "f_scale": 0}, "f_scale is 0"),
        (lambda m: m.rate, {"jac": "2-point", "diff_step": 0}, "diff_step is 0"),
    ],
)
def test_errors(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        least_squares(function, Decay(), **options)
