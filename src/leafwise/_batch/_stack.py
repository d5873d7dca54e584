"""Join trees into one batch."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from leafwise._batch._columns import Column, Columns, fused
from leafwise._batch._rule import Batch, Leaves, row_shape, with_axis
from leafwise._batch._sparse import check_sparse
from leafwise._core.leaves import describe, is_array

T = TypeVar("T")

_TREES_PER_CALL = 64
"""XLA takes quadratic time to compile a join, so a long one is made of short ones."""


def stack(trees: Iterable[T], axis: int = 0) -> T:
    """Stack the numeric leaves of matching trees along a new axis.

    ```python
    from leafwise import tree

    batch = tree.stack([{"x": 1.0, "unit": "m"}, {"x": 2.0, "unit": "m"}])
    assert batch["x"].shape == (2,) and batch["unit"] == "m"
    ```

    Arrays, Python numbers, enums and keys are stacked. All else must be equal. A Python
    int or bool that is equal in all trees stays as it is, unless it is a data field.
    With an `axis` that a scalar can't get, such as 1, so does any equal scalar. Two traced
    numbers can't be compared, so they count as different.

    NumPy leaves give a NumPy array with their exact values. Python numbers give a JAX
    array, which without x64 has 32 bits. NumPy leaves beside a JAX array give a JAX array
    if that holds them exactly.

    Leaves get their common dtype. If that would change an integer, or make a float infinite,
    the call is refused. So is a traced `uint32` beside a signed integer, without x64. Other
    traced integers can't be checked: a traced 300 beside `uint8` gives 44, as in JAX.
    """
    rows = [Leaves(tree, name) for name, tree in _named(trees, "stack")]
    axis, lined_up, first = operator.index(axis), Columns(rows), rows[0]
    # Without an array, nothing would get an inner axis, so the scalars are refused.
    own = axis if any(map(is_array, first.leaves)) else 0
    stays = functools.partial(lined_up.is_setting, own)
    result = lined_up.map(stays, functools.partial(_join, axis, [None] * len(rows)))
    check_sparse(result, first.form, [axis] * len(first.leaves))
    return result


def concatenate(trees: Iterable[T], axis: int = 0) -> T:
    """Join batches along the axis that they have.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    old, new = {"x": jnp.zeros(2), "unit": "m"}, {"x": jnp.ones(1), "unit": "m"}
    assert tree.concatenate([old, new])["x"].tolist() == [0, 0, 1]
    ```

    Statics must be equal. A shared number stays if it is the same in all batches. Any
    other number, and a single enum member, is repeated for each row of its batch. Dtypes
    are as in [`stack`][leafwise.tree.stack].
    """
    axis = operator.index(axis)
    batches = [Batch(tree, axis, name) for name, tree in _named(trees, "concatenate")]
    lined_up, sizes = Columns(batches), [batch.size for batch in batches]
    stays = functools.partial(lined_up.is_shared, axis)
    return lined_up.map(stays, functools.partial(_join, axis, sizes))


def _named(trees: Iterable[T], verb: str) -> list[tuple[str, T]]:
    if named := [(f"trees[{index}]", tree) for index, tree in enumerate(trees)]:
        return named
    raise ValueError(f"There is nothing to {verb}. Give at least one tree.")


def _join(axis: int, sizes: Sequence[Any], xp: Any, _: Any, columns: list[Column]) -> Any:
    """Join each column. A tree's size is its number of rows, or `None` if it is one row."""

    def join(column: Column, sizes: Sequence[Any]) -> Any:
        if xp is np or len(column) <= _TREES_PER_CALL:
            # One call per column: those of equal shapes share their compilation.
            return fused(_join_leaf, axis, tuple(sizes))(xp, [], [column])[0]
        starts = range(0, len(column), _TREES_PER_CALL)
        cuts = [slice(start, start + _TREES_PER_CALL) for start in starts]
        parts = [join(column[cut], sizes[cut]) for cut in cuts]
        return join(parts, [part.shape[axis] for part in parts])

    for column in columns:
        shapes = [np.shape(x) if sizes[0] is None else row_shape(x, axis) for x in column]
        if n := next((n for n, shape in enumerate(shapes) if shape != shapes[0]), 0):
            raise ValueError(
                f"trees[0] has {describe(xp.asarray(column[0]))} and trees[{n}] has "
                f"{describe(xp.asarray(column[n]))}. Pad their rows to one shape."
            )
    return [join(column, sizes) for column in columns]


def _join_leaf(xp: Any, _: Any, column: Column, axis: int, sizes: tuple[Any, ...]) -> Any:
    if sizes[0] is not None:
        pairs = zip(column, sizes, strict=True)
        return xp.concatenate([with_axis(x, size, axis, xp) for x, size in pairs], axis)
    if not np.ndim(column[0]):
        with_axis(column[0], 1, axis, xp)  # This refuses an axis that a scalar can't get.
    return xp.stack(list(map(xp.asarray, column)), axis)
