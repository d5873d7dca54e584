"""Copy a tree with twins at some places: new objects that behave like the originals."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import wrapt

from leafwise._core.fields import has_layout
from leafwise._core.leaves import Role, is_array, is_container, step_of
from leafwise._core.traversal import Part, steps_of
from leafwise._select._places import Place, editable_parts, has_parts
from leafwise._select._rebuild import with_parts

MakeTwin = Callable[[Any], Any]


def cheap_twin(value: Any) -> Any:
    """Give a twin of `value`. Only `is` and `type` tell it apart, and mostly only `is`."""
    if type(value) is float:
        return value * 1.0
    if type(value) is np.ndarray:
        return value.view()
    if has_parts(value) and (twin := with_parts(value, {}, ())) is not value:
        return twin
    return (wrapt.CallableObjectProxy if callable(value) else wrapt.ObjectProxy)(value)


def faithful_twin(value: Any) -> Any:
    """Like `cheap_twin`, and copies an array if that is what it takes to keep its type."""
    if is_array(value) and type(value) is not np.ndarray:
        twin = np.array(value)[()] if isinstance(value, np.generic) else copy.copy(value)
        if twin is not value:
            return twin
    return cheap_twin(value)


def with_twins(
    root: Place, places: list[Place], twin: MakeTwin
) -> tuple[Any, dict[Place, Any], set[int]]:
    """Give the copy, what it holds at each of `places`, and the `id`s of its new parts."""
    top, ends = _Copy(root.value, root.role), {}
    new: set[int] = set()
    for place in places:
        level = top
        for step in steps_of(place.path[len(root.path) :]):
            level = level.enter(step)
        ends[place] = level
    copied = top.build(twin, new)
    return copied, {place: level.value for place, level in ends.items()}, new


class _Copy:
    """A value on the way to a twin, with those of its parts that are too."""

    __slots__ = ("_below", "_parts", "_role", "value")

    def __init__(self, value: Any, role: Role) -> None:
        self.value, self._role = value, role
        self._below: dict[Hashable, _Copy] = {}
        self._parts: dict[Hashable, Part] = {}

    def enter(self, step: Hashable) -> "_Copy":
        if step not in self._below:
            if not self._parts:
                parts = editable_parts(self.value, self._role) or ()
                self._parts = {step_of(part.key): part for part in parts}
            self._below[step] = _Copy(self._parts[step].value, self._parts[step].role)
        return self._below[step]

    def build(self, twin: MakeTwin, new: set[int]) -> Any:
        values = {}
        for step, inner in self._below.items():
            values[step] = inner.build(twin, new)
        self.value = with_parts(self.value, values, ()) if values else twin(self.value)
        new.add(id(self.value))
        if values and not (is_container(self.value) or has_layout(type(self.value))):
            self._follow(new)
        return self.value

    def _follow(self, new: set[int]) -> None:
        """Find the containers that another library's node has copied on being built."""
        for part in editable_parts(self.value, self._role) or ():
            inner = self._below.get(step_of(part.key))
            if inner and part.value is not inner.value and is_container(part.value):
                if type(part.value) is type(inner.value):
                    inner.value = part.value
                    new.add(id(part.value))
                    inner._follow(new)
