"""What the objects in a tree held at one moment, and what has changed since."""

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from leafwise._compare import same_static
from leafwise._core.fields import disposable_names, has_layout
from leafwise._core.leaves import Key, is_container, is_jax_array, is_node, open_node
from leafwise._core.traversal import Path, flatten
from leafwise._transforms._contents import (
    ABSENT,
    bulk,
    captured,
    contents,
    is_atom,
    restore,
)

_MOST_OPAQUE_PARTS = 20_000  # An object that is no pytree may lead to half the process.


class Spot(NamedTuple):
    """One object in the tree."""

    value: Any
    path: Path
    parent: int
    opaque: bool
    """Whether JAX passes this very object around, where it would copy a pytree."""
    contents: dict[Key, Any]
    bulk: Any
    opened: Any
    """What JAX sees of another library's node, which may keep caches beside that."""


class Change(NamedTuple):
    """A new value at one key of an object, or new contents if `key` is `None`."""

    spot: Spot
    key: Key | None
    old: Any
    new: Any

    @property
    def path(self) -> Path:
        """Where the change is."""
        return self.spot.path if self.key is None else (*self.spot.path, self.key)

    def matters(self) -> bool:
        """Tell whether the new value differs in more than its identity."""
        return self.key is None or not equivalent(self.old, self.new)

    def fills_a_blank(self) -> bool:
        """Tell whether doing this again would change nothing, as with a lazy cache."""
        if self.key is None:
            return isinstance(self.new, (set, dict)) and set(self.old) < set(self.new)
        name = getattr(self.key, "name", "")
        if name.startswith("_") and type(self.new) is bool and self._comes_with_a_value():
            return True
        if self.old is ABSENT:  # `self.count += 1` may start from a default of the class.
            default = getattr(type(self.spot.value), name, None)
            return type(default) not in (int, float, complex)
        return self.old is None

    def _comes_with_a_value(self) -> bool:
        """Tell whether the object got a value that it lacked, as beside `_built = True`."""
        return any(
            self.spot.contents.get(key) is None and value is not None
            for key, value in contents(self.spot.value).items()
        )


class Snapshot:
    """The objects in `tree`, parents first.

    `twin` is another tree unflattened from the same leaves. What the two have in common is
    opaque: asking so needs no knowledge of how any class is flattened.
    """

    def __init__(self, tree: Any, twin: Any, *, closures: bool = False) -> None:
        self.spots: list[Spot] = []
        self.numbers: dict[int, int] = {}
        budget = _MOST_OPAQUE_PARTS
        pending: collections.deque[tuple[Any, Any, Path, int]] = collections.deque(
            [(tree, twin, (), -1)]
        )
        while pending:
            value, other, path, parent = pending.popleft()
            is_function = type(value) is types.FunctionType
            if (
                id(value) in self.numbers
                or is_atom(value)
                or (is_function and not closures)
            ):
                continue
            opaque = value is other
            if opaque and budget < (len(value) if is_container(value) else 1):
                continue
            parts = captured(value) if closures and opaque else contents(value)
            budget -= len(parts) * opaque
            others = parts if opaque else {} if is_atom(other) else contents(other)
            opened = open_node(value) if not opaque and _is_foreign(value) else None
            number = self.numbers[id(value)] = len(self.spots)
            self.spots.append(Spot(value, path, parent, opaque, parts, bulk(value), opened))
            pending += [(v, others.get(k), (*path, k), number) for k, v in parts.items()]

    def lineage(self, spot: Spot) -> Iterator[Spot]:
        """Give `spot`, and then the objects that hold it."""
        yield spot
        while spot.parent >= 0:
            spot = self.spots[spot.parent]
            yield spot

    def changes(self) -> list[Change]:
        """List what has been assigned, added or removed."""
        return [change for spot in self.spots for change in _changes_of(spot)]

    def restore_opaque(self) -> None:
        """Undo the changes to objects that belong to the caller."""
        for spot in self.spots:
            if spot.opaque and _changes_of(spot):
                restore(spot.value, spot.contents, spot.bulk)


def _is_foreign(value: Any) -> bool:
    return is_node(value) and not (is_container(value) or has_layout(type(value)))


def _changes_of(spot: Spot) -> list[Change]:
    if bulk(spot.value) != spot.bulk:
        return [Change(spot, None, spot.bulk, spot.value)]
    before, after = spot.contents, contents(spot.value)
    pairs = [(k, before.get(k, ABSENT), after.get(k, ABSENT)) for k in before | after]
    found = [Change(spot, key, old, new) for key, old, new in pairs if old is not new]
    if found and not spot.opaque:
        caches = disposable_names(type(spot.value))
        found = [
            change for change in found if getattr(change.key, "name", None) not in caches
        ]
    if found and spot.opened:
        with contextlib.suppress(Exception):  # A node that JAX now refuses has changed.
            _, children, treedef = open_node(spot.value)
            if treedef == spot.opened[2] and equivalent(children, spot.opened[1]):
                return []
    return found


def equivalent(old: Any, new: Any) -> bool:
    """Tell whether two values have the same structure, the same arrays and equal statics."""
    try:
        (ours, form), (theirs, other_form) = flatten(old), flatten(new)
        return form == other_form and all(
            a is b or not (is_jax_array(a) or is_jax_array(b) or not same_static(a, b))
            for a, b in zip(ours, theirs, strict=True)
        )
    except (AttributeError, TypeError, ValueError):
        return False
