import functools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import leafwise as lw
from leafwise.optimize import curve_fit, least_squares, minimize
from tests.optimize.errors.decay import (
    START,
    T,
    Y,
    assert_covers,
    decay,
    fitted,
    lmfits,
    shares_of,
)


@pytest.fixture
def fit():
    return fitted()


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_the_f_test_is_lmfits(jac):
    for name, (wide_low, low, best, high, wide_high) in lmfits_intervals().items():
        for level, ends in ((0.6827, (low, high)), (0.95, (wide_low, wide_high))):
            ours = np.array(fitted(jac).interval(lambda p, name=name: p[name], level))
            assert ours - best[1] == pytest.approx(
                [end[1] - best[1] for end in ends], rel=1e-2
            )


@functools.cache
def lmfits_intervals():
    return lmfits().conf_interval(sigmas=[0.6827, 0.95])


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", [0.6827, 0.95])
def test_intervals_cover_the_truth(level):
    truth = {"a": 2.5, "tau": 0.9, "c": 0.5}
    y = decay(truth, T, np) + 0.12 * np.random.default_rng(2).normal(size=(100, T.size))
    low, high = curve_fit(decay, START, T, y, in_axes=(None, None, 0)).interval(
        lambda p: p["tau"], level
    )
    assert_covers((low < 0.9) & (high > 0.9), level)


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", [0.6827, 0.95])
def test_intervals_that_a_bound_cuts_off_cover_the_truth(level):
    y = 0.5 + np.random.default_rng(2).normal(size=(200, 1))
    options = {"absolute_sigma": True, "bounds": (0, None), "in_axes": (None, None, 0)}
    fits = curve_fit(lambda c, _: c, 1.0, None, y, **options)
    with pytest.warns(lw.LeafwiseWarning, match="is its bound.*more ends are like these"):
        low, high = fits.interval(True, level)
    assert_covers((low < 0.5) & (high > 0.5), level, or_more=True)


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
        with pytest.raises(ValueError, match="better minimum: with the parameter at -"):
            found.interval(True)

    def test_a_better_minimum_spoils_only_its_lane(self):
        fits = least_squares(
            lambda x: jnp.array([x**2 - 1, 0.3 * (x + 1)]) / 1.5,
            np.array([1.0, -1.0]),
            in_axes=0,
            absolute_sigma=True,
        )
        with pytest.warns(lw.LeafwiseWarning, match="better minimum in lane 0"):
            ends = fits.interval(True)
        assert np.isnan(ends).tolist() == [[True, False]] * 2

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


def binomial_ends(count, total, level=0.6827):
    """The profile of one weight of a multinomial is that of a binomial."""

    def excess(share):
        best, here = scipy.stats.binom.logpmf(count, total, [count / total, share])
        return best - here - scipy.stats.chi2.ppf(level, 1) / 2

    middle = count / total
    low = scipy.optimize.brentq(excess, 1e-9, middle) if count else 0
    return low, scipy.optimize.brentq(excess, middle, 1 - 1e-9)


def test_every_weight_of_a_simplex():
    ends = shares_of(345, 190, 65).interval(lambda p: p.weights)
    expected = [binomial_ends(count, 600) for count in (345, 190, 65)]
    np.testing.assert_allclose(np.transpose(ends), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "counts",
    [(0, 30, 10), (30, 10, 0), pytest.param((30, 10, 0, 0), marks=pytest.mark.exhaustive)],
)
def test_a_weight_on_the_edge_of_a_simplex(counts):
    with pytest.warns(lw.LeafwiseWarning, match="low end of .weights.*would allow more"):
        ends = shares_of(*counts).interval(lambda p: p.weights)
    expected = [binomial_ends(count, 40) for count in counts]
    np.testing.assert_allclose(np.transpose(ends), expected, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("start", [[0.0, 1.0, 0.0], [0.6, 0.0, 0.8]])
def test_a_value_at_its_extreme_has_an_interval(start):
    @lw.frozen
    class Axis:
        direction: np.ndarray = lw.array(domain=lw.domains.unit_vector)

    fit = minimize(lambda p: -20 * p.direction[0], Axis(np.array(start)), errordef=0.5)
    with pytest.warns(lw.LeafwiseWarning, match="high end .* is its bound"):
        low, high = fit.interval({"direction": np.arange(3) == 0}, level=0.95)
    rise = scipy.stats.chi2.ppf(0.95, 1) / 2
    assert (low[0], high[0]) == pytest.approx((1 - rise / 20, 1), rel=1e-5)


def test_single_entries_are_held_or_selected():
    marks = np.array([True, False, True])
    options = {"absolute_sigma": True, "free": {"c": marks}}
    fit = curve_fit(lambda p, t: jnp.polyval(p["c"], t), {"c": np.ones(3)}, T, Y, **options)
    low, high = fit.interval(lambda p: p["c"])
    assert low[1] == high[1] == 1
    np.testing.assert_allclose((high - low) / 2, fit.stderr["c"], rtol=1e-4)
    assert ["['c'][1]", "1", "fixed"] in [row.split() for row in fit.summary().splitlines()]
    last = fit.interval({"c": np.array([False, False, True])})
    np.testing.assert_allclose(last, [[np.nan, np.nan, low[2]], [np.nan, np.nan, high[2]]])


def test_a_tied_value_follows_its_source():
    fit = curve_fit(decay, START, T, Y, tie=lambda p: {**p, "c": p["a"] / 5})
    low, high = fit.interval(lambda p: (p["a"], p["c"]))
    assert (low[1], high[1]) == pytest.approx((low[0] / 5, high[0] / 5), rel=1e-5)


def test_a_numpy_model_that_changed_is_refused():
    offset = [0.0]
    fit = curve_fit(lambda a, t: a * t + offset[0], 1.0, T, Y, jac="2-point")
    offset[0] = -1.0
    with pytest.raises(ValueError, match="has changed"):
        fit.interval(True)


def test_the_caller_may_reuse_the_arrays_of_a_numpy_model():
    t, y = T.copy(), Y.copy()
    fit = curve_fit(functools.partial(decay, xp=np), START, t, y, 0.12, jac="2-point")
    t[:] = y[:] = 0
    assert fit.interval(lambda p: p["a"]) == fitted("2-point").interval(lambda p: p["a"])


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


def test_data_without_noise_have_intervals_without_width():
    t = np.linspace(0, 5, 30)
    start = {"a": 1.0, "tau": 1.0, "c": 0.0}
    fit = curve_fit(decay, start, t, 3 * np.exp(-t / 1.5) + 0.2)
    for end in fit.interval(lambda p: p):
        assert end == pytest.approx({"a": 3, "tau": 1.5, "c": 0.2}, rel=1e-10)


def test_an_end_near_the_edge_of_a_simplex():
    # Two standard errors below this weight lie outside the domain.
    low, high = shares_of(1, 29, 10).interval({"weights": np.arange(3) == 0}, 0.95)
    assert (low[0], high[0]) == pytest.approx(binomial_ends(1, 40, 0.95), rel=1e-3)


def test_tied_values_in_a_batch():
    y, tie = np.array([Y, Y + 0.1]), lambda p: {**p, "c": p["a"] ** 2 / 10}
    fits = curve_fit(decay, START, T, y, tie=tie, in_axes=(None, None, 0))
    for a, c in fits.interval(lambda p: (p["a"], p["c"])):
        np.testing.assert_allclose(c, a**2 / 10, rtol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", [0.6827, 0.95])
def test_intervals_of_a_likelihood_cover_the_truth(level):
    def nll(tau, times):
        return jnp.sum(jnp.log(tau) + times / tau)

    ends = [
        minimize(nll, 1.0, (times,), bounds=(0, None), errordef=0.5).interval(True, level)
        for times in np.random.default_rng(6).exponential(2, (200, 8))
    ]
    assert_covers([low < 2 < high for low, high in ends], level)


def test_a_redundant_factor_may_have_any_size_but_keeps_its_sign():
    fit = curve_fit(lambda p, t: p[0] * np.exp(p[1] - t), [1.0, 0.5], T, Y, jac="2-point")
    with pytest.warns(lw.LeafwiseWarning, match="low end of .* is 0"):
        assert fit.interval(lambda p: p[0]) == (0, np.inf)
