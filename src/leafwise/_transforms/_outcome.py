"""Give the caller what a function returned, and do to its objects what was done to copies."""

import dataclasses
import enum
import itertools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

from leafwise._core.fields import declared_fields, has_layout
from leafwise._core.leaves import is_array, is_jax_array, is_node
from leafwise._core.statics import compared_fields, freeze, is_frozen
from leafwise._core.support import cached_names
from leafwise._transforms._contents import ABSENT, WHOLE, contents, reader, writer
from leafwise._transforms._graph import Program, any_leaf, build, split
from leafwise._transforms._per_function import take_apart
from leafwise._transforms._snapshot import Change, Spot, holds
from leafwise._transforms._watch import Watch


class Outcome:
    """What one trace did, to be repeated for each call. It holds no array and no argument."""

    def __init__(self, program: Program, result: int, writes: list[Any]) -> None:
        self._program, self._result, self._writes = program, result, writes

    def __call__(self, objects: list[Any], arrays: Sequence[Any], outputs: Any) -> Any:
        """Give the result, from a call's objects and arrays and what the compiled code gave."""
        slots = self._program.run([*objects, *arrays, *outputs])
        for store, holder, step, value in self._writes:
            store(slots[holder], step, slots[value])
        return slots[self._result]


def record(
    watch: Watch,
    result: Any,
    changes: Sequence[Change] = (),
    inputs: Sequence[Any] = (),
    donated: Collection[int] | None = None,
    is_dynamic: Callable[[Any], bool] = is_array,
    **how: bool,
) -> tuple[Outcome, list[Any]]:
    """Give the outcome that makes `changes` and gives `result`, and the outputs that it needs.

    The outputs start with the leaves of `split([result], is_dynamic, **how)`. For a step in
    place, `inputs` are its arrays, and `donated` the positions of those that the call deletes.
    """
    in_place = donated is not None
    callers = _callers(watch, in_place)
    writes = [(c.spot, c.step, c.new) for c in changes] + _stale_caches(changes)
    if donated:
        writes += _refills(callers, changes, {id(inputs[i]) for i in donated})
    values = [None if value is ABSENT else value for _, _, value in writes]
    outputs = split([result], is_dynamic, **how)[0]
    whole = set(callers)
    if in_place:  # A member stays a member, since it may be assigned to a static field.
        whole.update(map(id, filter(_is_member, split([result, *values], any_leaf)[1])))
    leaves, made, graph = split([result, *values], is_dynamic, whole=whole, **how)

    given = {id(x): i for i, x in enumerate(inputs)}
    count, computed = len(outputs), {id(x): i for i, x in enumerate(outputs)}
    for leaf in filter(is_jax_array, leaves) if in_place else ():
        is_kept = id(leaf) in given and given[id(leaf)] not in (donated or ())
        if not is_kept and computed.setdefault(id(leaf), len(outputs)) == len(outputs):
            outputs.append(leaf)
    first_input = len(watch.objects)
    first_output = first_input + len(inputs)
    program = Program(first_output + len(outputs))
    found = {id(x): i for i, x in enumerate(watch.objects)}
    positions = itertools.count()

    def find(spot: Any) -> int:
        """Give the slot of the caller's counterpart of an object."""
        if id(spot.value) not in found:  # Such as a list in a static field.
            read = reader(spot.holder.value)
            step = spot.step
            found[id(spot.value)] = program.add(
                lambda x: read(x[0], step), [find(spot.holder)]
            )
        return found[id(spot.value)]

    def slot_of(leaf: Any) -> int:
        if id(leaf) in callers:
            return find(callers[id(leaf)])
        if not in_place and (position := next(positions)) < count:
            return first_output + position
        old, new = given.get(id(leaf)), computed.get(id(leaf))
        if old is not None and new is not None and new >= count:
            return program.add(_unless_on_host, [first_input + old, first_output + new])
        if new is not None:
            return first_output + new
        return program.add_static(freeze(leaf)) if old is None else first_input + old

    (root, *slots), objects = program.add_graph(graph, list(map(slot_of, leaves)))
    stores = [
        (writer(spot.value, step, value), find(spot), step, slot)
        for (spot, step, value), slot in zip(writes, slots, strict=True)
    ]
    # A static field of a new object would have the first call's value, or a copy of it.
    for node, slot in zip(made, objects, strict=True):
        if has_layout(type(node)) or dataclasses.is_dataclass(type(node)):
            stores += [
                (writer(node, name, part), slot, name, find(callers[id(part)]))
                for name, part in contents(node).items()
                if id(part) in callers and is_node(node)
            ]
    return Outcome(program, root, stores), outputs


def _callers(watch: Watch, in_place: bool) -> dict[int, Spot]:
    """Find the objects in the arguments for which the caller's own must stand, by `id`."""
    arguments, found = set(map(id, watch.objects)), {}
    for spot in watch.before.spots.values():
        if (
            not spot.shared
            and in_place
            and not isinstance(spot.value, tuple | types.MethodType)
        ):
            found[id(spot.value)] = spot
        elif spot.shared and _equals_others(type(spot.value)):
            lineage = spot.lineage()
            outermost = [each for each in lineage if each.shared][-1]
            if any(id(each.value) in arguments for each in outermost.lineage()):
                found[id(outermost.value)] = outermost
    return found


def _equals_others(cls: Any) -> bool:
    """Tell whether a later call's static may have the same key, and yet not be as good."""
    if cls.__eq__ is object.__eq__ or cls.__module__ == "builtins":
        return False
    # Other libraries compare their static fields with `==`, which may leave out a field.
    return not is_frozen(cls) or len(compared_fields(cls) or ()) < len(declared_fields(cls))


def _stale_caches(changes: Sequence[Change]) -> list[tuple[Spot, str, Any]]:
    """List the cached properties of the changed objects and their holders, to be deleted.

    Copies start without cached values, so no trace shows which the function would drop.
    """
    stale = {spot: type(spot.value) for change in changes for spot in change.spot.lineage()}
    return [
        (spot, name, ABSENT)
        for spot, cls in stale.items()
        for name in cached_names(cls) - {field.name for field in declared_fields(cls)}
    ]


def _refills(
    callers: dict[int, Spot], changes: Sequence[Change], donated: set[int]
) -> list[tuple[Spot, Any, Any]]:
    """List the donated arrays that the function left as they were, to be put back."""
    written = {(change.spot, change.step) for change in changes}

    def holds_donated(value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(holds_donated, value))
        return holds(value, lambda leaf: id(leaf) in donated)

    return [
        (spot, step, value)
        for spot in callers.values()
        for step, value in spot.contents.items()
        if written.isdisjoint([(spot, step), (spot, WHOLE)]) and holds_donated(value)
    ]


def _unless_on_host(pair: list[Any]) -> Any:
    # Donation leaves a NumPy array alone, and JAX's copy of it may have fewer digits.
    return pair[1] if is_jax_array(pair[0]) else pair[0]


def _is_member(value: Any) -> bool:
    return (
        isinstance(type(value), enum.EnumType) and value._name_ in type(value).__members__
    )


def call_watched(function: Any, copy: Callable[[], Any], objects: list[Any]) -> Any:
    """Call `function` now, as `Watch` describes. `objects` are the originals of the copies."""
    watch = Watch(function, copy, once=False)
    result, memos = watch.run(), watch.memos()
    watch.refuse_lost(result, memos)
    if memos:
        record(watch, None, memos)[0](objects, (), ())
    return result


def call_on_copies(fun: Any, args: Any, kwargs: Any = None) -> Any:
    """Call `fun` on copies of its arguments, and refuse an assignment that would be lost."""
    function, owner = take_apart(fun)
    leaves, objects, graph = split((owner, tuple(args), kwargs), any_leaf)
    return call_watched(function, lambda: build(graph, leaves), objects)
