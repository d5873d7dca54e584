"""Selectors: the one way to point at parts of a tree.

A selector is a function such as `lambda m: (m.rate, m.layers[0])`, or a prefix tree of
bools. The function runs on a stand-in that records paths, so it never sees the values.
"""

import dataclasses
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax.tree_util as jtu
import numpy as np

from leafwise.tree._fields import declared_fields
from leafwise.tree._filters import Role
from leafwise.tree._nodes import MAX_DEPTH, is_enum, is_node, open_node, path_text, step_of
from leafwise.tree._paths import (
    Part,
    Path,
    Steps,
    parts_of,
    refuse_endless,
    steps_of,
    suggestion,
)
from leafwise.tree._repr import brief


@dataclasses.dataclass(frozen=True)
class Place:
    """A selected part of a tree."""

    path: Path
    value: Any
    role: Role


def editable_parts(value: Any, role: Role) -> list[Part] | None:
    """Like `parts_of`, and also opens static containers and plain records."""
    if is_enum(value):
        return [Part(jtu.GetAttrKey("value"), value.value, role)]
    if type(value) is dict and role is False:  # JAX could not sort its keys.
        return [Part(jtu.DictKey(key), item, False) for key, item in value.items()]
    parts = parts_of(value, role)
    if parts is None and (fields := declared_fields(type(value))):
        present = [field.name for field in fields if hasattr(value, field.name)]
        return [Part(jtu.GetAttrKey(name), getattr(value, name), False) for name in present]
    if parts and role is False:
        return [part._replace(role=False) for part in parts]
    return parts


def select(tree: Any, selector: Any) -> tuple[list[Place], bool]:
    """Give the selected places, and whether a function listed several of them."""
    if not _is_function(selector):
        chosen = prefix_places(tree, selector, _is_bool, "bools", partial=False)
        return [place for place, wanted in chosen if wanted], False
    result = selector(_Recorder(Place((), tree, True)))
    return list(_places_in(result)), type(result) is not _Recorder


def data_steps(tree: Any, selector: Any) -> frozenset[Steps]:
    """Give the selected places, for a use that needs their leaves."""
    places = select(tree, selector)[0]
    for place in places:
        if place.role is False and callable(selector):
            raise ValueError(
                f"{path_text(place.path)} is static, so it has no leaf to select. Leave it "
                "out, declare it with array(), or give an auto() field an array."
            )
    return frozenset(steps_of(place.path) for place in places)


def _is_bool(value: Any) -> bool:
    return isinstance(value, (bool, np.bool_))


def _is_function(selector: Any) -> bool:
    # A model may be callable, and so then is a prefix tree of its class.
    return callable(selector) and (
        not is_node(selector) or not declared_fields(type(selector))
    )


def _places_in(result: Any) -> Iterator[Place]:
    if type(result) is _Recorder:
        yield _place_of(result)
    elif isinstance(result, (list, tuple, types.GeneratorType)):
        for item in result:
            yield from _places_in(item)
    else:
        raise TypeError(
            f"The selector gave {brief(result)}, which is no part of the tree. "
            "Write it like `lambda m: (m.rate, m.layers[0])`."
        )


def prefix_places(
    tree: Any, prefix: Any, is_setting: Callable[[Any], bool], of: str, *, partial: bool
) -> list[tuple[Place, Any]]:
    """Pair each setting in a prefix tree with the place in `tree` that it covers.

    A dict may stand for a class. The prefix's statics are ignored. With `partial`,
    it may leave parts out.
    """
    found = []
    pending = [(Place((), tree, True), prefix)]
    while pending:
        place, setting = pending.pop()
        if is_setting(setting):
            found.append((place, setting))
            continue
        if setting is None:
            continue
        if len(place.path) > MAX_DEPTH:
            raise refuse_endless(tree, place.path)
        where = path_text(place.path)
        settings = editable_parts(setting, True) if is_node(setting) else None
        if settings is None:
            raise TypeError(
                f"Expected a prefix tree of {of}, got {brief(setting)} at {where}."
            )
        parts = {step_of(p.key): p for p in editable_parts(place.value, place.role) or ()}
        below = []
        for key, inner, role in settings:
            part = parts.pop(step_of(key), None)
            if part is None:
                raise ValueError(
                    f"The prefix tree has {path_text((*place.path, key))}, but the tree "
                    f"does not. {suggestion(step_of(key), _steps(place))}"
                )
            if part.role is not False or (type(setting) is dict and is_setting(inner)):
                if role is not False or is_setting(inner) or is_node(inner):
                    below.append(
                        (Place((*place.path, part.key), part.value, part.role), inner)
                    )
        lacking = [part for part in parts.values() if part.role is not False]
        if lacking and not partial:
            raise ValueError(
                f"The prefix tree lacks {path_text((*place.path, lacking[0].key))}. "
                "Give True or False for each part, or use a selector function."
            )
        pending += reversed(below)
    return found


def covering(settings: Mapping[Steps, Any], steps: Steps) -> Any:
    """Give the setting of a prefix tree that covers the leaf at `steps`, or `None`."""
    above = (steps[:length] for length in range(len(steps) + 1))
    return next((settings[root] for root in above if root in settings), None)


def _steps(place: Place) -> list[Hashable]:
    return [step_of(part.key) for part in editable_parts(place.value, place.role) or ()]


def _place_of(recorder: "_Recorder") -> Place:
    return object.__getattribute__(recorder, "place")


def _parts_of(recorder: "_Recorder") -> dict[Hashable, Part]:
    state = object.__getattribute__(recorder, "__dict__")
    if "parts" not in state:
        place = state["place"]
        parts = editable_parts(place.value, place.role) or ()
        state["parts"] = {step_of(part.key): part for part in parts}
        state["entered"] = {}
    return state["parts"]


def _enter(recorder: "_Recorder", step: Hashable) -> "_Recorder":
    part = _parts_of(recorder)[step]
    entered = object.__getattribute__(recorder, "entered")
    if step not in entered:
        path = (*_place_of(recorder).path, part.key)
        if len(path) > MAX_DEPTH:
            raise refuse_endless(_place_of(recorder).value, path)
        entered[step] = _Recorder(Place(path, part.value, part.role))
    return entered[step]


def _through_stand_ins(recorder: "_Recorder", read: Callable[[Any], Any]) -> Any:
    """Read from a node whose children have no names, by making them recorders."""
    treedef = open_node(_place_of(recorder).value)[2]
    return read(treedef.unflatten([_enter(recorder, step) for step in _parts_of(recorder)]))


def _is_keyless(recorder: "_Recorder") -> bool:
    parts = _parts_of(recorder).values()
    return any(type(part.key) is jtu.FlattenedIndexKey for part in parts)


def _absent(recorder: "_Recorder", what: str, step: object) -> str:
    place = _place_of(recorder)
    where = f"{type(place.value).__name__} at {path_text(place.path)}"
    if not _parts_of(recorder) and not is_node(place.value):
        return (
            f"The {where} is a leaf, so a selector can't take its {what} {step!r}. "
            "Select the leaf, and change it with tree.apply."
        )
    return f"The {where} has no {what} {step!r}. {suggestion(step, _parts_of(recorder))}"


class _Recorder:
    """Stands for a place in a tree while a selector runs."""

    def __init__(self, place: Place) -> None:
        object.__getattribute__(self, "__dict__")["place"] = place

    def __getattribute__(self, name: str) -> Any:
        value = _place_of(self).value
        if name == "__class__":  # So that `isinstance` can choose among layers.
            return type(value)
        parts = _parts_of(self)
        if name in parts and not isinstance(value, Mapping):
            return _enter(self, name)
        if isinstance(value, Mapping) and name in ("keys", "values", "items"):
            return getattr({step: _enter(self, step) for step in parts}, name)
        member = getattr(type(value), name, None)
        if _is_keyless(self) and hasattr(value, name):
            return _through_stand_ins(self, operator.attrgetter(name))
        if parts and isinstance(member, (property, types.FunctionType)):
            return member.__get__(self, type(value))
        if name in parts:
            raise AttributeError(
                f"{path_text(_place_of(self).path)} is a dict. Write [{name!r}]."
            )
        raise AttributeError(_absent(self, "field", name))

    def __getitem__(self, index: Any) -> Any:
        value, parts = _place_of(self).value, _parts_of(self)
        if isinstance(value, (list, tuple)):
            steps = list(parts) if hasattr(value, "_fields") else range(len(value))
            if isinstance(index, slice):
                return [_enter(self, step) for step in steps[index]]
            if not (
                isinstance(index, (int, np.integer)) and -len(steps) <= index < len(steps)
            ):
                raise IndexError(_absent(self, "item", index))
            return _enter(self, steps[int(index)])
        if _is_keyless(self):
            return _through_stand_ins(self, operator.itemgetter(index))
        if not isinstance(index, slice) and index in parts:
            return _enter(self, index)
        method = getattr(type(value), "__getitem__", None)
        if (
            parts
            and isinstance(method, types.FunctionType)
            and not isinstance(value, Mapping)
        ):
            return method(self, index)
        raise LookupError(_absent(self, "item", index))

    def __iter__(self) -> Iterator[Any]:
        value = _place_of(self).value
        if isinstance(value, Mapping):
            return iter(value)
        if isinstance(value, (list, tuple)):
            return iter(self[:])
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(_place_of(self).value)

    def _refuse_value(self, *_: object) -> Any:
        raise TypeError(
            f"The selector uses the value at {path_text(_place_of(self).path)}, but "
            "selectors go by path. Read values from the tree itself, outside the selector."
        )

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __call__ = _refuse_value
    __add__ = __sub__ = __mul__ = __truediv__ = __neg__ = __pow__ = _refuse_value
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __index__ = _refuse_value
    __hash__ = object.__hash__
