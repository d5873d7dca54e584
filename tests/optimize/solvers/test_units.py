import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from leafwise.optimize import curve_fit, least_squares, minimize, root

X = np.arange(5.0)


class TestTheUsersUnits:
    UNITS = np.array([1e-9, 1e6])

    def loss(self, x):
        return 1e5 * ((x[0] / 1e-9 - 2) ** 2 + 3 * (x[1] / 1e6 - 3) ** 2)

    def test_results(self):
        fit = minimize(self.loss, self.UNITS, options={"return_all": True})
        np.testing.assert_allclose(
            np.diag(fit.hess_inv), self.UNITS**2 / [2e5, 6e5], rtol=0.05
        )
        np.testing.assert_allclose(fit.allvecs[0], self.UNITS)
        early = minimize(self.loss, self.UNITS, options={"maxiter": 1})
        np.testing.assert_allclose(
            early.jac, [2e5, 6e5] * (early.x / self.UNITS - [2, 3]) / self.UNITS
        )

    def test_the_inverse_hessian_of_l_bfgs_b(self):
        fit = minimize(self.loss, self.UNITS, method="L-BFGS-B")
        np.testing.assert_allclose(np.diag(fit.hess_inv), self.UNITS**2 / [2e5, 6e5], 1e-3)

    def test_what_scipy_prints(self, capsys):
        minimize(lambda x: 50 * (x - 3) ** 2 + 7, 40.0, options={"disp": True})
        assert "value: 7.0000" in capsys.readouterr().out

    def test_a_linear_constraint_and_its_multiplier(self):
        limit = scipy.optimize.LinearConstraint([[1, 0]], -np.inf, 1.5e-9)
        fit = minimize(self.loss, self.UNITS, constraints=limit)
        np.testing.assert_allclose(
            [*fit.x, *fit.multipliers], [1.5e-9, 3e6, 1e14], rtol=1e-4
        )
        interior = minimize(self.loss, self.UNITS, constraints=limit, method="trust-constr")
        np.testing.assert_allclose(
            [interior.constr[0], interior.v[0]], [[1.5e-9], [1e14]], rtol=1e-2
        )

    def test_options(self):
        simplex, seen = self.UNITS * [[2, 3], [1, 3], [2, 1]], []
        options = {"initial_simplex": simplex}
        assert minimize(
            self.loss,
            self.UNITS,
            method="Nelder-Mead",
            options=options,
            callback=seen.append,
        ).success
        np.testing.assert_allclose(seen[0], simplex[0], rtol=1e-6)

    def test_keep_feasible(self):
        seen = []

        def loss(x):
            jax.debug.callback(seen.append, x)
            return jnp.sum((x + 1) ** 2)

        bounds = scipy.optimize.Bounds(0, 5, keep_feasible=True)
        fit = minimize(loss, np.array([1.0, 4]), method="trust-constr", bounds=bounds)
        assert fit.x.tolist() == [0, 0]
        assert np.min(seen) >= 0


def test_intermediate_results_are_like_scipys():
    states = []

    def keep(intermediate_result):
        states.append(intermediate_result)

    fit = least_squares(
        lambda a: a * X - np.array([0, 1, 9, 3, 4]), 3.0, loss="cauchy", callback=keep
    )
    assert states[-1].cost == pytest.approx(fit.cost)
    assert [state.nit for state in states] == list(range(1, len(states) + 1))
    assert 1 < states[0].nfev < states[-1].nfev
    states.clear()
    circle = {"type": "eq", "fun": lambda x: x @ x - 7.3}
    minimize(jnp.sum, np.array([1.0, -2]), constraints=circle, callback=keep)
    assert states[0].constr_violation == pytest.approx(abs(states[0].x @ states[0].x - 7.3))


def test_a_solve_that_raises_at_a_trial_step(capfd, caplog):
    t = np.linspace(0, 1, 8)

    def solution(rate, t):
        term = diffrax.ODETerm(lambda _, y, rate: rate * y**2)
        control = diffrax.PIDController(1e-8, 1e-8)
        return diffrax.diffeqsolve(
            term,
            diffrax.Tsit5(),
            0.0,
            1.0,
            None,
            1.0,
            rate,
            saveat=diffrax.SaveAt(ts=t),
            stepsize_controller=control,
            max_steps=200,
            adjoint=diffrax.ForwardMode(),
        ).ys

    fit = curve_fit(solution, 0.6, t, 1 / (1 - 0.95 * t), x64=True)
    assert (fit.success, fit.x) == (True, pytest.approx(0.95))
    assert not capfd.readouterr().err
    assert not caplog.records


def test_krylov_with_ten_thousand_unknowns_in_float32():
    def bratu(u):
        edged = jnp.pad(u, 1)
        around = edged[2:, 1:-1] + edged[:-2, 1:-1] + edged[1:-1, 2:] + edged[1:-1, :-2]
        return (around - 4 * u) * 101**2 + jnp.exp(u)

    fit = root(bratu, jnp.zeros((100, 100)), method="krylov")
    assert fit.success
    assert (fit.params.dtype, fit.params.max()) == (
        np.float32,
        pytest.approx(0.0781, abs=1e-4),
    )


@pytest.mark.parametrize(
    ("start", "dtype"),
    [
        (0, np.float32),
        (1e-3, float),
        pytest.param(0, float, marks=pytest.mark.exhaustive),
        pytest.param(1e-3, np.float32, marks=pytest.mark.exhaustive),
    ],
)
def test_a_large_regression_on_columns_of_unlike_units(start, dtype):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(1000, 250))
    labels = np.sign(table @ rng.normal(0, 0.1, 250) + rng.normal(size=1000))
    units = np.repeat([1e5, 1e-4, 1], [5, 3, 242])

    def loss(weights, table):
        return jnp.sum(jnp.logaddexp(0, -labels * (table @ weights)))

    least = minimize(loss, np.zeros(250), (table,)).fun
    fit = minimize(loss, np.full(250, start, dtype), (table * units,))
    assert fit.success
    assert fit.fun == pytest.approx(least, rel=1e-9 if dtype is float else 3e-4)


@pytest.mark.parametrize("bounds", [None, (0, None)])
def test_a_large_leaf_whose_entries_have_unlike_units(bounds):
    rng = np.random.default_rng(0)
    units, target = 10 ** rng.uniform(-9, 9, 300), rng.normal(size=300)
    fit = minimize(
        lambda p: jnp.sum((p / units - target) ** 2), np.zeros(300), bounds=bounds
    )
    assert fit.success
    expected = np.maximum(target, 0) if bounds else target
    np.testing.assert_allclose(fit.x / units, expected, atol=1e-5)
