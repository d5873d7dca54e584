"""A container of arrays and static items, shown to JAX without the static ones."""

from collections.abc import Iterable
from typing import Any

import jax.tree_util as jtu

from leafwise._core.leaves import Key, Role, is_node, open_node
from leafwise._core.statics import freeze, thaw

CHILD = ...
"""The treedef entry of a position that holds a child."""


class Mixed:
    """Stands in for `[array, "relu"]` between a flatten and an unflatten callback.

    Stored treedefs name it `leafwise.tree.Mixed`, and hold its aux data.
    """

    __slots__ = ("aux", "children", "order")

    def __init__(self, aux: Any, children: Iterable[Any], order: Any = None) -> None:
        self.aux = aux
        self.children = tuple(children)
        # A dict's keys as the caller had them. JAX sorts them, and `filter_jit` does not.
        self.order = order

    def __repr__(self) -> str:
        return repr(from_child(self)[0])


class Entries(tuple[Any, ...]):
    """The entries of a `Mixed`. Errors name `where`, which is neither compared nor stored."""

    where: str

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def stored_key(key: Key) -> Key:
    """Key a list item as a dict item, which prints alike: Orbax refuses lists with gaps."""
    return jtu.DictKey(key.idx) if type(key) is jtu.SequenceKey else key


def to_child(value: Any, role: Role, where: str) -> Any:
    """Give what JAX is to see of `value`, whose role is not `False`."""
    if isinstance(role, bool):
        return value
    keys, items, treedef = open_node(value)
    entries, shown, children = [], [], []
    for key, item, item_role in zip(keys, items, role, strict=True):
        if item_role is False:
            entries.append(freeze(item, f"{where}{key}"))
        else:
            entries.append(CHILD)
            children.append(to_child(item, item_role, f"{where}{key}"))
            shown.append(stored_key(key))
    named = Entries(entries)
    named.where = where
    order = tuple(value) if isinstance(value, dict) else None
    return Mixed((treedef, named, tuple(shown)), children, order)


def from_child(child: Any) -> tuple[Any, Role]:
    """Undo `to_child`: give the value, and the role that it was shown with."""
    if type(child) is not Mixed:
        return child, True
    treedef, entries, _ = child.aux
    children = iter(child.children)
    items, roles = [], []
    for entry in entries:
        item, role = from_child(next(children)) if entry is CHILD else (thaw(entry), False)
        items.append(item)
        roles.append(role)
    value = treedef.unflatten(items)
    for key in child.order or ():
        value[key] = value.pop(key)
    return value, tuple(roles)


def fits(value: Any, role: Role) -> bool:
    """Tell whether `value` still has the items that `role` was decided for."""
    if isinstance(role, bool):
        return True
    if not is_node(value):
        return False
    items = open_node(value)[1]
    return len(items) == len(role) and all(map(fits, items, role))


def _flatten_with_keys(mixed: Mixed) -> tuple[list[tuple[Key, Any]], Any]:
    return list(zip(mixed.aux[2], mixed.children, strict=True)), mixed.aux


jtu.register_pytree_with_keys(
    Mixed, _flatten_with_keys, Mixed, lambda mixed: (mixed.children, mixed.aux)
)
