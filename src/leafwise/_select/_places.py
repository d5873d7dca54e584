"""The places of a tree that can be selected, the static ones too."""

import dataclasses
from collections.abc import Callable, Container, Iterator, ValuesView
from typing import Any

import jax.tree_util as jtu
import numpy as np

from leafwise._core.fields import declared_fields
from leafwise._core.leaves import JAX_TYPES, MAX_DEPTH, Role, is_enum, is_node
from leafwise._core.statics import PLAIN, compared_fields, is_frozen
from leafwise._core.traversal import Part, Path, parts_of

_ATOMS = PLAIN | {bool, float, np.ndarray}


@dataclasses.dataclass(slots=True, eq=False)
class Place:
    """A part of a tree, with the path that leads to it."""

    path: Path
    value: Any
    role: Role
    entries: np.ndarray | None = None
    """A mask, if only some entries of the leaf are selected."""

    def below(self, part: Part) -> "Place":
        """Give the place of one of this value's parts."""
        return Place((*self.path, part.key), part.value, part.role)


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


def has_parts(value: Any) -> bool:
    """Tell whether a search enters `value`: a node, or a frozen record with fields."""
    cls = type(value)
    if cls in _ATOMS or cls in JAX_TYPES:
        return False
    if is_node(value):
        return not is_enum(value)
    return is_frozen(cls) and compared_fields(cls) is not None


def is_listing(value: Any) -> bool:
    """Tell whether a selector function may list several parts in `value`."""
    return issubclass(type(value), (list, tuple, Iterator, ValuesView))


def search(
    root: Place, stop: Callable[[Place], Any], records: Container[type] = ()
) -> Iterator[tuple[Place, bool]]:
    """Yield each place, parents first, and whether `stop` kept the search out of it.

    Instances of the mutable `records` are entered too, but once: they may form any graph.
    """
    pending, seen = [root], set()
    # A field that `==` ignores may point back at a parent.
    ancestors: dict[int, Any] = {}
    while pending:
        place = pending.pop()
        value, stopped = place.value, stop(place)
        yield place, stopped
        if stopped or len(place.path) > MAX_DEPTH:
            continue
        if not has_parts(value):
            if type(value) not in records or id(value) in seen:
                continue
            seen.add(id(value))
        while len(ancestors) > len(place.path) - len(root.path):
            ancestors.popitem()
        if id(value) not in ancestors:
            ancestors[id(value)] = value
            pending += map(place.below, reversed(editable_parts(value, place.role) or ()))
