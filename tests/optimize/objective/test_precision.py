import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.optimize import Problem, curve_fit, least_squares, minimize

X = np.arange(1.0, 6.0)


def test_a_decay_over_unix_times():
    t = 1.7e9 + np.arange(0.0, 500, 5)
    y = 3 * np.exp(-(t - t[0]) / 100)
    fit = least_squares(
        lambda p, t, y: p[0] * jnp.exp(-(t - t[0]) / p[1]) - y, [1.0, 50.0], (t, y)
    )
    assert fit.x == pytest.approx([3, 100], rel=1e-9)
    assert (fit.x.dtype, fit.params[1].dtype) == (np.float64, np.float64)
    assert not jax.config.jax_enable_x64


def test_a_quadratic_over_calendar_years():
    years = np.arange(2015, 2025)
    y = 0.1 * (years - 2020) ** 2 + 0.05 * np.sin(years)
    fit = curve_fit(lambda p, t: p[0] * t**2 + p[1] * t + p[2], [1.0, 1.0, 1.0], years, y)
    values, covariance = np.polyfit(years, y, 2, cov=True)
    assert fit.success
    np.testing.assert_allclose(fit.x, values, rtol=1e-7)
    np.testing.assert_allclose(fit.cov, covariance, rtol=1e-3)


CUBES = [
    lambda t: t**3,
    lambda t: t * t * t,
    lambda t: jnp.stack([t, t, t]).prod(axis=0),
    lambda t: jnp.maximum(0, t) ** 3,
    lambda t: jnp.where(t > 0, t, 0) * t**2,
]
PLACES = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda t: jax.lax.map(f, t),
    lambda f: lambda t: jax.lax.cond(t[0] < 1, f, lambda t: 0 * f(t), t),
]


@pytest.mark.parametrize(
    ("cube", "place"),
    [
        pytest.param(cube, place, marks=() if m == n else pytest.mark.exhaustive)
        for m, cube in enumerate(CUBES)
        for n, place in enumerate(PLACES)
    ],
)
@pytest.mark.parametrize("x64", [None, False])
def test_integer_data_do_not_overflow(cube, place, x64):
    t = np.arange(0, 2000, 50)
    for dtype in (np.int64, np.int32, np.uint16):
        args = (t.astype(dtype),)
        problem = Problem(lambda a, t: jnp.sum(a * place(cube)(t)), 1.0, args, x64=x64)
        assert problem.fun([1.0]) == pytest.approx(np.sum(t**3), rel=1e-6)


def test_indices_are_not_taken_for_an_overflow():
    labels, key = np.array([2, 0, 1, 2]), jax.random.PRNGKey(0)

    def loss(p, n, key):
        picked = jnp.take_along_axis(p[n], jnp.argsort(n), 0) + jax.nn.one_hot(n, 3) @ p
        found = jnp.searchsorted(jnp.sort(n), n) + jax.random.randint(key, (), 0, n.max())
        return jax.ops.segment_sum(picked * found, n % 3, 3) @ jnp.bincount(n, length=3)

    problem = Problem(loss, jnp.arange(3.0), (labels, key), x64=False)
    assert problem.fun(problem.x0) == jax.jit(loss)(jnp.arange(3.0), labels, key)


def test_an_index_that_overflows_is_widened_or_refused():
    t = np.arange(0, 2000, 500, np.int32)

    def residuals(a, t):
        return a * (t * t * t) - jnp.asarray(2.0 * np.arange(2000.0) ** 3)[t]

    assert least_squares(residuals, 1.0, (t,)).x == pytest.approx(2)
    with pytest.raises(ValueError, match="int32 may not hold"):
        least_squares(residuals, 1.0, (t,), x64=False)


def test_integers_that_also_index_stay_integers():
    fit = least_squares(lambda p, n: p[n] - n**2, jnp.ones(3), (np.arange(3),))
    assert fit.x == pytest.approx([0, 1, 4], abs=1e-6)


def test_a_batch_of_integer_data_does_not_overflow():
    t = np.arange(0, 2000, 50).reshape(2, 20)
    fits = least_squares(
        lambda a, t, y: a * t**3 - y,
        jnp.float32(1),
        (t, 2.0 * t**3),
        in_axes=(None, 0, 0),
    )
    assert fits.x == pytest.approx(2)


def twice(start):
    return lw.tree.stack([start, start])


@pytest.mark.parametrize(
    ("again", "options"),
    [
        (lambda start: start, {}),
        (copy.deepcopy, {}),
        (copy.deepcopy, {"jac": "3-point"}),
        (twice, {"in_axes": (0, None, None), "jac": "3-point"}),
        pytest.param(twice, {"in_axes": (0, None, None)}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_held_default_keeps_its_digits(again, options):
    @lw.frozen
    class Flare:
        height: float
        epoch: float = lw.array(default=2460000.37, trainable=False)

    t = 2460000.37 + np.linspace(0, 2, 20)
    y = 5 * np.exp(-(t - 2460000.37) / 0.5)
    fit = curve_fit(
        lambda p, t: p.height * jnp.exp(-(t - p.epoch) / 0.5),
        again(Flare(1.0)),
        t,
        y,
        **options,
    )
    assert fit.x == pytest.approx(5)


@pytest.mark.parametrize("route", ["directly", "jit", "scan", "loop"])
@pytest.mark.parametrize("used_before", [False, True])
def test_the_users_arrays_are_unaffected_afterwards(route, used_before):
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


@pytest.mark.parametrize("jac", [None, "2-point"])
@pytest.mark.parametrize("works_in_double", [False, True])
def test_a_jitted_helper_works_before_and_after(jac, works_in_double):
    y = np.pi * X
    helper, zeros = jax.jit(lambda model: model - y), jnp.zeros(5)

    def residuals(a):
        found = helper(a * X)
        return found if works_in_double else jax.lax.add(found, zeros)

    fit = least_squares(residuals, 1.0, jac=jac)
    assert fit.x == pytest.approx(np.pi, rel=1e-12 if works_in_double else 1e-6)
    assert (jnp.ones(5) - y).dtype == helper(jnp.ones(5)).dtype == np.float32


def test_an_array_that_the_users_jit_holds_arrives_in_double():
    y = np.pi * X
    held = jax.jit(lambda a: a - y)
    held(1.0)
    assert least_squares(lambda a: a * X - y, 1.0).x == pytest.approx(np.pi, rel=1e-14)


@pytest.mark.parametrize(
    "target",
    [
        lambda a: jax.lax.add(a, jnp.float32(2)) - a,
        lambda a: 0 * jnp.zeros(2, jnp.float32).at[0].set(a)[0] + 2,
        lambda _: jax.random.normal(jax.random.key(0)),
        pytest.param(
            lambda _: jax.random.gamma(jax.random.key(0), 2.0), marks=pytest.mark.exhaustive
        ),
        lambda _: jax.random.randint(jax.random.key(0), (), 0, 1000) / 10,
    ],
)
def test_a_function_that_would_differ_in_double_runs_in_single(target):
    fit = least_squares(lambda a: a - target(a), 1.0)
    assert fit.success
    assert fit.x == pytest.approx(float(target(jnp.float32(1))))


def test_a_callback_of_float32():
    def loss(a):
        shape = jax.ShapeDtypeStruct((), a.dtype)
        return jax.pure_callback(lambda a: np.float32((a - 2) ** 2 + 1), shape, a)

    fit = minimize(loss, 1.0, method="Nelder-Mead")
    assert fit.success
    assert fit.x == pytest.approx(2, abs=1e-2)


@pytest.mark.parametrize(
    ("start", "x64", "dtype"),
    [
        (jnp.ones(200), None, np.float64),
        (jnp.ones(201), None, np.float32),
        (np.ones(201), None, np.float64),
        (np.ones(2), False, np.float32),
        (jnp.ones(201), True, np.float64),
    ],
)
def test_the_precision_of_the_work(start, x64, dtype):
    problem = Problem(lambda p: jnp.mean(p * jnp.finfo(p.dtype).bits), start, x64=x64)
    assert problem.fun(problem.x0) == pytest.approx(np.finfo(dtype).bits)


@pytest.mark.parametrize("options", [{}, {"x64": False}, {"jac": "3-point"}])
def test_each_leaf_comes_back_as_it_came(options):
    start = [
        1.0,
        np.ones(2),
        np.float32(1),
        jnp.ones(2),
        jnp.bfloat16(1),
        1j,
        jnp.array(1j),
    ]
    fit = least_squares(lambda p: [[each - 2, each - 4] for each in p], start, **options)
    for tree in (fit.params, fit.stderr):
        for old, new in zip(start, tree, strict=True):
            assert new.dtype == np.asarray(old).dtype
            assert isinstance(new, jax.Array) == isinstance(old, jax.Array)
    assert fit.params[0] == pytest.approx(3, rel=0.02)
    assert isinstance(fit.params[0], float)


@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (1.7e9 + np.arange(201.0), 1.0),
        (1_700_000_000 + np.arange(201), 1.0),
        (1_700_000_000 * 10**9 + np.arange(201) * 10**15, 1e15),
        (np.arange(201) * 1e50, None),
    ],
    ids=["merged", "merged integers", "wrapped", "infinite"],
)
def test_data_that_32_bits_lose_are_kept_in_double_or_refused(times, unit, closed_over):
    first, unit = float(times[0]), unit or 1e50

    def loss(p, t):
        t = jnp.asarray(times) if closed_over else t
        return jnp.sum((p - (t - first) / unit) ** 2)

    args = (1.0 if closed_over else times,)
    fit = minimize(loss, jnp.zeros(201), args)
    np.testing.assert_allclose(fit.params, np.arange(201), atol=1e-4)
    with pytest.raises(ValueError, match="x64=True"):
        minimize(loss, jnp.zeros(201), args, x64=False)


def test_a_number_that_32_bits_would_wrap_is_refused():
    time = np.int64(1_700_000_000 * 10**9)
    for function, args in [
        (lambda a: a * (jnp.arange(2) + time), ()),
        (jnp.subtract, (time,)),
    ]:
        with pytest.raises(ValueError, match="x64=True"):
            least_squares(function, 1.0, args, x64=False)


def test_data_that_32_bits_hold_are_not_refused():
    many, counts = np.random.default_rng(0).uniform(size=100_000), np.arange(5) * 10**8
    times = 1_700_000_000 + np.arange(5)

    def residuals(a, y, t, key):
        noise = 0 * jax.random.randint(key, (), 0, 9)
        return (
            a - y.mean() + noise,
            a * counts / 1e8 - 0.5e-8 * counts,
            a * (t - t[0]) - 0.5 * np.arange(5),
        )

    fit = least_squares(residuals, 1.0, (many, times, jax.random.PRNGKey(0)), x64=False)
    assert fit.x == pytest.approx(0.5, abs=1e-3)
