"""Choose between trees, leaf by leaf."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise._batch._columns import Column, map_columns
from leafwise._batch._rule import lacks_the_axis, setting_test, stays_shared
from leafwise._core.leaves import describe, is_array, is_enum
from leafwise._core.support import warn
from leafwise._core.traversal import flatten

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
        axis: The axis of each leaf at which the mask's axes begin. `None` broadcasts
            as NumPy does, from the last axis.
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


def _choose(
    conditions: list[Any], trees: list[Any], names: list[str], axis: int | None
) -> Any:
    masks = list(map(_as_mask, conditions))
    start = None if axis is None else operator.index(axis)
    has_scalars = []

    def compute(columns: list[Column]) -> list[Any]:
        results, scalars = _choose_leaves(masks, start, columns)
        has_scalars.append(bool(scalars))
        return results

    # Scalar masks add no axis, so then no equal number needs to become an array.
    adds_axes = any(mask.ndim for mask in masks)
    stays = setting_test(trees[0]) if adds_axes else stays_shared
    result = map_columns(trees, names, compute, stays)
    if start is not None and adds_axes and any(has_scalars):
        _warn_of_singles(trees)
    return result


def _warn_of_singles(trees: list[Any]) -> None:
    """Warn if no tree is a batch, and yet the mask went along an axis of their leaves."""
    rows, forms = zip(*(flatten(tree, is_enum) for tree in trees), strict=True)
    shapes = [[leaf.shape if is_array(leaf) else () for leaf in row] for row in rows]
    columns = enumerate(zip(*rows, strict=True))
    scalar = next((i for i, column in columns if all(map(lacks_the_axis, column))), None)
    mixed = next((i for i, shape in enumerate(shapes[0]) if shape), None)
    if scalar is not None and mixed is not None and all(s == shapes[0] for s in shapes):
        warn(
            f"{forms[0].leaf_name(scalar)} has no batch axis, so the trees look like single "
            f"rows. But the mask chooses among the entries of {forms[0].leaf_name(mixed)}, "
            f"which is {describe(rows[0][mixed])}. If they are batches, give every array "
            f"the axis. If not, {_STACK_FIRST}"
        )


def _as_mask(condition: Any) -> Any:
    if type(condition) is bool:
        return np.bool_(condition)
    if isinstance(condition, np.ma.MaskedArray):
        raise TypeError("The condition is a masked array. Use .filled(False).")
    if isinstance(condition, (np.ndarray, np.generic)) and is_array(condition):
        return condition.astype(bool, copy=False)  # Narrowing would make 2**32 false.
    return condition if is_array(condition) else jnp.asarray(condition)


def pick(position: Any, trees: list[Any], names: list[str]) -> Any:
    """Give `trees[position]`. The axes of `position` lead in every numeric leaf."""
    compute = functools.partial(_pick_leaves, position)
    return map_columns(trees, names, compute, lambda index, column: False)


@jax.jit
def _pick_leaves(position: Any, columns: list[Column]) -> list[Any]:
    # JAX can't `vmap` a gather over explicitly sharded rows, so this selects.
    results = []
    for column in columns:
        result = functools.reduce(functools.partial(jnp.where, True), column)  # Promotes.
        at = jnp.reshape(position, position.shape + (1,) * jnp.ndim(result))
        for number, entry in enumerate(column):
            result = jnp.where(at == number, entry, result)
        results.append(result)
    return results


@functools.partial(jax.jit, static_argnums=1)
def _choose_leaves(
    masks: list[Any], axis: int | None, columns: list[Column]
) -> tuple[list[Any], dict[int, None]]:
    """Also give the columns of scalar arrays, as keys, which cost a warm call nothing."""
    results = []
    for column in columns:
        *choices, result = map(jnp.asarray, column)
        shape = jnp.broadcast_shapes(result.shape, *(choice.shape for choice in choices))
        for mask, choice in zip(masks[::-1], choices[::-1], strict=True):
            result = jnp.where(_aligned(mask, shape, axis), choice, result)
        results.append(result)
    scalars = (n for n, column in enumerate(columns) if all(map(lacks_the_axis, column)))
    return results, dict.fromkeys(scalars)


def _aligned(mask: jax.Array, shape: tuple[int, ...], axis: int | None) -> jax.Array:
    aligned = mask
    if axis is not None and mask.ndim and shape:
        start = axis + len(shape) if axis < 0 else axis
        if not 0 <= start <= len(shape) - mask.ndim:
            raise ValueError(
                f"the leaf of shape {shape} has no room for a mask of shape {mask.shape} "
                f"at axis {axis}. Give every leaf the batch axes."
            )
        aligned = mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim - start))
    try:
        jnp.broadcast_shapes(aligned.shape, shape)
    except ValueError:
        hint = "If the mask is for the leading axes, pass axis=0."
        if axis is not None:
            hint = f"Give the mask one entry per row. If the trees are single rows, {_STACK_FIRST}"
        raise ValueError(
            f"a mask of shape {mask.shape} does not fit the leaf of shape {shape}. {hint}"
        ) from None
    return aligned
