"""`success` is true at a solution and nowhere else, whatever the units."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

from leafwise.optimize import curve_fit, least_squares, minimize, root
from tests import nist
from tests.optimize import sweeps
from tests.optimize.classics import CONSTRAINED, UNCONSTRAINED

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
    assert fit.x == pytest.approx([2.5, 1.3, 0.5], rel=1e-3)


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
    assert fit.x == pytest.approx(2e-4**0.5, rel=1e-2)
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


@pytest.mark.parametrize("solver", ["least_squares", "minimize"])
@pytest.mark.parametrize("name", ["BoxBOD", "Misra1a", "Thurber"])
def test_a_sample_of_nist_in_any_units(solver, name):
    assert sweeps.nist_counts(solver, [name]) == {"right": 8}


@pytest.mark.parametrize(
    "name", ["Wood", "Powell badly scaled", "Powell singular", "HS36", "HS71"]
)
def test_a_sample_of_classic_problems_at_any_scale(name):
    assert sweeps.classic_counts({name: (UNCONSTRAINED | CONSTRAINED)[name]}) == {
        "right": 3
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("solver", "share"), [("least_squares", 0.94), ("curve_fit", 0.94), ("minimize", 0.88)]
)
def test_all_of_nist(solver, share):
    counts = sweeps.nist_counts(solver)
    assert not counts["false"]
    assert counts["right"] >= share * 8 * len(nist.MODELS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("problems", [UNCONSTRAINED, CONSTRAINED])
def test_all_classic_problems(problems):
    counts = sweeps.classic_counts(problems)
    assert not counts["false"]
    assert counts["right"] >= 0.9 * counts.total()


def test_the_judge_of_the_sweeps_finds_a_false_success():
    case = sweeps.Case("BoxBOD", 0, True, False)
    with np.errstate(all="ignore"):
        assert case.can_be_lowered(case.start)
    assert not case.can_be_lowered(case.data.certified * case.units)


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    powers=st.lists(st.integers(-20, 20), min_size=5, max_size=5),
    kind=st.sampled_from(["least_squares", "minimize", "constrained", "root"]),
    bounded=st.booleans(),
)
def test_units_change_no_answer(seed, powers, kind, bounded):
    rng = np.random.default_rng(seed)
    t, truth = np.linspace(0, 4, 20), rng.uniform(0.5, 2, 3)
    y = truth[0] * np.exp(-truth[1] * t) + truth[2] + 0.02 * rng.normal(size=20)
    start = truth * rng.uniform(0.6, 1.5, 3) * [1, 1, seed % 2]
    high = (
        np.array([0.97 * truth[0], np.inf, np.inf])
        if bounded and kind != "root"
        else np.full(3, np.inf)
    )
    start = np.minimum(start, high)

    def solve(units, loss_unit, row_unit):
        def misfit(p):
            return (
                p[0] / units[0] * jnp.exp(-p[1] / units[1] * t) + p[2] / units[2] - y
            ) * loss_unit

        def limit(p):
            return row_unit * (
                p[1] / units[1] * p[2] / units[2] - 1.05 * truth[1] * truth[2]
            )

        options = {"x64": True, "bounds": scipy.optimize.Bounds(-np.inf, high * units)}
        if kind == "least_squares":
            fit = least_squares(misfit, start * units, **options)
        elif kind == "root":
            fit = root(
                lambda p: misfit(p)[np.array([0, 4, 19])] * np.array([1, row_unit, 1]),
                start * units,
                **options,
            )
        else:
            constraints = [{"type": "ineq", "fun": limit}] * (kind == "constrained")
            fit = minimize(
                lambda p: jnp.sum(misfit(p) ** 2),
                start * units,
                constraints=constraints,
                **options,
            )
        assert fit.success, fit.message
        return fit.x / units

    far = 10.0 ** np.array(powers)
    np.testing.assert_allclose(
        solve(far[:3], *far[3:]), solve(np.ones(3), 1.0, 1.0), rtol=1e-6
    )


def test_a_pulse_in_seconds():
    t = np.linspace(-2e-13, 2e-13, 60)
    y = np.exp(-0.5 * (t / 5e-14) ** 2)
    fit = curve_fit(
        lambda p, t: p[0] * jnp.exp(-0.5 * (t / p[1]) ** 2),
        [0.8, 3e-14],
        t,
        y,
        bounds=(0, None),
    )
    assert fit.x / [1, 5e-14] == pytest.approx([1, 1])


def on_circle(square, scale=1.0, **options):
    return minimize(
        lambda x: scale * ((x[0] - 3) ** 2 + (x[1] - 1) ** 2),
        np.ones(2),
        constraints={"type": "eq", "fun": lambda x: x @ x - square},
        **options,
    )


@pytest.mark.parametrize(("scale", "method"), [(1e-6, None), (1.0, "trust-constr")])
def test_a_loss_on_a_circle(scale, method):
    for square in np.linspace(0.7, 13.9, 12):
        fit = on_circle(square, scale, method=method)
        assert fit.success
        assert fit.x == pytest.approx(np.array([3, 1]) * (square / 10) ** 0.5)


def test_cobyla_keeps_within_the_bounds():
    def loss(x):
        return jnp.sum(x**2.5 + (x - np.array([-1, 2])) ** 2)

    fit = minimize(loss, np.array([0.01, 3]), method="COBYLA", bounds=(0, 5))
    assert (fit.success, fit.fun) == (True, pytest.approx(2.98, abs=0.01))


@pytest.mark.parametrize(
    "method", ["COBYQA", "COBYLA", "TNC", "SLSQP", "trust-constr", "Powell"]
)
def test_a_fit_that_a_callback_stops_is_no_success(method):
    def stop(_):
        raise StopIteration

    fit = minimize(
        UNCONSTRAINED["Rosenbrock"].loss, np.array([-1.2, 1]), method=method, callback=stop
    )
    assert not fit.success
    assert "callback stopped" in fit.message


@pytest.mark.parametrize(
    ("loss", "start", "bounds", "expected"),
    [
        (lambda p: -(50 * jnp.log(p) + 950 * jnp.log1p(-p)), 0.5, (0, 1), 0.05),
        (lambda tau: 1000 * (0.2 / tau + jnp.log(tau)), 1.0, (0, None), 0.2),
        (lambda tau: 1000 * (0.2 / tau + jnp.log(tau)), 1.0, None, 0.2),
        (lambda x: jnp.sqrt(x) + x, 1.0, (0, None), 0),
        (jnp.cos, 0.0, (0, 4), np.pi),
        (lambda x: 1e12 + (x - 3) ** 2 + (x - 3) ** 4, 1.0, None, 3),
    ],
)
def test_edges_maxima_and_offsets(loss, start, bounds, expected):
    fit = minimize(loss, start, bounds=bounds)
    assert (fit.success, fit.x) == (True, pytest.approx(expected))


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_a_start_on_a_saddle_is_left(size):
    y = size * np.array([1.0, 2, 3])
    squares = least_squares(lambda p: p[0] * p[1] - y, [0.0, 0.0])
    loss = minimize(lambda p: jnp.sum((p[0] * p[1] - y) ** 2), [0.0, 0.0])
    for fit in (squares, loss):
        assert (fit.success, fit.x.prod() / size) == (True, pytest.approx(2))


def test_two_equal_terms_are_separated():
    t = np.linspace(0, 5, 40)
    fit = curve_fit(
        lambda k, t: jnp.exp(-k[0] * t) + jnp.exp(-k[1] * t),
        [1.0, 1.0],
        t,
        np.exp(-t / 2) + np.exp(-3 * t),
    )
    assert sorted(fit.x) == pytest.approx([0.5, 3])


def test_a_minimum_at_which_the_jacobian_vanishes():
    fit = least_squares(lambda p: p[0] ** 2 * X + p[1] + X - 3, [1.0, 1.0])
    assert (fit.success, fit.x) == (True, pytest.approx([0, 1], abs=1e-6))


@pytest.mark.parametrize("method", [None, "L-BFGS-B", "Nelder-Mead"])
def test_least_absolute_deviations_match_a_linear_program(method):
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(30, 4)), rng.normal(size=30)
    equations = np.hstack([design, np.eye(30), -np.eye(30)])
    best = scipy.optimize.linprog(
        [0] * 4 + [1] * 60,
        A_eq=equations,
        b_eq=y,
        bounds=[(None, None)] * 4 + [(0, None)] * 60,
    )
    fit = minimize(lambda b: jnp.abs(design @ b - y).sum(), np.ones(4), method=method)
    assert (fit.success, fit.fun) == (True, pytest.approx(best.fun, rel=1e-5))


@pytest.mark.parametrize(
    ("loss", "start", "message"),
    [
        (lambda x: -x, 1.0, "without end"),
        (lambda x: x**3, 1.0, "without end"),
        (lambda x: jnp.round(x) ** 2, 5.2, "round, argmax"),
        (lambda x: x + jnp.where(x < 1, np.nan, 0), 2.0, "not finite"),
    ],
)
def test_a_failure_names_its_cause(loss, start, message):
    fit = minimize(loss, start)
    assert not fit.success
    assert message in fit.message


MARGINS = np.array([[2, -1], [1, -1], [1, 1], [2, 1.0]])


@pytest.mark.parametrize("dtype", [float, np.float32])
@pytest.mark.parametrize(
    "loss",
    [
        lambda p: jnp.exp(-p).sum(),
        lambda p: jnp.exp(-p @ p),
        lambda p: jnp.logaddexp(0, -MARGINS @ p).sum(),
    ],
)
def test_a_loss_that_only_tends_to_zero_is_no_success(loss, dtype):
    assert not minimize(loss, np.array([0.5, 0.25], dtype)).success


@pytest.mark.parametrize("dtype", [float, np.float32])
@pytest.mark.parametrize("power", [1, 2, 3])
def test_a_hinge_that_reaches_zero_is_a_success(power, dtype):
    fit = minimize(
        lambda p: (jax.nn.relu(1 - MARGINS @ p) ** power).sum(),
        np.array([0.5, 0.25], dtype),
    )
    assert fit.success
    assert fit.fun < 1e-12


def test_a_peak_that_misses_the_data_is_no_success():
    y = 1 + np.exp(-((X - 2) ** 2))
    fit = curve_fit(
        lambda p, x: p[0] + jnp.exp(-((x - p[1]) ** 2)),
        [0.5, 1e6],
        X + 0.0,
        y - 2 * np.exp(-((X - 2) ** 2)),
    )
    assert not fit.success
    assert "[1] is at 1e+06, on a plateau" in fit.message


def test_a_loose_tolerance_ends_sooner_and_is_a_success():
    loss, start = UNCONSTRAINED["Powell singular"].loss, np.array([3.0, -1, 0, 1])
    loose, tight = minimize(loss, start, tol=1e-2), minimize(loss, start)
    assert loose.success
    assert loose.nit < tight.nit / 2
    assert tight.fun < 1e-20 < loose.fun < 1e-3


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
    on_circle(7.3, callback=keep)
    assert states[0].constr_violation == pytest.approx(abs(states[0].x @ states[0].x - 7.3))


def test_a_solve_that_raises_at_a_trial_step():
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
    ("start", "dtype"), [(0, float), (0, np.float32), (1e-3, float), (1e-3, np.float32)]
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


@pytest.mark.parametrize("seed", range(3))
def test_a_peak_that_narrows_on_one_datum_is_no_minimum(seed):
    data = np.r_[np.random.default_rng(seed).normal(size=30), 9]

    def loss(p):
        bulk, peak = (jax.scipy.stats.norm.pdf(data, *each) for each in (p[:2], p[2:]))
        return -jnp.sum(jnp.log(0.9 * bulk + 0.1 * peak))

    start = np.array([0.0, 1, 8, 1])
    assert not minimize(loss, start).success
    bounded = minimize(loss, start, bounds=(np.array([-9, 0.1, -9, 0.1]), None))
    assert bounded.success
    assert bounded.x[2:] == pytest.approx([9, 0.1])


def test_a_large_problem_with_leaves_of_unlike_units():
    target = np.linspace(1, 2, 300)

    def loss(p):
        return jnp.sum((p[0] - target) ** 2) + jnp.sum((p[1] / 1e14 - target) ** 2)

    fit = minimize(loss, [np.ones(300), np.zeros(300)])
    assert fit.success
    np.testing.assert_allclose(fit.x, np.r_[target, 1e14 * target], rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "start", "options", "expected"),
    [
        (lambda x: 8 * abs(x[0] ** 2 - x[1]) + (1 - x[0]) ** 2, [-1.2, 1], {}, [1, 1]),
        (lambda x: abs(1e19 * x - np.arange(3)).sum(), [1], {}, [1e-19]),
        (lambda x: x[0] * x[1], [0, 0], {"bounds": (0, 1)}, [0, 0]),
        (lambda x: -x[0] * x[1], [0, 0], {"bounds": (0, 1)}, [1, 1]),
        (
            sum,
            [0, 0],
            {"constraints": {"type": "eq", "fun": lambda x: x @ x - 2}},
            [-1, -1],
        ),
        (
            lambda x: jnp.sum((x - np.array([2, 0.3, 1.5])) ** 2),
            [0.1, 0.1, 0.1],
            {"constraints": {"type": "ineq", "fun": lambda x: 1 - abs(x).sum()}},
            [0.75, 0, 0.25],
        ),
    ],
)
def test_kinks_and_corners(loss, start, options, expected):
    fit = minimize(loss, np.array(start, float), **options)
    assert fit.success
    np.testing.assert_allclose(fit.x, expected, atol=1e-5 * np.abs(expected).max())


def test_a_wrong_derivative_is_no_success():
    fit = minimize(lambda x: (x - 3) ** 2 + jax.lax.stop_gradient(5 * x), 0.0)
    assert not fit.success
    assert "wrong derivative" in fit.message


def test_saddles_of_the_third_order_are_left():
    limit = {"type": "ineq", "fun": lambda x: 72 - x @ np.array([1, 2, 2])}
    box = minimize(lambda x: -jnp.prod(x), np.zeros(3), bounds=(0, None), constraints=limit)
    assert (box.success, box.x) == (True, pytest.approx([24, 12, 12]))
    t = np.linspace(0, 3, 30)
    wave = curve_fit(
        lambda p, t: p[0] * jnp.sin(p[1] * t) ** 2 + p[2],
        np.zeros(3),
        t,
        2 * np.sin(0.6 * t) ** 2,
    )
    assert np.abs(wave.x) == pytest.approx([2, 0.6, 0], abs=1e-6)


def test_merged_exponentials_with_opposite_amplitudes_are_separated():
    assert (
        sweeps.nist_outcome("minimize", sweeps.Case("Lanczos3", 0, False, False)) == "right"
    )
