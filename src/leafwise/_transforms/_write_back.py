"""Do to the caller's own objects what a traced function did to their copies."""

import collections
import contextlib
import enum
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax.tree_util as jtu

from leafwise._core.fields import cached_names, declared_fields
from leafwise._core.leaves import (
    Key,
    is_array,
    is_container,
    is_enum,
    is_jax_array,
    is_node,
    is_traced,
    open_node,
    step_of,
)
from leafwise._core.statics import compared_fields, freeze, is_frozen, thaw
from leafwise._core.traversal import flatten
from leafwise._transforms._contents import (
    ABSENT,
    IMMUTABLE,
    contents,
    reader,
    refill,
    writer,
)
from leafwise._transforms._snapshot import Change, Snapshot, Spot
from leafwise._transforms._watch import Watch, parameter_names, spelled

_Write = tuple[Callable[[Any, Any, Any], None], int, Any, int]
"""A function that stores, the holder's slot, a step, and the value's slot."""


class Script:
    """Finds the caller's objects, builds the new values, writes them, and gives the result.

    It works on a list of slots. The call is the first, and the arrays that the compiled
    code gave are the last, in reverse. A script holds no tracer and no argument's array.
    """

    def __init__(self, name: str, parameters: list[str]) -> None:
        self.name = name
        self.parameters = parameters
        self.size = 1
        self.reads: list[tuple[int, Callable[[Any, Any], Any], int, Any]] = []
        self.builds: list[tuple[int, Callable[[list[Any]], Any], list[int]]] = []
        self.writes: list[_Write] = []
        self.refreshes: list[tuple[Callable[[Any, Any], Any], _Write]] = []
        self.paths: dict[int, Any] = {}
        self.mutable: list[int] = []
        self.changed: set[int] = set()
        self.result = 0

    def __call__(self, arrays: list[Any], call: Any) -> Any:
        slots = self.checked_slots(call)
        slots += reversed(arrays)
        for slot, build, parts in self.builds:
            slots[slot] = build([slots[part] for part in parts])
        writes = self.writes
        if self.refreshes:
            writes = writes + [
                write
                for read, write in self.refreshes
                if _was_donated(read(slots[write[1]], write[2]))
            ]
        for store, holder, step, value in writes:
            store(slots[holder], step, slots[value])
        return slots[self.result]

    def _slots(self, call: Any) -> list[Any]:
        slots = [call] * self.size
        try:
            for slot, read, holder, step in self.reads:
                slots[slot] = read(slots[holder], step)
        except (AttributeError, LookupError, TypeError):
            raise TypeError(
                f"{self.name} can't write back to {self._spell(slot)}, which only a copy of "
                "its argument has. Leave out mutate=True, and return the changed object."
            ) from None
        return slots

    def _spell(self, slot: int) -> str:
        return spelled(self.paths[slot], self.parameters)

    def _repeats(self, slots: list[Any]) -> bool:
        return len({id(slots[slot]) for slot in self.mutable}) < len(self.mutable)

    def has_an_object_twice(self, call: Any) -> bool:
        """Tell whether two places in `call` hold the same mutable object."""
        return self._repeats(self._slots(call))

    def checked_slots(self, call: Any) -> list[Any]:
        """Find the caller's objects, and refuse if one that is changed comes twice."""
        slots = self._slots(call)
        if self._repeats(slots):
            first: dict[int, int] = {}
            for slot in self.mutable:
                other = first.setdefault(id(slots[slot]), slot)
                if other != slot and not self.changed.isdisjoint((slot, other)):
                    raise ValueError(
                        f"{self._spell(other)} and {self._spell(slot)} are the same "
                        f"{type(slots[slot]).__name__}, and {self.name} changes it, but would "
                        "see two separate copies. Pass it once, or make one a copy.deepcopy."
                    )
        return slots


def _was_donated(value: Any) -> bool:
    leaves = [value] if is_jax_array(value) else flatten(value)[0]
    return any(is_jax_array(x) and not is_traced(x) and x.is_deleted() for x in leaves)


class Scribe:
    """Writes a `Script` while tracing. `arrays` are what the compiled code must give.

    With `in_place`, the result and the new values refer to the caller's own objects. Without,
    they do so only for static values.
    """

    def __init__(self, watch: Watch, arrays: Iterable[Any], *, in_place: bool) -> None:
        self._watch = watch
        self._before = watch.before
        self._in_place = in_place
        self.script = Script(watch.name, parameter_names(watch.function))
        self.arrays = list(arrays)
        # Each value is held, so that its `id` stays its own.
        self._slots = {id(x): (-1 - i, x) for i, x in enumerate(self.arrays)}
        self._found = {id(watch.call): 0}

    def _new_slot(self) -> int:
        self.script.size += 1
        return self.script.size - 1

    def _find(self, spot: Spot) -> int:
        """Give the slot for the caller's counterpart of an object."""
        if id(spot.value) not in self._found:
            holder, key = self._find(self._before.spots[spot.parent]), spot.path[-1]
            slot = self._found[id(spot.value)] = self._new_slot()
            self.script.reads.append((slot, reader(key), holder, step_of(key)))
            self.script.paths[slot] = spot.path
        return self._found[id(spot.value)]

    def _callers(self, value: Any) -> Spot | None:
        """Give the spot of `value`, if the caller's own object is to stand for it."""
        if (number := self._before.numbers.get(id(value))) is None:
            return None
        spot = self._before.spots[number]
        if spot.opaque:
            is_inside = self._before.spots[spot.parent].opaque
            return None if is_inside or len(spot.path) == 1 else spot
        return spot if self._in_place and not issubclass(type(value), IMMUTABLE) else None

    def slot_of(self, value: Any) -> int:
        """Give the slot that will hold `value`. What is one object now stays one."""
        if id(value) not in self._slots:
            self._slots[id(value)] = self._make(value), value
        return self._slots[id(value)][0]

    def _make(self, value: Any) -> int:
        if is_jax_array(value):
            self.arrays.append(value)
            return -len(self.arrays)
        if spot := self._callers(value):
            return self._find(spot)
        if type(value) in (dict, collections.defaultdict):  # JAX would sort the keys.
            blank = value.copy()
            blank.clear()
            return self._build(functools.partial(_dict, blank, list(value)), value.values())
        if not is_node(value) or _is_member(value):
            return self._build(functools.partial(_thawed, freeze(value)), ())
        _, children, treedef = open_node(value)
        slot = self._build(treedef.unflatten, children)
        if not issubclass(type(value), IMMUTABLE) and not is_container(value):
            copy = treedef.unflatten(children)
            for key, part in contents(value).items() if copy is not value else ():
                if self._callers(part) and not any(part is child for child in children):
                    self._write(slot, key, part)  # A static field, which is in the treedef.
        return slot

    def _build(self, build: Callable[[list[Any]], Any], parts: Iterable[Any]) -> int:
        slots = list(map(self.slot_of, parts))
        self.script.builds.append((slot := self._new_slot(), build, slots))
        return slot

    def _write(self, holder: int, key: Key, value: Any) -> None:
        slot = 0 if value is ABSENT else self.slot_of(value)
        self.script.writes.append((writer(key, value), holder, step_of(key), slot))

    def repeat(self, changes: list[Change]) -> None:
        """Have the script make these changes, and look out for an object that comes twice."""
        for spot, key, _, new in changes:
            holder = self._find(spot)
            self.script.changed.add(holder)
            if key is not None:
                self._write(holder, key, new)
                continue
            if isinstance(new, dict):
                new = dict(new)
            elif isinstance(new, (list, collections.deque)):
                new = list(new)
            else:
                new = new.copy()
            self.script.writes.append((refill, holder, None, self.slot_of(new)))
        for spot in self._copies():
            if _is_reordered(spot):
                self.script.changed.add(holder := self._find(spot))
                self.script.writes.append((_reorder, holder, tuple(spot.value), 0))
            if not is_frozen(type(spot.value)) or any(c.spot is spot for c in changes):
                self.script.mutable.append(self._find(spot))
        self._drop_caches()

    def _drop_caches(self) -> None:
        """Have the script drop the cached properties of changed objects and their owners.

        Copies start without cached values, so no trace shows which the function would drop.
        """
        stale = {
            self._find(owner): owner
            for spot in self._before.spots
            if self._found.get(id(spot.value)) in self.script.changed
            for owner in self._before.lineage(spot)
        }
        for holder, owner in stale.items():
            cls = type(owner.value)
            for name in cached_names(cls) - {field.name for field in declared_fields(cls)}:
                self.script.writes.append((_drop_cache, holder, name, 0))

    def _copies(self) -> list[Spot]:
        """List the objects in the arguments that were copied, and can be assigned to."""
        spots = [spot for spot in self._before.spots if not spot.opaque]
        own = [
            spot for spot in spots if spot.path[1:] or (spot.path and not spot.path[0].idx)
        ]
        return [spot for spot in own if self._callers(spot.value)]

    def refresh(self, donated: Iterable[Any], changes: list[Change]) -> None:
        """Have the script put back the donated arrays that the function left as they were."""
        gifts = set(map(id, donated))
        written = {(id(change.spot), change.key) for change in changes}

        def holds_gift(value: Any) -> bool:
            if issubclass(type(value), IMMUTABLE):
                return any(map(holds_gift, contents(value).values()))
            return id(flatten(value)[0][0] if is_enum(value) else value) in gifts

        for spot in self._copies():
            for key, value in spot.contents.items():
                if written.isdisjoint([(id(spot), key), (id(spot), None)]):
                    if holds_gift(value):
                        holder, slot = self._find(spot), self.slot_of(value)
                        write = writer(key, value), holder, step_of(key), slot
                        self.script.refreshes.append((reader(key), write))


def _is_reordered(spot: Spot) -> bool:
    """Tell whether a dict has another order than writing its changes key by key gives."""
    if not issubclass(type(spot.value), dict):
        return False
    now = contents(spot.value)
    return list(now) != [key for key in spot.contents | now if key in now]


def _reorder(holder: Any, keys: tuple[Any, ...], _: Any) -> None:
    for key in keys:
        holder[key] = holder.pop(key)


def _drop_cache(holder: Any, name: str, _: Any) -> None:
    with contextlib.suppress(AttributeError):  # It was never read.
        object.__delattr__(holder, name)


def _is_member(value: Any) -> bool:
    return isinstance(type(value), enum.EnumType) and value.name in type(value).__members__


def _dict(blank: dict[Any, Any], keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    return blank | dict(zip(keys, values, strict=True))


def _thawed(entry: Any, _: Any) -> Any:
    return thaw(entry)


@jtu.register_static
class OwnStatics:
    """Goes with the result of a branch or a loop, and gives it the caller's own statics.

    A cached trace has the statics of an earlier call, which are only equal to these.
    """

    def __init__(self, watch: Watch, result: Any, after: Snapshot) -> None:
        self._script: Script | None = None
        if returns_a_lookalike(watch.before, after):
            leaves = flatten(result)[0]
            self._is_array = list(map(is_array, leaves))
            scribe = Scribe(watch, filter(is_array, leaves), in_place=False)
            scribe.script.result = scribe.slot_of(result)
            self._script = scribe.script

    def model(self, result: Any, *args: Any) -> Any:
        """Give a tree like `result` with the statics of `args`, or `None` if it has none."""
        if self._script is None:
            return None
        arrays = itertools.compress(flatten(result)[0], self._is_array)
        return self._script(list(arrays), (None, args, None))

    # JAX compares the structures of the branches' results, of which this is a part.
    def __eq__(self, other: object) -> bool:
        return type(other) is OwnStatics

    def __hash__(self) -> int:
        return 0


def returns_a_lookalike(before: Snapshot, after: Snapshot) -> bool:
    """Tell whether the result holds a static value that a later call's may equal, yet not be."""
    return any(
        spot.opaque
        and len(spot.path) > 1
        and id(spot.value) in after.numbers
        and _equals_loosely(type(spot.value))
        for spot in before.spots
    )


def _equals_loosely(cls: Any) -> bool:
    if cls.__eq__ is object.__eq__ or issubclass(cls, (tuple, frozenset, slice, range)):
        return False
    compared = compared_fields(cls) if is_frozen(cls) else None
    return compared is None or [key for _, key in compared] != [None] * len(
        declared_fields(cls)
    )
