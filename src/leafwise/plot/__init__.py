"""Pictures of pytrees. This needs the extra `leafwise[plot]`."""

from typing import Any

from leafwise._core import needs_extra

with needs_extra("plot", "leafwise.plot"):
    from matplotlib.figure import Figure

from leafwise.plot._draw import draw
from leafwise.plot._fold import fold
from leafwise.plot._outline import outline

__all__ = ["flattening"]

_MIN_ROWS = 5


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
    has registered are opened as torch opens them.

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
