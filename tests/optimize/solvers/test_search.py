"""What all solvers share: units, callbacks, the progress bar and limits on the work."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

from leafwise.optimize import least_squares, minimize, root


def valley(p):
    return jnp.stack([3 * (p[1] - p[0] ** 2), 1 - p[0]])


def squared(p):
    return jnp.sum(valley(p) ** 2)


START = np.array([-1.2, 1.0])
FITS = {
    "minpack": lambda **more: least_squares(valley, START, **more),
    "trf": lambda **more: least_squares(valley, START, bounds=(-5, 5), **more),
    "hybr": lambda **more: root(valley, START, **more),
    "krylov": lambda **more: root(valley, START, method="krylov", **more),
    **{
        name: lambda name=name, **more: minimize(squared, START, method=name, **more)
        for name in ("BFGS", "L-BFGS-B", "TNC", "SLSQP", "Nelder-Mead", "trust-constr")
    },
}


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_watching_changes_no_step(fit, capsys):
    seen = []
    plain, watched = fit(), fit(callback=seen.append, progress=True)
    assert plain.success
    assert (watched.x.tolist(), watched.nfev) == (plain.x.tolist(), plain.nfev)
    np.testing.assert_allclose(seen[-1], plain.x, rtol=1e-14)
    assert "loss=" in capsys.readouterr().err


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_a_callback_stops_the_fit_where_it_is(fit):
    seen = []

    def stop(params):
        seen.append(params)
        if len(seen) == 2:
            raise StopIteration

    found = fit(callback=stop)
    assert (found.success, found.nit, len(seen)) == (False, 2, 2)
    assert found.params.tolist() == seen[-1].tolist()
    assert "callback stopped" in found.message


def test_trust_constr_gives_its_state_and_stops_on_true():
    fit = FITS["trust-constr"](callback=lambda _, state: state.nit == 3)
    assert (fit.success, fit.nit) == (False, 3)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.booleans(), st.sampled_from([least_squares, minimize]))
def test_a_linear_fit_in_any_units_is_that_of_scipy(seed, is_bounded, solver):
    rng = np.random.default_rng(seed)
    matrix, y = rng.normal(size=(8, 3)), rng.normal(size=8)
    units, size = 10 ** rng.uniform(-12, 12, 3), 10 ** rng.uniform(-12, 12)
    low = 0 if is_bounded else -np.inf
    expected = scipy.optimize.lsq_linear(matrix, y, (low, np.inf), "bvls").x

    def function(x, matrix, y):
        return matrix @ x - y if solver is least_squares else jnp.sum((matrix @ x - y) ** 2)

    start = units * rng.choice([0, 0.1, 3], 3)
    fit = solver(function, start, (size * matrix / units, size * y), bounds=(low, None))
    assert fit.success
    np.testing.assert_allclose(fit.x / units, expected, atol=1e-6)


def test_constraints_that_cannot_hold_end_the_search_soon():
    never = [{"type": "ineq", "fun": lambda p: [p[0] - 1, -p[0]]}]
    fit = minimize(squared, START, constraints=never)
    assert (fit.success, "constraints[0] is broken" in fit.message) == (False, True)
    assert fit.nit < 300


def test_a_start_where_the_constraint_has_no_slope():
    circle = {"type": "eq", "fun": lambda p: p @ p - 2}
    fit = minimize(lambda p: p @ p * (2 - p[0]), np.zeros(2), constraints=circle)
    assert fit.success
    np.testing.assert_allclose(fit.x, [2**0.5, 0], atol=1e-6)


def test_the_multipliers_of_slsqp_are_in_its_order_and_the_users_units():
    limits = [
        scipy.optimize.LinearConstraint(np.diag([1e3, 0.1, 0])[:2], 1, [1, np.inf]),
        scipy.optimize.LinearConstraint([[0, 0, 20]], -np.inf, -1),
    ]
    start = np.array([0.01, 20, -3])
    fit = minimize(lambda x: x @ x, start, constraints=limits)
    with pytest.warns(scipy.optimize.OptimizeWarning, match="Equality and inequality"):
        expected = scipy.optimize.minimize(
            lambda x: x @ x, start, jac=lambda x: 2 * x, constraints=limits, tol=1e-12
        )
    np.testing.assert_allclose(fit.multipliers, expected.multipliers, rtol=1e-4)
