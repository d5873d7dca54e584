"""Pickles and copies that keep the pinned roles of auto fields, and no cached hash."""

import copyreg
from collections.abc import Callable, Hashable
from typing import Any

from leafwise._core import (
    CACHED_HASH,
    FieldType,
    Layout,
    Role,
    cached,
    caches_hash,
    keep_role,
    layout_of,
    pinned_roles,
)


def prepare_pickles(layout: Layout) -> None:
    """Make `pickle` and `copy` carry pinned roles, and leave out a cached hash."""
    cls = layout.cls
    # attrs' own `__hash__` needs the attribute, and ours does not.
    drops_hash = caches_hash(cls) and cls.__hash__.__module__ == cached.__module__
    if not (drops_hash or layout.names(FieldType.AUTO)):
        return
    previous = copyreg.dispatch_table.get(cls)

    def reduce(obj: Any) -> Any:
        recipe = previous(obj) if previous else obj.__reduce_ex__(4)
        if drops_hash and type(recipe) is tuple and type((*recipe, None)[2]) is dict:
            kept = {name: value for name, value in recipe[2].items() if name != CACHED_HASH}
            recipe = *recipe[:2], kept, *recipe[3:]
        roles = pinned_roles(obj, lambda name: getattr(obj, name, None))
        if not roles or isinstance(recipe, str):
            return recipe  # With no pins, the pickle does not mention leafwise.
        create, arguments, state = (*recipe, None)[:3]
        return unpickle_with_roles, (create, arguments, state, roles)

    copyreg.pickle(cls, reduce)


def unpickle_with_roles(
    create: Callable[..., Any],
    arguments: tuple[Any, ...],
    state: Any,
    roles: dict[Hashable, Role],
) -> Any:
    """Rebuild an instance as `pickle` would, then pin its roles.

    Stored pickles call this as `leafwise.tree.unpickle_with_roles`.
    """
    obj = create(*arguments)
    if state is not None and hasattr(obj, "__setstate__"):
        obj.__setstate__(state)
    else:
        for part in state if isinstance(state, tuple) else (state,):
            for name, value in (part or {}).items():
                object.__setattr__(obj, name, value)
    if layout := layout_of(type(obj)):
        for name, role in roles.items():
            keep_role(obj, name, getattr(obj, str(name)), role, layout.role_of)
    return obj
