"""Every fit solves the problem that is asked now, and compiles only what is new."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import wrapt
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.interpreters import partial_eval

import leafwise as lw
from leafwise.optimize import Problem, curve_fit, least_squares, minimize
from tests.optimize import routes
from tests.optimize.routes import compilations

X = np.arange(1.0, 6.0)


@pytest.mark.parametrize("name", routes.ROUTES)
def test_a_second_fit_sees_what_has_changed(name):
    residuals, args, change = routes.ROUTES[name]()
    for target in (7.0, 41.0):
        change(target)
        fit = least_squares(residuals, 1.0, args)
        assert (fit.jac[0, 0] if name.endswith("rule") else fit.x[0]) == pytest.approx(
            target
        )


def test_a_jax_without_the_quicker_way_to_trace(monkeypatch):
    monkeypatch.delattr(partial_eval, "trace_to_jaxpr_dynamic", raising=False)
    for slope in (2.0, 3.0):
        fit = least_squares(lambda a, slope=slope: (a - slope) * X, 1.0)
        assert fit.x[0] == pytest.approx(slope)


STEPS = [
    lambda a, c, xp: a * c,
    lambda a, c, xp: c - a,
    lambda a, c, xp: a ** int(c),
    lambda a, c, xp: xp.roll(a, int(c)) * X,
    lambda a, c, xp: xp.where(c < X, a, c * X),
]


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from(STEPS), st.sampled_from([2.0, 3.0]), st.booleans()),
        min_size=1,
        max_size=2,
    )
)
def test_similar_programs_each_give_what_numpy_gives(steps):
    def loss(a, xp=jnp):
        for step, number, is_jitted in steps:
            function = functools.partial(step, c=number, xp=xp)
            a = (jax.jit(function) if is_jitted and xp is jnp else function)(a)
        return a @ X

    problem = Problem(loss, X)
    # A complex step gives the exact gradient.
    slopes = [loss(X + 1e-30j * row, np).imag * 1e30 for row in np.eye(5)]
    assert problem.fun(X) == pytest.approx(loss(X, np), rel=1e-13)
    assert problem.jac(X) == pytest.approx(slopes, rel=1e-13)


def test_data_in_args_and_in_a_closure_are_told_apart():
    y = 2 * X
    assert least_squares(lambda a, x, y: a * x - y, 1.0, (X, y)).x == pytest.approx(2)
    assert least_squares(lambda a: a * X - y, 1.0).x == pytest.approx(2)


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


def test_a_setting_that_no_trace_shows_compiles_again():
    def fit():
        with compilations() as seen:
            assert least_squares(lambda a: a * X - 2 * X, 1.0).x == pytest.approx(2)
        return len(seen)

    fit()
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", not before)
    try:
        assert fit() > 0
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
    assert fit() == 0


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


def test_the_data_of_a_dropped_fit_are_freed():
    def reference(bind, array):
        y = array(2 * X)
        assert least_squares(bind(y), 1.0).x == pytest.approx(2)
        return weakref.ref(y)

    binds = (
        lambda y: Holder(y).residuals,
        lambda y: functools.partial(lambda y, a: a * X - y, y),
    )
    references = [reference(b, array) for b in binds for array in (np.array, jnp.array)]
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_a_small_fit_compiles_one_program_however_it_is_watched(capsys):
    t = np.linspace(0, 3, 23)

    def fit(**options):
        return curve_fit(
            lambda p, t: p[0] * jnp.exp(-t / p[1]),
            [1.0, 2.0],
            t,
            2 * np.exp(-t) + np.sin(9 * t) / 20,
            **options,
        )

    with compilations() as seen:
        plain, watched = fit(), fit(progress=True, callback=lambda _: None)
    assert len(seen) == 1
    assert (plain.x.tolist(), plain.nfev) == (watched.x.tolist(), watched.nfev)
    assert "loss=" in capsys.readouterr().err


def test_a_function_is_called_with_its_decorators():
    @wrapt.decorator
    def ridge(wrapped, _, args, kwargs):
        return wrapped(*args, **kwargs) + args[0] ** 2

    assert minimize(ridge(jax.jit(lambda a: (a - 3) ** 2)), 0.0).x == pytest.approx(1.5)
    static = jax.jit(lambda a, k: (a - (k if k > 1 else 0)) ** 2, static_argnums=1)
    for target in (2, 3.5, np.float64(4), np.int64(5)):
        assert minimize(static, 0.0, (target,)).x == pytest.approx(target)


def test_an_enum_that_was_defined_again():
    for target in (1, 2):

        class Phase(lw.Enum):
            A = target

        fit = least_squares(lambda a, phase: a - phase.value, 5.0, (Phase.A,))
        assert fit.x == pytest.approx(target)


def test_the_settings_of_the_random_generator():
    def residuals(a):
        return a - jax.random.uniform(jax.random.key(0), (), np.float32)

    for setting in (True, False):
        with jax.threefry_partitionable(setting):
            assert least_squares(residuals, 1.0).x == pytest.approx(-float(residuals(0.0)))
