"""Line up the leaves of matching trees, and work on each column with NumPy or JAX.

A kernel is a function `(xp, control, column, *options)` that gives one leaf. `xp` is `numpy`
or `jax.numpy`, `control` lists the indices or masks, and the options are static.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._batch._dtypes import ERRORS, checked, is_numpy, naming, refuse_foreign
from leafwise._batch._rule import Leaves, is_inner, shape_of
from leafwise._compare import mismatch, same_static, static_detail
from leafwise._core.leaves import (
    JAX_TYPES,
    is_jax_array,
    is_key,
    is_numeric,
    why_unreadable,
)

Column = Sequence[Any]
Compute = Callable[[Any, list[Any], list[Column]], list[Any]]

_COLUMNS_PER_CALL = 256
"""XLA's compile time grows faster than the number of arrays in a program."""
_DTYPE = operator.attrgetter("aval.dtype")  # Unlike `.dtype`, this runs no Python code.

_REPAIR = (
    "All rows share what is no array or number, so it must be equal. Keep a number that varies "
    "in a data field of a leafwise class, and a choice in a leafwise.Enum."
)


class Columns:
    """Trees of one structure. A column holds the leaves that they have at one path."""

    def __init__(self, trees: Iterable[Leaves]) -> None:
        self._trees = list(trees)
        self.first = first = self._trees[0]
        for other in self._trees[1:]:
            if other.form != first.form:
                heading = f"{first.name} and {other.name} must have the same structure and statics:"
                pair = first.rebuilt(first.leaves), other.rebuilt(other.leaves)
                raise ValueError(f"{mismatch(heading, *pair)}\n{_REPAIR}")
        self.columns = list(zip(*(tree.leaves for tree in self._trees), strict=True))

    def is_shared(self, axis: int | None, index: int) -> bool:
        """Tell whether all trees have the same number, which then needs no axis."""
        column: Column = self.columns[index]
        if shape_of(column[0]):
            return False
        if is_inner(axis) and not any(is_key(x) or why_unreadable(x) for x in column):
            # The call would fail otherwise, so waiting for the values costs nothing.
            column = jax.device_get(column)
        first = column[0]
        if is_jax_array(first):
            is_same = all(leaf is first for leaf in column) and not is_key(first)
            return is_same and (is_inner(axis) or not self.first.is_enum(index))
        return all(not is_jax_array(x) and same_static(x, first) for x in column)

    def is_setting(self, axis: int | None, index: int) -> bool:
        """Tell whether a number stays as it is when single rows form a batch."""
        is_integer = type(self.first.leaves[index]) in (int, bool)
        may_stay = is_inner(axis) or (is_integer and not self.first.is_declared(index))
        return may_stay and self.is_shared(axis, index)

    def map(
        self,
        stays: Callable[[int], bool],
        compute: Compute,
        control: Sequence[Any] = (),
        keeps_first: bool = False,
    ) -> Any:
        """Build a tree from `compute` of each column that is not static and does not stay.

        With `keeps_first`, each array of the first tree keeps its library and its dtype.
        """
        work: dict[Any, dict[int, Column]] = collections.defaultdict(dict)
        for index, column in enumerate(self.columns):
            is_jax = JAX_TYPES.issuperset(map(type, column))
            # JAX arrays of one dtype are the usual case, and skip the slow checks.
            if not (is_jax and column[0].shape):
                if (not is_jax and self._is_static(index)) or stays(index):
                    continue
            xp = jnp
            if not is_jax or len(set(map(_DTYPE, column))) > 1:
                xp, column = checked(column, control, self._where(index), keeps_first)
            work[xp][index] = column
        leaves = dict(enumerate(self.first.leaves))
        # `jit` moves an index to the device several times faster than `device_put` does.
        with jax.transfer_guard_host_to_device("allow"):
            for xp, columns in work.items():
                leaves.update(self._computed(compute, xp, control, columns))
        return self.first.rebuilt(list(leaves.values()))

    def _where(self, index: int) -> Callable[[], str]:
        return functools.partial(self.first.form.leaf_name, index)

    def _is_static(self, index: int) -> bool:
        """Tell whether a column holds one static value. Refuse one that holds several."""
        column, where = self.columns[index], self._where(index)
        for leaf in column:
            refuse_foreign(leaf, where)
        if all(map(is_numeric, column)):
            return False
        other = next((n for n, x in enumerate(column) if not same_static(column[0], x)), 0)
        # NumPy joins strings with strings, dates with dates, and objects with anything.
        if kinds := {leaf.dtype.kind for leaf in column if is_numpy(leaf)}:
            has_numbers = any(map(is_numeric, column))
            is_alike = (
                not has_numbers and len({np.array(x).dtype.kind for x in column}) == 1
            )
            if is_alike or "O" in kinds:
                return not other and not np.ndim(column[0])
        if other:
            raise ValueError(
                f"At {where()}, {self.first.name} and {self._trees[other].name} differ: "
                f"{static_detail(column[0], column[other])}. {_REPAIR}"
            )
        return True

    def _computed(self, compute: Compute, xp: Any, control: Any, columns: Any) -> Any:
        """Yield the position and the result of each column."""
        control = jax.device_get(control) if xp is np else control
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
    return lambda xp, control, columns: _RUN[xp](xp, kernel, options, control, columns)


def _each(xp: Any, kernel: Any, options: Any, control: Any, columns: Any) -> list[Any]:
    return [kernel(xp, control, column, *options) for column in columns]


_RUN: dict[Any, Any] = {np: _each, jnp: jax.jit(_each, static_argnums=(0, 1, 2))}
