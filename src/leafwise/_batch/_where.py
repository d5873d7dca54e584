"""Choose between trees, leaf by leaf."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise._batch._columns import Column, Columns, fused
from leafwise._batch._rule import Leaves, is_typed_scalar, shape_of
from leafwise._compare import same_static
from leafwise._core.leaves import is_array, is_jax_array, is_numeric, is_traced
from leafwise._core.traversal import flatten
from leafwise._text import brief

T = TypeVar("T")

_STACK_FIRST = "make one of them a batch first: tree.stack([single] * rows, axis)."


def where(condition: ArrayLike, x: T, y: T, *, axis: int | None = None) -> T:
    """Take each leaf from `x` where `condition` holds, and from `y` elsewhere.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    old = {"x": jnp.zeros((2, 3)), "t": jnp.zeros(2), "unit": "m"}
    new = {"x": jnp.ones((2, 3)), "t": jnp.ones(2), "unit": "m"}
    state = tree.where(jnp.array([True, False]), new, old, axis=0)
    assert state["x"].sum() == 3 and state["unit"] == "m"
    ```

    Args:
        condition: The mask.
        x: A tree. Its strings, functions and other statics must equal those of `y`.
            A Python int or bool that is equal in both stays, unless it is a data field.
        y: A tree with the structure and statics of `x`.
        axis: The batch axis: the axis of each leaf at which the mask's axes begin. A leaf
            with fewer axes than its partner is one row, which stands for every row. One
            of the trees must be a batch. `None` broadcasts as NumPy does, from the last
            axis. That is refused if the mask also fits the leading axes of every array,
            where it would choose other entries.

    Dtypes are as in [`stack`][leafwise.tree.stack].
    """
    return _choose([condition], [x, y], ["x", "y"], axis)


def select(
    condlist: Sequence[ArrayLike],
    choicelist: Sequence[T],
    default: T,
    *,
    axis: int | None = None,
) -> T:
    """Take each leaf from the first choice whose condition holds, or from `default`.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    x = jnp.array([-1.0, 0.0, 1.0])
    sign = tree.select([x < 0, x > 0], [{"s": -1}, {"s": 1}], {"s": 0})
    assert sign["s"].tolist() == [-1, 0, 1]
    ```

    `axis` and the rule for leaves that are no arrays are those of
    [`where`][leafwise.tree.where].
    """
    conditions, choices = list(condlist), list(choicelist)
    if len(conditions) != len(choices):
        raise ValueError(
            f"condlist has {len(conditions)} conditions but choicelist has {len(choices)} "
            "choices. Give one choice for each."
        )
    names = [*(f"choicelist[{index}]" for index in range(len(choices))), "default"]
    return _choose(conditions, [*choices, default], names, axis)


def _choose(conditions: list[Any], trees: Any, names: list[str], axis: int | None) -> Any:
    masks, lined_up = list(map(_as_mask, conditions)), Columns(map(Leaves, trees, names))
    axis = None if axis is None else operator.index(axis)
    adds_axes = any(mask.ndim for mask in masks)
    if adds_axes and axis is None:
        _refuse_two_readings(lined_up, masks)
    elif adds_axes:
        _refuse_single_rows(lined_up)

    def stays(index: int) -> bool:
        first, *others = lined_up.columns[index]
        # Equal arrays of strings need no mask, which may be traced.
        if not is_numeric(first):
            return all(same_static(first, other) for other in others)
        if adds_axes:
            return lined_up.is_setting(axis, index)
        # Scalar masks add no axis, so then no equal number needs to become an array.
        return lined_up.is_shared(0, index)

    return lined_up.map(stays, fused(_choose_leaf, axis), masks)


def _as_mask(condition: Any) -> Any:
    if isinstance(condition, np.ma.MaskedArray):
        raise TypeError("The condition is a masked array. Use .filled(False).")
    if is_jax_array(condition):
        return condition
    if isinstance(condition, (list, tuple)) and any(map(is_traced, flatten(condition)[0])):
        return jnp.asarray(condition)
    if not is_array(mask := np.asarray(condition)):
        raise TypeError(f"The condition must be a bool or an array: {brief(condition)}.")
    return mask.astype(bool, copy=False)  # Narrowing would make 2**32 false.


def _refuse_two_readings(lined_up: Columns, masks: list[Any]) -> None:
    """Refuse a mask that NumPy puts on the last axes, if it may be meant for the first."""
    shapes = [max(map(shape_of, column), key=len) for column in lined_up.columns]
    for mask in (mask for mask in masks if mask.size > 1):
        pairs = (zip(mask.shape, shape, strict=False) for shape in shapes)
        fits = all(ours in (1, theirs) for pair in pairs for ours, theirs in pair)
        longer = [index for index, shape in enumerate(shapes) if len(shape) > mask.ndim]
        if longer and fits and not any(0 < len(shape) < mask.ndim for shape in shapes):
            raise ValueError(
                f"A mask of shape {mask.shape} fits the leading axes of every array, but would "
                f"go along the last axes of {lined_up.first.form.leaf_name(longer[0])}. "
                f"Pass axis=0 to choose rows, or axis={-mask.ndim} for columns."
            )


def _refuse_single_rows(lined_up: Columns) -> None:
    """Refuse trees that all look like one row, since the mask would go along their entries."""
    first, columns = lined_up.first, lined_up.columns
    for index, column in enumerate(columns):
        is_single = all(map(is_typed_scalar, column)) and not first.is_enum(index)
        if is_single and not lined_up.is_shared(0, index):
            shapes = [set(map(shape_of, column)) for column in columns]
            arrays = [n for n, each in enumerate(shapes) if each != {()}]
            if not arrays or any(len(each) > 1 for each in shapes):
                return  # There are no entries, or one tree has more axes and is a batch.
            raise ValueError(
                f"{first.form.leaf_name(index)} has no batch axis, so the trees look like single "
                f"rows. But the mask would choose within {first.form.leaf_name(arrays[0])}. "
                f"If they are batches, give every array the axis. If not, {_STACK_FIRST}"
            )


def _choose_leaf(xp: Any, masks: list[Any], column: Column, axis: int | None) -> Any:
    leaves = list(map(xp.asarray, column))
    rank = max(leaf.ndim for leaf in leaves)
    lanes = max((mask.ndim for mask in masks), default=0)
    aligned, hint = masks, "If the mask is for the leading axes, pass axis=0."
    if axis is not None and lanes and rank:
        start = axis + rank if axis < 0 else axis
        if not 0 <= start <= rank - lanes:
            raise ValueError(f"the leaf has no room at axis {axis}. Give it batch axes.")
        leaves = [_as_batch(leaf, rank, start, lanes) for leaf in leaves]
        aligned = [x.reshape(x.shape + (1,) * (rank - start - x.ndim)) for x in masks]
        hint = f"Give the mask one entry per row. For single rows, {_STACK_FIRST}"
    shape, result = np.broadcast_shapes(*(leaf.shape for leaf in leaves)), leaves.pop()
    for given, mask, choice in reversed(list(zip(masks, aligned, leaves, strict=True))):
        try:
            np.broadcast_shapes(mask.shape, shape)
        except ValueError:
            raise ValueError(
                f"a mask of shape {given.shape} does not fit the leaf of shape {shape}. {hint}"
            ) from None
        result = xp.where(mask, choice, result)
    return result[()] if xp is np else result


def _as_batch(leaf: Any, rank: int, start: int, lanes: int) -> Any:
    """Give a single row batch axes of length 1 at `start`. Broadcasting would put them first."""
    missing = min(lanes, rank - leaf.ndim)
    shape = (1,) * (rank - leaf.ndim - missing) + leaf.shape
    return leaf.reshape(shape[:start] + (1,) * missing + shape[start:])


def pick(position: Any, trees: list[Any], names: list[str]) -> Any:
    """Give `trees[position]`. The axes of `position` lead in every numeric leaf."""
    lined_up = Columns(map(Leaves, trees, names))
    return lined_up.map(lambda _: False, fused(_pick_leaf), [position])


def _pick_leaf(xp: Any, control: list[Any], column: Column) -> Any:
    # JAX can't `vmap` a gather over explicitly sharded rows, so this selects.
    result = functools.reduce(functools.partial(xp.where, True), column)  # Promotes.
    at = xp.reshape(control[0], control[0].shape + (1,) * xp.ndim(result))
    for number, entry in enumerate(column):
        result = xp.where(at == number, entry, result)
    return result[()] if xp is np else result
