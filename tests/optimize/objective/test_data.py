import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import leafwise as lw
from leafwise.optimize import least_squares, minimize

X = np.arange(1.0, 6.0)


def test_dicts_keep_the_callers_order():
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


def test_pandas_in_args():
    frame = pd.DataFrame({"x": X, "y": 2 * X})
    for function, args in [
        (lambda a, x, y: a * x - y, (frame.x, frame.y)),
        (lambda a, x, y: a * x.values - y.to_numpy(), (frame.x, frame.y)),
        (lambda a, df: a * df.x - df["y"], (frame,)),
    ]:
        assert least_squares(function, 1.0, args).x == pytest.approx(2)


def test_series_that_pandas_would_pair_otherwise():
    def residuals(a, x, y):
        return a * x - y

    x, y = pd.Series(X), pd.Series(2 * X)[::-1]
    with pytest.raises((TypeError, ValueError), match=r"args\[0\] and args\[1\].*\.loc"):
        least_squares(residuals, 1.0, (x, y))
    for other in (y.loc[x.index], pd.Series(2 * X, X + 10)):
        assert least_squares(residuals, 1.0, (x, other)).x == pytest.approx(2)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_an_array_with_arithmetic_of_its_own():
    with pytest.raises((TypeError, ValueError), match=r"args\[0\] is a matrix.*np.asarray"):
        least_squares(lambda a, m: a - m * m, 1.0, (np.matrix(np.eye(2)),))


@pytest.mark.parametrize(
    ("function", "start", "args", "message"),
    [
        (lambda a: np.exp(a) - X, 1.0, (), 'jnp.exp for np.exp.*jac="2-point"'),
        (lambda a: np.zeros(2).__setitem__(0, a), 1.0, (), 'jac="2-point"'),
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
            r"params is an int.*astype\(float\)",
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
def test_errors_name_the_cause_and_a_repair(function, start, args, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message) as caught:
        least_squares(function, start, args)
    assert "filled" not in str(caught.value)


def test_a_python_float_in_args_is_not_traced():
    assert least_squares(
        lambda a, k: a - (k if k > 1 else 0), 1.0, (3.0,)
    ).x == pytest.approx(3)


@pytest.mark.parametrize(
    "read", [lambda p: jax.lax.stop_gradient(p[1]), lambda p: jax.lax.stop_gradient(p)[1]]
)
def test_a_parameter_behind_stop_gradient_is_refused(read):
    def loss(p):
        return (p[0] - 2) ** 2 + (read(p) - 3) ** 2 + jax.nn.relu(-p[2])

    with pytest.raises(ValueError, match=r"\[1\] only through stop_gradient.*free="):
        minimize(loss, np.ones(3))
    with pytest.raises(ValueError, match="only through stop_gradient"):
        minimize(loss, np.ones(3), method="Nelder-Mead")
    held = minimize(loss, np.ones(3), free=np.array([True, False, True]))
    assert held.params[:2] == pytest.approx([2, 1])
