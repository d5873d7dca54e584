"""Lists, tables and masked data, as plain arrays."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_array
from leafwise._core.traversal import steps_of
from leafwise._text import brief
from leafwise.optimize._coordinates import Template
from leafwise.optimize._curves._units import unit_of
from leafwise.optimize._objective import (
    check_rows,
    first_not_finite,
    mask_of,
    without_tables,
)


def _is_numbers(node: Any) -> bool:
    """Tell a list of numbers, or a rectangle of such lists, from a tree of arrays."""
    if type(node) not in (list, tuple, range) or not len(node):
        return False
    known = [item for item in node if item is not None]
    if known and all(
        isinstance(each, numbers.Number) or (is_array(each) and not each.ndim)
        for each in known
    ):
        return True
    return all(map(_is_numbers, node)) and len(set(map(_shape, node))) == 1


def _shape(node: Any) -> tuple[int, ...]:
    """Give the shape of a rectangle of lists. `np.shape` fails if it holds quantities."""
    return (len(node), *_shape(node[0])) if type(node) in (list, tuple, range) else ()


def _stacked(node: Any, name: str) -> Any:
    """Give a rectangle of lists as one array, with the masks and the unit of its items."""
    items = [_stacked(each, name) for each in node] if len(_shape(node)) > 1 else node
    kinds = {cls for cls in set(map(type, items)) if issubclass(cls, np.ndarray)}
    if kinds <= {np.ndarray}:
        array = np.array(items)
        return array.astype(float) if array.dtype == object else array  # `None` is NaN.
    is_ma = any(issubclass(cls, np.ma.MaskedArray) for cls in kinds)
    try:
        if is_ma and any(unit_of(each) is not None for each in items):
            raise TypeError("np.ma has no units")
        return (np.ma if is_ma else np).stack([np.nan if a is None else a for a in items])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The items of {name} have no common unit: {error}. Give one array."
        ) from None


def as_arrays(tree: Any, name: str = "args") -> Any:
    """Turn the lists of numbers in `tree` into arrays, and its pandas objects too."""
    if _is_numbers(tree):
        return _stacked(tree, name)
    if isinstance(tree, np.ndarray | jax.Array):
        return tree
    if type(tree) is dict:
        return {key: as_arrays(value, f"{name}[{key!r}]") for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(as_arrays(each, f"{name}[{n}]") for n, each in enumerate(tree))
    return without_tables(tree)


def check_pairing(x: Any, y: Any, sigma: Any) -> None:
    """Refuse a data set whose rows pandas would pair in another way than the fit."""
    if not any(hasattr(leaf, "reindex") for leaf in jax.tree.leaves((x, y))):
        return
    trees = {"x": Template(x), "y": Template(y), "sigma": Template(sigma)}
    # Each data set may have an order of its own, so it is compared only with its own parts
    # of x and sigma, or with all of them if they are shared.
    for steps in map(steps_of, trees["y"].form.paths()[: 1 if _is_numbers(y) else None]):
        group: dict[str, Any] = {}
        for name, tree in trees.items():
            pairs = list(zip(tree.form.paths(), tree.leaves, strict=True))
            own = [pair for pair in pairs if steps_of(pair[0])[: len(steps)] == steps]
            group |= {name + jax.tree_util.keystr(path): a for path, a in own or pairs}
        check_rows(list(group.values()), list(group).__getitem__)


def measured(leaf: Any, where: Callable[[], str]) -> tuple[np.ndarray, np.ndarray]:
    """Give a copy of a leaf as an array of floats, and its mask."""
    given = np.asarray(np.ma.getdata(leaf))
    try:
        dtype = given.dtype if given.dtype.kind in "fc" else float
        array = given.astype(dtype, casting="same_kind")
    except TypeError:
        raise TypeError(
            f"{where()} is {brief(leaf)}, and not numbers. Convert it to floats."
        ) from None
    is_wide = given.dtype.kind in "iu" and np.any(np.abs(array) >= 2**53)
    if is_wide and np.unique(array).size < np.unique(given).size:
        raise ValueError(
            f"{where()} holds integers that doubles can't tell apart. Subtract an offset first."
        )
    mask = mask_of(leaf)
    return array, np.zeros(array.shape, bool) | (
        mask is not None and np.asarray(mask, bool)
    )


def refuse_not_finite(array: np.ndarray, mask: Any, where: Callable[[], str]) -> None:
    """Raise for a NaN or an infinity that is not masked."""
    if not np.isfinite(array).all() and (
        found := first_not_finite(np.where(mask, 0, array))
    ):
        raise ValueError(
            f'{where()} has {found}. Pass nan_policy="omit" to leave such points out.'
        )
