import iminuit
import jax
import jax.numpy as jnp
import jax.scipy.stats
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm

import leafwise as lw
from leafwise.optimize import curve_fit, least_squares, minimize
from tests.optimize.errors.decay import START, T, Y, decay, shares_of

EVENTS = np.random.default_rng(1).gamma(2.0, 1.5, 25)


def gamma_nll(p, events):
    return -jnp.sum(jax.scipy.stats.gamma.logpdf(events, p["shape"], scale=p["scale"]))


def minuit(function, errordef, **start):
    found = iminuit.Minuit(function, **start)
    found.errordef, found.strategy, found.tol = errordef, 2, 1e-4
    for name in start.keys() & {"scale", "shape"}:
        found.limits[name] = 0.01, None
    return found.migrad().hesse().minos()


class TestAgainstMinuit:
    def test_hesse_and_minos_of_a_likelihood(self):
        start = {"scale": 1.0, "shape": 1.0}
        ours = minimize(gamma_nll, start, (EVENTS,), bounds=(0, None), errordef=0.5)
        theirs = minuit(
            lambda scale, shape: (
                -scipy.stats.gamma.logpdf(EVENTS, shape, scale=scale).sum()
            ),
            0.5,
            scale=1.4,
            shape=2.0,
        )
        np.testing.assert_allclose(ours.cov, theirs.covariance, rtol=1e-2)
        low, high = ours.interval(lambda p: p)
        for name, ends in theirs.merrors.items():
            assert ours.stderr[name] == pytest.approx(theirs.errors[name], rel=1e-2)
            found = np.array([low[name], high[name]]) - theirs.values[name]
            assert found == pytest.approx([ends.lower, ends.upper], rel=1e-2)

    def test_minos_of_a_chi2_by_both_functions(self):
        theirs = minuit(
            lambda a, tau, c: np.sum((a * np.exp(-T / tau) + c - Y) ** 2) / 0.12**2,
            1,
            **START,
        )
        by_loss = minimize(
            lambda p: jnp.sum((decay(p, T) - Y) ** 2) / 0.12**2, START, errordef=1
        )
        assert by_loss.stderr["tau"] == pytest.approx(theirs.errors["tau"], rel=1e-2)
        assert by_loss.chi2 == pytest.approx(theirs.fval)
        for ours in (by_loss, curve_fit(decay, START, T, Y, 0.12, absolute_sigma=True)):
            found = np.array(ours.interval(lambda p: p["tau"])) - theirs.values["tau"]
            ends = theirs.merrors["tau"]
            assert found == pytest.approx([ends.lower, ends.upper], rel=1e-2)


def test_the_criteria_are_those_of_statsmodels():
    counts, design = np.random.default_rng(0).poisson(np.exp(1 + T)), np.vander(T, 2)
    theirs = sm.Poisson(counts, design).fit(disp=False)

    def nll(p):
        return -jnp.sum(jax.scipy.stats.poisson.logpmf(counts, jnp.exp(design @ p)))

    fit = minimize(nll, np.ones(2), errordef=0.5, ndata=T.size)
    assert (fit.aic, fit.bic, *fit.stderr) == pytest.approx(
        (theirs.aic, theirs.bic, *theirs.bse)
    )
    doubled = minimize(lambda p: 2 * nll(p), np.ones(2), errordef=1)
    assert doubled.aic == pytest.approx(theirs.aic)
    with pytest.raises(AttributeError, match="ndata="):
        _ = doubled.bic


def test_a_curved_valley_is_not_determined():
    fit = minimize(
        lambda p: jnp.sum((p[0] * p[1] - Y) ** 2) + p[2] ** 2, [1.0, 3.0, 1.0], errordef=1
    )
    assert fit.stderr == [np.inf, np.inf, pytest.approx(1)]
    assert fit.propagate(lambda p: p[0] * p[1])[1] == pytest.approx(T.size**-0.5)


class TestAtABound:
    def test_a_parabola_keeps_the_errors_of_least_squares(self):
        start = START | {"c": 1.0}

        def residuals(p):
            return (p["a"] * T + p["tau"] * T**2 + p["c"] - Y + 2) / 0.3

        by_loss = minimize(
            lambda p: jnp.sum(residuals(p) ** 2), start, bounds={"c": (1, None)}, errordef=1
        )
        by_squares = least_squares(
            residuals, start, bounds={"c": (1, None)}, absolute_sigma=True
        )
        assert by_loss.params["c"] == 1
        np.testing.assert_allclose(by_loss.cov, by_squares.cov)
        assert "at lower bound" in by_loss.summary()

    @pytest.mark.parametrize("least", [0, 1e-8, 1e-4])
    def test_a_dispersion_of_poisson_counts(self, least):
        def nll(p, y):
            r, gammaln = 1 / p["dispersion"], jax.scipy.special.gammaln
            share = r / (r + p["mean"])
            return -jnp.sum(
                gammaln(y + r) - gammaln(r) + r * jnp.log(share) + y * jnp.log1p(-share)
            )

        samples = np.random.default_rng(0).poisson(4, (14, 200)) * 1.0
        for y in samples[samples.var(axis=1) < samples.mean(axis=1)]:
            start = {"mean": 3.0, "dispersion": 0.5}
            fit = minimize(nll, start, (y,), bounds=(least, None), errordef=0.5)
            error = fit.stderr["dispersion"]
            assert 0.02 < error < 0.05 or (np.isnan(error) and " bound" in fit.summary())
            assert fit.stderr["mean"] == pytest.approx((y.mean() / 200) ** 0.5, rel=0.02)

    def test_a_rate_without_counts_has_an_interval_but_no_error(self):
        fit = minimize(
            lambda p: p[0] + p[1] - 4 * jnp.log(p[1]),
            [1.0, 1.0],
            bounds=(0, None),
            errordef=0.5,
        )
        np.testing.assert_allclose(fit.stderr, [np.nan, 2])
        np.testing.assert_allclose(
            fit.propagate(lambda p: (2 * p[0], p[0] + p[1]))[1], [np.nan, 2]
        )
        with pytest.warns(lw.LeafwiseWarning, match=r"low end of \[0\] is its bound"):
            assert fit.interval(lambda p: p[0]) == pytest.approx((0, 0.5), rel=1e-3)

    def test_a_bound_within_one_error_changes_nothing(self):
        fit = minimize(lambda r: r - 0.5 * jnp.log(r), 2.0, bounds=(0, None), errordef=0.5)
        assert fit.stderr == pytest.approx(0.5**0.5)

    def test_a_constraint_that_pins_a_parameter(self):
        limit = {"type": "ineq", "fun": lambda p: p[0] - 1}
        fit = minimize(
            lambda p: p[0] ** 2 + p[1] ** 2, [2.0, 1.0], constraints=limit, errordef=1
        )
        np.testing.assert_allclose(fit.stderr, [np.nan, 1])


def test_a_curved_constraint_adds_its_curvature():
    circle = {"type": "eq", "fun": lambda p: p[0] ** 2 + p[1] ** 2 - 1}
    fit = minimize(lambda p: -50 * p[0], [0.8, 0.6], constraints=circle, errordef=0.5)
    assert fit.stderr == pytest.approx([0, 50**-0.5], abs=1e-6)
    assert fit.aic == pytest.approx(-100 + 2)


class TestDomains:
    def test_errors_are_those_of_a_multinomial(self):
        fit = shares_of(345, 190, 65)
        np.testing.assert_allclose(fit.params.weights, [0.575, 0.3167, 0.1083], atol=5e-5)
        np.testing.assert_allclose(fit.stderr.weights, [0.0202, 0.0190, 0.0127], atol=5e-5)
        assert fit.propagate(lambda p: p.weights.sum()) == pytest.approx((1, 0), abs=1e-12)
        assert fit.aic == pytest.approx(2 * fit.fun + 4)
        rows = [row.split() for row in fit.summary().splitlines()]
        assert [".weights[2]", "0.108333", "0.013"] in rows
        assert "correlation(.weights[0], .weights[1]) = -0.792" in fit.summary()

    @pytest.mark.parametrize(
        "counts", [(0, 30, 10), (30, 0, 10), (30, 10, 0), (30, 10, 0, 0)]
    )
    def test_a_count_of_zero_is_a_success_with_a_note(self, counts):
        fit, shares = shares_of(*counts), np.array(counts) / 40
        assert fit.success
        expected = np.where(shares > 0, np.sqrt(shares * (1 - shares) / 40), np.nan)
        np.testing.assert_allclose(fit.stderr.weights, expected, rtol=1e-6)
        assert ".weights is at the edge of its domain" in fit.summary()
        assert fit.summary().count("at bound") == counts.count(0)

    @pytest.mark.parametrize("seed", [0, 1, 5, 9])
    def test_errors_are_those_of_a_sample_covariance(self, seed):
        @lw.frozen
        class Normal:
            cov: np.ndarray = lw.array(domain=lw.domains.positive_definite)

        z = np.random.default_rng(seed).normal(size=(50, 2)) @ np.array([[2, 1], [0, 0.5]])
        sample = z.T @ z / 50

        def nll(p):
            return 25 * (
                jnp.linalg.slogdet(p.cov)[1] + jnp.linalg.solve(p.cov, sample).trace()
            )

        fit = minimize(nll, Normal(np.eye(2)), errordef=0.5)
        wishart = np.outer(sample.diagonal(), sample.diagonal()) + sample**2
        np.testing.assert_allclose(fit.stderr.cov, np.sqrt(wishart / 50), rtol=1e-5)
        assert fit.aic == pytest.approx(2 * fit.fun + 2 * 3)

    @pytest.mark.parametrize("by_squares", [False, True])
    def test_a_unit_vector_varies_only_across_itself(self, by_squares):
        @lw.frozen
        class Axis:
            n: np.ndarray = lw.array(domain=lw.domains.unit_vector)

        start, truth = Axis(np.array([0.0, 0.6, 0.8])), np.array([2, -1, 2]) / 3
        fit = (
            least_squares(lambda p: (p.n - truth) / 0.1, start, absolute_sigma=True)
            if by_squares
            else minimize(lambda p: jnp.sum((p.n - truth) ** 2) / 0.01, start, errordef=1)
        )
        np.testing.assert_allclose(fit.stderr.n, 0.1 * np.sqrt(1 - truth**2), rtol=1e-5)
        assert by_squares or fit.aic == pytest.approx(2 * 2)
        ends = fit.interval({"n": np.arange(3) == 0})
        expected = np.cos(np.arccos(2 / 3) + np.array([2, -2]) * np.arcsin(0.05))
        np.testing.assert_allclose([end[0] for end in ends], expected, rtol=1e-4)
