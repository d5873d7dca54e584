import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.optimize import curve_fit, least_squares
from leafwise.optimize._solvers import _batch
from tests.support import P

RNG = np.random.default_rng(3)
X = np.linspace(-4, 4, 40)


@lw.frozen
class Peak:
    height: float = lw.array(bounds=(0, None))
    center: float
    width: float = lw.array(bounds=(0, 1.1))
    level: float = lw.array(default=0.25, trainable=False)
    unit: str = lw.static(default="nm")

    def __call__(self, x):
        return (
            self.height * jnp.exp(-0.5 * ((x - self.center) / self.width) ** 2) + self.level
        )


START = Peak(1.0, 0.0, 0.7)
CENTERS, WIDTHS = RNG.uniform(-1, 1, (12, 1)), RNG.uniform(0.6, 1.4, (12, 1))
Y = (
    2 * np.exp(-0.5 * ((X - CENTERS) / WIDTHS) ** 2)
    + 0.25
    + 0.05 * RNG.normal(size=(12, 40))
)
SIGMA = RNG.uniform(0.04, 0.06, Y.shape)
OVER_Y = (None, None, 0)


def assert_as_single_fits(fits, single, lanes=range(12)):
    for lane in lanes:
        alone = single(lane)
        assert fits.success[lane] == alone.success
        for key in ("x", "cov", "corr", "chi2", "dof", "cost", "fun", "jac", "active_mask"):
            size = np.abs(alone[key]).max()
            np.testing.assert_allclose(
                fits[key][lane], alone[key], 0, 2e-5 * size, err_msg=key
            )
        for key in ("params", "stderr"):
            assert lw.tree.equal(
                jax.tree.map(np.float32, lw.tree.take(fits[key], lane)),
                jax.tree.map(np.float32, alone[key]),
                rtol=1e-4,
            )


@pytest.mark.parametrize(
    "options", [{}, {"loss": "soft_l1", "f_scale": 0.5}, {"absolute_sigma": True}]
)
def test_each_lane_is_the_single_fit_and_honours_bounds(options, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(_batch, "_alone")  # None of these lanes needs SciPy.
        fits = curve_fit(Peak.__call__, START, X, Y, SIGMA, in_axes=OVER_Y, **options)
    assert fits.success.all()
    assert np.sum(fits.x[:, 2] == 1.1) >= 3
    assert_as_single_fits(
        fits, lambda n: curve_fit(Peak.__call__, START, X, Y[n], SIGMA[n], **options)
    )
    assert {
        len(fits[key])
        for key in fits.keys() - {"params", "stderr", "names", "bounds", "fixed"}
    } == {12}


@pytest.mark.parametrize(
    ("sigma", "own"),
    [
        (0.05, lambda n: 0.05),
        (SIGMA[0], lambda n: SIGMA[0]),
        (SIGMA[:, 0], lambda n: SIGMA[n, 0]),
        pytest.param(
            np.diag(SIGMA[0] ** 2), lambda n: SIGMA[0], marks=pytest.mark.exhaustive
        ),
        (SIGMA[:, :, None] ** 2 * np.eye(40), lambda n: SIGMA[n]),
    ],
)
def test_sigma_goes_with_y(sigma, own):
    fits = curve_fit(Peak.__call__, START, X, Y, sigma, in_axes=OVER_Y, absolute_sigma=True)
    single = lambda n: curve_fit(Peak.__call__, START, X, Y[n], own(n), absolute_sigma=True)  # noqa: E731
    assert_as_single_fits(fits, single, [0, 11])


def test_other_axes_mapped_x_and_points_that_differ_by_lane():
    x, y = X + CENTERS / 10, Y.copy()
    x[3, 5] = y[4, :3] = np.nan
    options = {"nan_policy": "omit"}
    fits = curve_fit(Peak.__call__, START, x, y.T, SIGMA.T, in_axes=(None, 0, 1), **options)
    assert fits.dof[2:5].tolist() == [37, 36, 34]
    assert_as_single_fits(
        fits,
        lambda n: curve_fit(Peak.__call__, START, x[n], y[n], SIGMA[n], **options),
        [2, 3, 4],
    )


def test_many_starts_and_held_values_by_lane():
    starts = Peak(1.0, np.array([-0.5, 0.5, 60.0]), 0.7, np.array([0.2, 0.3, 0.25]))
    axes = ({"center": 0, "level": 0}, None, None)
    fits = curve_fit(Peak.__call__, starts, X, Y[0], in_axes=axes)
    assert fits.success.tolist()[:2] == [True, True]
    assert_as_single_fits(
        fits,
        lambda n: curve_fit(
            Peak.__call__, Peak(1.0, starts.center[n], 0.7, starts.level[n]), X, Y[0]
        ),
        [0, 1, 2],
    )


def test_one_bad_lane_spoils_no_other():
    y, starts = (
        Y.copy(),
        Peak(np.ones(12), np.zeros(12), np.full(12, 0.7), np.full(12, 0.25)),
    )
    y[1, 4], y[2], starts.width[3] = np.nan, 0.25, 5
    fits = curve_fit(Peak.__call__, starts, X, y, in_axes=(0, None, 0))
    assert np.flatnonzero(~fits.success).tolist() == [1, 3]
    assert "y has NaN at [4]" in fits.message[1]
    assert ".width starts at 5, outside" in fits.message[3]
    assert np.isnan(fits.x[[1, 3]]).all()
    assert (
        fits.chi2[2] < 1e-14
    )  # A peak without height fits, and so does one without width.
    assert_as_single_fits(
        fits, lambda n: curve_fit(Peak.__call__, START, X, Y[n]), [0, 4, 11]
    )
    assert "10 of 12 fits converged" in fits.summary()
    assert "success" in repr(pickle.loads(pickle.dumps(fits)))


def test_a_bootstrap_with_aux_ties_and_several_chunks(capsys, monkeypatch):
    monkeypatch.setattr(_batch, "_MAX_STORED_JACOBIANS", 0)
    picks = RNG.integers(0, 40, (300, 40))

    def residuals(p, x, y, pick):
        return (p["a"] * x + p["b"] - y)[pick], {"sum": p["a"] + p["b"], "note": "text"}

    start, options = (
        {"a": 1.0, "b": 0.0},
        {"has_aux": True, "tie": lambda p: {**p, "b": 2 * p["a"]}},
    )
    fits = least_squares(
        residuals,
        start,
        (X, Y[0], picks),
        in_axes=(None, None, None, 0),
        progress=True,
        **options,
    )
    slopes = ((X + 2) * Y[0])[picks].sum(1) / ((X + 2) ** 2)[picks].sum(1)
    np.testing.assert_allclose(fits.x[:, 0], slopes)
    np.testing.assert_allclose(fits.aux["sum"], 3 * slopes, rtol=1e-6)
    np.testing.assert_allclose(fits.jac[..., 0], (X + 2)[picks])
    np.testing.assert_allclose(fits.stderr["b"], 2 * fits.stderr["a"])
    value, error = fits.propagate(lambda p, k: k * p["b"], 3.0)
    np.testing.assert_allclose(
        [value, error], [6 * slopes, 6 * fits.stderr["a"]], rtol=1e-6
    )
    assert fits.aux["note"] == "text"
    assert "300/300" in capsys.readouterr().err


def test_single_precision_and_a_function_without_forward_mode():
    square = jax.custom_vjp(jnp.square)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))
    y = np.array([[4.0, 4.2], [9.0, 9.2]])
    fits = least_squares(
        lambda p, y: square(p) - y, jnp.float32(1), (y,), in_axes=(None, 0)
    )
    assert fits.success.all()
    np.testing.assert_allclose(fits.params, np.sqrt([4.1, 9.1]), rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, Y), {"in_axes": (None, 0)}, "3 entries, for params, x, y"),
        ((X, Y), {"in_axes": 0}, r"params\.height along axis 0"),
        ((X, Y), {"in_axes": (None, 0, 0)}, r"x has 40, and y\S* has 12"),
        ((X, Y[0]), {"in_axes": (None, None, None)}, "maps no array"),
        ((X, Y), {"in_axes": OVER_Y, "callback": print}, "no callback"),
        ((X[:12], Y[:, :12], np.ones(12)), {"in_axes": OVER_Y}, "per fit or one per point"),
    ],
)
def test_errors(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        curve_fit(Peak.__call__, START, *arguments, **options)


def test_a_lane_without_data_fails():
    y = np.ma.array(Y, mask=np.arange(480).reshape(12, 40) >= 440)
    fits = curve_fit(Peak.__call__, START, X, y, in_axes=OVER_Y)
    assert fits.success.tolist() == [True] * 11 + [False]
    assert "point is left" in fits.message[11]


def test_held_leaves_of_every_kind_get_the_axis():
    start = {
        "a": 1.0,
        "key": jax.random.key(0),
        "phase": P.B,
        "n": 3,
        "count": jnp.int32(2),
    }
    fits = curve_fit(
        lambda p, x: p["a"] * x, start, X, Y, in_axes=OVER_Y, free=lambda p: p["a"]
    )
    params, stderr = (lw.tree.take(tree, 5) for tree in (fits.params, fits.stderr))
    assert params["a"] == pytest.approx(X @ Y[5] / (X @ X))
    assert (params["phase"], params["n"], params["count"]) == (P.B, 3, 2)
    assert (stderr["phase"], stderr["n"], stderr["count"]) == (P.B, 0, 0)


def test_an_axis_may_be_a_numpy_integer():
    fits = curve_fit(Peak.__call__, START, X, Y.T, in_axes=(None, None, np.int64(1)))
    assert_as_single_fits(fits, lambda n: curve_fit(Peak.__call__, START, X, Y[n]), [7])


def test_a_square_sigma_with_as_many_fits_as_points():
    x, y, matrix = X[:12], Y[:, :12], np.diag(SIGMA[0, :12] ** 2) + 1e-4

    def errors(sigma):
        options = {"in_axes": OVER_Y, "absolute_sigma": True}
        return curve_fit(lambda a, x: a * x, 1.0, x, y, sigma, **options).cov[:, 0, 0]

    with pytest.raises(ValueError, match=r"could be a covariance.*\(12, 12, 12\)"):
        errors(matrix)
    np.testing.assert_allclose(
        errors(np.broadcast_to(matrix, (12, 12, 12))), 1 / (x @ np.linalg.solve(matrix, x))
    )
    for sigma in (SIGMA[:, :12], np.full((12, 12), 0.05)):
        np.testing.assert_allclose(errors(sigma), 1 / np.sum((x / sigma) ** 2, axis=1))


def test_a_lane_with_an_error_of_zero_says_so():
    sigma = SIGMA.copy()
    sigma[2, 7] = 0
    fits = curve_fit(Peak.__call__, START, X, Y, sigma, in_axes=OVER_Y)
    assert np.flatnonzero(~fits.success).tolist() == [2]
    assert fits.message[2].startswith("sigma is 0.0 at [7]. An error must be positive.")


def test_derivatives_are_mended_where_the_chain_rule_gives_nan(monkeypatch):
    monkeypatch.setattr(_batch, "_MAX_STORED_JACOBIANS", 0)
    t = np.arange(6.0)
    y = np.sqrt([[2], [3]] * t) + 1 + Y[:2, :6] / 10

    def model(p, t):
        return jnp.sqrt(p[0] * t) + p[1]

    fits = curve_fit(model, [1.0, 0.0], t, y, in_axes=OVER_Y)
    for lane, (rate, _) in enumerate(fits.x):
        slopes = np.c_[np.sqrt(t / rate) / 2, np.ones(6)]
        np.testing.assert_allclose(fits.jac[lane], slopes)
        np.testing.assert_allclose(
            fits.propagate(model, t)[1][lane] ** 2,
            np.diag(slopes @ fits.cov[lane] @ slopes.T),
        )


class TestSinglePrecisionInALaterLane:
    TIMES = np.arange(8) + np.array([[0], [1_700_000_000]])

    def fit(self, x):
        y = 2 * np.arange(8) + Y[0, :8] - Y[0, 0]
        return curve_fit(
            lambda a, x: a * (x - x[0]), 1.0, x, y, in_axes=(None, 0, None), x64=False
        )

    def test_integers_stay_exact(self):
        np.testing.assert_allclose(self.fit(self.TIMES).x, 2, rtol=0.02)

    def test_lost_values_are_refused(self):
        with pytest.raises(ValueError, match="x has values that 32 bits"):
            self.fit(self.TIMES.astype(float))


def test_a_callable_loss_and_a_model_in_numpy():
    def soft_l1(z):
        rho = np.empty((3, z.size))
        rho[:] = 2 * ((1 + z) ** 0.5 - 1), (1 + z) ** -0.5, -0.5 * (1 + z) ** -1.5
        return rho

    def fit(**options):
        return curve_fit(
            lambda p, x: p[0] * x + p[1], [1.0, 0.0], X, Y[:3], in_axes=OVER_Y, **options
        )

    traced, differenced = fit(loss=soft_l1), fit(loss="soft_l1", jac="3-point")
    np.testing.assert_allclose(traced.x, differenced.x, rtol=1e-6)
    np.testing.assert_allclose(traced.cov, differenced.cov, rtol=1e-4, atol=1e-9)


@pytest.mark.exhaustive
def test_a_missing_x_that_the_starts_hide():
    x = np.where(np.arange(40) == 30, np.nan, X)
    fits = curve_fit(lambda a, x: a * (x > 0), 0.0, x, Y, nan_policy="omit", in_axes=OVER_Y)
    assert fits.dof.tolist() == [38] * 12
    np.testing.assert_allclose(fits.x[:, 0], Y[:, x > 0].mean(axis=1))


@pytest.mark.exhaustive
def test_one_numpy_integer_is_the_axis_of_everything():
    targets = np.array([[1.0, 3.0], [4.0, 6.0]])
    fit = least_squares(lambda p, y: p - y, np.ones(2), (targets,), in_axes=np.int64(0))
    np.testing.assert_allclose(fit.params, [2, 5])


@pytest.mark.parametrize("size", [pytest.param(6, marks=pytest.mark.exhaustive), 7])
def test_both_ways_to_solve_for_a_step_give_numpys_fit(size, monkeypatch):
    monkeypatch.delattr(_batch, "_alone")
    basis = np.cos(X[:, None] * np.arange(size) / 2)
    fits = curve_fit(lambda p, x: x @ p, np.zeros(size), basis, Y, in_axes=OVER_Y)
    np.testing.assert_allclose(fits.x, np.linalg.lstsq(basis, Y.T)[0].T, atol=1e-9)


def test_a_power_written_as_the_docs_advise_stays_in_compiled_code(monkeypatch):
    monkeypatch.delattr(_batch, "_alone")
    t, truth = np.linspace(0, 4, 20), np.array([[1.5, 0.9], [2.5, 0.6]])
    y = np.exp(-((t / truth[:, :1]) ** truth[:, 1:]))
    fits = curve_fit(
        lambda p, t: jnp.exp(-(t ** p[1]) / p[0] ** p[1]),
        np.array([2, 0.8]),
        t,
        y,
        in_axes=(None, None, 0),
    )
    np.testing.assert_allclose(fits.x, truth)
