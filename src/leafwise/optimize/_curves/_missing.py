"""Leave out the points whose `x` is missing.

Only the model knows which predictions read an entry of `x`. So it is called with several values
in the gaps, and a point is left out if its prediction changes.
"""

import contextlib
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_array, is_inexact
from leafwise.optimize import _objective
from leafwise.optimize._coordinates import Template
from leafwise.optimize._curves._arrays import refuse_not_finite
from leafwise.optimize._curves._curve import Curve


def filled(x: Any, axes: Any, omits: bool) -> list[Any]:
    """Give a copy of `x` with a valid value in each gap, then copies with other values there."""
    template, mapped = Template(x), _objective.axes_of(x, axes, "x")
    bare = list(map(_unmasked, template.leaves))
    _objective.check_plain(bare, lambda index: template.name("x", index))
    copies, gaps = {}, {}
    for index, leaf in enumerate(template.leaves):
        name, mask = template.name("x", index), _objective.mask_of(leaf)
        if isinstance(leaf, np.ndarray):
            # The model may well ignore some columns of a table.
            if leaf.dtype.kind in "mM" and not isinstance(x, _objective.Columns):
                raise TypeError(
                    f"{name} holds dates or durations. "
                    "Give it a unit, as in `(t - t[0]) / np.timedelta64(1, 's')`."
                )
            copies[index] = np.array(leaf)  # The caller may fill it with the next data.
        if not is_array(leaf) or (mask is None and not is_inexact(leaf)):
            continue
        array, mask = np.asarray(leaf), np.full(leaf.shape, mask, bool)
        if omits:
            mask |= ~np.isfinite(array)
        elif index not in mapped:  # A lane with a NaN fails alone.
            refuse_not_finite(array, mask, name)
        if mask.any():
            low, high = (0, 1) if mask.all() else (array[~mask].min(), array[~mask].max())
            # Integers become NaN only in the last version, since the model may index with them.
            other = np.nan if is_inexact(array) else low + 1
            gaps[index] = [np.where(mask, a, array) for a in (low, high, other, np.nan)]
    count = 4 if gaps else 1
    versions = [copies | {i: each[n] for i, each in gaps.items()} for n in range(count)]
    return [template.tree(leaves, leaves.values()) for leaves in versions]


def _unmasked(leaf: Any) -> Any:
    return np.ma.getdata(leaf) if np.ma.isMA(leaf) else getattr(leaf, "unmasked", leaf)


def omit_dependents(curve: Curve, params: Any, versions: list[Any], axes: Any) -> bool:
    """Leave out the points whose prediction differs between the `versions` of `x`.

    Tell whether that leaves out any more.
    """
    if len(versions) == 1:
        return False
    with _objective.explained():
        first, *others = (_predicted(curve, params, x, axes) for x in versions[:-1])
    with contextlib.suppress(TypeError, ValueError, IndexError):
        others.append(_predicted(curve, params, versions[-1], axes))
    differs = ~np.isclose(others, first, 0, 0, equal_nan=True).all(axis=0)
    before = curve.data.sigma
    curve.data.sigma = np.where(differs, np.inf, before)
    if np.isinf(curve.data.sigma).all() and differs.any():
        raise ValueError(
            "Every prediction depends on a missing value of x, as it does if the model takes "
            "the mean or the minimum of x. Drop those points from x and y first."
        )
    return bool(np.any(differs & (before != np.inf)))


def _predicted(curve: Curve, params: Any, x: Any, axes: Any) -> np.ndarray:
    """Call the model, for each lane if `params` or `x` has lanes."""
    xp, both = curve.xp, Template((params, x))
    mapped = _objective.axes_of((params, x), tuple(axes), "(params, x)")
    # The model gets the kind of array that the fit gives it, since only JAX's has `.at`.
    for index, leaf in enumerate(both.leaves):
        if is_inexact(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biu"):
            both.leaves[index] = xp.asarray(leaf)[()]

    def lane(*leaves: Any) -> Any:
        return curve.vector(curve.predict(*both.tree(mapped, leaves)))

    rows = [_objective.lanes_first(both.leaves[i], axis) for i, axis in mapped.items()]
    if rows and xp is np:
        return np.array(list(map(lane, *rows)))
    return np.asarray(jax.vmap(lane)(*rows) if rows else lane())
