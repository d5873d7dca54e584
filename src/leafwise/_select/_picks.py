"""Find the places that a selector function picks on the real tree.

On the real tree it gives objects, and one object, such as `False`, may be in many places.
So it also runs on copies that hold twins there. Places are accepted if all the runs agree.

A guess is a place, or a list of guesses.
"""

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import jax

from leafwise._core.leaves import is_node, path_text
from leafwise._core.traversal import steps_of
from leafwise._select._by_name import ByName
from leafwise._select._places import Place, has_parts, is_listing, search
from leafwise._select._recorder import (
    ChangeError,
    Notes,
    Record,
    StandIn,
    ValueUsedError,
    record_of,
)
from leafwise._select._twins import MakeTwin, cheap_twin, faithful_twin, with_twins
from leafwise._text import brief

Function = Callable[[Any], Any]

_EMPTY = ()  # Python has only one, so a tree that holds it can't claim it.


class _Listing(list[Any]):
    """Results that a selector listed, as opposed to a list in the tree."""


class _StrayError(Exception):
    """A selector gave its one argument, which is no part of the tree."""


def picked_places(root: Place, function: Function) -> tuple[list[Place], bool]:
    """Give the places that `function` picks below `root`, and whether it listed them."""
    notes = Notes()
    guess, failure = _recorded(root, function, notes)
    try:
        picks = _real_picks(root, function, _listed(guess or []), notes.records)
    except Exception as error:
        if failure is not None and repr(failure.__cause__) == repr(error):
            raise failure from None  # The same mistake, with its path.
        raise
    if guess is None or not picks.confirm(guess, cheap_twin):
        if isinstance(failure, ValueUsedError) and not picks.are_listed():
            if not notes.used_switch:
                raise failure
        try:
            guess = picks.locate()
        except _StrayError as stray:
            if isinstance(failure, _StrayError) and id(failure.args[0]) in notes.strays:
                raise notes.strays[id(failure.args[0])][1] from None
            raise TypeError(
                f"The selector gave {brief(stray.args[0])}, which is no part of the tree "
                "that it was given. Write it like `lambda m: (m.rate, m.layers[0])`."
            ) from None
    return _listed(guess), type(guess) is not Place


def _real_picks(
    root: Place, function: Function, guessed: list[Place], records: Container[type]
) -> "_Picks":
    """Run on the real tree. If that fails, the function may take fields by name."""
    try:
        return _Picks(root, function, guessed, records)
    except Exception:
        trial = ByName(function, root, records)
        with contextlib.suppress(Exception):
            trial(root.value)
        if not trial.indexed:
            raise
    # `type` tells a proxy from its instance, so only the classes that need one get it.
    return _Picks(root, ByName(function, root, records, trial.indexed), guessed, records)


def _recorded(
    root: Place, function: Function, notes: Notes
) -> tuple[Any, Exception | None]:
    """Run on a stand-in. Give the guess, or else what was raised."""

    def place_of(value: Any) -> Place | None:
        return record_of(value).place if type(value) is StandIn else None

    try:
        return _parsed(function(StandIn(Record(root, notes))), place_of), None
    except ChangeError:
        raise
    except Exception as error:
        return None, error


class _Picks:
    """What a selector gives on the real tree, and the places that hold each object."""

    def __init__(
        self,
        root: Place,
        function: Function,
        guessed: list[Place],
        records: Container[type],
    ) -> None:
        self._root, self._function = root, function
        self._holders: dict[int, list[Place]] = {id(place.value): [] for place in guessed}
        for place, _ in search(root, lambda _: False, records):
            self._holders.setdefault(id(place.value), []).append(place)
        self._real = _settled(function(root.value), self._holders)

    def are_listed(self) -> bool:
        """Tell whether the result is a list of the selector's own making."""
        return type(self._real) is _Listing or self._real is _EMPTY

    def confirm(self, guess: Any, twin: MakeTwin) -> bool:
        """Tell whether the selector takes its result from the guessed places."""
        pairs = _paired(guess, self._real)
        if not pairs:
            return pairs is not None
        wrapped = [(place, value) for place, value in pairs if value is not place.value]
        if not all(_may_wrap(value, place.value) for place, value in wrapped):
            return False
        opaque = {id(place.value) for place, _ in wrapped}
        chosen = [place for place, _ in pairs]
        result, twins = self._run(
            chosen, lambda v: object() if id(v) in opaque else twin(v)
        )
        again = _paired(guess, result)
        if not twins or again is None or any(twins[p] is not value for p, value in again):
            return False
        return not self._takes_from_rival(chosen, twin)

    def _takes_from_rival(self, chosen: list[Place], twin: MakeTwin) -> bool:
        """Try twins in the other places of the chosen objects, such as the other `None`s.

        This finds out `m.a if m.a is not None else m.b`, which a twin at `a` misleads.
        """
        taken = {steps_of(place.path) for place in chosen}
        rivals = [p for p in self._sharing(chosen) if steps_of(p.path) not in taken]
        result, twins = self._run(rivals, twin)
        marks = set(map(id, twins.values()))
        return any(id(value) in marks for value in _items_in(result))

    def locate(self) -> Any:
        """Give the guess from a run in which every place of a picked object has a twin."""
        held = _parsed(self._real, lambda v: next(iter(self._holders.get(id(v), ())), None))
        places = self._sharing(_listed(held))
        if not places:
            return held
        for twin in (cheap_twin, faithful_twin):
            guess = self._guess(places, twin)
            if guess is not None and self.confirm(guess, twin):
                return guess
        raise TypeError(
            f"The selector gave {brief(places[0].value)}, as at {path_text(places[0].path)}, "
            "but it is unclear from where. It may test that object with `is` or `type`, "
            "or give another result each time it runs. Use tree.find with a predicate, "
            "or test the tree outside the selector."
        )

    def _guess(self, places: list[Place], twin: MakeTwin) -> Any:
        result, twins = self._run(places, twin)
        by_twin = {id(value): place for place, value in twins.items()}
        try:
            return _parsed(result, lambda value: by_twin.get(id(value))) if twins else None
        except _StrayError as stray:
            # An object that got past its twins is a constant, or comes from a closure.
            if any(place.value is stray.args[0] for place in places):
                raise
            return None

    def _sharing(self, places: list[Place]) -> list[Place]:
        """List every place that holds the same object as one of `places`."""
        held = dict.fromkeys(id(place.value) for place in places)
        return [place for value in held for place in self._holders.get(value, ())]

    def _run(self, places: list[Place], twin: MakeTwin) -> tuple[Any, dict[Place, Any]]:
        """Give the result on a copy with twins at `places`, and the twins; none if it fails."""
        if not places:
            return None, {}
        try:
            copied, twins, new = with_twins(self._root, places, twin)
            result = self._function(copied)
            return _settled(result, new.union(self._holders)), twins
        except Exception:  # The real run passed, so the twins are to blame.
            return None, {}


def _may_wrap(given: Any, part: Any) -> bool:
    """Tell whether `given` may be `part` in a new wrapper, as Flax's `FrozenDict` gives."""
    if not (has_parts(given) and is_node(given) and is_node(part)):
        return False
    ours, theirs = jax.tree.leaves(given), jax.tree.leaves(part)
    return list(map(id, ours)) == list(map(id, theirs))


def _settled(result: Any, parts: Container[int]) -> Any:
    """Run the iterators in a result, but leave alone the tree's `parts`, given by `id`."""
    if id(result) in parts or not is_listing(result):
        return result
    return _Listing(_settled(item, parts) for item in result)


def _items_in(result: Any) -> Iterator[Any]:
    if type(result) is _Listing:
        for item in result:
            yield from _items_in(item)
    else:
        yield result


def _parsed(result: Any, place_of: Callable[[Any], Place | None]) -> Any:
    """Turn a result into a guess."""
    if (place := place_of(result)) is not None:
        return place
    if not is_listing(result):
        raise _StrayError(result)
    return [_parsed(item, place_of) for item in result]


def _paired(guess: Any, result: Any) -> list[tuple[Place, Any]] | None:
    """Pair each guessed place with what a result has there, if their shapes agree."""
    if type(guess) is Place:
        return [(guess, result)]
    if not issubclass(type(result), (list, tuple)) or len(guess) != len(result):
        return None
    pairs = []
    for inner in map(_paired, guess, result):
        if inner is None:
            return None
        pairs += inner
    return pairs


def _listed(guess: Any) -> list[Place]:
    return [guess] if type(guess) is Place else [p for item in guess for p in _listed(item)]
