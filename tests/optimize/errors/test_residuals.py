import numpy as np
import pytest
import scipy.special
import scipy.stats
import statsmodels.api as sm

from leafwise.optimize import curve_fit, least_squares
from tests.optimize.errors.decay import START, T, Y, assert_covers, decay, fitted, lmfits

LEVELS = 0.6827, 0.95
X = np.linspace(-1, 3, 60)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def line(p, x):
    return p[0] * x + p[1]


def with_outliers(count, noise):
    rng = np.random.default_rng(3)
    sizes = np.where(rng.random((count, X.size)) < 0.1, 15, 1)
    return 2 * X + 1 + noise * sizes * rng.normal(size=sizes.shape)


@pytest.mark.parametrize("jac", [None, "2-point", "3-point"])
def test_the_goodness_of_fit_is_lmfits(jac):
    fit, theirs = fitted(jac), lmfits()
    assert (fit.chi2, fit.dof, fit.ndata, fit.aic, fit.bic) == pytest.approx(
        (theirs.chisqr, theirs.nfree, theirs.ndata, theirs.aic, theirs.bic)
    )


class TestRobust:
    def test_the_criteria_come_from_the_loss_that_was_minimized(self):
        [y] = with_outliers(1, 0.3)
        fit = curve_fit(line, [1.0, 1.0], X, y, loss="huber", jac="2-point")
        deviance = 60 * np.log(2 * scipy.special.huber(1, fit.fun).mean())
        assert (fit.aic, fit.bic) == pytest.approx(
            (deviance + 4, deviance + 2 * np.log(60))
        )

    @pytest.mark.parametrize(
        "options", [{}, {"jac": "3-point"}, {"jac_sparsity": np.ones((60, 2))}]
    )
    def test_errors_are_those_of_statsmodels(self, options):
        [y] = with_outliers(1, 0.3)
        theirs = sm.RLM(y, np.vander(X, 2), sm.robust.norms.HuberT(1.345)).fit(tol=1e-13)
        fit = curve_fit(
            line, np.ones(2), X, y, loss="huber", f_scale=1.345 * theirs.scale, **options
        )
        np.testing.assert_allclose(
            [fit.params, fit.stderr], [theirs.params, theirs.bse], 1e-5
        )

    @pytest.mark.parametrize(
        "loss", ["huber", *map(exhaustive, ["soft_l1", "cauchy", "arctan"])]
    )
    @pytest.mark.parametrize(
        ("noise", "options"), [(0.3, {}), exhaustive(1, {}), (1, {"absolute_sigma": True})]
    )
    def test_errors_cover_the_truth(self, loss, noise, options):
        y = with_outliers(500, noise)
        start = np.array([2.0, 1.0])
        fits = curve_fit(line, start, X, y, loss=loss, in_axes=(None, None, 0), **options)
        ratios = np.median(fits.stderr, axis=0) / np.std(fits.params, axis=0)
        np.testing.assert_allclose(ratios, 1, atol=0.15)
        for level in LEVELS:
            reach = scipy.stats.t.ppf((1 + level) / 2, fits.dof) * fits.stderr[:, 0]
            assert_covers(abs(fits.params[:, 0] - 2) < reach, level)

    @pytest.mark.exhaustive
    def test_intervals_cover_the_truth(self):
        fits = curve_fit(
            lambda c, _: c,
            0.0,
            None,
            with_outliers(100, 0.3) - line([2, 1], X),
            loss="cauchy",
            in_axes=(None, None, 0),
        )
        for level in LEVELS:
            low, high = fits.interval(True, level)
            assert_covers((low < 0) & (high > 0), level)
            expected = scipy.stats.t.ppf((1 + level) / 2, 59) * fits.stderr
            np.testing.assert_allclose((high - low) / 2, expected, rtol=0.05)

    @pytest.mark.parametrize("absolute", [False, True])
    def test_a_loss_that_meets_no_outlier_changes_nothing(self, absolute):
        plain, robust = (
            curve_fit(decay, START, T, Y, 0.3, absolute_sigma=absolute, **options)
            for options in ({}, {"loss": "huber", "f_scale": 100})
        )
        np.testing.assert_allclose(robust.cov, plain.cov, rtol=1e-2)
        assert "p = " not in robust.summary()


@pytest.mark.parametrize("loss", ["linear", "soft_l1"])
@pytest.mark.parametrize(
    "options", [{}, {"jac": "2-point"}, {"jac_sparsity": np.ones((60, 2))}]
)
def test_zero_weights_are_as_without_those_points(loss, options):
    [y], kept = with_outliers(1, 0.3), np.arange(X.size) % 2 == 0
    found = least_squares(
        lambda p: kept * (line(p, X) - y), np.ones(2), loss=loss, **options
    )
    masked = curve_fit(
        line, np.ones(2), X, np.ma.array(y, mask=~kept), loss=loss, **options
    )
    without = curve_fit(line, np.ones(2), X[kept], y[kept], loss=loss)
    for fit in (found, masked):
        np.testing.assert_allclose(fit.cov, without.cov, rtol=1e-4)
        assert (fit.dof, fit.bic) == (28, pytest.approx(without.bic))


@pytest.mark.exhaustive
def test_errors_with_zero_weights_cover_the_truth():
    rng = np.random.default_rng(4)
    y, weights = line([2, 1], X) + rng.normal(size=(1000, 60)), rng.random((1000, 60)) < 0.3
    fits = least_squares(
        lambda p, y, w: w * (line(p, X) - y), np.ones(2), (y, weights), in_axes=(None, 0, 0)
    )
    np.testing.assert_array_equal(fits.ndata, weights.sum(axis=1))
    for level in LEVELS:
        reach = scipy.stats.t.ppf((1 + level) / 2, fits.dof) * fits.stderr[:, 0]
        assert_covers(abs(fits.params[:, 0] - 2) < reach, level)


def test_a_point_that_is_met_exactly_still_counts():
    assert least_squares(lambda c: c - np.array([1.0, 2, 3]), 2.0).dof == 2
    assert curve_fit(lambda a, x: a * x, 1.0, [0, 1, 2], [0, 1.1, 1.9]).dof == 2


@pytest.mark.exhaustive
def test_errors_near_a_bound_cover_the_truth():
    y = line([2, 0.1], X) + np.random.default_rng(5).normal(size=(1000, 60))
    fits = curve_fit(line, np.ones(2), X, y, bounds=(0, None), in_axes=(None, None, 0))
    assert np.mean(fits.params[:, 1] == 0) > 0.2
    for level in LEVELS:
        covers = (
            abs(fits.params - [2, 0.1])
            < scipy.stats.t.ppf((1 + level) / 2, 58) * fits.stderr
        )
        assert_covers(covers[:, 0], level, or_more=True)
        assert_covers(covers[:, 1], level, or_more=True)
