"""Run a selector function on a stand-in that records paths."""

import dataclasses
import enum
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax.tree_util as jtu
import numpy as np

from leafwise._core import (
    MAX_DEPTH,
    Part,
    Path,
    Role,
    declared_fields,
    is_enum,
    is_node,
    is_shaped,
    open_node,
    parts_of,
    path_text,
    refuse_endless,
    step_of,
    suggestion,
)
from leafwise._text import brief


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


def recorded_places(tree: Any, selector: Any) -> tuple[list[Place], bool]:
    """Give the places that `selector` returns, and whether it listed several."""
    run = _Run(tree, selector)
    try:
        items, several = run.items()
    except (AttributeError, LookupError, TypeError):
        # It may have entered a `None` that its own test would have skipped.
        items, several = (
            _Run(tree, selector, True).items() if run.met_singleton else ([None], False)
        )
        if not _all_recorded(items):
            raise
    else:
        if run.met_singleton:
            items = _reconciled(items, _Run(tree, selector, True).items()[0])
    for item in items:
        if type(item) is not _Recorder:
            raise TypeError(
                f"The selector gave {brief(item)}, which is no part of the tree. "
                "Write it like `lambda m: (m.rate, m.layers[0])`."
            )
    return list(map(_place_of, items)), several


@dataclasses.dataclass
class _Run:
    """One call of a selector, which gets stand-ins or the real `None`, bools and members."""

    tree: Any
    selector: Callable[[Any], Any]
    real_singletons: bool = False
    met_singleton: bool = False

    def items(self) -> tuple[list[Any], bool]:
        """Give what the selector returns as a flat list, and whether it listed them."""
        result = self.selector(_Recorder(Place((), self.tree, True), self))
        return list(_items_in(result)), type(result) is not _Recorder


def _all_recorded(items: list[Any]) -> bool:
    return all(type(item) is _Recorder for item in items)


def _reconciled(items: list[Any], real: list[Any]) -> list[Any]:
    """Make `if layer.bias is not None` work, although no stand-in can answer `is`."""
    if _all_recorded(real):
        return real
    if len(real) == len(items) and all(
        type(a) is not _Recorder
        or (type(b) is _Recorder and _place_of(a).path == _place_of(b).path)
        for a, b in zip(real, items, strict=True)
    ):
        return items
    raise TypeError(
        "The selector both tests a None, a bool or an enum with `is`, and selects one. "
        "Test the tree itself, outside the selector."
    )


def _items_in(result: Any) -> Iterator[Any]:
    if type(result) is not _Recorder and isinstance(
        result, (list, tuple, types.GeneratorType)
    ):
        for item in result:
            yield from _items_in(item)
    else:
        yield result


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


def _enter(recorder: "_Recorder", step: Hashable) -> Any:
    part, run = _parts_of(recorder)[step], object.__getattribute__(recorder, "run")
    if part.value is None or isinstance(part.value, (bool, enum.Enum)):
        run.met_singleton = True
        if run.real_singletons:
            return part.value
    entered = object.__getattribute__(recorder, "entered")
    if step not in entered:
        path = (*_place_of(recorder).path, part.key)
        if len(path) > MAX_DEPTH:
            raise refuse_endless(_place_of(recorder).value, path)
        entered[step] = _Recorder(Place(path, part.value, part.role), run)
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
            "Select the whole leaf, or keep its parts in separate fields."
        )
    return f"The {where} has no {what} {step!r}. {suggestion(step, _parts_of(recorder))}"


class _Recorder:
    """Stands for a place in a tree while a selector runs."""

    def __init__(self, place: Place, run: _Run) -> None:
        object.__getattribute__(self, "__dict__").update(place=place, run=run)

    def __getattribute__(self, name: str) -> Any:
        value = _place_of(self).value
        if name == "__class__":  # So that `isinstance` can choose among layers.
            return type(value)
        if (
            name in ("shape", "ndim", "size", "dtype")
            and is_shaped(value)
            and not is_node(value)
        ):
            return getattr(value, name)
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
