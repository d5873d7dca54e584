"""`success` is true at a minimum and nowhere else, whatever the units."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw
from leafwise.optimize import curve_fit, least_squares, minimize, root
from tests.optimize.classics import UNCONSTRAINED
from tests.optimize.verdict import problems
from tests.optimize.verdict.problems import MINIMUM, NO_MINIMUM

HARD = NO_MINIMUM | MINIMUM
SQUARES = [name for name, problem in HARD.items() if problem.is_squares()]


def check(name, seed=0, digits=7, **options):
    problem = HARD[name]
    fit, loss = problem.fit(seed, **options)
    assert fit.success == (name in MINIMUM), fit.message
    if fit.success:
        least = pytest.approx(problem.least, rel=10**-digits, abs=0)
        assert loss == least if problem.least else loss < 10 ** (-1.5 * digits)
    return fit


@pytest.mark.parametrize("runs_away", [False, True])
def test_many_parameters_whose_probes_take_one_call(runs_away):
    def residuals(p):
        return [p[1:] - 2, jnp.exp(-p[0]) + (1 if runs_away else -0.5), 0.3 + 0 * p[0]]

    fit = least_squares(residuals, np.ones(20))
    assert fit.success != runs_away, fit.message
    if fit.success:
        assert fit.message == least_squares(lambda p: p - 2, 1.0).message
        np.testing.assert_allclose(fit.x, [np.log(2)] + [2] * 19)


@pytest.mark.parametrize("name", problems.QUICK)
def test_a_hard_problem(name):
    assert re.search(HARD[name].says, check(name).message)
    # These two take seconds to judge. The exhaustive tests have their other units.
    if name not in ("log(x)", "a bent valley of eighth order"):
        check(name, seed=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", HARD)
def test_a_hard_problem_in_more_units(name):
    assert re.search(HARD[name].says, check(name).message)
    for seed in (1, 2, 3):
        check(name, seed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"as_loss": True}, {"jac": "2-point"}], ids=str)
@pytest.mark.parametrize("name", SQUARES)
def test_hard_squares_without_an_exact_jacobian(name, options):
    check(name, digits=6, **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*NO_MINIMUM, *problems.FLAT])
def test_a_hard_problem_in_single_precision(name):
    check(name, digits=3, x64=False)


def test_a_difference_that_rounding_swallows_holds_no_parameter():
    check("a tiny start on a bound", jac="2-point")


def test_a_runaway_with_few_digits_to_show_it():
    check("classes that one feature separates", x64=False)
    for seed in (0, 3, 8):
        check("a circle on a line", seed, x64=False)


@pytest.mark.parametrize("seed", [3, 4])
def test_a_stationary_start_in_unlike_units(seed):
    check("Peano's surface", seed)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    powers=st.lists(st.integers(-20, 20), min_size=5, max_size=5),
    kind=st.sampled_from(["least_squares", "minimize", "constrained", "root"]),
    bounded=st.booleans(),
)
def test_units_change_no_answer(seed, powers, kind, bounded):
    rng = np.random.default_rng(seed)
    t, truth = problems.T, rng.uniform(0.5, 2, 3)
    y = truth[0] * np.exp(-truth[1] * t) + truth[2] + 0.02 * rng.normal(size=20)
    high = np.array(
        [0.97 * truth[0] if bounded and kind != "root" else np.inf, *[np.inf] * 2]
    )
    start = np.minimum(truth * rng.uniform(0.6, 1.5, 3) * [1, 1, seed % 2], high)

    def misfit(p, units, y):
        a, rate, c = p / units[:3]
        return (a * jnp.exp(-rate * t) + c - y) * units[3]

    def equations(p, units, y):
        return misfit(p, units, y)[np.array([0, 4, 19])].at[1].multiply(units[4])

    def limit(p, units, truth):
        return units[4] * ((p / units[:3])[1:].prod() - 1.05 * truth[1:].prod())

    def solve(units):
        solver, fun = {
            "least_squares": (least_squares, misfit),
            "root": (root, equations),
        }.get(kind, (minimize, lambda *each: jnp.sum(misfit(*each) ** 2)))
        options = {"bounds": scipy.optimize.Bounds(-np.inf, high * units[:3])}
        if kind == "constrained":
            options["constraints"] = {"type": "ineq", "fun": limit, "args": (units, truth)}
        fit = solver(fun, start * units[:3], (units, y), **options)
        assert fit.success, fit.message
        return fit.x / units[:3]

    np.testing.assert_allclose(
        solve(10.0 ** np.array(powers)), solve(np.ones(5)), rtol=1e-6
    )


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP", "CG", "Nelder-Mead"])
def test_no_tolerance_makes_a_far_point_a_success(method):
    def loss(x):
        return UNCONSTRAINED["Rosenbrock"].loss(x / np.array([2e11, 1])) + 1e6

    fit = minimize(loss, np.array([-2.4e11, 1]), method=method, tol=1e-4)
    assert (fit.success, fit.x) == (True, pytest.approx([2e11, 1], rel=1e-3))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("-x", "Powell"),
        ("a minimum beside a pole", "L-BFGS-B"),
        ("x**4", "L-BFGS-B"),
        ("abs(x)", "L-BFGS-B"),
        ("least absolute deviations", "Nelder-Mead"),
        ("a power that is undefined beyond a bound", "COBYLA"),
        ("the nearest point of a circle", "trust-constr"),
    ],
)
def test_the_solver_plays_no_part(name, method):
    check(name, method=method)


@pytest.mark.parametrize(
    "method", ["COBYQA", "COBYLA", "TNC", "SLSQP", "trust-constr", "Powell"]
)
def test_a_fit_that_a_callback_stops_is_no_success(method):
    def stop(_):
        raise StopIteration

    loss = UNCONSTRAINED["Rosenbrock"].loss
    fit = minimize(loss, np.array([-1.2, 1]), method=method, callback=stop)
    assert not fit.success
    assert "callback stopped" in fit.message


def test_a_wall_along_one_parameter_does_not_hide_the_slope_of_another():
    best = [problems.WAITS.min(), problems.WAITS.mean() - problems.WAITS.min()]
    assert check("a penalty wall").x == pytest.approx(best, rel=0.03)


def test_a_loss_that_is_lower_only_by_rounding_is_not_followed():
    counts = np.random.default_rng(0).binomial(20, 0.2, 200) * 1.0

    def loss(p):
        r, gammaln = 1 / p[1], jax.scipy.special.gammaln
        terms = gammaln(counts + r) - gammaln(r) - r * jnp.log1p(p[0] / r)
        return -jnp.sum(terms + counts * jnp.log(p[0] / (r + p[0])))

    fit = minimize(loss, [3.0, 0.5], bounds=(0, None))
    poisson = counts.sum() * (1 - np.log(counts.mean()))
    assert (fit.success, fit.fun) == (True, pytest.approx(poisson, abs=1e-3))


def test_a_parameter_without_a_derivative_stays():
    y = 2.0 * (problems.X > 4) + 0.01 * problems.noise(20)
    fit = curve_fit(lambda p, x: p[0] * (x > p[1]), [1.0, 4.0], problems.X, y)
    assert (fit.success, fit.x) == (True, pytest.approx([2, 4], rel=0.01))
    assert "no derivative by [1]" in fit.message


@pytest.mark.parametrize("threshold", [3.5, 4.6, 7.0])
def test_a_threshold_with_a_lower_loss_beyond_is_no_minimum(threshold):
    y = 2.0 * (problems.X > 4) + 0.01 * problems.noise(20)
    fit = curve_fit(lambda p, x: p[0] * (x > p[1]), [1.0, threshold], problems.X, y)
    assert not fit.success
    assert "jumps along [1]" in fit.message


def test_a_jump_that_stops_the_descent_is_named():
    fit = minimize(
        lambda p: (p[0] - 2) ** 2 + (p[1] - 3) ** 2 + 9 * (p.sum() > 4), np.ones(2)
    )
    assert not fit.success
    assert "Smooth the switch" in fit.message


class TestASimplex:
    @lw.frozen
    class Shares:
        value: jax.Array = lw.array(domain=lw.domains.simplex)

    def fit(self, counts):
        start = self.Shares(np.ones(3) / 3)
        return minimize(
            lambda p, n: -n @ jnp.log(p.value), start, (np.array(counts, float),)
        )

    @pytest.mark.parametrize(
        "counts", [[1, 1e6, 3], [1e9, 1, 3], [0, 30, 10], [30, 10, 0], [0, 0, 5]], ids=str
    )
    def test_an_optimum_on_or_near_a_face(self, counts):
        fit = self.fit(counts)
        assert fit.success, fit.message
        np.testing.assert_allclose(fit.params.value, counts / np.sum(counts), 1e-5, 1e-15)

    @pytest.mark.parametrize(
        "counts", [[-0.5, 30, 10], [30, -0.01, 10], [30, 10, -0.5]], ids=str
    )
    def test_a_pole_on_a_face(self, counts):
        fit = self.fit(counts)
        assert not fit.success
        assert "pole" in fit.message


class TestLargeProblems:
    TABLE, TARGET = problems.noise((1000, 250)), np.linspace(1, 2, 300)
    LABELS = np.sign(TABLE @ problems.noise(250, 1) / 10 + problems.noise(1000, 2))

    @staticmethod
    def logistic(weights, table, labels):
        return jnp.sum(jnp.logaddexp(0, -labels * (table @ weights)))

    def test_leaves_of_unlike_units(self):
        def loss(p):
            return sum(jnp.sum((each - self.TARGET) ** 2) for each in (p[0], p[1] / 1e14))

        fit = minimize(loss, [np.ones(300), np.zeros(300)])
        assert fit.success
        np.testing.assert_allclose(fit.x, np.r_[self.TARGET, 1e14 * self.TARGET], rtol=1e-5)

    @pytest.mark.exhaustive
    def test_separable_classes(self):
        labels = np.sign(self.TABLE.sum(axis=1))
        assert not minimize(self.logistic, np.zeros(250), (self.TABLE, labels)).success

    @pytest.mark.exhaustive
    def test_one_feature_that_separates_some_rows(self):
        table = self.TABLE.copy()
        table[:, 7] = self.LABELS * (np.arange(1000) < 10)
        fit = minimize(self.logistic, np.zeros(250), (table, self.LABELS))
        assert not fit.success
        assert "[7] run" in fit.message

    @pytest.mark.parametrize("weight", [1.0, 0.0])
    def test_two_entries_run_away_together_or_are_redundant(self, weight):
        def loss(p, weight):
            pair = (p[0] - p[1]) ** 2 + weight * jnp.exp(-p[0] - p[1])
            return 1 + pair + jnp.sum((p[2:] - self.TARGET) ** 2)

        fit = minimize(loss, np.r_[5, np.ones(301)], (np.array(weight),))
        assert fit.success == (not weight)
        assert fit.success or "[0], [1] run" in fit.message

    def test_one_entry_starts_on_a_maximum(self):
        fit = minimize(
            lambda p: jnp.cos(p[0]) + jnp.sum((p[1:] - self.TARGET) ** 2), np.zeros(301)
        )
        assert (fit.success, fit.fun) == (True, pytest.approx(-1))

    def test_unused_parameters(self):
        table = self.TABLE * (np.arange(250) > 20)
        assert minimize(self.logistic, np.ones(250) / 10, (table, self.LABELS)).success

    @pytest.mark.exhaustive
    def test_a_saddle_is_left(self):
        fit = least_squares(lambda p: p[0] * p[1] - self.TARGET, np.zeros((2, 300)))
        assert fit.success
        np.testing.assert_allclose(fit.params.prod(axis=0), self.TARGET, rtol=1e-5)


@pytest.mark.parametrize(
    ("fun", "says"),
    [
        (lambda x: x**2 + 1, "no root may be near"),
        (lambda x: jnp.exp(-x), "away"),
        (lambda x: 1 / (x - 1), "away|not zero"),
        (lambda x: jnp.where(x < 1, x - 2, x), "not zero"),
        (lambda x: (x - 1.7e9) ** 2 + 1, "not zero"),
        (lambda x: abs(x - 1e6) + 1e-3, "not zero"),
    ],
)
def test_equations_without_a_root(fun, says):
    fit = root(fun, 2.0)
    assert not fit.success
    assert re.search(says, fit.message)


@pytest.mark.parametrize("power", [1, 2, 3])
def test_a_multiple_root(power):
    fit = root(lambda x: (x - 1) ** power, 2.5)
    assert (fit.success, fit.x) == (True, pytest.approx(1, abs=1e-6))


@pytest.mark.parametrize(
    ("fun", "answer"),
    [
        (lambda x: x * x - 2 * x + 1, 1),
        (lambda x: jnp.exp(x) - 1e-30, np.log(1e-30)),
        (lambda x: (1e6 + x) - 1e6 - 2 * x + 0.3, 0.3),
    ],
)
def test_a_root_among_terms_that_cancel(fun, answer):
    fit = root(fun, 2.5)
    assert (fit.success, fit.x) == (True, pytest.approx(answer))


def test_each_fit_of_a_batch_is_judged_as_it_is_alone():
    def model(p, x):
        return p[0] * jnp.exp(-x / p[1]) + p[2]

    data = np.stack(
        [problems.BENT, 10 - 8 * np.exp(-problems.X / 3) + problems.noise(20) / 50]
    )
    fits = curve_fit(model, [-10.0, 5.0, 10.0], problems.X, data, in_axes=(None, None, 0))
    assert fits.success.tolist() == [False, True]
    assert "away" in fits.message[0]
