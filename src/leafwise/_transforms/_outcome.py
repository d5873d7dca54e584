"""Give the caller what a function returned, and do to its objects what was done to copies."""

import dataclasses
import functools
import itertools
import types
from collections.abc import Collection, Sequence
from typing import Any

from leafwise._core.fields import has_layout
from leafwise._core.leaves import is_array, is_jax_array, is_node
from leafwise._core.statics import freeze
from leafwise._core.support import cached_names
from leafwise._transforms._callables import take_apart
from leafwise._transforms._contents import ABSENT, contents, read, write
from leafwise._transforms._graph import Program, build, leaves_of, members_in, split
from leafwise._transforms._snapshot import Change, Spot
from leafwise._transforms._watch import Watch, hand_back


class Outcome:
    """What one trace did, to be repeated for each call. It holds no array and no argument."""

    def __init__(self, program: Program, result: int, writes: list[Any]) -> None:
        self._program, self._result, self._writes = program, result, writes

    def __call__(self, objects: list[Any], arrays: Sequence[Any], outputs: Any) -> Any:
        """Give the result, from a call's objects and arrays and what the compiled code gave."""
        slots = self._program.run([*objects, *arrays, *outputs])
        for holder, step, value in self._writes:
            write(slots[holder], step, slots[value])
        return slots[self._result]


def record(
    watch: Watch,
    result: Any,
    changes: Sequence[Change] = (),
    inputs: Sequence[Any] = (),
    donated: Collection[int] | None = None,
    placed: bool = False,
    is_dynamic: Any = is_array,
    **how: Any,
) -> tuple[Outcome, list[Any]]:
    """Give the outcome that makes `changes` and gives `result`, and the outputs that it needs.

    The outputs start with the leaves that `split` finds in `result`. For a step in place,
    `inputs` are its arrays, and `donated` the positions of those that the call deletes. There,
    an argument that is returned needs no outputs, unless they are `placed` by `out_shardings`.
    """
    in_place = donated is not None
    given = {id(x): i for i, x in enumerate(inputs)}
    deleted = {id(inputs[i]) for i in donated or ()}
    callers = _callers(watch, in_place)
    writes = [(c.spot, c.step, c.new) for c in changes] + _stale_caches(changes)
    writes += _refills(callers, deleted) if deleted else ()
    trees = [result, *(value for _, _, value in writes)]
    if in_place:  # A member stays a member, since it may be assigned to a static field.
        whole = members_in(trees).union(callers)
    else:  # Each array of the result is an output, at the same position in every branch.
        whole = {i for i, spot in callers.items() if not _has_leaves(spot.value)}
    leaves, made, graph = split(trees, is_dynamic, whole=whole, **how)

    returned = split([result], is_dynamic, whole=() if placed else whole, **how)[0]
    outputs = [leaf for leaf in returned if id(leaf) not in whole]
    count, computed = len(outputs), {id(x): i for i, x in enumerate(outputs)}
    for leaf in filter(is_jax_array, leaves) if in_place else ():
        if id(leaf) not in computed and (id(leaf) in deleted or id(leaf) not in given):
            computed[id(leaf)] = len(outputs)
            outputs.append(leaf)
    first_input = len(watch.objects)
    first_output = first_input + len(inputs)
    program = Program(first_output + len(outputs))
    found = {id(x): i for i, x in enumerate(watch.objects)}
    positions = itertools.count()

    def find(spot: Any) -> int:
        """Give the slot of the caller's counterpart of an object."""
        if id(spot.value) not in found:  # Such as a list in a static field.
            step = functools.partial(read, spot.step)
            found[id(spot.value)] = program.add(step, [find(spot.holder)])
        return found[id(spot.value)]

    def slot_of(leaf: Any) -> int:
        if id(leaf) in callers and id(leaf) in whole:
            return find(callers[id(leaf)])
        if not in_place and (position := next(positions)) < count:
            return first_output + position
        old, new = given.get(id(leaf)), computed.get(id(leaf))
        if new is None:  # Such as a NumPy table in a memo, or an array that has only moved.
            return program.add_static(freeze(leaf)) if old is None else first_input + old
        if old is None or new < count:
            return first_output + new
        return program.add(_unless_on_host, [first_input + old, first_output + new])

    (root, *slots), objects = program.add_graph(graph, list(map(slot_of, leaves)))
    stores = [(find(w[0]), w[1], slot) for w, slot in zip(writes, slots, strict=True)]
    # A static field of a new object would have the first call's value, which is only equal.
    for node, slot in zip(made, objects, strict=True):
        if is_node(node) and (has_layout(type(node)) or dataclasses.is_dataclass(node)):
            own = [(k, x) for k, x in contents(node).items() if id(x) in callers]
            stores += [(slot, name, find(callers[id(part)])) for name, part in own]
    return Outcome(program, root, stores), outputs


def _callers(watch: Watch, in_place: bool) -> dict[int, Spot]:
    """Find the objects in the arguments for which the caller's own must stand, by `id`."""
    arguments, found = set(map(id, watch.objects)), {}
    for spot in watch.before.spots.values():
        cls: Any = type(spot.value)
        if issubclass(cls, tuple | types.MethodType):
            continue
        if not spot.shared and in_place:
            found[id(spot.value)] = spot
        # A later call has the same key only with the very same object, or an equal one.
        elif spot.shared and spot.watched and cls.__eq__ is not object.__eq__:
            outermost = [each for each in spot.lineage() if each.shared][-1]
            if any(id(each.value) in arguments for each in outermost.lineage()):
                found[id(outermost.value)] = outermost
    return found


def _stale_caches(changes: Sequence[Change]) -> list[tuple[Spot, str, Any]]:
    """List the cached properties of the changed objects and their holders, to be deleted.

    Copies start without cached values, so no trace shows which the function would drop.
    """
    stale = dict.fromkeys(spot for change in changes for spot in change.spot.lineage())
    return [(s, name, ABSENT) for s in stale for name in cached_names(type(s.value))]


def _refills(callers: dict[int, Spot], deleted: set[int]) -> list[tuple[Spot, Any, Any]]:
    """List the donated arrays that the function left in their places, to be put back."""
    return [
        (spot, step, value)
        for spot in callers.values()
        for step, value in contents(spot.value).items()
        # An object is refilled itself. A tuple or an enum is replaced.
        if id(value) not in callers
        and value is spot.contents.get(step)
        and not deleted.isdisjoint(map(id, leaves_of(value)))
    ]


def _unless_on_host(pair: list[Any]) -> Any:
    # Donation leaves a NumPy array alone, and JAX's copy of it may have fewer digits.
    return pair[1] if is_jax_array(pair[0]) else pair[0]


def _has_leaves(value: Any) -> bool:
    return is_node(value) and bool(leaves_of(value))


def call_watched(function: Any, copy: Any, objects: list[Any], repair: str = "") -> Watch:
    """Call `function` now, as `Watch` describes. `objects` are the originals of the copies."""
    watch = Watch(function, copy)
    if memos := watch.refuse_lost(repair):
        record(watch, None, memos)[0](objects, (), ())
    return watch


def call_on_copies(fun: Any, args: Any, kwargs: Any = None, assigned: Any = None) -> Any:
    """Call `fun` on copies of its arguments, and refuse an assignment that would be lost.

    A transform that calls `hand_back` itself gives a dict, to be filled with `Watch.assigned`.
    """
    function, owner = take_apart(fun)
    leaves, objects, graph = split((owner, tuple(args), kwargs))
    watch = call_watched(function, lambda: build(graph, leaves), objects)
    if assigned is None:
        return hand_back(objects, watch.result, watch.assigned)
    assigned.update(watch.assigned)
    return watch.result
