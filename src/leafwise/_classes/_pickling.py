"""Pickles and copies that keep pinned roles, and that notice a class which has changed."""

import copyreg
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from leafwise._core.fields import attributes, disposable_names, keep_role, pinned_roles
from leafwise._core.leaves import Role
from leafwise._core.support import CACHED_HASH, caches_hash, is_attrs_class
from leafwise._select import replace


def check_fields_on_load(cls: type) -> None:
    """Give an attrs class our state methods, unless a user has written either."""
    methods = {"__getstate__": _getstate, "__setstate__": _setstate}
    for name, ours in methods.items():
        owner = next((base for base in cls.__mro__[:-1] if name in vars(base)), None)
        if owner and vars(owner)[name] is not ours:
            if not (is_attrs_class(owner) and attrs.inspect(owner).added_pickling):
                return
    for name, ours in methods.items():
        type.__setattr__(cls, name, ours)


def _getstate(self: Any) -> Any:
    fields = attrs.fields_dict(type(self))
    state = {name: getattr(self, name, attrs.NOTHING) for name in fields}
    # Other attributes go apart, so that none is taken for a field that the class has lost.
    extras = {name: value for name, value in attributes(self).items() if name not in fields}
    return (state, extras) if extras else state


def _setstate(self: Any, state: Any) -> None:
    cls, fields = type(self), attrs.fields_dict(type(self))
    stored, extras = state if type(state) is tuple else (state, {})
    values = {**(stored or {}), **extras}
    if lost := values.keys() - fields.keys() - extras.keys():
        # Pickles of release 0.1 hold the cached values of a class without slots.
        if names := lost - disposable_names(cls):
            raise ValueError(
                f"The pickle holds {cls.__name__}.{min(names)}, which is no field now, so "
                "loading would lose it. Add the field back, or give the class a "
                "__setstate__ that converts the old state."
            )
    if caches_hash(cls):
        object.__setattr__(self, CACHED_HASH, None)
    for name, value in values.items():
        if value is not attrs.NOTHING and name not in lost:
            object.__setattr__(self, name, value)
    for field in fields.values():
        if field.name not in values:
            object.__setattr__(self, field.name, _default(self, field))


def _default(obj: Any, field: Any) -> Any:
    """Give what the constructor would store in `field` if it got no argument for it."""
    value = field.default
    if value is attrs.NOTHING:
        raise ValueError(
            f"{type(obj).__name__}.{field.name} has no default, and the pickle is from "
            "before the class had that field. Give the field a default or a factory."
        )
    if isinstance(value, attrs.Factory):  # type: ignore[arg-type]
        value = value.factory(obj) if value.takes_self else value.factory()
    return attrs.setters.convert(obj, field, value)


def carry_roles(cls: type) -> None:
    """Make `pickle` and `copy` carry the pinned roles of the auto fields of `cls`."""
    previous = copyreg.dispatch_table.get(cls)
    if hasattr(previous, "carries_roles"):
        return
    generated = getattr(cls, "__replace__", None)  # Python 3.13 and later.
    if generated is attrs.evolve or getattr(generated, "__module__", "") == "dataclasses":
        type.__setattr__(cls, "__replace__", _replace)

    def reduce(obj: Any) -> Any:
        recipe = previous(obj) if previous else obj.__reduce_ex__(4)
        roles = pinned_roles(obj)
        if not roles or isinstance(recipe, str):
            return recipe  # With no pins, the pickle does not mention leafwise.
        return unpickle_with_roles, (*(*recipe, None)[:3], roles)

    vars(reduce)["carries_roles"] = True
    copyreg.pickle(cls, reduce)


def _replace(obj: Any, /, **changes: Any) -> Any:
    """Serve `copy.replace`. An instance with pins holds placeholders, unfit for `__init__`."""
    rebuild: Any = attrs.evolve if attrs.has(type(obj)) else dataclasses.replace
    return (replace if pinned_roles(obj) else rebuild)(obj, **changes)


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
    # Don't read the layout: cloudpickle may load an instance before its class has fields.
    carry_roles(type(obj))
    for name, role in roles.items():
        keep_role(obj, name, getattr(obj, str(name)), role)
    return obj
