"""Draw a one-dimensional `curve_fit`."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from leafwise._core.leaves import is_array
from leafwise._core.traversal import flatten, steps_of

_CURVE_POINTS = 400
_MANY_POINTS = 300


def draw_fit(result: Any) -> Figure:
    """Draw the data with the curve and its band, and the residuals below."""
    all_series = list(_series(result))
    figure = Figure(figsize=(6.4, 4.6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    has_sigma, is_alone = result._curve.data.has_sigma, len(all_series) == 1
    legend: dict[str, Any] = {}
    for number, (label, points, (grid, curve, error)) in enumerate(all_series):
        x, y, sigma, predicted = points
        color = f"C{number}"
        ink = "0.25" if is_alone else color
        dots = _points(top, x, y, sigma if has_sigma else None, ink)
        _points(bottom, x, (y - predicted) / sigma, None, ink)
        [line] = top.plot(grid, curve, color=color, zorder=3)
        low, high = curve - error, curve + error
        band = top.fill_between(grid, low, high, color=color, alpha=0.3, linewidth=0)
        legend[label] = band, line
    if is_alone:
        legend = {"data": dots, "fit, ± 1 standard error": (band, line)}
    for text in top.legend(legend.values(), legend, frameon=False).get_texts():
        text.set_parse_math(False)  # The labels are the user's keys.
    bottom.axhline(0, color="C0" if is_alone else "0.5", linewidth=1)
    top.set_ylabel("y")
    bottom.set(xlabel="x", ylabel="residual / sigma" if has_sigma else "residual")
    figure.align_ylabels()
    outcome = "" if result.success else "NOT converged: "
    title = f"{outcome}χ² = {result.chi2:.4g} for {result.dof} degrees of freedom"
    top.set_title(title, fontsize="medium")
    return figure


def _points(axes: Axes, x: np.ndarray, y: np.ndarray, sigma: Any, color: str) -> Any:
    size = 3 if x.size < _MANY_POINTS else 1.5
    return axes.errorbar(x, y, sigma, fmt="o", ms=size, elinewidth=0.7, c=color, zorder=2)


def _series(result: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield, for each leaf of `y`, its name, the points that counted, and its curve."""
    if (curve := getattr(result, "_curve", None)) is None:
        raise TypeError(
            "plot.fit draws a result of curve_fit that still holds its model and data. One "
            "from another function, or from a pickle, does not: call curve_fit again."
        )
    if np.ndim(result.success):
        raise ValueError("plot.fit draws one fit. Fit that lane alone, without in_axes=.")
    data, (xs, form) = curve.data, flatten(curve.x)
    axes = {n: np.asarray(x) for n, x in enumerate(xs) if is_array(x) and x.ndim}
    paths = [steps_of(path) for path in form.paths()]

    def evaluated(new: dict[int, np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        x = form.unflatten(new.get(n, leaf) for n, leaf in enumerate(xs))
        return list(zip(*result.propagate(curve.predict, x), strict=True))

    at_data = evaluated({})

    def is_read(n: int, index: int) -> bool:
        """Tell whether a leaf of `y` depends on a leaf of `x`. A table has other columns too."""
        other = evaluated({n: np.roll(axes[n], 1)})[index][0]
        return not np.array_equal(other, at_data[index][0], equal_nan=True)

    chosen = [_axis_of(data, n, axes, paths, is_read) for n in data.layout.indices]
    _check_unchanged(curve, [values for values, _ in at_data], result.fun)
    grids = {n: _grid(axes[n]) for n in chosen}
    try:
        on_grid = evaluated(grids)
    except (TypeError, ValueError, IndexError):
        on_grid = []  # The model works only at the data's points.
    for index, n in enumerate(chosen):
        x, span = axes[n], data.layout.spans[index]
        y, sigma = data.y[span], data.sigma[span]
        predicted, error = np.broadcast_arrays(*at_data[index], x)[:2]
        kept = np.flatnonzero(np.isfinite(sigma))
        order = kept[np.argsort(x[kept])]
        line: Any = x[order], predicted[order], error[order]
        is_sparse = on_grid and x.size < _CURVE_POINTS
        if is_sparse and _is_same_curve(line, grids[n], on_grid[index][0]):
            line = np.broadcast_arrays(grids[n], *on_grid[index])
        yield data.name(index), (x[kept], y[kept], sigma[kept], predicted[kept]), line


def _grid(x: np.ndarray) -> np.ndarray:
    """Give points that are dense everywhere, and also where `x` is, as on a log scale."""
    shares = np.linspace(0, 1, _CURVE_POINTS)
    between = np.quantile(x.astype(float), (shares[1:] + shares[:-1]) / 2)
    return np.sort(np.r_[np.linspace(x.min(), x.max(), _CURVE_POINTS), between])


def _check_unchanged(curve: Any, predictions: list[np.ndarray], fitted: np.ndarray) -> None:
    """Refuse a model that no longer gives the residuals of the fit."""
    data, weights = curve.data, curve.data.weights()
    with jax.enable_x64(True), np.errstate(all="ignore"):
        now = np.concatenate(curve.weighted(data.joined(predictions) - data.y, *weights))
        size = np.linalg.norm(np.concatenate(curve.weighted(data.y, *weights)))
    if np.linalg.norm(now - fitted) > 0.01 * np.linalg.norm(fitted) + 1e-5 * size:
        raise ValueError(
            f"The model gave χ² = {fitted @ fitted:.4g} in the fit, and gives {now @ now:.4g} "
            "now, so this is not the fitted curve. A variable that it reads has changed, as that "
            "of a loop does. Pass such a value in x, or draw the fit before it changes."
        )


def _is_same_curve(line: Any, grid: np.ndarray, fine: np.ndarray) -> bool:
    """Tell whether the model takes each point by itself, as a convolution does not."""
    if np.shape(fine) not in {(), grid.shape}:
        return False
    between = np.interp(line[0], grid, np.broadcast_to(fine, grid.shape))
    return np.allclose(between, line[1], 1e-6, 0.02 * np.ptp(line[1]))


def _axis_of(data: Any, index: int, axes: Any, paths: list[Any], is_read: Any) -> int:
    """Find the leaf of `x` against which a leaf of `y` is drawn."""
    y, own = data.layout.arrays(data.y)[index], steps_of(data.template.form.paths()[index])
    fitting = [n for n, x in axes.items() if x.shape == y.shape]
    fitting = [n for n in fitting if own and paths[n][: len(own)] == own] or fitting
    if y.ndim == 1 and len(fitting) > 1:
        fitting = [n for n in fitting if is_read(n, index)]
    if y.ndim != 1 or y.dtype.kind == "c" or len(fitting) != 1:
        raise ValueError(
            f"plot.fit draws real vectors against one vector of x. {data.name(index)} has the "
            f"shape {y.shape} and the dtype {y.dtype}, and the model reads {len(fitting)} arrays "
            "of x of that shape. To draw it yourself, take the curve and its band from "
            "fit.propagate."
        )
    return fitting[0]
