"""What the objects in some trees held at one moment, and what has changed since."""

import collections
import dataclasses
import itertools
import operator
import types
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from leafwise._core.fields import disposable_names, has_layout
from leafwise._core.leaves import is_enum, is_node
from leafwise._core.statics import freeze
from leafwise._core.traversal import parts_of
from leafwise._transforms._contents import (
    ABSENT,
    COLLECTIONS,
    WHOLE,
    contents,
    is_atom,
    items_of,
    writer,
)
from leafwise._transforms._graph import any_leaf, split


@dataclasses.dataclass(slots=True, eq=False)
class Spot:
    """One object, and where it was found."""

    value: Any
    twin: Any
    holder: "Spot | None"
    step: Any
    contents: dict[Any, Any]
    watched: bool

    @property
    def shared(self) -> bool:
        """Whether JAX passes this very object around, where it would copy a pytree."""
        return self.value is self.twin

    def lineage(self) -> list["Spot"]:
        """Give this spot, and then those that hold it."""
        found = [self]
        while found[-1].holder:
            found.append(found[-1].holder)
        return found

    def outermost_plain(self) -> "Spot | None":
        """Give the outermost watched object here or above that is shared and no pytree."""
        watched = itertools.takewhile(lambda spot: spot.watched, self.lineage())
        found = [spot for spot in watched if spot.shared and not is_node(spot.value)]
        return found[-1] if found else None

    def path(self, step: Any = WHOLE) -> str:
        """Spell the path to this object, or to its part at `step`."""
        text = ""
        for spot in self.lineage():
            if step is not WHOLE:
                is_item = issubclass(type(spot.value), COLLECTIONS)
                text = (f"[{step!r}]" if is_item else f".{step}") + text
            step = spot.step
        return f"{step}{text}".lstrip(".")


class Change(NamedTuple):
    """A new value at one step of an object, or new items if the step is `WHOLE`."""

    spot: Spot
    step: Any
    old: Any
    new: Any

    @property
    def path(self) -> str:
        """Where the change is."""
        return self.spot.path(self.step)

    def is_cache(self) -> bool:
        """Tell whether this is a `cached_property`, or the like, that no user would miss."""
        cls = type(self.spot.value)
        return not issubclass(cls, COLLECTIONS) and self.step in disposable_names(cls)

    def matters(self) -> bool:
        """Tell whether the new value differs in more than its identity."""
        is_same = self.step is not WHOLE and equivalent(self.old, self.new)
        return not (is_same or self.is_cache())

    def fills_a_memo(self) -> bool:
        """Tell whether this is inside a static value, and replaces nothing there."""
        if not self.spot.outermost_plain() and not any(
            map(_is_static, self.spot.lineage())
        ):
            return False
        if self.step is WHOLE:
            return type(self.new) is dict and all(
                self.new.get(key, ABSENT) is value for key, value in self.old.items()
            )
        # `self.count += 1` may start from a default of the class.
        default = getattr(type(self.spot.value), str(self.step), None)
        is_unset = default is None or hasattr(default, "__get__")
        return self.old is None or (self.old is ABSENT and is_unset)

    def undo(self) -> None:
        """Put the old value back."""
        writer(self.spot.value, self.step, self.old)(self.spot.value, self.step, self.old)


def has_fields(value: Any) -> bool:
    """Tell whether `value` is a pytree, and more than a container or a bound method."""
    return is_node(value) and not issubclass(type(value), (*COLLECTIONS, types.MethodType))


def _is_static(spot: Spot) -> bool:
    """Tell whether `spot` is the value of a static field."""
    parts = (
        parts_of(spot.holder.value) if spot.holder and has_fields(spot.holder.value) else ()
    )
    return any(part.value is spot.value and part.role is False for part in parts or ())


class Snapshot:
    """The objects in some named trees, holders first.

    Each root is `(name, tree, twin)`, where the twin is built from the same leaves. What the
    two have in common is shared: asking so needs no knowledge of how any class is flattened.

    `variables` says what to see of a function. Below one, only objects with fields and those
    in `also` become `spots`. The rest is `passed`: as under JAX, it is the function's own.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any, Any]],
        variables: Callable[[Any], dict[str, Any]] = lambda _: {},
        also: Container[int] = (),
    ) -> None:
        self.spots: dict[int, Spot] = {}
        self.passed: dict[int, Spot] = {}
        pending: Any = collections.deque((*root, None, True) for root in roots)
        while pending:
            step, value, twin, holder, kept = pending.popleft()
            if is_atom(value) or (value is twin and type(value) is np.ndarray):
                continue
            # `isinstance` also knows the weak proxy of a function.
            is_function = not is_node(value) and isinstance(value, types.FunctionType)
            kept = not is_function and (kept or id(value) in also or has_fields(value))
            if id(value) in self.spots or (id(value) in self.passed and not kept):
                continue
            parts = variables(value) if is_function else contents(value)
            spot = Spot(value, twin, holder, step, parts, kept)
            (self.spots if kept else self.passed)[id(value)] = spot
            twins = parts if spot.shared else {} if is_atom(twin) else contents(twin)
            pending += [(k, v, twins.get(k), spot, kept) for k, v in parts.items()]

    def changes(self) -> list[Change]:
        """List what has been assigned, added or removed."""
        return [change for spot in self.spots.values() for change in _changes_of(spot)]


def path_to(leaf: Any, named: Sequence[tuple[str, Any]]) -> str:
    """Spell the path to an array in named trees, or give `""`. This is slow, for errors."""
    found = [name for name, tree in named if holds(tree, lambda x: x is leaf)]
    for spot in Snapshot((name, tree, None) for name, tree in named).spots.values():
        found += [
            spot.path(k) for k, v in spot.contents.items() if holds(v, lambda x: x is leaf)
        ]
    return found[0] if found else ""


def holds(value: Any, test: Callable[[Any], bool]) -> bool:
    """Tell whether `value` passes `test`, or is an enum whose array does."""
    return any(map(test, leaves_of(value) if is_enum(value) else [value]))


def leaves_of(tree: Any) -> list[Any]:
    """Give the leaves of `tree`, but for its strings."""
    return split([tree], any_leaf)[0]


def _changes_of(spot: Spot) -> list[Change]:
    value, before, after = spot.value, spot.contents, contents(spot.value)
    if issubclass(type(value), COLLECTIONS):
        is_refilled = list(before) != list(after)
    else:  # Only the key of a static set or array shows what it holds.
        is_bulk = type(value) in (set, bytearray, np.ndarray) and not spot.shared
        is_refilled = is_bulk and freeze(value) != freeze(spot.twin)
    if is_refilled:
        return [Change(spot, WHOLE, items_of(value, before), items_of(value, after))]
    pairs = [(k, before.get(k, ABSENT), after.get(k, ABSENT)) for k in before | after]
    found = [Change(spot, step, old, new) for step, old, new in pairs if old is not new]
    # Another library's node may keep a cache beside what it shows to JAX.
    is_foreign = found and has_fields(value) and not has_layout(type(value))
    return [] if is_foreign and not spot.shared and equivalent(value, spot.twin) else found


def equivalent(old: Any, new: Any) -> bool:
    """Tell whether two values have the same structure, the same arrays and equal statics."""
    try:
        (ours, _, graph), (theirs, _, other) = split([old]), split([new])
        return graph == other and all(map(operator.is_, ours, theirs))
    except (AttributeError, TypeError, ValueError):  # What JAX now refuses has changed.
        return False
