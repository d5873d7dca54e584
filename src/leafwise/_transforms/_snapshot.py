"""What the objects in some trees held at one moment, and what has changed since."""

import collections
import contextlib
import dataclasses
import enum
import gc
import itertools
import operator
import types
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from leafwise._core.fields import disposable_names, has_layout
from leafwise._core.leaves import is_array, is_enum, is_jax_array, is_node
from leafwise._core.statics import freeze
from leafwise._core.traversal import parts_of
from leafwise._transforms._contents import ABSENT, COLLECTIONS, WHOLE, contents
from leafwise._transforms._graph import leaves_of, members_in, split

_ATOMS = (str, bytes, int, float, complex, type, enum.Enum, types.ModuleType, np.generic)


@dataclasses.dataclass(slots=True, eq=False)
class Spot:
    """One object, where it was found, and what it held."""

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

    def is_static(self) -> bool:
        """Tell whether this is a plain object, or lies in one or in a static field."""
        return self.outermost_plain() is not None or any(
            part.value is spot.value and part.role is False
            for spot, holder in itertools.pairwise(self.lineage())
            if has_fields(holder.value)
            for part in parts_of(holder.value) or ()
        )

    def path(self, step: Any = WHOLE) -> str:
        """Spell the path to this object, or to its part at `step`."""
        text = ""
        for spot in self.lineage():
            if step is not WHOLE:
                is_item = issubclass(type(spot.value), COLLECTIONS)
                text = (f"[{step!r}]" if is_item else f".{step}") + text
            step = spot.step
        return f"{step}{text}".lstrip(".")

    def changes(self) -> list["Change"]:
        """List what has been assigned, added or removed here."""
        value, before, after = self.value, self.contents, contents(self.value)
        if issubclass(type(value), COLLECTIONS) and list(before) != list(after):
            if isinstance(value, dict):
                return [Change(self, WHOLE, before, after)]
            return [Change(self, WHOLE, [*before.values()], [*after.values()])]
        # Only the key of a copied set or array shows what it holds.
        is_bulk = type(value) in (set, bytearray, np.ndarray) and not self.shared
        if is_bulk and freeze(value) != freeze(self.twin):
            return [Change(self, WHOLE, self.twin, value.copy())]
        pairs = [(k, before.get(k, ABSENT), after.get(k, ABSENT)) for k in before | after]
        found = [Change(self, step, old, new) for step, old, new in pairs if old is not new]
        # Another library's node may keep a cache beside what it shows to JAX.
        is_foreign = found and has_fields(value) and not has_layout(type(value))
        is_same = is_foreign and not self.shared and equivalent(value, self.twin)
        return [] if is_same else found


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
        return self.step in disposable_names(type(self.spot.value))

    def matters(self) -> bool:
        """Tell whether the new value differs in more than its identity."""
        return self.step is WHOLE or not equivalent(self.old, self.new)

    def replaced(self) -> Any:
        """Give the value that a reader saw before, or `None` if the change only adds."""
        if self.step is WHOLE and type(self.new) is dict:
            adds = all(self.new.get(key, ABSENT) is old for key, old in self.old.items())
            return None if adds else self.old
        # `self.count += 1` may start from a default of the class.
        default = getattr(type(self.spot.value), str(self.step), None)
        default = None if hasattr(default, "__get__") else default
        return default if self.old is ABSENT else self.old

    def fills_a_memo(self) -> bool:
        """Tell whether this is inside a static value, and replaces nothing there."""
        return self.replaced() is None and self.spot.is_static()


class Snapshot:
    """The objects in some named trees, by `id`, holders first.

    Args:
        named: Each tree with its name.
        twins: Copies of the first few trees, built from the same leaves. What a tree has in
            common with its twin is shared: asking so needs no knowledge of how any class is
            flattened. A tree without a twin is shared as a whole.
        deep: Whether to search all that a function refers to, or only its own variables.
        also: The `id`s of objects that are watched wherever they are found. Otherwise, of
            what a function refers to, only objects with fields are. The rest is its own
            business, as under JAX.
    """

    def __init__(
        self,
        named: Sequence[tuple[str, Any]],
        twins: Sequence[Any] = (),
        deep: bool = False,
        also: Container[int] = (),
    ) -> None:
        self.spots: dict[int, Spot] = {}
        self._top = Spot(None, twins, None, "", dict(named), False)
        pending: Any = collections.deque(
            (name, tree, twins[i] if i < len(twins) else tree, None, True)
            for i, (name, tree) in enumerate(named)
        )
        while pending:
            step, value, twin, holder, watched = pending.popleft()
            if _is_atom(value) or (value is twin and type(value) is np.ndarray):
                continue
            # `isinstance` also knows the weak proxy of a function.
            is_function = not is_node(value) and isinstance(value, types.FunctionType)
            watched = watched or id(value) in also or has_fields(value)
            watched &= not is_function
            # The garbage collector tracks nothing that holds only numbers and strings.
            is_wanted = watched or is_function or (deep and gc.is_tracked(value))
            known = self.spots.get(id(value))
            if not is_wanted or (known and known.watched >= watched):
                continue
            parts = _variables(value) if is_function else contents(value)
            spot = self.spots[id(value)] = Spot(value, twin, holder, step, parts, watched)
            others = parts if spot.shared else {} if _is_atom(twin) else contents(twin)
            pending += [(k, v, others.get(k), spot, watched) for k, v in parts.items()]

    def find(self, test: Callable[[Any], bool]) -> Iterator[tuple[Spot, Any]]:
        """Yield the holder and the step of each array that passes `test`, or of its enum."""
        for spot in (self._top, *self.spots.values()):
            for step, part in spot.contents.items():
                if any(map(test, leaves_of(part) if is_enum(part) else [part])):
                    yield spot, step

    def path_to(self, array: Any) -> str:
        """Spell the path to an array, or give `""`."""
        return next((spot.path(step) for spot, step in self.find(lambda x: x is array)), "")


def _is_atom(value: Any) -> bool:
    """Tell whether `value` has no parts that a user's function could change."""
    return value is None or issubclass(type(value), _ATOMS) or is_jax_array(value)


def _variables(function: Any) -> dict[str, Any]:
    """Give what a Python function closes over, and the globals that its code names."""
    scope, codes = function.__globals__, [function.__code__]
    if str(scope.get("__name__")).startswith("jax."):  # JAX looks after its own tracers.
        return {"__wrapped__": vars(function).get("__wrapped__")}
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is types.CodeType]
    named = {name: scope.get(name) for code in codes for name in code.co_names}
    # The functions of other modules would lead to half the process.
    found = {
        name: value
        for name, value in named.items()
        if type(value) is not types.FunctionType or value.__globals__ is scope
    }
    for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not yet assigned.
            found[name] = cell.cell_contents
    return found | {"__defaults__": function.__defaults__} | (function.__kwdefaults__ or {})


def path_to(array: Any, named: Sequence[tuple[str, Any]]) -> str:
    """Spell the path to an array in named trees. This is slow, and meant for errors."""
    return Snapshot(named).path_to(array)


def has_fields(value: Any) -> bool:
    """Tell whether `value` is a pytree, and more than a container or a bound method."""
    return is_node(value) and not issubclass(type(value), (*COLLECTIONS, types.MethodType))


def equivalent(old: Any, new: Any) -> bool:
    """Tell whether two values have the same structure, the same arrays and equal statics."""
    try:
        members = members_in([old, new])  # Each flatten gives them another array.
        ours, _, graph = split([old], is_array, whole=members)
        theirs, _, other = split([new], is_array, whole=members)
        return graph == other and all(map(operator.is_, ours, theirs))
    except (AttributeError, TypeError, ValueError):  # What JAX now refuses has changed.
        return False
