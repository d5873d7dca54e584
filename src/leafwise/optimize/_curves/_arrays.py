"""Lists, tables and masked data, as plain arrays."""

import numbers
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_array
from leafwise._core.traversal import steps_of
from leafwise._text import brief
from leafwise.optimize import _objective
from leafwise.optimize._coordinates import Template
from leafwise.optimize._curves._units import unit_of


def _is_numbers(node: Any) -> bool:
    """Tell a list of numbers, or a rectangle of such lists, from a tree of arrays."""
    if type(node) not in (list, tuple, range) or not len(node):
        return False
    known = [item for item in node if item is not None]
    if all(isinstance(a, numbers.Number) or (is_array(a) and not a.ndim) for a in known):
        return bool(known)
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
    if isinstance(tree, np.ndarray | jax.Array | float):
        return tree
    if type(tree) is dict:
        return {key: as_arrays(value, f"{name}[{key!r}]") for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(as_arrays(each, f"{name}[{n}]") for n, each in enumerate(tree))
    return _objective.without_tables(tree)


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
        _objective.check_rows(list(group.values()), list(group).__getitem__)


def measured(leaf: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Give a leaf as an array of floats, and its mask."""
    given = np.asarray(np.ma.getdata(leaf))
    if given.dtype.kind != "c" and not np.can_cast(given.dtype, float, "same_kind"):
        raise TypeError(f"{name} is {brief(leaf)}, and not numbers. Convert it to floats.")
    array = given.astype(complex if given.dtype.kind == "c" else float)
    is_wide = given.dtype.kind in "iu" and np.any(np.abs(array) >= 2**53)
    if is_wide and np.unique(array).size < np.unique(given).size:
        raise ValueError(
            f"{name} holds integers that doubles can't tell apart. Subtract an offset first."
        )
    return array, np.full(array.shape, _objective.mask_of(leaf), bool)


def refuse_not_finite(array: np.ndarray, mask: Any, name: str) -> None:
    """Raise for a NaN or an infinity that is not masked."""
    if found := _objective.first_not_finite(np.where(mask, 0, array)):
        raise ValueError(f'{name} has {found}. Pass nan_policy="omit" to leave it out.')
