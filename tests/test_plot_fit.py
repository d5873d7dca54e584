import io
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from leafwise import plot
from leafwise.optimize import curve_fit, least_squares

X = np.array([3.0, 0, 1, 2, 4, 5])
Y = np.array([7.2, 0.9, 3.1, np.nan, 8.8, 11.1])
KEPT = ~np.isnan(Y)


def line(p, x):
    return p[0] * x + p[1]


def curves(axes):
    return [
        each
        for each in axes.lines
        if each.get_linestyle() == "-" and len(each.get_xdata()) > 2
    ]


@pytest.mark.parametrize(("model", "jac"), [(line, None), (np.polyval, "2-point")])
def test_data_curve_band_and_residuals(model, jac):
    fit = curve_fit(model, [1.0, 0.0], X, Y, 0.2, nan_policy="omit", jac=jac)
    top, bottom = plot.fit(fit).axes
    points, _, [bars] = top.containers[0]
    np.testing.assert_allclose(points.get_xydata(), np.c_[X, Y][KEPT])
    np.testing.assert_allclose(np.ptp(np.array(bars.get_segments())[..., 1], axis=1), 0.4)
    [curve] = curves(top)
    grid = curve.get_xdata()
    assert (grid[0], grid[-1]) == (0, 5)
    assert np.diff(grid).max() < 0.02
    np.testing.assert_allclose(curve.get_ydata(), line(fit.x, grid))
    outline = top.collections[-1].get_paths()[0].vertices
    assert np.ptp(outline[outline[:, 0] == 0, 1]) == pytest.approx(2 * fit.cov[1, 1] ** 0.5)
    np.testing.assert_allclose(bottom.containers[0][0].get_ydata(), -fit.fun[KEPT])


def test_several_data_sets_keep_their_names_as_text():
    x, y = {"$a_{": X[:3], "b": X[KEPT]}, {"$a_{": Y[:3], "b": Y[KEPT]}
    fit = curve_fit(lambda p, x: {k: line(p, v) for k, v in x.items()}, [1.0, 0.0], x, y)
    figure = plot.fit(fit)
    figure.savefig(io.BytesIO(), format="png")
    assert [each.get_xdata()[-1] for each in curves(figure.axes[0])] == [3, 5]
    assert figure.axes[0].get_legend().get_texts()[0].get_text() == "y['$a_{']"


@pytest.mark.parametrize(
    "model", [lambda a, x: a * jnp.cumsum(x), lambda a, x: a * x * np.arange(5)]
)
def test_a_model_that_needs_the_datas_own_points_is_drawn_at_them(model):
    x = np.arange(5.0)
    fit = curve_fit(model, 1.0, x, x**2 + 0.1)
    [curve] = curves(plot.fit(fit).axes[0])
    np.testing.assert_allclose(curve.get_xydata(), np.c_[x, model(fit.x[0], x)], rtol=1e-6)


def test_what_cannot_be_drawn():
    fit = curve_fit(line, [1.0, 0.0], X[KEPT], Y[KEPT])
    for other in (least_squares(jnp.sin, 0.5), pickle.loads(pickle.dumps(fit)), None):
        with pytest.raises(TypeError, match="result of curve_fit"):
            plot.fit(other)
    with pytest.raises(ValueError, match=r"shape \(2, 2\).*propagate"):
        plot.fit(curve_fit(line, [1.0, 0.0], np.eye(2), np.eye(2)))
    with pytest.raises(ValueError, match="one fit"):
        plot.fit(curve_fit(line, [1.0, 0.0], X, np.array([X, X]), in_axes=(None, None, 0)))


def test_a_table_is_drawn_against_the_column_that_the_model_reads():
    table = pd.DataFrame({"y": Y, "t": X, "run": np.arange(6), "name": "a"})[KEPT]
    table["day"] = pd.date_range("2020-01-01", periods=5)
    fit = curve_fit(lambda p, x: line(p, x.t), [1.0, 0.0], table, table.y)
    top = plot.fit(fit).axes[0]
    np.testing.assert_allclose(top.containers[0][0].get_xydata(), np.c_[X, Y][KEPT])
    assert curves(top)[0].get_xdata().size > 100
    both = curve_fit(lambda p, x: line(p, x.t + x.run), [1.0, 0.0], table, table.y)
    with pytest.raises(ValueError, match="reads 2 arrays"):
        plot.fit(both)


def test_the_curve_is_smooth_on_a_log_scale():
    x = np.logspace(0, 6, 13)
    fit = curve_fit(lambda a, x: a / (1 + x / 100), 1.0, x, 2 / (1 + x / 100))
    [curve] = curves(plot.fit(fit).axes[0])
    assert np.diff(np.log10(curve.get_xdata())).max() < 0.05


def test_the_picture_holds_the_data_of_its_fit():
    x, y = X[KEPT], Y[KEPT]
    fit = curve_fit(line, [1.0, 0.0], x, y)
    x[:] = y[:] = 0
    points = plot.fit(fit).axes[0].containers[0][0]
    np.testing.assert_allclose(points.get_xydata(), np.c_[X, Y][KEPT])


@pytest.mark.parametrize("sigma", [None, np.eye(5) + 0.5])
def test_a_model_that_changed_after_the_fit_is_refused(sigma):
    fits = [
        curve_fit(lambda p, x: line(p, x**power), [1.0, 0.0], X[KEPT], Y[KEPT], sigma)  # noqa: B023
        for power in (1.0, 2.0)
    ]
    plot.fit(fits[1])
    with pytest.raises(ValueError, match="not the fitted curve"):
        plot.fit(fits[0])
