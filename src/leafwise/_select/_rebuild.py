"""Copy the nodes of a tree that lead to a change, and share the rest."""

import collections
import copy
from collections.abc import Callable, Container, Mapping
from typing import Any

from leafwise._core.fields import attributes, build, keep_role, layout_of, pinned_roles
from leafwise._core.leaves import is_container, is_node, open_node, step_of
from leafwise._core.traversal import Wrapper
from leafwise._select._places import Place

Finish = Callable[[Place, Any, Mapping[Any, Any]], Any]
"""Gives a copied node its last touches, from its place, the copy, and its new parts."""


def with_places(root: Place, changes: Mapping[Place, Any], finish: Finish) -> Any:
    """Copy the tree at `root` with a new value at each place. Of nested ones, the inner wins."""
    depth = len(root.steps)
    below: dict[Any, dict[Place, Any]] = collections.defaultdict(dict)
    for place, value in changes.items():
        if len(place.steps) > depth:
            below[place.steps[depth]][place] = value
    if not below:
        return next(iter(changes.values()), root.value)
    parts = root.parts()
    values = {step: with_places(parts[step], each, finish) for step, each in below.items()}
    assigned = {place.steps[-1] for place in changes if len(place.steps) == depth + 1}
    return finish(root, with_parts(root.value, values, assigned), values)


def with_parts(node: Any, values: Mapping[Any, Any], assigned: Container[Any]) -> Any:
    """Copy one node with new `values`. Those in `assigned` get their roles afresh."""
    if isinstance(node, dict) and is_container(node):
        result = copy.copy(node)  # Unflatten would sort the keys.
        result.update(values)
        return result
    if issubclass(type(node), Wrapper):
        return node._self_with(values)
    if (layout := layout_of(type(node))) or not is_node(node):
        result = build(type(node), {**attributes(node), **values})
        pins = pinned_roles(node, lambda name: getattr(node, name, None))
        for name, role in pins.items():
            if layout and name not in assigned:
                keep_role(result, name, getattr(result, str(name)), role, layout.role_of)
        return result
    keys, children, treedef = open_node(node)
    statics = dict(values)
    result = treedef.unflatten(map(statics.pop, map(step_of, keys), children))
    # What is left are the fields that another library keeps in the treedef.
    if statics and result is node:  # As `register_static` rebuilds.
        result = copy.copy(node)
    for name, value in statics.items():
        object.__setattr__(result, name, value)
    return result
