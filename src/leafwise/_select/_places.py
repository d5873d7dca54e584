"""The places of a tree that can be selected, the static ones too."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax.tree_util as jtu

from leafwise._core.fields import declared_fields
from leafwise._core.leaves import MAX_DEPTH, Role, is_enum, is_node, path_text, step_of
from leafwise._core.traversal import Part, Path, Steps, parts_of


@dataclasses.dataclass(slots=True, eq=False)
class Place:
    """A part of a tree, with the path that leads to it."""

    value: Any
    role: Role = True
    path: Path = ()
    steps: Steps = ()
    entries: Any = None
    """A NumPy mask, if only some entries of the leaf are selected."""

    def __str__(self) -> str:
        return path_text(self.path)

    def parts(self) -> dict[Hashable, "Place"]:
        """Give the places one level down, by their steps."""
        places = {}
        for key, value, role in _parts(self.value, self.role):
            step = step_of(key)
            own = self.role is not False and role  # All within a static is static.
            places[step] = Place(value, own, (*self.path, key), (*self.steps, step))
        return places


def _parts(value: Any, role: Role) -> list[Part]:
    """Like `parts_of`, and also opens enums, static dicts and records that are no pytrees."""
    if is_enum(value):
        return [Part(jtu.GetAttrKey("value"), value.value, role)]
    if type(value) is dict and role is False:  # JAX may be unable to sort its keys.
        return [Part(jtu.DictKey(key), item, False) for key, item in value.items()]
    if is_node(value):
        return parts_of(value, role) or []
    names = [f.name for f in declared_fields(type(value)) if hasattr(value, f.name)]
    return [Part(jtu.GetAttrKey(name), getattr(value, name), False) for name in names]


def search(root: Place, enters: Callable[[Place], bool]) -> Iterator[Place]:
    """Yield `root`, and the parts of each place that `enters` accepts, parents first."""
    pending = [root]
    # A static may point back at a parent. The values are held so that their ids stay theirs.
    ancestors: dict[int, Any] = {}
    while pending:
        yield (place := pending.pop())
        while len(ancestors) > len(place.path) - len(root.path):
            ancestors.popitem()
        is_endless = id(place.value) in ancestors or len(place.path) > MAX_DEPTH
        if enters(place) and not is_endless:
            ancestors[id(place.value)] = place.value
            pending += reversed(place.parts().values())


def covering(settings: Mapping[Steps, Any], steps: Steps) -> Any:
    """Give the setting of a prefix tree that covers the leaf at `steps`, or `None`."""
    above = (steps[:length] for length in range(len(steps) + 1))
    return next((settings[root] for root in above if root in settings), None)


def refuse_overlap(places: list[Place]) -> None:
    """Refuse a place that is listed twice, or that lies within another."""
    covered: dict[Steps, Place] = {}
    for place in sorted(places, key=lambda place: len(place.path)):
        if other := covering(covered, place.steps):
            raise ValueError(
                f"{place} is selected twice, since it overlaps {other}. Select each part once."
            )
        covered[place.steps] = place
