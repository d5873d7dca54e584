"""Line up the leaves of matching trees, and work on each column with NumPy or JAX.

A kernel is a function `(xp, control, column, *options)` that gives one leaf. `xp` is `numpy`
or `jax.numpy`, `control` lists the indices or masks, and the options are static.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._batch._dtypes import (
    ERRORS,
    checked,
    is_numpy,
    naming,
    needs_numpy,
    refuse_foreign,
)
from leafwise._batch._rule import Leaves, is_inner
from leafwise._batch._sparse import unflatten
from leafwise._compare import mismatch, same_static
from leafwise._core.leaves import (
    JAX_TYPES,
    is_jax_array,
    is_key,
    is_numeric,
    why_unreadable,
)
from leafwise._core.traversal import flatten
from leafwise._text import brief

Column = Sequence[Any]
Compute = Callable[[Any, list[Any], list[Column]], list[Any]]

_COLUMNS_PER_CALL = 256
"""XLA's compile time grows faster than the number of arrays in a program."""
_DTYPE = operator.attrgetter("aval.dtype")  # Unlike `.dtype`, this runs no Python code.


class Columns(Leaves):
    """Trees of one structure. A column holds the leaves that they have at one path."""

    def __init__(self, trees: Sequence[Any], names: Sequence[str]) -> None:
        super().__init__(trees[0])
        rows, self._names = [self.leaves], names
        for name, tree in zip(names[1:], trees[1:], strict=True):
            leaves, form = flatten(tree)
            if form != self.form:
                heading = f"{names[0]} and {name} must have the same structure and statics:"
                raise ValueError(mismatch(heading, trees[0], tree))
            rows.append(leaves)
        self.columns = list(zip(*rows, strict=True))

    def is_shared(self, axis: int | None, index: int) -> bool:
        """Tell whether all trees have the same number, which then needs no axis."""
        column: Column = self.columns[index]
        if getattr(column[0], "ndim", 0) or is_key(column[0]):
            return False
        if is_inner(axis) and not any(map(why_unreadable, column)):
            column = jax.device_get(
                column
            )  # The call would fail, so waiting costs nothing.
        first = column[0]
        if is_jax_array(first):
            is_same = all(leaf is first for leaf in column)
            return is_same and (is_inner(axis) or not self.is_enum(index))
        return all(not is_jax_array(x) and same_static(x, first) for x in column)

    def is_setting(self, axis: int | None, index: int) -> bool:
        """Tell whether a number stays as it is when single rows form a batch."""
        if is_inner(axis):
            return self.is_shared(axis, index)
        is_integer = type(self.leaves[index]) in (int, bool)
        return is_integer and self.is_shared(axis, index) and not self.is_declared(index)

    def map(
        self,
        stays: Callable[[int], bool],
        compute: Compute,
        control: Sequence[Any] = (),
        *,
        keeps_first: bool = False,
    ) -> Any:
        """Build a tree from `compute` of each column that is not static and does not stay.

        With `keeps_first`, each array of the first tree keeps its library and its dtype.
        """
        work: dict[Any, dict[int, Column]] = {np: {}, jnp: {}}
        for index, column in enumerate(self.columns):
            is_jax = JAX_TYPES.issuperset(map(type, column))
            if (not is_jax and self._is_static(index)) or stays(index):
                continue
            xp = jnp
            if not is_jax or len(set(map(_DTYPE, column))) > 1:
                keeps = keeps_first and np.ndim(column[0]) > 0
                is_readable = not any(
                    is_key(x) or why_unreadable(x) for x in (*control, *column)
                )
                xp = (
                    np
                    if is_readable and needs_numpy(column[:1] if keeps else column)
                    else jnp
                )
                column = checked(xp, column, self._where(index), keeps)
            work[xp][index] = column
        new = dict(enumerate(self.leaves))
        for xp, columns in work.items():
            if columns:
                new.update(self._computed(compute, xp, control, columns))
        return unflatten(
            self.form, list(new.values()), lambda i: new[i].shape != self.leaves[i].shape
        )

    def _where(self, index: int) -> Callable[[], str]:
        return functools.partial(self.form.leaf_name, index)

    def _is_static(self, index: int) -> bool:
        """Tell whether a column holds one static value. Refuse one that holds several."""
        column = self.columns[index]
        for leaf in column:
            refuse_foreign(leaf, self._where(index))
        if all(map(is_numeric, column)):
            return False
        other = next((n for n, x in enumerate(column) if not same_static(column[0], x)), 0)
        # NumPy joins strings with strings, dates with dates, and objects with anything.
        if kinds := {leaf.dtype.kind for leaf in column if is_numpy(leaf)}:
            is_plain = not any(map(is_numeric, column))
            if "O" in kinds or (
                is_plain and len({np.array(x).dtype.kind for x in column}) == 1
            ):
                return not other and not np.ndim(column[0])
        if other:
            raise ValueError(
                f"At {self.form.leaf_name(index)}, {self._names[0]} has {brief(column[0])} and "
                f"{self._names[other]} has {brief(column[other])}. Leaves that are no arrays "
                "must be equal. For a choice that varies, use a leafwise.Enum."
            )
        return True

    def _computed(self, compute: Compute, xp: Any, control: Any, columns: Any) -> Any:
        # Explicit moves, which JAX's transfer guard allows.
        move = jax.device_get if xp is np else jax.device_put
        control = [x if xp is jnp and is_jax_array(x) else move(x) for x in control]
        indices = list(columns)
        for start in range(0, len(indices), _COLUMNS_PER_CALL):
            chunk = indices[start : start + _COLUMNS_PER_CALL]
            try:
                results = compute(xp, control, [columns[index] for index in chunk])
            except ERRORS:
                for index in chunk:  # Find the column that fails.
                    with naming(self._where(index)):
                        compute(xp, control, [columns[index]])
                raise
            yield from zip(chunk, results, strict=True)


def fused(kernel: Callable[..., Any], *options: Any) -> Compute:
    """Run a kernel on many columns. For JAX, that is one compiled call."""

    def compute(xp: Any, control: list[Any], columns: list[Column]) -> list[Any]:
        return (_each if xp is np else _compiled_each)(
            xp, kernel, options, control, columns
        )

    return compute


def _each(xp: Any, kernel: Any, options: Any, control: Any, columns: Any) -> list[Any]:
    return [kernel(xp, control, column, *options) for column in columns]


_compiled_each = jax.jit(_each, static_argnums=(0, 1, 2))
