"""Walk any pytree by path, static fields included, and refuse one without an end."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.tree_util as jtu

from leafwise._core.fields import FieldType, current_role, layout_of, refuse_unset
from leafwise._core.leaves import (
    MAX_DEPTH,
    Key,
    Role,
    endless,
    is_enum,
    is_node,
    open_node,
    path_text,
    step_of,
)

Path: TypeAlias = tuple[Key, ...]
Steps: TypeAlias = tuple[Hashable, ...]
"""A path as bare names and indices, so that paths from any source compare equal."""


class Part(NamedTuple):
    """A field or an item of a node. Its role is `False` if it is static."""

    key: Key
    value: Any
    role: Role


class Visit(NamedTuple):
    """A place in a tree. `parts` is `None` at leaves, enums and static values."""

    path: Path
    value: Any
    role: Role
    parts: list[Part] | None


class Wrapper:
    """A node with static parts that no layout lists. The prefix is wrapt's for a proxy's own."""

    __slots__ = ()

    def _self_parts(self) -> list[Part]:
        """List the parts, the static ones too."""
        raise NotImplementedError

    @staticmethod
    def _self_class(aux: Any) -> type | None:
        """Give the class whose fields the parts are, from the node's aux data."""
        return None

    def _self_with(self, values: Mapping[Any, Any]) -> Any:
        """Give a copy with new values for some parts, by their steps."""
        raise NotImplementedError


def steps_of(path: Path) -> Steps:
    """Give the bare names and indices of a path."""
    return tuple(map(step_of, path))


def parts_of(node: Any, role: Role = True) -> list[Part] | None:
    """List the parts of `node` as its user sees them, or give `None` for a leaf."""
    cls = type(node)
    if node is None or not is_node(node) or is_enum(node):
        return None
    if layout := layout_of(cls):
        parts = []
        for field in layout.fields:
            try:
                value = getattr(node, field.name)
            except AttributeError as error:
                refuse_unset(node, [field.name], error)
            own: Role = field.type is FieldType.DATA
            if field.type is FieldType.AUTO:
                own = current_role(node, field.name, value, layout.role_of)
            parts.append(Part(jtu.GetAttrKey(field.name), value, own))
        return parts
    if issubclass(cls, Wrapper):
        return node._self_parts()
    keys, children, _ = open_node(node)
    if isinstance(role, tuple):
        return list(map(Part, keys, children, role))
    parts = [Part(key, child, True) for key, child in zip(keys, children, strict=True)]
    if dataclasses.is_dataclass(cls) and all(type(key) is jtu.GetAttrKey for key in keys):
        return _with_static_fields(node, parts)
    return parts


def _with_static_fields(node: Any, children: list[Part]) -> list[Part]:
    """Add the fields that Equinox, Flax or `register_dataclass` keep in the treedef."""
    by_name: dict[str, Any] = {part.key.name: part for part in children}
    parts = [
        by_name.pop(field.name, None)
        or Part(jtu.GetAttrKey(field.name), getattr(node, field.name), False)
        for field in dataclasses.fields(node)
        if hasattr(node, field.name)
    ]
    return [*parts, *by_name.values()]


def walk(tree: Any) -> Iterator[Visit]:
    """Visit every place in `tree`, parents first."""
    pending: list[tuple[Path, Any, Role]] = [((), tree, True)]
    # The values keep temporary nodes alive, so that their ids stay theirs.
    ancestors: dict[int, tuple[Path, Any]] = {}
    while pending:
        path, value, role = pending.pop()
        while len(ancestors) > len(path):
            ancestors.popitem()
        if id(value) in ancestors and role is not False:
            raise ValueError(
                f"The tree has a cycle: {path_text(path)} is the same "
                f"{type(value).__name__} as {path_text(ancestors[id(value)][0])}. "
                "A pytree must be finite: refer to a parent by name or index."
            )
        if len(path) > MAX_DEPTH:
            raise _too_deep(path)
        parts = None if role is False else parts_of(value, role)
        yield Visit(path, value, role, parts)
        if parts:
            ancestors[id(value)] = path, value
            pending += [((*path, key), part, own) for key, part, own in reversed(parts)]


def refuse_endless(tree: Any, path: Path) -> Exception:
    """Give the error for a tree in which `path` went past the depth limit."""
    try:
        for _ in walk(tree):
            pass
    except ValueError as error:
        return error
    return _too_deep(path)


def _too_deep(path: Path) -> ValueError:
    return endless(f"The tree below {path_text(path[:8])}")


def suggestion(wanted: object, known: Iterable[object]) -> str:
    """Give a sentence that points from a misspelt name to the known ones."""
    import difflib  # Only errors need it.

    names = {str(name): name for name in known}
    if isinstance(wanted, str) and (close := difflib.get_close_matches(wanted, names, 1)):
        return f"Did you mean {names[close[0]]!r}?"
    listed = ", ".join(map(repr, itertools.islice(names.values(), 12)))
    return f"It has {listed or 'no parts'}{', ...' if len(names) > 12 else ''}."
