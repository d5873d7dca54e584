"""Pickles and copies that keep the pinned roles of auto fields, and no cached hash."""

import copyreg
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from leafwise._core.fields import FieldType, Layout, keep_role, layout_of, pinned_roles
from leafwise._core.leaves import Role
from leafwise._core.support import CACHED_HASH, cached, caches_hash
from leafwise._select import replace


def prepare_copies(layout: Layout) -> None:
    """Make `pickle` and `copy` carry pinned roles, and leave out a cached hash."""
    cls = layout.cls
    # attrs' own `__hash__` needs the attribute, and ours does not.
    drops_hash = caches_hash(cls) and cls.__hash__.__module__ == cached.__module__
    if not (drops_hash or layout.names(FieldType.AUTO)):
        return
    generated = getattr(cls, "__replace__", None)  # Python 3.13 and later.
    if generated is attrs.evolve or getattr(generated, "__module__", "") == "dataclasses":
        type.__setattr__(cls, "__replace__", _replace)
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


def _replace(obj: Any, /, **changes: Any) -> Any:
    """Serve `copy.replace`. An instance with pins holds placeholders, unfit for `__init__`."""
    if pinned_roles(obj, lambda name: getattr(obj, name, None)):
        return replace(obj, **changes)
    rebuild: Any = attrs.evolve if attrs.has(type(obj)) else dataclasses.replace
    return rebuild(obj, **changes)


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
    # cloudpickle may load an instance that a method refers to before it registers the class.
    layout = layout_of(type(obj)) or Layout(type(obj), ())
    for name, role in roles.items():
        keep_role(obj, name, getattr(obj, str(name)), role, layout.role_of)
    return obj
