import astropy.units as u
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special
from astropy.nddata import CCDData
from astropy.table import Column, MaskedColumn, QTable
from astropy.utils.masked import Masked

import leafwise as lw
from leafwise.optimize import curve_fit, least_squares, minimize

RNG = np.random.default_rng(0)
T = np.linspace(0, 4, 30)
SIGMA = 0.02 + 0.01 * T
Y = 2.5 * np.exp(-1.3 * T) + 0.5 + SIGMA * RNG.normal(size=T.size)
COVARIANCE = scipy.linalg.toeplitz(0.6 ** np.arange(30)) * SIGMA * SIGMA[:, None]
START = [1.0, 1.0, 0.0]
TIGHT = {"ftol": 1e-14, "xtol": 1e-14}


def decay(p, t):
    return p[0] * jnp.exp(-p[1] * t) + p[2]


def scipys(t, y, sigma=None, **options):
    return scipy.optimize.curve_fit(
        lambda t, a, r, c: a * np.exp(-r * t) + c, t, y, START, sigma, **options, **TIGHT
    )


def assert_as_scipy(fit, t, y, sigma=None, **options):
    values, covariance = scipys(t, y, sigma, **options)
    assert fit.success
    np.testing.assert_allclose(fit.x, values, rtol=1e-6)
    np.testing.assert_allclose(fit.cov, covariance, rtol=1e-4)
    assert fit.dof == len(y) - 3


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize(
    "sigma", [None, 0.03, SIGMA, COVARIANCE], ids=lambda s: str(np.shape(s))
)
def test_values_and_covariances_are_scipys(sigma, absolute):
    fit = curve_fit(decay, START, T, Y, sigma, absolute_sigma=absolute)
    assert_as_scipy(fit, T, Y, sigma, absolute_sigma=absolute)
    misfit = fit.x[0] * np.exp(-fit.x[1] * T) + fit.x[2] - Y
    matrix = (
        sigma if np.ndim(sigma) == 2 else np.eye(30) * (1 if sigma is None else sigma**2)
    )
    assert fit.chi2 == pytest.approx(misfit @ np.linalg.solve(matrix, misfit))
    errors = np.sqrt(np.diag(fit.cov))
    np.testing.assert_allclose(fit.corr, fit.cov / errors / errors[:, None])


def test_least_squares_takes_absolute_sigma():
    fit = least_squares(lambda p: (decay(p, T) - Y) / SIGMA, START, absolute_sigma=True)
    assert_as_scipy(fit, T, Y, SIGMA, absolute_sigma=True)


@pytest.mark.parametrize(
    "kind",
    [
        np.ndarray.tolist,
        lambda a: tuple(a.tolist()),
        list,
        lambda a: pd.Series(a, 30 - np.arange(30)),
        lambda a: pd.Series(a, dtype="Float64"),
        np.ma.masked_invalid,
    ],
)
def test_containers_of_data(kind):
    assert_as_scipy(curve_fit(decay, START, kind(T), kind(Y), kind(SIGMA)), T, Y, SIGMA)


def test_a_data_frame_as_x_and_as_y():
    frame = pd.DataFrame({"t": T, "label": "a"})
    fit = curve_fit(lambda p, x: {"y": decay(p, x.t)}, START, frame, pd.DataFrame({"y": Y}))
    assert_as_scipy(fit, T, Y)


BAD = np.isin(np.arange(30), [0, 7, 8])


@pytest.mark.parametrize(
    ("t", "y", "sigma", "policy"),
    [
        (T, np.ma.array(np.where(BAD, 1e9, Y), mask=BAD), SIGMA, "raise"),
        (T, np.ma.masked_invalid(np.where(BAD, np.nan, Y)), SIGMA, "raise"),
        (np.ma.array(T + 99 * BAD, mask=BAD), Y, SIGMA, "raise"),
        (T, Y, np.ma.array(SIGMA * ~BAD, mask=BAD), "raise"),
        (T, Masked(Y + BAD, BAD), SIGMA, "raise"),
        (T, Masked((Y + BAD) * u.Jy, BAD), SIGMA, "raise"),
        (T, MaskedColumn(Y + BAD, mask=BAD), SIGMA, "raise"),
        (T, CCDData(Y + BAD, mask=BAD, unit="adu"), SIGMA, "raise"),
        (T, list(Masked((Y + BAD) * u.Jy, BAD)), SIGMA, "raise"),
        (T, list(np.ma.array(Y + BAD, mask=BAD)), SIGMA, "raise"),
        (Masked(T + 99 * BAD, BAD), Y, SIGMA, "raise"),
        (MaskedColumn(T + 99 * BAD, mask=BAD), Y, SIGMA, "raise"),
        (T, Y, Masked(SIGMA * ~BAD, BAD), "raise"),
        (T, Y * u.Jy, MaskedColumn(1e3 * SIGMA, mask=BAD, unit="mJy"), "raise"),
        (T, Y + BAD, Masked(np.diag(SIGMA**2), BAD | BAD[:, None]), "raise"),
        (T, Y + BAD, np.where(BAD, np.inf, SIGMA), "raise"),
        (T, np.where(BAD, np.nan, Y), SIGMA, "omit"),
        (np.where(BAD, np.nan, T), Y, SIGMA, "omit"),
        (T, Y, np.where(BAD, np.nan, SIGMA), "omit"),
        (T, pd.Series(Y, dtype="Float64").mask(BAD), SIGMA, "omit"),
        (T, [None if bad else y for y, bad in zip(Y, BAD, strict=True)], SIGMA, "omit"),
    ],
)
def test_points_that_do_not_count(t, y, sigma, policy):
    fit = curve_fit(decay, START, t, y, sigma, nan_policy=policy)
    assert_as_scipy(fit, T[~BAD], Y[~BAD], SIGMA[~BAD])


def test_a_masked_point_leaves_the_covariance_matrix():
    fit = curve_fit(decay, START, T, np.ma.array(Y, mask=BAD), COVARIANCE)
    assert_as_scipy(fit, T[~BAD], Y[~BAD], COVARIANCE[np.ix_(~BAD, ~BAD)])


def test_a_model_may_be_undefined_at_a_masked_point():
    t = np.arange(6.0)
    y = np.ma.array([0, 0.1, 1.4, 2.1, 2.9, 3.2], mask=t == 0)
    fit = curve_fit(lambda a, t: a * jnp.log(t), 1.0, t, y)
    logs = np.log(t[1:])
    assert fit.x == pytest.approx(logs @ y[1:] / (logs @ logs))


@pytest.mark.parametrize("sigma", ["tree", "vector", "matrix"])
def test_several_data_sets(sigma):
    x, y = {"late": T[12:], "early": T[:12]}, {"late": Y[12:], "early": Y[:12]}
    given = {
        "tree": {"late": SIGMA[12:], "early": SIGMA[:12]},
        "vector": SIGMA,
        "matrix": COVARIANCE,
    }
    fit = curve_fit(
        lambda p, x: {k: decay(p, t) for k, t in x.items()}, START, x, y, given[sigma]
    )
    assert_as_scipy(fit, T, Y, COVARIANCE if sigma == "matrix" else SIGMA)


def test_a_missing_x_of_one_data_set_spares_the_other():
    x, y = [np.where(BAD, np.nan, T), T], [Y, Y]
    fit = curve_fit(lambda p, x: [decay(p, t) for t in x], START, x, y, nan_policy="omit")
    assert_as_scipy(fit, np.r_[T[~BAD], T], np.r_[Y[~BAD], Y])


def test_an_image_a_constant_and_complex_data():
    grid = np.meshgrid(T[:5], T[:4])
    image = 2 * grid[0] - grid[1] + 0.01 * RNG.normal(size=(4, 5))
    fit = curve_fit(lambda p, xy: p[0] * xy[0] + p[1] * xy[1], [1.0, 1.0], grid, image)
    design = np.stack(grid, -1).reshape(-1, 2)
    np.testing.assert_allclose(fit.x, np.linalg.lstsq(design, image.ravel())[0])
    mean = curve_fit(lambda c, _: c, 0.0, None, Y)
    assert (mean.x[0], mean.cov[0, 0]) == pytest.approx((Y.mean(), Y.var(ddof=1) / 30))
    z = curve_fit(lambda c, _: c, 0j, None, Y + 1j * T)
    assert (*z.x, z.dof) == pytest.approx((Y.mean(), T.mean(), 58))


def test_options_a_jitted_model_and_aux():
    model = jax.jit(lambda p, t: (decay(p, t), {"half": jnp.log(2) / p[1]}))
    fit = curve_fit(model, START, T, Y, has_aux=True, bounds=[(0, 2), None, None])
    assert fit.x[0] == 2
    assert fit.aux["half"] == pytest.approx(np.log(2) / fit.x[1])
    assert fit.aux["half"].dtype == np.float64


def test_a_class_is_its_own_model():
    @lw.frozen
    class Decay:
        a: float
        r: float
        c: float

        def __call__(self, t):
            return decay([self.a, self.r, self.c], t)

    assert_as_scipy(curve_fit(Decay.__call__, Decay(*START), T, Y), T, Y)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((T, np.where(BAD, np.nan, Y)), {}, r'y has NaN at \[0\].*nan_policy="omit"'),
        (({"t": np.where(T > 1, np.inf, T)}, Y), {}, r"x\['t'\] has an infinity at \[8\]"),
        ((T, Y, SIGMA * ~BAD), {}, r"sigma is 0.0 at \[0\]"),
        ((T, Y, np.where(BAD, np.nan, 1)), {}, "sigma is nan"),
        ((T, Y, SIGMA[1:]), {}, r"sigma has the shape \(29,\)"),
        ((T, Y, -COVARIANCE), {}, "positive definite"),
        ((T, Y, {"a": 1}), {}, "one for each of its leaves"),
        ((T, Y[:, None]), {}, r"y has the shape \(30, 1\), but the model returns \(30,\)"),
        ((T, {"a": Y}), {}, r"returns one array, but y holds \['a'\]"),
        ((T, Y, SIGMA + 1j), {}, "sigma is complex, but y is real"),
        ((T, Y, COVARIANCE + 1j), {}, "sigma is a complex matrix"),
        ((T, Y + 0j, SIGMA + 1j * ~BAD), {}, r"at \[0\].*positive in both parts"),
        ((T, {"a": [1 * u.s, 1 * u.m]}), {}, r"items of y\['a'\] have no common unit"),
        ((T, 2**60 + np.arange(30)), {}, "y holds integers that doubles can't tell apart"),
        ((T, Y, np.inf), {}, "No valid point is left"),
        ((T, np.array(["a"] * 30)), {}, "not numbers"),
        ((np.arange(30).astype("datetime64[s]"), Y), {}, "dates"),
        ((T, Y), {"nan_policy": "skip"}, "nan_policy"),
        ((T, Y), {"maxfev": 3}, "max_nfev"),
        ((T, Y), {"loss": "hubert"}, "huber"),
    ],
)
def test_errors(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        curve_fit(decay, START, *arguments, **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_integers_in_x_neither_wrap_nor_overflow(dtype):
    x = np.linspace(0, min(np.iinfo(dtype).max, 8e6), 20).astype(dtype)
    size = float(x[-1])

    def model(p, x):
        return p[0] * jnp.exp(-x / size) + p[1] * x**3 / size**3

    y = 2 * np.exp(-1.0 * x / size) + 3 * (x / size) ** 3
    fit = curve_fit(model, [1.0, 1.0], x, y)
    assert fit.x == pytest.approx([2, 3])
    np.testing.assert_allclose(fit.propagate(model, x)[0], y)
    fits = curve_fit(model, [1.0, 1.0], np.array([x, x]), y, in_axes=(None, 0, None))
    np.testing.assert_allclose(fits.x, [[2, 3]] * 2)


def test_integers_in_x_may_be_indices():
    x = {
        "group": np.array([0, 1, 1, 0], np.uint8),
        "t": np.array([1, 100, 200, 3], np.uint8),
    }
    fit = curve_fit(
        lambda p, x: p[x["group"]] * x["t"] ** 2, np.ones(2), x, [2, 3e4, 12e4, 18]
    )
    assert fit.x == pytest.approx([2, 3])


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (lambda p, t, xp: p[0] * xp.exp(-((t / p[1]) ** p[2])), [2, 1.5, 0.6]),
        (lambda p, t, xp: p[0] + xp.sqrt(p[1] * t), [1, 3]),
        (lambda p, t, xp: p[0] / (1 + xp.exp((t**5 - 0.1) / p[1])), [2, 0.3]),
    ],
)
def test_a_point_at_which_the_chain_rule_gives_nan(model, truth):
    with np.errstate(over="ignore"):
        y, start = model(truth, T, np) + 0.01 * np.sin(9 * T), 1.2 * np.array(truth)
        values, covariance = scipy.optimize.curve_fit(
            lambda t, *p: model(p, t, np), T, y, start, **TIGHT
        )
    fit = curve_fit(lambda p, t: model(p, t, jnp), start, T, y)
    by_loss = minimize(lambda p: jnp.sum((model(p, T, jnp) - y) ** 2), start)
    assert fit.success
    assert by_loss.success
    np.testing.assert_allclose([fit.x, by_loss.x], [values] * 2, rtol=1e-6)
    np.testing.assert_allclose(fit.cov, covariance, rtol=1e-3)


def test_a_refit_goes_on_in_double_precision():
    t = 1.7e9 + 100 * T

    def model(p, t):
        return decay(p, (t - t[0]) / 100)

    first = curve_fit(model, START, t, Y)
    np.testing.assert_allclose(curve_fit(model, first.params, t, Y).x, first.x, rtol=1e-7)
    held = curve_fit(model, first.params, t, Y, free=lambda p: p[0])
    assert held.chi2 == pytest.approx(first.chi2, rel=1e-13)


@pytest.mark.parametrize("jac", ["2-point", "3-point"])
class TestANumpyModel:
    @staticmethod
    def model(p, t):
        assert all(isinstance(leaf, np.ndarray | np.floating) for leaf in (*p, t))
        return p[0] * scipy.special.exp2(-p[1] * t / np.log(2)) + p[2]

    @pytest.mark.parametrize("sigma", [None, SIGMA, COVARIANCE])
    def test_gives_scipys_results_and_compiles_nothing(self, jac, sigma, caplog):
        with jax.log_compiles():
            fit = curve_fit(self.model, START, T, Y, sigma, jac=jac)
            fit.interval(lambda p: p[1]), fit.propagate(self.model, T), fit.summary()
        assert not caplog.records
        assert_as_scipy(fit, T, Y, sigma)

    @pytest.mark.parametrize("lanes", [None, (None, 0, None)])
    def test_with_a_missing_x(self, jac, lanes):
        t = np.where(BAD, np.nan, T)
        options = {"nan_policy": "omit", "jac": jac, "in_axes": lanes}
        fit = curve_fit(self.model, START, t[None] if lanes else t, Y, SIGMA, **options)
        expected = scipys(T[~BAD], Y[~BAD], SIGMA[~BAD])[1]
        np.testing.assert_allclose(fit.cov.squeeze(), expected, rtol=1e-4)

    def test_in_single_precision(self, jac):
        fit = curve_fit(lambda p, t: self.model(p, t).astype("f4"), START, T, Y, jac=jac)
        np.testing.assert_allclose(fit.cov, scipys(T, Y)[1], rtol=0.03)

    def test_whose_result_has_a_unit(self, jac):
        with pytest.raises(TypeError, match="model's result is a Quantity"):
            curve_fit(lambda p, t: self.model(p, t) * u.mJy, START, T, Y * u.Jy, jac=jac)


def test_one_sigma_for_each_data_set_and_an_unused_column_of_dates():
    frame = pd.DataFrame({"t": T, "day": pd.date_range("2020-01-01", periods=30)})
    fit = curve_fit(
        lambda p, x: [decay(p, x.t)] * 2, START, frame, [Y, Y + 0.1], [0.1, 0.2]
    )
    assert_as_scipy(fit, np.r_[T, T], np.r_[Y, Y + 0.1], np.repeat([0.1, 0.2], 30))


def test_slips_from_other_libraries():
    with pytest.raises(TypeError, match=r"takes x, a, b.*model\(params, x\)"):
        curve_fit(lambda x, a, b: a * x + b, [1.0, 1.0], T, Y)
    with pytest.raises(ValueError, match=r"order.*model\(params, x\)"):
        curve_fit(lambda x, p: p[0] * x + p[1], np.ones(2), T, Y)
    with pytest.raises(ValueError, match="give a dict"):
        curve_fit(decay, pd.Series(START), T, Y)


class TestAMissingX:
    def test_that_the_start_hides(self):
        t = np.where(np.arange(30) == 25, np.nan, T)
        fit = curve_fit(
            lambda p, t: jnp.where(t > 2, p[0], p[1]), [0.0, 0.0], t, Y, nan_policy="omit"
        )
        assert (*fit.x, fit.dof) == pytest.approx((Y[t > 2].mean(), Y[t <= 2].mean(), 27))

    def test_among_integers_under_a_narrow_peak(self):
        channel = np.ma.masked_equal(np.arange(100), 50)
        shape = np.exp(-((channel.data - 50.0) ** 2) / 4)
        fit = curve_fit(
            lambda p, x: p[0] * jnp.exp(-((x - 50) ** 2) / 4) + p[1],
            [1.0, 0.0],
            channel,
            3 * shape + 1,
        )
        assert (*fit.x, fit.dof) == pytest.approx((3, 1, 97))

    def test_among_indices(self):
        group = np.ma.array([0, 0, 1, 1, 1], mask=[0, 0, 0, 0, 1])
        fit = curve_fit(lambda p, group: p[group], np.zeros(2), group, [1, 2, 5, 6, 99])
        assert (*fit.x, fit.dof) == pytest.approx((1.5, 5.5, 2))

    def test_on_which_every_point_depends(self):
        t = np.where(BAD, np.nan, T)
        with pytest.raises(ValueError, match="Every prediction depends on a missing"):
            curve_fit(lambda a, t: a * (t - t.mean()), 1.0, t, Y, nan_policy="omit")


def test_a_small_sigma_in_half_precision():
    sigma = np.full(T.size, 1e-5, np.float16)
    half, double = (curve_fit(decay, START, T, Y, s) for s in (sigma, sigma.astype(float)))
    assert half.chi2 == pytest.approx(double.chi2, rel=1e-6)


def twice(p, t):
    return [decay(p, t[:12]), decay(p, t[12:])]


class TestAstropy:
    def test_an_empty_cell(self):
        table = QTable.read("x,y\n0,1.0\n1,3.1\n2,\n,5\n4,9.0", format="ascii.csv")
        table["y"] = Masked(table["y"].filled(0).data * u.Jy, table["y"].mask)
        fit = curve_fit(lambda p, x: p[0] * x + p[1], (1.0, 0.0), table["x"], table["y"])
        assert fit.x == pytest.approx(np.polyfit([0, 1, 4], [1, 3.1, 9], 1))
        assert fit.dof == 1

    def test_masks_and_units_in_a_batch(self):
        y = Masked(np.stack([Y + BAD, Y], 1) * u.Jy, np.stack([BAD, BAD & False], 1))
        options = {"absolute_sigma": True}
        fits = curve_fit(decay, START, T, y, 30 * u.mJy, in_axes=(None, None, 1), **options)
        for cov, kept in zip(fits.cov, (~BAD, ...), strict=True):
            expected = scipys(T[kept], Y[kept], 0.03, **options)[1]
            np.testing.assert_allclose(cov, expected, rtol=1e-4)

    @pytest.mark.parametrize(
        ("y", "sigma", "plain"),
        [
            (Y * u.Jy, 1e3 * SIGMA * u.mJy, SIGMA),
            (Y * u.Jy, 30 * u.mJy, 0.03),
            (Y * u.Jy, SIGMA, SIGMA),
            (Y * u.Jy, 1e6 * COVARIANCE * u.mJy**2, COVARIANCE),
            (Y * u.ABmag, 1e3 * SIGMA * u.mmag, SIGMA),
            (Y * u.ABmag, SIGMA * u.ABmag, SIGMA),
            (Y, 100 * SIGMA * u.percent, SIGMA),
            (Column(Y, unit="Jy"), Column(1e3 * SIGMA, unit="mJy"), SIGMA),
            ([Y[0] * u.Jy, *(1e3 * Y[1:] * u.mJy)], list(1e3 * SIGMA * u.mJy), SIGMA),
        ],
    )
    def test_sigma_takes_the_unit_of_y(self, y, sigma, plain):
        fit = curve_fit(decay, START, T, y, sigma, absolute_sigma=True)
        assert_as_scipy(fit, T, Y, plain, absolute_sigma=True)

    def test_several_data_sets_and_nested_lists(self):
        y, options = [Y[:12] * u.Jy, Y[12:] * u.Jy], {"absolute_sigma": True}
        for sigma, plain in [
            (1e3 * SIGMA * u.mJy, SIGMA),
            (1e6 * COVARIANCE * u.mJy**2, COVARIANCE),
            ([30 * u.mJy, 0.03 * u.Jy], 0.03),
        ]:
            fit = curve_fit(twice, START, T, y, sigma, **options)
            assert_as_scipy(fit, T, Y, plain, **options)
        rows = [list(Y[:15] * u.Jy), list(1e3 * Y[15:] * u.mJy)]
        assert_as_scipy(curve_fit(decay, START, T.reshape(2, 15), rows), T, Y)

    @pytest.mark.parametrize(
        ("x", "y", "sigma", "message"),
        [
            (T, Y, SIGMA * u.mJy, "sigma is in mJy, but y has no unit"),
            (T, Y * u.Jy, SIGMA * u.s, "sigma is in s, but y is in Jy"),
            (T, Y * u.Jy, SIGMA * u.ABmag, r"sigma is in mag\(AB\), but y is in Jy"),
            (T * u.ms, Y, SIGMA, "x is a Quantity.*to_value"),
            (list(T * u.ms), Y, SIGMA, "x is a Quantity"),
            (Masked(T * u.ms), Y, SIGMA, "x is a Quantity"),
        ],
    )
    def test_a_unit_that_would_be_dropped_is_refused(self, x, y, sigma, message):
        with pytest.raises((TypeError, ValueError), match=message):
            curve_fit(decay, START, x, y, sigma)

    def test_other_places_where_meaning_is_dropped(self):
        with pytest.raises(
            (TypeError, ValueError), match=r"y\[0\] is in Jy and y\[1\] in mJy"
        ):
            curve_fit(twice, START, T, [Y[:12] * u.Jy, Y[12:] * u.mJy])
        with pytest.raises((TypeError, ValueError), match=r"params\[1\] is a Quantity"):
            curve_fit(decay, [1.0, 1 * u.kHz, 0.0], T, Y)
        with pytest.raises((TypeError, ValueError), match=r"args\[0\] is a Quantity"):
            curve_fit(decay, START, T, Y).propagate(decay, T * u.ms)
        with pytest.raises(
            (TypeError, ValueError), match="x is a QTable with masked cells"
        ):
            curve_fit(
                lambda p, x: decay(p, x["t"]), START, QTable({"t": Masked(T, BAD)}), Y
            )

    @pytest.mark.parametrize("masked", [np.ma.array, Masked])
    def test_a_mask_is_refused_where_it_has_no_meaning(self, masked):
        with pytest.raises(TypeError, match=r"args\[0\] is a masked array.*curve_fit"):
            least_squares(lambda a, y: a - y, 1.0, (masked(Y, mask=BAD),))
        with pytest.raises(TypeError, match=r"\['a'\] is a masked array"):
            least_squares(lambda p: p["a"] - Y, {"a": masked(Y, mask=BAD)})
        with pytest.raises(TypeError, match="is a masked array"):
            curve_fit(decay, START, T, Y).propagate(decay, masked(np.arange(30), mask=BAD))


@pytest.mark.parametrize("in_axes", [None, (None, None, 0)])
def test_a_complex_sigma_weighs_each_part(in_axes):
    z, sigma = Y + 1j * np.sin(T), np.where(BAD, np.inf, SIGMA + 1j * (1 + T))
    y = z[None] if in_axes else z
    fit = curve_fit(
        lambda c, _: c, 0j, None, y, sigma, absolute_sigma=True, in_axes=in_axes
    )
    weights = np.array([SIGMA, 1 + T])[:, ~BAD] ** -2
    means = np.average(np.array([z.real, z.imag])[:, ~BAD], 1, weights)
    np.testing.assert_allclose(fit.x.ravel(), means)
    np.testing.assert_allclose(np.diag(fit.cov.squeeze()), 1 / weights.sum(1))
    assert fit.dof == 2 * 27 - 2


def test_a_complex_sigma_without_imaginary_parts_holds_for_both():
    fit = curve_fit(lambda c, _: c, 0j, None, Y + 1j * T, 2 + 0j, absolute_sigma=True)
    assert np.diag(fit.cov) == pytest.approx(4 / 30)


class TestPandas:
    def test_a_covariance_matrix(self):
        fit = curve_fit(decay, START, T, pd.Series(Y), pd.DataFrame(COVARIANCE))
        assert_as_scipy(fit, T, Y, COVARIANCE)
        blocks = COVARIANCE[:12, :12], COVARIANCE[12:, 12:]
        fit = curve_fit(twice, START, T, [Y[:12], Y[12:]], list(map(pd.DataFrame, blocks)))
        assert_as_scipy(fit, T, Y, scipy.linalg.block_diag(*blocks))

    @pytest.mark.parametrize(
        ("x", "sigma", "names"),
        [
            (pd.Series(T)[::-1], None, "x and y"),
            (T, pd.Series(SIGMA)[::-1], "y and sigma"),
            (T, pd.DataFrame(COVARIANCE).iloc[::-1, ::-1], "y and sigma"),
        ],
    )
    def test_rows_in_different_orders_are_refused(self, x, sigma, names):
        with pytest.raises((TypeError, ValueError), match=f"{names} have their rows.*loc"):
            curve_fit(decay, START, x, pd.Series(Y), sigma)

    def test_each_data_set_may_have_its_own_order(self):
        x, y = ([pd.Series(a), pd.Series(a)[::-1]] for a in (T, Y))
        fit = curve_fit(lambda p, x: [decay(p, t) for t in x], START, x, y)
        assert_as_scipy(fit, np.r_[T, T], np.r_[Y, Y])
