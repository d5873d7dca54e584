"""Copy the nodes of a tree that lead to a change, and share the rest."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

from leafwise._core.fields import (
    FieldType,
    attributes,
    build,
    keep_role,
    layout_of,
    pinned_roles,
)
from leafwise._core.leaves import Role, is_container, is_node, open_node, path_text, step_of
from leafwise._core.statics import freeze
from leafwise._core.traversal import Wrapper, steps_of
from leafwise._select._places import Place, editable_parts


def with_places(tree: Any, places: list[Place], values: list[Any]) -> Any:
    """Copy `tree` with one new value at each place."""
    plan: dict[Hashable, Any] = {}
    for place, value in zip(places, values, strict=True):
        level = plan
        *above, last = None, *steps_of(place.path)
        for step in above:
            level = level.setdefault(step, {})
            if not isinstance(level, dict):
                break
        if not isinstance(level, dict) or last in level:
            raise ValueError(
                f"{path_text(place.path)} overlaps another selected part. Select each once."
            )
        level[last] = (value,)
    return _edited(tree, True, plan[None]) if plan else tree


def _edited(node: Any, role: Role, plan: Any) -> Any:
    """Apply a plan: a dict of plans by step, or a new value in a tuple."""
    if isinstance(plan, tuple):
        return plan[0]
    parts = {step_of(part.key): part for part in editable_parts(node, role) or ()}
    values = {}
    for step, inner in plan.items():
        values[step] = _edited(parts[step].value, parts[step].role, inner)
    assigned = {step for step, inner in plan.items() if isinstance(inner, tuple)}
    result = with_parts(node, values, assigned)
    check_statics(result, values)
    return result


def with_parts(node: Any, values: Mapping[Any, Any], assigned: Any) -> Any:
    """Copy one node with new `values`. Those in `assigned` get their roles afresh."""
    if isinstance(node, dict) and is_container(node):
        result = copy.copy(node)  # Unflatten would sort the keys.
        result.update(values)
        return result
    if issubclass(type(node), Wrapper):
        return node._self_with(values)
    if layout_of(type(node)) or not is_node(node):
        return with_fields(node, values, assigned)
    keys, children, treedef = open_node(node)
    remaining = dict(values)
    for index, key in enumerate(keys):
        if step_of(key) in remaining:
            children[index] = remaining.pop(step_of(key))
    result = treedef.unflatten(children)
    if remaining and result is node:  # As `register_static` rebuilds.
        result = copy.copy(node)
    for name, value in remaining.items():
        freeze(value, f"{type(node).__name__}.{name}")
        object.__setattr__(result, name, value)
    return result


def with_fields(obj: Any, values: Mapping[Any, Any], assigned: Any) -> Any:
    """Like `with_parts`, for an object whose parts are attributes."""
    result = build(type(obj), {**attributes(obj), **values})
    if layout := layout_of(type(obj)):
        for name, role in pinned_roles(obj, lambda name: getattr(obj, name, None)).items():
            if name not in assigned:
                keep_role(result, name, getattr(result, str(name)), role, layout.role_of)
    return result


def check_statics(obj: Any, changed: Mapping[Any, Any]) -> None:
    """Refuse a JAX array in a static field that has changed."""
    if layout := layout_of(type(obj)):
        for name in changed.keys() & layout.names(FieldType.META):
            freeze(getattr(obj, name), f"{type(obj).__name__}.{name}")
