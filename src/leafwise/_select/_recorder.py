"""Run a selector function on a stand-in that records paths.

The record is only a guess, which `_picks` checks. It also names the path of a mistake.
"""

import collections
import enum
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from leafwise._core.leaves import is_node, path_text, step_of
from leafwise._core.traversal import Part, suggestion
from leafwise._select._places import Place, editable_parts

_READ_ONLY_METHODS = frozenset({"copy", "count", "get", "index"})


class ValueUsedError(TypeError):
    """A selector asked the stand-in for a value, so only the real tree can go on."""


class ChangeError(TypeError):
    """A selector would change the real tree, so it must not run on that."""


class Notes:
    """What all the stand-ins of one run have met."""

    def __init__(self) -> None:
        self.strays: dict[int, tuple[Any, Exception]] = {}
        """By `id`: what was read from a leaf, and the error for selecting that."""
        self.records: set[type] = set()
        """The classes that were entered although they are no pytrees."""
        self.used_switch = False
        """The run ended at the value of a bool, a `None` or an enum."""


class Record:
    """What the stand-in for one place knows."""

    def __init__(self, place: Place, notes: Notes) -> None:
        self.place = place
        self._notes = notes
        self._parts: dict[Hashable, Part] | None = None

    @property
    def parts(self) -> dict[Hashable, Part]:
        """The parts of the value, by their steps."""
        if self._parts is None:
            parts = editable_parts(self.place.value, self.place.role) or ()
            self._parts = {step_of(part.key): part for part in parts}
        return self._parts

    def attribute(self, name: str) -> Any:
        """Give the stand-in for a field, or else the real attribute."""
        value = self.place.value
        if isinstance(value, Mapping):
            if name in ("keys", "values", "items"):
                return getattr({key: self.item(key) for key in value}, name)
        elif name in self.parts:
            return self._enter(name)
        if type(value) in (list, dict, set) and hasattr(value, name):
            if name not in _READ_ONLY_METHODS and not name.startswith("_"):
                raise ChangeError(
                    f"The selector calls {name} on the {self._where()}. A selector only "
                    "reads the tree: use indices, slices and loops."
                )
        try:
            return self._stray(getattr(value, name), AttributeError, "field", name)
        except AttributeError as error:
            if name in self.parts:
                where = path_text(self.place.path)
                raise AttributeError(f"{where} is a dict. Write [{name!r}].") from error
            raise AttributeError(self._absent("field", name)) from error

    def item(self, index: Any) -> Any:
        """Give the stand-in for an item, or else the real item."""
        value = self.place.value
        if isinstance(value, Mapping) and isinstance(index, Hashable):
            if index in value and index in self.parts:
                return self._enter(index)
            if isinstance(value, collections.defaultdict) and index not in value:
                raise ChangeError(self._absent("item", index))
        try:
            found = value[index]
        except (LookupError, TypeError) as error:
            if isinstance(index, str) and index in self.parts:
                if not isinstance(value, tuple):
                    return self._enter(index)
                raise LookupError(
                    f"The {self._where()} is no dict. Write .{index}."
                ) from error
            kind = IndexError if isinstance(value, (list, tuple)) else LookupError
            raise kind(self._absent("item", index)) from error
        if isinstance(value, (list, tuple)) and is_node(value):
            steps = getattr(value, "_fields", range(len(value)))[index]
            if isinstance(index, slice):
                return [self._enter(step) for step in steps if step in self.parts]
            if steps in self.parts:
                return self._enter(steps)
        return self._stray(found, LookupError, "item", index)

    def value_used(self) -> ValueUsedError:
        """Give the error that ends a run which needs this place's value."""
        value = self.place.value
        self._notes.used_switch = value is None or isinstance(value, (bool, enum.Enum))
        return ValueUsedError(
            f"The selector uses the value at {path_text(self.place.path)} to "
            "give a single part. Test the value outside the selector, list the parts as "
            "in `[layer.w for layer in m if ...]`, or use tree.find."
        )

    def _enter(self, step: Hashable) -> "StandIn":
        if not is_node(self.place.value):
            self._notes.records.add(type(self.place.value))
        return StandIn(Record(self.place.below(self.parts[step]), self._notes))

    def _stray(self, found: Any, kind: type[Exception], what: str, step: object) -> Any:
        if not self.parts:
            self._notes.strays[id(found)] = found, kind(self._absent(what, step))
        return found

    def _where(self) -> str:
        return f"{type(self.place.value).__name__} at {path_text(self.place.path)}"

    def _absent(self, what: str, step: object) -> str:
        if not self.parts and not is_node(self.place.value):
            return (
                f"The {self._where()} is a leaf, so a selector can't take its {what} "
                f"{step!r}. Select the whole leaf, or keep its parts in separate fields."
            )
        return f"The {self._where()} has no {what} {step!r}. {suggestion(step, self.parts)}"


def record_of(stand_in: "StandIn") -> Record:
    """Give the record behind a stand-in, whose own attributes are all the tree's."""
    return object.__getattribute__(stand_in, "record")


class StandIn:
    """Stands for a place in a tree while a selector runs."""

    __slots__ = ("record",)

    def __init__(self, record: Record) -> None:
        self.record = record

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # For `isinstance`.
            return type(record_of(self).place.value)
        return record_of(self).attribute(name)

    def __getitem__(self, index: Any) -> Any:
        return record_of(self).item(index)

    def __iter__(self) -> Iterator[Any]:
        value = record_of(self).place.value
        return iter(self[:] if isinstance(value, (list, tuple)) else value)

    def __len__(self) -> int:
        return len(record_of(self).place.value)

    def _use_value(self, *_: object) -> Any:
        raise record_of(self).value_used()

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __call__ = _use_value
    __add__ = __sub__ = __mul__ = __truediv__ = __neg__ = __pow__ = _use_value
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __index__ = _use_value
    __hash__ = object.__hash__
