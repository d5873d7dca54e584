"""Keep the order of dicts for a step in place. JAX's copies have their keys sorted."""

import collections
from typing import Any, TypeAlias

import jax.tree_util as jtu

from leafwise._core import TreeDef

Orders: TypeAlias = tuple[tuple[Any, ...], ...]

_SORTED = (dict, collections.defaultdict)


def has_order(treedef: TreeDef) -> bool:
    """Tell whether a structure has a dict with several keys."""
    children, node = treedef.children(), treedef.node_data()
    return (len(children) > 1 and node[0] in _SORTED) or any(map(has_order, children))


def key_orders(tree: Any) -> Orders:
    """Give the keys of each dict in `tree`, in their order."""
    return tuple(map(tuple, _dicts(tree)))


def reordered(tree: Any, orders: Orders) -> Any:
    """Give the dicts of a fresh copy the `key_orders` of its original, in place."""
    for each, keys in zip(_dicts(tree), orders, strict=False) if orders else ():
        for key in keys if each.keys() == set(keys) else ():
            each[key] = each.pop(key)
    return tree


def _dicts(tree: Any) -> list[dict[Any, Any]]:
    found = []

    def note(node: Any) -> bool:
        if type(node) in _SORTED:
            found.append(node)
        return False

    jtu.tree_flatten(tree, note)
    return found
