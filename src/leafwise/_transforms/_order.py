"""Keep the order of dicts for a step in place. JAX's copies have their keys sorted."""

import collections
from collections.abc import Callable
from typing import Any, TypeAlias

from leafwise._core.leaves import step_of
from leafwise._transforms._contents import reader
from leafwise._transforms._snapshot import Snapshot

Route: TypeAlias = list[tuple[Callable[[Any, Any], Any], Any]]
Orders: TypeAlias = tuple[tuple[Any, ...], ...]


def routes_to_dicts(make_copy: Callable[[], Any]) -> list[Route]:
    """Find the dicts with several keys that a copy of a tree has of its own."""
    return [
        [(reader(key), step_of(key)) for key in spot.path]
        for spot in Snapshot(make_copy(), make_copy()).spots
        if type(spot.value) in (dict, collections.defaultdict)
        and len(spot.value) > 1
        and not spot.opaque
    ]


def key_orders(tree: Any, routes: list[Route]) -> Orders:
    """Give the keys of each of these dicts, in the order that they have in `tree`."""
    try:
        return tuple([tuple(_follow(route, tree)) for route in routes])
    except (AttributeError, LookupError, TypeError):
        return ()  # Only the copy has that dict, which writing back will tell.


def reordered(make_copy: Callable[[], Any], orders: Orders) -> Any:
    """Make a copy whose dicts have the `key_orders` of the original."""
    copy = make_copy()
    if orders:
        for route, keys in zip(routes_to_dicts(make_copy), orders, strict=True):
            each = _follow(route, copy)
            each.update([(key, each.pop(key)) for key in keys if key in each])
    return copy


def _follow(route: Route, tree: Any) -> Any:
    for read, step in route:
        tree = read(tree, step)
    return tree
