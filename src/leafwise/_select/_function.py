"""Find the places whose values a selector function returns.

Called on the tree, it gives objects. One object, such as `False`, may be in many places, or
may come from elsewhere. So the function also runs on a copy of the tree that holds twins:
new objects that behave like the originals. It returns the twins of the places it selects.
"""

import copy
from collections.abc import Callable, Container, Iterator, Mapping, ValuesView
from typing import Any

import jax
import numpy as np
import wrapt

from leafwise._core.leaves import is_array, is_enum, is_node
from leafwise._core.traversal import Steps, suggestion
from leafwise._select._places import Place, search
from leafwise._select._rebuild import with_parts, with_places
from leafwise._text import brief

_LISTINGS = (list, tuple, Iterator, ValuesView)
MAX_TRIALS = 1000
"""The most places that are tried one by one. Each trial calls the selector once more."""


def selected_by(function: Callable[[Any], Any], root: Place) -> tuple[list[Place], bool]:
    """Give the places that `function` selects below `root`, and whether it listed them."""
    call = _Call(function, root)
    pairs = zip(call.items, call.sources(), strict=True)
    # Python has one `()`. Unless it comes from the tree, it is an empty listing.
    places = [call.place(x, found) for x, found in pairs if found or type(x) is not tuple]
    return places, len(places) != 1 or call.items[0] is not call.result


class _Call:
    """What a selector gives for the real tree, and the places that hold each object."""

    def __init__(self, function: Callable[[Any], Any], root: Place) -> None:
        self._function, self._root = function, root
        self._holders: dict[int, list[Place]] = {}
        self._places: dict[Steps, Place] = {}
        for place in search(root, self._enters):
            self._holders.setdefault(id(place.value), []).append(place)
            self._places[place.steps] = place
        mutable = (p for p in self._places.values() if isinstance(p.value, (list, dict)))
        saved = {place: copy.copy(place.value) for place in mutable}
        try:
            self.result = function(root.value)
            self.items = _items(self.result, self._holders)
        except (AttributeError, LookupError, TypeError) as error:
            error.add_note(self._hint(error))
            raise
        finally:
            _undo_changes(saved)

    def _enters(self, place: Place) -> bool:
        # Records that are no pytrees may form any graph, so each is entered once.
        return is_node(place.value) or len(self._holders[id(place.value)]) == 1

    def _hint(self, error: Any) -> str:
        if getattr(error, "name", None) and (owners := self._holders.get(id(error.obj))):
            hint = suggestion(error.name, owners[0].parts())
            return f"{owners[0]} has no field {error.name!r}. {hint}"
        hint = "Read a field as m.name or getattr(m, name), and an item as m[key]."
        if isinstance(error, KeyError) and error.args:
            hint = suggestion(error.args[0], (steps[-1] for steps in self._places if steps))
        return f"Raised by the selector for {self._root}. {hint}"

    def sources(self) -> list[list[Place]]:
        """List, for each returned object, the places whose twins come back in its stead."""
        marks = [_mark(item, self._holders) for item in self.items]
        keys = dict.fromkeys(map(id, marks))
        places = [place for key in keys for place in self._holders.get(key, ())]
        # A member gives a new array at each flatten, so that array has no holder.
        if any(id(mark) not in self._holders for mark in marks):
            members = (p for p in self._places.values() if is_enum(p.value))
            places += [self._places[(*place.steps, "value")] for place in members]

        # Usually one call with twins in all those places tells. But a twin misleads a
        # selector that tests it, as `m.a if m.a is not None else m.b` does. So the chosen
        # places must come back without the others too, and none of the others without them.
        for twin in (_twin, _exact_twin):
            chosen = self._returned(places, twin)
            others = list(set(places).difference(chosen))
            if all(chosen) and (not others or self._returned(chosen, twin) == chosen):
                if not others or not any(self._returned(others, twin)):
                    return [[place] for place in chosen]
        # Otherwise each place is tried alone, which takes quadratic time.
        alone = dict.fromkeys(places) if len(places) <= MAX_TRIALS else ()
        trials = [self._returned([place], _exact_twin) for place in alone]
        return [[each[n] for each in trials if each[n]] for n in range(len(marks))]

    def _returned(self, places: list[Place], twin: Callable[[Any], Any]) -> list[Any]:
        """Give, for each object that comes back, the place whose twin it is, or `None`."""
        wanted = {place.steps: place for place in places}
        above = {steps[:length] for steps in wanted for length in range(len(steps))}
        try:
            twins = {place: twin(place.value) for place in places}
            tree = with_places(self._root, twins, lambda place, node, parts: node)
            # The twins are read back, since a node may copy the containers that it is given.
            root = Place(tree, self._root.role, self._root.path, self._root.steps)
            new = list(search(root, lambda place: place.steps in above))
            known = {id(place.value): wanted.get(place.steps) for place in new}
            parts = known.keys() | self._holders.keys()
            marks = [_mark(item, parts) for item in _items(self._function(tree), parts)]
        except Exception:  # It ran on the real tree, so a twin is to blame.
            marks = []
        if len(marks) != len(self.items):
            return [None] * len(self.items)
        return [None if id(m) in self._holders else known.get(id(m)) for m in marks]

    def place(self, item: Any, sources: list[Place]) -> Place:
        """Give the place of a returned object, after checking its sources on the real tree."""
        mark = _mark(item, self._holders)
        is_held = id(mark) in self._holders
        if len(sources) == 1 and (sources[0].value is mark or not is_held):
            if mark is item:
                return sources[0]
            paths = [path for path, _ in jax.tree.leaves_with_path(item)]
            place = self._places.get(sources[0].steps[: -len(paths[0])])
            if place and len(jax.tree.leaves(place.value)) == len(paths):
                return place
        if not is_held:
            raise TypeError(
                f"The selector gave {brief(item)}, which is no part of the tree. Return whole "
                "parts, and compute in tree.apply. To set one entry of `w`, write "
                "tree.apply(model, lambda m: m.w, lambda w: w.at[0].set(value)). To free "
                "or select one entry, give a tree in which a boolean array marks it."
            )
        raise TypeError(
            f"The selector gave {brief(item)}, as at {self._holders[id(mark)][0]}, but it is "
            "unclear from where. It may take that object from outside its argument, or test "
            "it with `is`. Test the parent instead: tree.find(predicate, lambda p: p.field)."
        )


def _items(result: Any, parts: Container[int]) -> list[Any]:
    """List the objects in a listing. A list or an iterator that is a part stays whole."""
    if id(result) in parts or not issubclass(type(result), _LISTINGS):
        return [result]
    return [item for inner in result for item in _items(inner, parts)]


def _mark(item: Any, parts: Container[int]) -> Any:
    """Give the object by which a returned one is known: usually that object itself."""
    # Flax's `FrozenDict` wraps an inner dict anew at each read, so its first leaf serves.
    if id(item) not in parts and isinstance(item, Mapping) and not isinstance(item, dict):
        return next(iter(jax.tree.leaves(item)), item)
    return item


def _twin(value: Any) -> Any:
    """Give a twin that copies no array. Only `is` and `type` tell it from `value`."""
    if is_node(value) and not is_enum(value):
        if (twin := with_parts(value, {}, ())) is not value:
            return twin
    return (wrapt.CallableObjectProxy if callable(value) else wrapt.ObjectProxy)(value)


def _exact_twin(value: Any) -> Any:
    """Like `_twin`, but an array or a float keeps its type too."""
    twin = value * 1.0 if type(value) is float else value
    if is_array(value):
        twin = np.array(value)[()] if isinstance(value, np.generic) else copy.copy(value)
    return _twin(value) if twin is value else twin


def _undo_changes(saved: dict[Place, Any]) -> None:
    """Refuse a selector that changed a list or a dict, and put that right again."""

    def contents(held: Any) -> list[int]:
        return list(map(id, held.values() if isinstance(held, dict) else held))

    changed = [p for p, old in saved.items() if contents(p.value) != contents(old)]
    for place in changed:
        held = place.value
        held.clear()
        (held.update if isinstance(held, dict) else held.extend)(saved[place])
    if changed:
        raise TypeError(f"The selector changes {changed[0]}. Make it only read the tree.")
