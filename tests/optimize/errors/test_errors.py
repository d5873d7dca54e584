import copy
import pickle

import iminuit
import jax.numpy as jnp
import jax.scipy.stats
import lmfit
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats

import leafwise as lw
from leafwise.optimize import curve_fit, least_squares, minimize, root
from tests.support import run_python

RNG = np.random.default_rng(1)
T = np.linspace(0, 3, 14)
Y = 2.5 * np.exp(-T / 0.9) + 0.5 + 0.12 * RNG.normal(size=T.size)
START = {"a": 2.0, "tau": 1.0, "c": 0.3}
EVENTS = RNG.gamma(2.0, 1.5, 25)


def decay(p, t, xp=jnp):
    return p["a"] * xp.exp(-t / p["tau"]) + p["c"]


@pytest.fixture(scope="module")
def fit():
    return curve_fit(decay, START, T, Y, 0.12)


@pytest.fixture(scope="module")
def lmfits():
    model = lmfit.Model(lambda t, a, tau, c: a * np.exp(-t / tau) + c)
    options = {"xtol": 1e-13, "ftol": 1e-13}
    return model.fit(Y, t=T, weights=np.full(T.size, 1 / 0.12), fit_kws=options, **START)


def gamma_nll(p, events):
    return -jnp.sum(jax.scipy.stats.gamma.logpdf(events, p["shape"], scale=p["scale"]))


def minuit(function, errordef, **start):
    found = iminuit.Minuit(function, **start)
    found.errordef, found.strategy, found.tol = errordef, 2, 1e-4
    for name in start.keys() & {"scale", "shape"}:
        found.limits[name] = 0.01, None
    return found.migrad().hesse().minos()


class TestAgainstLmfit:
    def test_covariance_and_goodness(self, fit, lmfits):
        order = [lmfits.var_names.index(name) for name in sorted(START)]
        np.testing.assert_allclose(fit.cov, lmfits.covar[np.ix_(order, order)], rtol=1e-3)
        assert (fit.chi2, fit.dof) == pytest.approx((lmfits.chisqr, lmfits.nfree))
        assert fit.corr[0, 2] == pytest.approx(lmfits.params["a"].correl["tau"], rel=1e-3)

    def test_a_band_over_many_points(self, fit, lmfits):
        grid = np.linspace(0, 5, 10_000)
        curve, band = fit.propagate(decay, grid)
        # lmfit widens its band by Student's t.
        widening = scipy.stats.t.ppf(scipy.stats.norm.cdf(1), fit.dof)
        np.testing.assert_allclose(curve, lmfits.eval(t=grid), rtol=1e-6)
        expected = lmfits.eval_uncertainty(t=grid, dscale=1e-4) / widening
        np.testing.assert_allclose(band, expected, rtol=1e-3)

    def test_intervals_by_the_f_test(self, fit, lmfits):
        theirs = lmfits.conf_interval(sigmas=[0.6827, 0.95])
        for name, (wide_low, low, best, high, wide_high) in theirs.items():
            for level, ends in ((0.6827, (low, high)), (0.95, (wide_low, wide_high))):
                ours = np.array(fit.interval(lambda p, name=name: p[name], level))
                assert ours - best[1] == pytest.approx(
                    [end[1] - best[1] for end in ends], rel=1e-2
                )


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


def test_68_percent_of_the_intervals_cover_the_truth():
    count, truth = 300, {"a": 2.5, "tau": 0.9, "c": 0.5}
    y = decay(truth, T, np) + 0.12 * np.random.default_rng(2).normal(size=(count, T.size))
    fits = curve_fit(decay, START, T, y, in_axes=(None, None, 0))
    low, high = fits.interval(lambda p: p["tau"])
    known = curve_fit(
        decay, START, T, y, 0.12, absolute_sigma=True, in_axes=(None, None, 0)
    )
    for covers in (
        (low < 0.9) & (high > 0.9),
        abs(known.params["a"] - 2.5) < known.stderr["a"],
    ):
        assert abs(np.mean(covers) - 0.6827) < 2.5 * (0.6827 * 0.3173 / count) ** 0.5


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

    def test_a_sum_is_determined_although_its_terms_are_not(self):
        found = curve_fit(lambda p, t: (p[0] + p[1]) * t, [1.0, 2.0], T, Y)
        alone = curve_fit(lambda slope, t: slope * t, 1.0, T, Y)
        errors = found.propagate(lambda p: (p[0] + p[1], p[0]))[1]
        assert errors == (pytest.approx(float(alone.stderr)), np.inf)
        assert "not determined" in found.summary()


class TestInterval:
    def test_the_ends_are_shaped_like_the_selection(self, fit):
        low, high = fit.interval(lambda p: (p["tau"], p["a"]))
        assert (low[0], high[0]) == fit.interval(lambda p: p["tau"])
        assert low[1] < fit.params["a"] < high[1]
        vector = curve_fit(jnp.polyval, np.ones(2), T, Y, 0.1, absolute_sigma=True)
        low, high = vector.interval(True)
        np.testing.assert_allclose((high - low) / 2, vector.stderr, rtol=1e-4)

    def test_an_end_at_a_bound(self):
        found = minimize(lambda x: (x - 0.5) ** 2, 1.0, bounds=(0, None), errordef=1)
        with pytest.warns(
            lw.LeafwiseWarning, match="low end of the parameter is its bound"
        ):
            assert found.interval(True) == pytest.approx((0, 1.5), rel=1e-4)

    def test_an_end_that_does_not_exist(self):
        found = minimize(lambda x: (1 - jnp.exp(-x)) ** 2 / 2, 0.3, errordef=1)
        with pytest.warns(lw.LeafwiseWarning, match="high end .* was not found"):
            assert found.interval(True) == pytest.approx(
                (-np.log(1 + 2**0.5), np.inf), rel=1e-4
            )

    def test_a_better_minimum(self):
        found = minimize(lambda x: (x**2 - 1) ** 2 + 0.3 * x, 1.0, errordef=2)
        with pytest.warns(lw.LeafwiseWarning, match="better minimum at -"):
            assert np.isnan(found.interval(True)[0])

    def test_constraints_hold_along_the_profile(self):
        constraint = {"type": "eq", "fun": lambda p: p[0] + p[1] - 1}
        found = minimize(
            lambda p: p[0] ** 2 + p[1] ** 2, [1.0, 0.0], constraints=constraint, errordef=1
        )
        assert found.stderr == pytest.approx([0.5**0.5] * 2)
        assert found.interval(lambda p: p[0]) == pytest.approx(
            0.5 + np.array([-1, 1]) * 0.5**0.5, rel=1e-3
        )

    def test_refusals(self, fit):
        held = curve_fit(decay, START, T, Y, free=lambda p: p["a"])
        with pytest.raises(ValueError, match=r"\['c'\] is not a free parameter"):
            held.interval(lambda p: p["c"])
        with pytest.raises(ValueError, match=r"0\.95"):
            fit.interval(True, 95)
        with pytest.raises(ValueError, match="the fit failed"):
            curve_fit(decay, START, T, Y, max_nfev=1).interval(True)


def test_without_errordef_the_errors_say_what_to_pass():
    for found in (minimize(jnp.square, 1.0), root(jnp.sin, 0.5)):
        assert not hasattr(found, "cov")
        for read in (
            lambda f: f.stderr,
            lambda f: f.propagate(abs),
            lambda f: f.interval(True),
        ):
            with pytest.raises((AttributeError, ValueError), match=r"errordef=0\.5"):
                read(found)
    with pytest.raises(ValueError, match="errordef"):
        minimize(jnp.square, 1.0, errordef=-1)


class TestSummary:
    def test_goodness_and_strong_correlations(self):
        found = curve_fit(decay, START, T, Y, 0.12, absolute_sigma=True)
        text = found.summary()
        assert f"chi2 = {found.chi2:.6g} for 11 degrees of freedom" in text
        assert f"p = {scipy.stats.chi2.sf(found.chi2, 11):.2g}" in text
        assert f"correlation(['c'], ['tau']) = {found.corr[1, 2]:+.3f}" in text
        assert text.count("correlation(") == np.sum(np.triu(abs(found.corr), 1) >= 0.5)

    def test_names_stay_text_in_a_notebook(self):
        names = "<script>x</script>", "$a&b$"
        found = curve_fit(
            lambda p, t: p[names[0]] * t + p[names[1]], dict.fromkeys(names, 1.0), T, Y
        )
        html = found.summary()._repr_html_()
        assert html == found._repr_html_()
        assert "<table>" in html
        assert "<script>" not in html
        assert html.count("&lt;script&gt;") == 2

    def test_a_tiny_value_is_not_at_its_bound(self):
        y = 8e-10 + 1e-11 * np.sin(np.arange(11))
        assert (
            "bound" not in least_squares(lambda c: c - y, 1e-9, bounds=(0, None)).summary()
        )


def test_a_result_of_a_lambda_pickles_with_its_errors(tmp_path):
    tie = lambda p: {**p, "c": p["a"] / 5}  # noqa: E731
    found = curve_fit(lambda p, t: decay(p, t), START, T, Y, tie=tie)
    stored = pickle.dumps(found)
    assert b"leafwise.optimize._" not in stored
    (tmp_path / "fit").write_bytes(stored)
    error = found.propagate(lambda p: p["c"] * p["tau"])[1]
    run_python(f"""
        import pathlib, pickle
        fit = pickle.loads(pathlib.Path({str(tmp_path / "fit")!r}).read_bytes())
        assert fit.summary() == {str(found.summary())!r}
        assert abs(fit.propagate(lambda p: p["c"] * p["tau"])[1] / {error} - 1) < 1e-12
    """)
    with pytest.raises(ValueError, match="Fit again"):
        pickle.loads(stored).interval(True)
    for other in (copy.copy(found), copy.deepcopy(found)):
        assert other.interval(lambda p: p["a"]) == found.interval(lambda p: p["a"])


def test_a_profile_along_the_edge_of_a_likelihood():
    z = scipy.stats.genextreme.rvs(0.35, 3, 1, 40, random_state=0)

    def nll(p):
        u = 1 + p[2] * (z - p[0]) / p[1]
        return jnp.sum(jnp.log(p[1]) + (1 + 1 / p[2]) * jnp.log(u) + u ** (-1 / p[2]))

    found = minimize(nll, [3.0, 1.0, -0.1], errordef=0.5)
    for shape in found.interval(lambda p: p[2]):
        least = scipy.optimize.minimize(
            lambda q, shape=shape: min(
                -scipy.stats.genextreme.logpdf(z, -shape, *q).sum(), 1e9
            ),
            [3, 1.6],
            method="Nelder-Mead",
        )
        assert least.fun - found.fun == pytest.approx(0.5, rel=1e-3)


def test_propagate_takes_x_as_curve_fit_does(fit):
    np.testing.assert_allclose(fit.propagate(decay, T.tolist()), fit.propagate(decay, T))
    assert fit.propagate(lambda p, k: p["a"] * len(k + k), [1, 2])[0] == 4 * fit.x[0]


def test_a_lifetime_that_runs_away_is_not_determined():
    # Over so short a time the curve is a line, which fixes only a / tau and a + c.
    start = {"a": -1e9, "tau": 2e9, "c": 1e9}
    line = decay(start, T, np)
    fit = curve_fit(decay, start, T, line, 0.1, absolute_sigma=True, x64=True)
    assert fit.stderr["tau"] == np.inf
    band = np.sqrt(np.polyfit(T, line, 1, w=np.full(T.size, 10), cov="unscaled")[1][1, 1])
    assert fit.propagate(decay, 0.0)[1] == pytest.approx(band, rel=1e-4)


def test_data_without_noise_have_intervals_without_width():
    t = np.linspace(0, 5, 30)
    start = {"a": 1.0, "tau": 1.0, "c": 0.0}
    fit = curve_fit(decay, start, t, 3 * np.exp(-t / 1.5) + 0.2)
    for end in fit.interval(lambda p: p):
        assert end == pytest.approx({"a": 3, "tau": 1.5, "c": 0.2}, rel=1e-10)


def test_a_sparse_covariance_of_strongly_correlated_parameters():
    years = np.arange(2015.0, 2025)
    y = 0.1 * (years - 2020) ** 2 + 0.05 * np.sin(years)
    values, covariance = np.polyfit(years - 2020, y, 2, cov=True)
    fit = curve_fit(jnp.polyval, np.ones(3), years, y, jac_sparsity=np.ones((10, 3)))
    assert (fit.x[0], fit.cov[0, 0]) == pytest.approx((values[0], covariance[0, 0]), 3e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("size", "parts"), [(20, 1), (700, 1), (600, 3)])
def test_sparse_degrees_of_freedom_count_only_what_is_determined(size, parts, dtype):
    # Differences leave one offset open in each connected part.
    i = np.r_[: size - parts, : size - 2 * parts]
    j = np.r_[parts:size, 2 * parts : size]
    data, eye = np.sin(i * j), scipy.sparse.eye_array(size, format="csr")
    fit = least_squares(
        lambda u: u[j] - u[i] - data, np.zeros(size, dtype), jac_sparsity=eye[j] - eye[i]
    )
    assert fit.dof == i.size - (size - parts)
