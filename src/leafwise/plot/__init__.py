"""Pictures of pytrees and of fits. This needs the extra `leafwise[plot]`."""

from typing import Any

from leafwise._core.support import needs_extra

with needs_extra("plot", "leafwise.plot"):
    from matplotlib.figure import Figure

from leafwise.plot._draw import draw
from leafwise.plot._fit import draw_fit
from leafwise.plot._fold import fold
from leafwise.plot._outline import outline

__all__ = ["fit", "flattening"]

_MIN_ROWS = 5


def fit(result: Any) -> Figure:
    """Draw a one-dimensional `curve_fit`: data, curve and band, with the residuals below.

    ```python
    from leafwise import plot
    from leafwise.optimize import curve_fit

    result = curve_fit(lambda slope, x: slope * x, 1.0, [1, 2, 3], [2.1, 3.9, 6.2], 0.2)
    figure = plot.fit(result)
    figure.axes[1].set_xlabel("time / s")
    ```

    The band is one standard error of the curve. Each leaf of `y` gets its own color, and
    points that did not count are left out. If `x` is a table, the data are drawn against the
    one column that the model reads.

    The model is called again, and is refused if it no longer gives the fitted curve, as when
    it reads the variable of a finished loop.

    Returns:
        A figure with two axes, which `pyplot` does not hold, so it needs no closing.
    """
    return draw_fit(result)


def flattening(obj: Any, *, max_rows: int = 40) -> Figure:
    """Draw the round trip of `obj`: its tree, its leaves and statics, and its flat vector.

    ```python
    import io
    import jax.numpy as jnp
    from leafwise import plot

    figure = plot.flattening({"w": jnp.ones((4, 2)), "b": 0.5, "activation": "relu"})
    figure.savefig(io.BytesIO(), format="svg")
    ```

    The vector is that of [`ravel`][leafwise.tree.ravel], but is not computed, so `obj`
    may hold tracers, `ShapeDtypeStruct`s and torch tensors. Classes that only torch
    has registered are opened as torch opens them. The vector is the default one, without
    `free=`, and roles are those that JAX sees.

    The picture shows 12 levels. A long name or value is cut in the middle, and a character that
    the font DejaVu Sans Mono lacks appears as its escape. A cycle, or nesting deeper than 256
    levels, raises a `ValueError`.

    Args:
        obj: Any object. One that is no pytree is a single leaf.
        max_rows: A tree with more rows is folded, and each fold says what it holds.

    Returns:
        A figure that `pyplot` does not hold, so it needs no closing.
    """
    if not isinstance(max_rows, int) or max_rows < _MIN_ROWS:
        raise ValueError(f"max_rows is {max_rows!r}. Give an int of at least {_MIN_ROWS}.")
    tree = outline(obj)
    return draw(tree, fold(tree.root, max_rows))
