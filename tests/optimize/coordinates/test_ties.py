import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import leafwise as lw
from leafwise.optimize import Problem, curve_fit, minimize, root

X = np.linspace(-5, 5, 80)


@lw.frozen
class Peak:
    height: float
    center: float
    width: float

    def __call__(self, x, xp=jnp):
        return self.height * xp.exp(-0.5 * ((x - self.center) / self.width) ** 2)


def doublet(peaks, x):
    return peaks[0](x) + peaks[1](x)


def same_width(peaks):
    return [peaks[0], lw.replace(peaks[1], width=2 * peaks[0].width)]


START = [Peak(1.0, -1.5, 1.0), Peak(1.0, 1.0, 1.0)]
Y = Peak(2, -2, 0.5)(X, np) + Peak(1, 1.5, 1)(X, np) + 0.05 * np.sin(37 * X)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_shared_width_is_one_parameter_and_gets_its_error(wrap):
    seen = []
    fit = curve_fit(doublet, START, X, Y, tie=wrap(same_width), callback=seen.append)
    values, covariance = scipy.optimize.curve_fit(
        lambda x, a, b, w, c, d: Peak(a, b, w)(x, np) + Peak(c, d, 2 * w)(x, np),
        X,
        Y,
        [1, -1.5, 1, 1, 1],
        xtol=1e-14,
        ftol=1e-14,
    )
    np.testing.assert_allclose(fit.x, values, rtol=1e-6)
    np.testing.assert_allclose(fit.cov, covariance, rtol=1e-3, atol=1e-9)
    assert (fit.dof, "[1].width" in fit.names, fit.fixed) == (75, False, {})
    for tree in (fit.params, fit.stderr, seen[0]):
        assert tree[1].width == pytest.approx(2 * tree[0].width)
    assert fit.propagate(lambda p: p[1].width - 2 * p[0].width) == pytest.approx((0, 0))
    assert [line.split()[0] for line in fit.summary().splitlines() if "tied" in line] == [
        "[1].width"
    ]
    assert fit.interval(lambda p: p[0].center)[0] < -2
    tied, own = fit.interval(lambda p: p[1].width), fit.interval(lambda p: p[0].width)
    np.testing.assert_allclose(tied, 2 * np.array(own), rtol=1e-5)


COUNTS = np.array([20.0, 30, 50])


@pytest.mark.parametrize(
    ("start", "tie"),
    [
        ([0.3, 0.3, 0.0], lambda p: [p[0], p[1], 1 - p[0] - p[1]]),
        (np.ones(3), lambda w: w / w.sum()),
        (np.full(3, 0.3), lambda w: w.at[-1].set(1 - w[:-1].sum())),
    ],
)
def test_shares_that_sum_to_one(start, tie):
    fit = minimize(lambda p: -COUNTS @ jnp.log(jnp.array(p)), start, tie=tie, errordef=0.5)
    shares = COUNTS / 100
    assert fit.success
    np.testing.assert_allclose(fit.params, shares, rtol=1e-6)
    np.testing.assert_allclose(fit.stderr, np.sqrt(shares * (1 - shares) / 100), rtol=1e-4)


def test_a_leaf_that_the_tie_reads_stays_a_parameter():
    def clipped(a):
        return jnp.where(a > 0, a, 0)

    assert minimize(lambda a: (a - 3) ** 2, 1.0, tie=clipped).params == pytest.approx(3)


def test_a_derived_field():
    @lw.define
    class Decay:
        tau: float
        rate: float = lw.field(init=False)

        def __attrs_post_init__(self):
            self.rate = 1 / self.tau

    t, model = np.arange(5.0), lambda p, t: jnp.exp(-p.rate * t)
    y = np.exp(-t / 2) + 0.01 * np.cos(t)
    with pytest.raises(ValueError, match=r"\.rate has init=False.*tie="):
        curve_fit(model, Decay(1.0), t, y)
    untied = curve_fit(model, Decay(1.0), t, y, free=lambda p: p.rate)
    fit = curve_fit(model, Decay(1.0), t, y, tie=lambda p: Decay(p.tau))
    assert fit.params.tau == pytest.approx(1 / untied.params.rate)
    assert fit.stderr.rate == pytest.approx(float(untied.stderr.rate), rel=1e-4)


def test_root_and_problem():
    tie = lambda p: {"a": p["a"], "b": 3 * p["a"]}  # noqa: E731
    start = {"a": 1.0, "b": 0.0}
    assert root(lambda p: p["a"] + p["b"] - 8, start, tie=tie).params == pytest.approx(
        {"a": 2, "b": 6}
    )
    problem = Problem(lambda p: p["b"], start, tie=tie)
    assert (problem.jac([5.0]), problem.unravel([[1.0], [2]])["b"].tolist()) == (3, [3, 6])


def test_a_tied_leaf_outside_its_bounds_is_a_failure():
    bounds = [None, {"width": (0, 0.8)}]
    fit = curve_fit(doublet, START, X, Y, tie=same_width, bounds=bounds)
    assert not fit.success
    assert "[1].width outside its bounds" in fit.message


@pytest.mark.parametrize(
    ("tie", "message"),
    [
        (lambda p: None, "a tree like the one it gets"),
        (lambda p: [p[0], p[0] * jnp.ones(2), 1], r"at \[1\], which is of shape \(\)"),
        (lambda p: [p[0], p[1], p[0]], r"at \[2\].*Give it a float"),
        (lambda p: [1.0, 2.0, 1], "nothing to optimize"),
        ({"a": "b"}, "must be a function"),
    ],
)
def test_errors(tie, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimize(sum, [1.0, 2.0, 1], tie=tie, free=lambda p: p[:2])
