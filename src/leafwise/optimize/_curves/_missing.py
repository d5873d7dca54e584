"""Leave out the points whose `x` is missing.

Only the model knows which predictions read an entry of `x`. So it is called with several values
in the gaps, and a point is left out if its prediction changes.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_array, is_inexact
from leafwise.optimize._coordinates import Template
from leafwise.optimize._curves._arrays import refuse_not_finite
from leafwise.optimize._curves._observations import Observations
from leafwise.optimize._objective import Columns, axes_of, check_plain, explained, mask_of


def filled(x: Any, axes: Any, omits: bool) -> list[Any]:
    """Give a copy of `x` with a valid value in each gap, then copies with other values there."""
    template, mapped = Template(x), axes_of(x, axes, "x")
    is_table = isinstance(x, Columns)  # The model may well ignore some columns.
    check_plain(template.leaves, functools.partial(template.name, "x"))
    copies: dict[int, Any] = {}
    versions: dict[int, list[np.ndarray]] = {}
    for index, leaf in enumerate(template.leaves):
        name = functools.partial(template.name, "x", index)
        if isinstance(leaf, np.ndarray):
            if leaf.dtype.kind in "mM" and not is_table:
                raise TypeError(
                    f"{name()} holds dates or durations. "
                    "Give it a unit, as in `(t - t[0]) / np.timedelta64(1, 's')`."
                )
            copies[index] = np.array(leaf)  # The caller may fill it with the next data.
        own = mask_of(leaf)
        if not is_array(leaf) or (own is None and not is_inexact(leaf)):
            continue
        array, mask = np.asarray(leaf), False if own is None else own
        if omits:
            mask = mask | ~np.isfinite(array)
        elif index not in mapped:  # A lane with a NaN fails alone.
            refuse_not_finite(array, mask, name)
        if mask is not False and np.any(mask):
            known = array[~np.broadcast_to(mask, array.shape)]
            low, high = (known.min(), known.max()) if known.size else (0, 1)
            other = np.nan if array.dtype.kind in "fc" else low + 1
            versions[index] = [np.where(mask, a, array) for a in (low, high, other, np.nan)]
    # Integers become NaN only in a version of their own, since the model may index with them.
    count = 3 + any(each[2].dtype != each[3].dtype for each in versions.values())
    trees = []
    for number in range(count if versions else 1):
        leaves = copies | {index: each[number] for index, each in versions.items()}
        trees.append(template.tree(leaves, leaves.values()))
    return trees


def omit_dependents(
    data: Observations,
    predict: Callable[[Any, Any], list[Any]],
    params: Any,
    versions: list[Any],
    axes: tuple[Any, Any],
    is_traced: bool,
) -> bool:
    """Leave out the points whose prediction differs between the `versions` of `x`.

    Tell whether that leaves out any more.
    """
    evaluate = functools.partial(_predictions, predict, params, axes, is_traced)
    with explained():
        first, *others = map(evaluate, versions[:3])
    with contextlib.suppress(TypeError, ValueError, IndexError):
        others += map(evaluate, versions[3:])
    before = list(data.valid)
    for other in others:
        for index, (a, b) in enumerate(zip(first, other, strict=True)):
            same = (a == b) | (np.isnan(a) & np.isnan(b))
            data.valid[index] = data.valid[index] & same
    if any(map(np.any, before)) and not any(map(np.any, data.valid)):
        raise ValueError(
            "Every prediction depends on a missing value of x, as it does if the model takes "
            "the mean or the minimum of x. Drop those points from x and y first."
        )
    return any(np.any(old != new) for old, new in zip(before, data.valid, strict=True))


def _predictions(
    predict: Callable[[Any, Any], list[Any]],
    params: Any,
    axes: Any,
    is_traced: bool,
    x: Any,
) -> list[np.ndarray]:
    """Call the model, for each lane if `params` or `x` has lanes."""
    template = Template((params, x))
    offset = len(Template(params).leaves)
    mapped = axes_of(params, axes[0], "params")
    mapped |= {offset + n: axis for n, axis in axes_of(x, axes[1], "x").items()}
    # The model gets the kind of array that the fit gives it, since only JAX's has `.at`.
    convert = jnp.asarray if is_traced else lambda leaf: np.asarray(leaf)[()]
    template.leaves = [convert(a) if is_inexact(a) or (is_array(a) and a.dtype.kind in 'biu') else a for a in template.leaves]

    def lane(*leaves: Any) -> list[Any]:
        return predict(*template.tree(mapped, leaves))

    stacks = [np.moveaxis(template.leaves[n], axis, 0) for n, axis in mapped.items()]
    if stacks and not is_traced:
        return list(map(np.array, zip(*map(lane, *stacks), strict=True)))
    return list(map(np.asarray, jax.vmap(lane)(*stacks) if stacks else lane()))
