"""Every fit solves the problem that is asked now, and compiles only what is new."""

import contextlib
import functools
import gc
import json
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import Bounds, LinearConstraint

import leafwise as lw
from leafwise.optimize import Problem, curve_fit, least_squares, minimize, root
from tests.optimize import routes
from tests.support import run_python

X = np.arange(1.0, 6.0)


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_the_second_answer_is_that_of_a_fresh_process(tmp_path):
    file = tmp_path / "answers.json"
    run_python(f"""
        import json, pathlib
        from tests.optimize import routes
        pathlib.Path({str(file)!r}).write_text(json.dumps(routes.answers(fits_first=False)))
    """)
    fresh, second = json.loads(file.read_text()), routes.answers(fits_first=True)
    assert second == pytest.approx(fresh, rel=1e-9)
    assert second == pytest.approx(routes.expected(), rel=1e-9)


def test_a_loop_over_groups_fits_each_and_compiles_once():
    frame = pd.DataFrame({"group": np.repeat([1, 2, 3], 5), "x": np.tile(X, 3)})
    frame["y"] = frame.group * frame.x

    def residuals(slope):
        return slope * part.x.to_numpy() - part.y.to_numpy()

    slopes, counts = [], []
    for _, part in frame.groupby("group"):  # noqa: B007
        with compilations() as seen:
            slopes.append(least_squares(residuals, 0.5).x[0])
        counts.append(len(seen))
    assert slopes == pytest.approx([1, 2, 3])
    assert counts[0] > 0
    assert counts[1:] == [0, 0]


@pytest.mark.parametrize(
    "function", [jnp.exp, jax.nn.softplus], ids=["plain", "custom rule"]
)
def test_a_fresh_lambda_with_new_data_and_numbers_compiles_nothing(function):
    def fit(y, shift, weight):
        return minimize(
            lambda p, w: w * jnp.sum((function(p) + shift - y) ** 2), 0.5, (weight,)
        )

    fit(X, 0.25, 1.0)
    with compilations() as seen:
        found = fit(X + 2, 1.5, 3.0)
    assert not seen
    assert function(found.params) == pytest.approx(3.5)


def test_a_change_in_place_recompiles_nothing_else():
    other, data = jax.jit(lambda x: x + 1), X.copy()
    other(1.0)

    def loss(x):
        return jnp.sum((x - data) ** 2)

    assert minimize(loss, 0.0).x == pytest.approx(3)
    data += 5
    with compilations() as seen:
        assert minimize(loss, 0.0).x == pytest.approx(8)
        other(1.0)
    assert not seen


def test_a_result_and_a_problem_keep_the_data_they_were_given():
    y = X + np.sin(X)
    fit = least_squares(lambda a: a * X - y, 1.0)
    problem = Problem(lambda a: jnp.sum((a - y) ** 2), 1.0)
    before = fit.interval(True), problem.fun([2.0])
    y *= 2
    problem.fun([0.0])
    assert (fit.interval(True), problem.fun([2.0])) == before


class Holder:
    def __init__(self, y):
        self.y = y

    def residuals(self, a):
        return a * X - self.y


@pytest.mark.parametrize(
    "bind",
    [lambda y: Holder(y).residuals, lambda y: functools.partial(lambda y, a: a * X - y, y)],
)
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_the_data_of_a_dropped_fit_are_freed(bind, array):
    y = array(2 * X)
    assert least_squares(bind(y), 1.0).x == pytest.approx(2)
    reference = weakref.ref(y)
    del y
    gc.collect()
    assert reference() is None


class TestPrecision:
    def test_a_decay_over_unix_times(self):
        t = 1.7e9 + np.arange(0.0, 500, 5)
        y = 3 * np.exp(-(t - t[0]) / 100)
        fit = least_squares(
            lambda p, t, y: p[0] * jnp.exp(-(t - t[0]) / p[1]) - y, [1.0, 50.0], (t, y)
        )
        assert fit.x == pytest.approx([3, 100], rel=1e-9)
        assert (fit.x.dtype, fit.params[1].dtype) == (np.float64, np.float32)
        assert not jax.config.jax_enable_x64

    @pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
    def test_a_quadratic_over_calendar_years(self):
        years = np.arange(2015, 2025)
        y = 0.1 * (years - 2020) ** 2 + 0.05 * np.sin(years)
        fit = curve_fit(
            lambda p, t: p[0] * t**2 + p[1] * t + p[2], [1.0, 1.0, 1.0], years, y
        )
        values, covariance = np.polyfit(years, y, 2, cov=True)
        assert fit.success
        np.testing.assert_allclose(fit.x, values, rtol=1e-7)
        np.testing.assert_allclose(fit.cov, covariance, rtol=1e-3)

    @pytest.mark.parametrize("start", [[1.0, 0.0], np.float32([1e-9, 0])])
    @pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint16])
    def test_integer_data_do_not_overflow(self, start, dtype):
        t = np.arange(0, 2000, 50)
        y = 2e-9 * t**3 + 1
        fit = least_squares(lambda p, t: p[0] * t**3 + p[1] - y, start, (t.astype(dtype),))
        assert fit.x == pytest.approx([2e-9, 1], rel=1e-5, abs=0)

    def test_integers_that_also_index_stay_integers(self):
        fit = least_squares(lambda p, n: p[n] - n**2, jnp.ones(3), (np.arange(3),))
        assert fit.x == pytest.approx([0, 1, 4], abs=1e-6)

    def test_a_batch_of_integer_data_does_not_overflow(self):
        t = np.arange(0, 2000, 50).reshape(2, 20)
        fits = least_squares(
            lambda a, t, y: a * t**3 - y,
            jnp.float32(1),
            (t, 2.0 * t**3),
            in_axes=(None, 0, 0),
        )
        assert fits.x == pytest.approx(2)

    @pytest.mark.parametrize("x64", [None, True])
    def test_a_held_default_keeps_its_digits(self, x64):
        @lw.frozen
        class Flare:
            height: float
            epoch: float = lw.array(default=2460000.37, trainable=False)

        t = 2460000.37 + np.linspace(0, 2, 20)
        y = 5 * np.exp(-(t - 2460000.37) / 0.5)
        fit = curve_fit(
            lambda p, t: p.height * jnp.exp(-(t - p.epoch) / 0.5), Flare(1.0), t, y, x64=x64
        )
        assert fit.x == pytest.approx(5)

    @pytest.mark.parametrize("route", ["directly", "jit", "scan", "loop"])
    @pytest.mark.parametrize("used_before", [False, True])
    def test_the_users_arrays_are_unaffected_afterwards(self, route, used_before):
        y = np.pi * X

        def step(carry, _):
            return carry - y, None

        helper = {
            "directly": lambda model: model - y,
            "jit": jax.jit(lambda model: model - y),
            "scan": lambda model: jax.lax.scan(step, model, length=1)[0],
            "loop": lambda model: jax.lax.scan(step, 2 * model, length=2)[0],
        }[route]
        if used_before:
            helper(jnp.ones(5))
        fit = least_squares(lambda a: helper(a * X), 1.0)
        assert fit.x == pytest.approx(np.pi, rel=1e-14)
        assert (jnp.ones(5) - y).dtype == helper(jnp.ones(5)).dtype == np.float32

    def test_an_array_that_the_users_jit_holds_arrives_in_double(self):
        y = np.pi * X
        held = jax.jit(lambda a: a - y)
        held(1.0)
        assert least_squares(lambda a: a * X - y, 1.0).x == pytest.approx(np.pi, rel=1e-14)

    @pytest.mark.parametrize(
        ("start", "x64", "dtype"),
        [
            ([1.0, jnp.float32(1)], None, np.float64),
            ([np.ones(()), np.float16(1)], None, np.float64),
            ([np.float32(1), jnp.float32(1)], None, np.float32),
            ([1.0, 1.0], False, np.float32),
            ([jnp.float32(1), jnp.float32(1)], True, np.float64),
        ],
    )
    def test_the_precision_follows_the_free_leaves(self, start, x64, dtype):
        seen = []
        fit = root(
            lambda p: seen.append(p[0].dtype) or [p[0] - 2, p[1] - 3], start, x64=x64
        )
        assert seen == [dtype]
        assert fit.params[0].dtype == (np.float64 if x64 else np.float32)

    @pytest.mark.parametrize(
        "target",
        [
            lambda a: jax.lax.add(a, jnp.float32(2)) - a,
            lambda a: jnp.zeros(2, jnp.float32).at[0].set(a)[0] - a + 2,
            lambda _: jax.random.normal(jax.random.key(0)),
            lambda _: jax.random.gamma(jax.random.key(0), 2.0),
            lambda _: jax.random.randint(jax.random.key(0), (), 0, 1000) / 10,
        ],
    )
    def test_a_function_that_would_differ_in_double_runs_in_single(self, target):
        fit = least_squares(lambda a: a - target(a), 1.0)
        assert fit.success
        assert fit.x == pytest.approx(float(target(jnp.float32(1))))

    def test_a_callback_of_float32(self):
        def loss(a):
            shape = jax.ShapeDtypeStruct((), a.dtype)
            return jax.pure_callback(lambda a: np.float32((a - 2) ** 2 + 1), shape, a)

        fit = minimize(loss, 1.0, method="Nelder-Mead")
        assert fit.success
        assert fit.x == pytest.approx(2, abs=1e-2)

    @pytest.mark.parametrize("closed_over", [False, True])
    def test_data_that_single_precision_merges_are_told(self, closed_over):
        t = 1.7e9 + np.arange(0.0, 5000, 5)
        where = r"An array f32\[1000\]" if closed_over else r"args\[0\]"
        with pytest.warns(lw.LeafwiseWarning, match=where + ".* only 40 of 1000.*x64=True"):
            least_squares(
                lambda a, own: a * (t if closed_over else own) - 1,
                jnp.float32(1),
                (1.0 if closed_over else t,),
            )
        many = np.random.default_rng(0).uniform(size=1_000_000)
        assert minimize(
            lambda a, y: jnp.mean((a - y) ** 2), jnp.float32(1), (many,)
        ).success

    @pytest.mark.parametrize("x64", [None, True, False])
    def test_data_that_jax_merged_before_the_fit_are_told(self, x64):
        t = jnp.asarray(1.7e9 + np.arange(0.0, 500, 5))

        def residuals(a, t=t):
            return a * (t - t[0]) - np.arange(100)

        for args in [(t,), ()]:
            with pytest.warns(lw.LeafwiseWarning, match="only 5 of 100.*NumPy array"):
                least_squares(residuals, 1.0, args, x64=x64)

    def test_a_constant_with_rounding_errors_is_not_told(self):
        angles, key = jnp.linspace(0, 9, 100), jax.random.split(jax.random.key(0), 3)
        ones = jnp.sin(angles) ** 2 + jnp.cos(angles) ** 2
        assert np.unique(ones).size > 1
        assert least_squares(lambda a, y, _: a - y, 2.0, (ones, key)).x == pytest.approx(1)

    def test_rounding_that_matters_beside_the_error_is_told(self):
        y = 1234567.891 + 1e-3 * np.sin(np.arange(30))
        with pytest.warns(
            lw.LeafwiseWarning, match=r"\['t'\] was fitted as 1234567\.891.*x64=True"
        ) as caught:
            least_squares(lambda p: p["t"] - y, {"t": 1.0})
        assert caught[0].filename == __file__
        with pytest.warns(lw.LeafwiseWarning, match="single precision"):
            minimize(lambda t: jnp.sum((t - y) ** 2), 1234567.0)
        with pytest.warns(lw.LeafwiseWarning, match="as 0"):
            root(lambda m: m / 2e-60 - 1, 1e-60)
        for exact in (np.pi * X, np.float32(np.pi * X)):
            assert least_squares(lambda a, y: a * X - y, 1.0, (exact,)).success


class TestWhatTheUserMeant:
    def test_dicts_keep_the_callers_order(self):
        @lw.frozen
        class Box:
            inner: object = lw.auto()

        def residuals(p, data):
            slope, offset = p.inner.values()
            x, y = data.values()
            return slope * x + offset - y, dict(p.inner)

        start, seen = Box({"slope": np.ones(()), "offset": np.zeros(())}), []
        data = {"x": X, "a": 2 * X + 7}
        fit = least_squares(residuals, start, (data,), has_aux=True, callback=seen.append)
        assert list(fit.params.inner.values()) == pytest.approx([2, 7])
        for each in (fit.stderr.inner, fit.aux, seen[0].inner):
            assert list(each) == ["slope", "offset"]

    def test_pandas_in_args(self):
        frame = pd.DataFrame({"x": X, "y": 2 * X})
        for function, args in [
            (lambda a, x, y: a * x - y, (frame.x, frame.y)),
            (lambda a, x, y: a * x.values - y.to_numpy(), (frame.x, frame.y)),
            (lambda a, df: a * df.x - df["y"], (frame,)),
        ]:
            assert least_squares(function, 1.0, args).x == pytest.approx(2)

    def test_series_that_pandas_would_pair_otherwise(self):
        def residuals(a, x, y):
            return a * x - y

        x, y = pd.Series(X), pd.Series(2 * X)[::-1]
        with pytest.warns(lw.LeafwiseWarning, match=r"args\[0\] and args\[1\].*\.loc"):
            least_squares(residuals, 1.0, (x, y))
        for other in (y.loc[x.index], pd.Series(2 * X, X + 10)):
            assert least_squares(residuals, 1.0, (x, other)).x == pytest.approx(2)

    @pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
    def test_an_array_with_arithmetic_of_its_own(self):
        with pytest.warns(lw.LeafwiseWarning, match=r"args\[0\] is a matrix.*np.asarray"):
            least_squares(lambda a, m: a - m * m, 1.0, (np.matrix(np.eye(2)),))

    def test_vectors_that_may_follow_the_callers_order(self):
        def loss(p):
            return (p["line"]["slope"] - 2) ** 2 + (p["line"]["offset"] - 5) ** 2

        start = {"line": {"slope": 1.0, "offset": 1.0, "name": "a"}}
        told = r"entry 0 is for \['line'\]\['offset'\], and not for \['line'\]\['slope'\]"
        for limit in (
            {"bounds": Bounds(0, [1.5, 9])},
            {"constraints": LinearConstraint([[1, 0]], ub=1.5)},
        ):
            with pytest.warns(lw.LeafwiseWarning, match=told):
                assert minimize(loss, start, **limit).x == pytest.approx([1.5, 2])
            assert minimize(loss, {"line": {"offset": 1.0, "slope": 1.0}}, **limit).success
        # These have only one reading.
        assert minimize(loss, start, bounds=Bounds(0, [9, 9])).success
        assert minimize(loss, start, constraints=LinearConstraint([[1, 1]], ub=3)).success
        start["line"]["offset"] = 4.0
        assert minimize(loss, start, bounds=Bounds(0, [9, 3])).x == pytest.approx([5, 2])

    def test_scipys_forms_of_bounds_get_their_repair(self):
        pairs = [(0, 1.5), (0, 4), (-np.inf, np.inf)]
        for bounds in (pairs, np.array(pairs)):
            with pytest.raises(TypeError, match=r"Bounds\(\*zip\(\*pairs\)\)"):
                least_squares(lambda p: p - 5, np.ones(3), bounds=bounds)
        fit = least_squares(
            lambda p: p - 5, np.ones(3), bounds=Bounds(*zip(*pairs, strict=True))
        )
        assert fit.x == pytest.approx([1.5, 4, 5])
        for bounds in ((0, [2, 3, 4]), (np.zeros(3), np.full(3, 2))):
            with pytest.raises((TypeError, ValueError), match=r"Bounds\(lows, highs\)"):
                least_squares(lambda p: p, (1.0, 1.0, 1.0), bounds=bounds)

    def test_bounds_that_scipy_would_read_otherwise(self):
        def residuals(p):
            return [p[0] - 3, p[1] - 7]

        with pytest.warns(lw.LeafwiseWarning, match=r"Bounds\(lows, highs\)"):
            fit = least_squares(residuals, (0.5, 6.0), bounds=((0, 0.7), (5, 9)))
        assert fit.x == pytest.approx([0.7, 7])
        assert least_squares(residuals, (0.5, 6.0), bounds=((0, 7), (5, 9))).success
        for start, bounds in [
            ((3.0, 6.0), ((0, 1), (5, 9))),
            ((1.0,) * 3, ([0] * 3, [2] * 3)),
        ]:
            with pytest.raises((TypeError, ValueError), match=r"Bounds\(lows, highs\)"):
                least_squares(residuals, start, bounds=bounds)

    def test_one_instance_twice(self):
        peak = {"height": 1.0}
        with pytest.warns(
            lw.LeafwiseWarning, match=r"\[0\] and \[1\] are the same dict.*tie="
        ):
            minimize(lambda p: p[0]["height"] ** 2 + p[1]["height"] ** 2, [peak, peak])
        assert minimize(
            lambda p: p[1]["height"] ** 2, [peak, peak], tie=lambda p: [p[0], p[0]]
        ).success

    def test_diff_step_is_told(self):
        with pytest.warns(lw.LeafwiseWarning, match="diff_step= has no effect"):
            least_squares(jnp.sin, 0.5, diff_step=1e-3)

    @pytest.mark.parametrize(
        ("function", "start", "args", "message"),
        [
            (lambda a: np.exp(a) - X, 1.0, (), "jnp.exp for np.exp"),
            (lambda a: a if a > 0 else -a, 1.0, (), "jnp.where for `if`"),
            (lambda a, x: (a - x)[x > 2], 1.0, (X,), "closes over"),
            (lambda a: a - pd.Series(X), 1.0, (), r"\.to_numpy\(\)"),
            (
                lambda a, d: a - d["y"],
                1.0,
                ({"y": np.where(X == 3, np.nan, X)},),
                r"args\[0\]\['y'\] has NaN at \[2\]",
            ),
            (
                lambda a: a - np.where(X == 3, np.nan, X),
                1.0,
                (),
                r"residual at \[2\].*reads has NaN at \[2\]",
            ),
            (
                lambda a: a - X[:2],
                np.array([1, 1]),
                (),
                r"params is an int array.*astype\(float\)",
            ),
            (
                lambda a, y: a - y,
                1.0,
                (np.ma.masked_less(X, 2),),
                r"args\[0\] is a masked.*curve_fit",
            ),
            (
                lambda a: jnp.subtract(a, np.ma.masked_less(X, 2)),
                1.0,
                (),
                "masked array.*curve_fit",
            ),
        ],
    )
    def test_errors_name_the_cause_and_a_repair(self, function, start, args, message):
        with pytest.raises((TypeError, ValueError, IndexError), match=message) as caught:
            least_squares(function, start, args)
        assert "filled" not in str(caught.value)


@pytest.mark.parametrize("closed_over", [False, True])
def test_integer_times_that_single_precision_merges_are_told(closed_over):
    times = 1_700_000_000 + np.arange(0, 500, 5)
    y, start = np.exp(-(times - times[0]) / 100), jnp.array(50.0)

    def fit(offset):
        def residuals(tau, t):
            return jnp.exp(-((jnp.asarray(times) if closed_over else t) - offset) / tau) - y

        return least_squares(residuals, start, (times,))

    with pytest.warns(lw.LeafwiseWarning, match="keeps only 5 of 100 apart"):
        fit(1.7e9)
    assert fit(1_700_000_000).params == pytest.approx(100, rel=1e-4)


def test_the_warning_names_the_parameter_whose_rounding_raises_the_loss():
    def loss(p):  # 0.1 rounds up in single precision, to beyond the wall.
        return jnp.where(p["edge"] <= 0.1, -p["edge"], 1e10) + (p["near"] - 0.3) ** 2

    with pytest.warns(lw.LeafwiseWarning, match=r"\['edge'\] was fitted as"):
        minimize(loss, {"edge": 0.0, "near": 0.300001}, bounds={"edge": (None, 0.1)})


@pytest.mark.parametrize("how", ["array", "number", "jitted"])
def test_closed_over_integers_that_wrap_are_told(how):
    times = 1_700_000_000 * 10**9 + np.arange(5) * 10**17
    times = times[0] if how == "number" else times

    def residuals(a):
        return a * (jnp.arange(5) + times) / 1e18 - 2e-18 * times

    function = (lambda a: jax.jit(residuals)(a)) if how == "jitted" else residuals
    for _ in range(2):
        with pytest.warns(lw.LeafwiseWarning, match="1700000000000000000.*wraps.*x64=True"):
            least_squares(function, np.float32(1))
    assert least_squares(function, np.float32(1), x64=True).x == pytest.approx(2)


def test_closed_over_integers_that_fit_are_not_told():
    counts = np.arange(5) * 10**8
    fit = least_squares(lambda a: a * counts / 1e8 - 2e-8 * counts, np.float32(1))
    assert fit.x == pytest.approx(2)
