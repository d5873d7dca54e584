"""Leave out the points whose `x` is missing."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_array, is_inexact
from leafwise.optimize._coordinates._embedding import Template
from leafwise.optimize._curves._misfit import Misfit
from leafwise.optimize._curves._observations import (
    Observations,
    refuse_not_finite,
)
from leafwise.optimize._tracing._data import Columns, check_plain, explained, mask_of
from leafwise.optimize._tracing._lanes import Lanes, axes_of


def filled(x: Any, axes: Any, omits: bool) -> tuple[Any, list[Any]]:
    """Give `x` with a valid value for each missing one, and trees with other values there."""
    template, mapped = Template(x), axes_of(x, axes, "x")
    is_table = isinstance(x, Columns)  # The model may well ignore some columns.
    versions: dict[int, list[np.ndarray]] = {}
    plain: dict[int, np.ndarray] = {}
    name = functools.partial(template.name, "x")
    check_plain(template.leaves, name)
    for index, leaf in enumerate(template.leaves):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "mM" and not is_table:
            raise TypeError(
                f"{name(index)} holds dates or durations. "
                "Give it a unit, as in `(t - t[0]) / np.timedelta64(1, 's')`."
            )
        own = None
        if type(leaf) is not np.ndarray and isinstance(leaf, np.ndarray):
            own, plain[index] = mask_of(leaf), np.asarray(leaf)
        if not is_array(leaf) or (own is None and not is_inexact(leaf)):
            continue
        array, mask = np.asarray(leaf), False if own is None else own
        if omits:
            mask = mask | ~np.isfinite(array)
        elif index not in mapped and not np.isfinite(array).all():
            refuse_not_finite(array, mask, name(index))
        if own is not None or np.any(mask):
            known = array[~np.broadcast_to(mask, array.shape)]
            low, high = (known.min(), known.max()) if known.size else (0, 1)
            other = np.nan if array.dtype.kind in "fc" else low + 1
            fills = low, high, other, np.nan
            versions[index] = [np.where(mask, fill, array) for fill in fills]
    if plain:
        template = Template(x := template.tree(plain, plain.values()))
    if not versions:
        return x, []
    # Integers become NaN only in a version of their own, since the model may index with them.
    count = 3 + any(each[2].dtype != each[3].dtype for each in versions.values())
    first, *others = (
        template.tree(versions, [each[n] for each in versions.values()])
        for n in range(count)
    )
    return first, others


def omit_dependents(
    data: Observations,
    misfit: Misfit,
    model: Any,
    params: Any,
    versions: list[Any],
    axes: Any,
    tie: Any,
) -> bool:
    """Leave out the points whose prediction depends on what stands in for a missing `x`.

    Tell whether that leaves out any more.
    """

    def predict(params: Any, x: Any) -> list[Any]:
        return misfit.like_y(misfit.predict(model, tie(params) if tie else params, x))

    def predictions(x: Any) -> list[np.ndarray]:
        if not (axes_of(params, axes[0], "params") or axes_of(x, axes[1], "x")):
            return list(map(np.asarray, predict(params, _on_device(x))))
        lanes = Lanes([params, x], axes[:2], ["params", "x"])
        templates = [Template(each) for each in (params, _on_device(lanes.first[1]))]

        def lane(*mapped: dict[int, Any]) -> list[Any]:
            return predict(
                *(t.tree(m, m.values()) for t, m in zip(templates, mapped, strict=True))
            )

        return list(map(np.asarray, jax.vmap(lane)(*lanes.mapped)))

    with explained():
        first, *others = map(predictions, versions[:3])
    with contextlib.suppress(TypeError, ValueError, IndexError):
        others += map(predictions, versions[3:])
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


def _on_device(tree: Any) -> Any:
    template = Template(tree)
    arrays = [index for index, leaf in enumerate(template.leaves) if is_array(leaf)]
    return template.tree(arrays, [jnp.asarray(template.leaves[index]) for index in arrays])
