"""Every place in a tree, with its role and its place in the flat vector."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from leafwise._classes import PyTreeProxy
from leafwise._core.fields import layout_of
from leafwise._core.leaves import is_container, is_enum, is_node, is_shaped, open_node
from leafwise._core.traversal import Path, Steps, Visit, Wrapper, flatten, steps_of, walk
from leafwise._select import settings_of
from leafwise._vectors import ArraySlot, Flattened, array_slot, plan_for
from leafwise.plot._torch import TorchNode, with_torch_nodes

Kind = Literal["node", "in vector", "left out", "static", "empty"]
Span = tuple[int, int]


class Totals(NamedTuple):
    """What a part of a tree holds."""

    leaves: int
    left_out: int
    statics: int
    levels: int
    spans: list[Span]
    """Its stretches of the vector, in order."""


@dataclasses.dataclass(eq=False)
class Place:
    """A node, a leaf or a static value."""

    path: Path
    value: Any
    kind: Kind
    index: int | None = None
    """A leaf's position in the list of leaves."""
    span: Span | None = None
    reason: str = ""
    """Why a leaf is left out of the vector."""
    is_aux: bool = False
    """Whether this is the nameless data that its parent keeps in the treedef."""
    children: list["Place"] = dataclasses.field(default_factory=list)

    @property
    def type_name(self) -> str:
        """The name of the value's class."""
        cls = self.value.cls if type(self.value) is TorchNode else type(self.value)
        return "PyTreeProxy" if issubclass(cls, PyTreeProxy) else cls.__name__


class Outline(NamedTuple):
    """A tree, and the vector that `ravel` makes of it."""

    root: Place
    size: int
    dtype: Any
    """`None` if the leaves share no dtype."""
    abstract: bool
    """Whether some leaves have a place in the vector only once they are JAX arrays."""


def outline(obj: Any) -> Outline:
    """Describe `obj`, without computing with its arrays."""
    tree = with_torch_nodes(obj)
    leaves, form = flatten(tree, is_enum)
    slots = tuple(array_slot(leaf) or _foreign_slot(leaf) for leaf in leaves)
    plan = plan_for(Flattened(leaves, form, slots, {}, concrete=False), None)
    sizes = [math.prod(plan.shape(index)) for index in plan.free]
    offsets = [0, *itertools.accumulate(sizes)]
    spans = dict(zip(plan.free, itertools.pairwise(offsets), strict=True))
    settings = settings_of(form, None)
    # By path, since a foreign class may flatten its fields in another order.
    indices: dict[Steps, list[int]] = {}
    for index, setting in reversed(list(enumerate(settings))):
        indices.setdefault(steps_of(setting.path), []).append(index)

    ancestors: list[Place] = []
    for visit in walk(tree):
        place = _place(visit)
        if place.kind == "left out" and (found := indices.get(steps_of(visit.path))):
            place.index = found.pop()
            place.span = spans.get(place.index)
            place.kind = "in vector" if place.span else "left out"
            place.reason = _reason(visit.value, settings[place.index].free)
        elif place.kind == "left out":  # JAX does not see it.
            place.kind = "static"
        del ancestors[len(visit.path) :]
        if ancestors:
            ancestors[-1].children.append(place)
        ancestors.append(place)
    try:
        dtype = plan.buffer.dtype
    except TypeError:
        dtype = None
    abstract = any(array_slot(leaves[index]) is None for index in plan.free)
    return Outline(ancestors[0], offsets[-1], dtype, abstract)


def totals(places: Iterable[Place]) -> Totals:
    """Count what lies at and below `places`."""
    found: list[Place] = []
    level, levels = list(places), 0
    while level:
        found += level
        level, levels = [child for place in level for child in place.children], levels + 1
    spans: list[Span] = []
    for start, stop in sorted(place.span for place in found if place.span):
        spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
    kinds = [place.kind for place in found]
    left_out = kinds.count("left out")
    leaves = kinds.count("in vector") + left_out
    return Totals(leaves, left_out, kinds.count("static"), levels, spans)


def _place(visit: Visit) -> Place:
    path, value, role, parts = visit
    if role is False:
        return Place(path, value, "static")
    if parts is None:
        return Place(path, value, "empty" if value is None else "left out")
    if not parts and type(value) is not TorchNode:
        # Such as a Warp array, or a class that is static as a whole.
        return Place(path, value, "empty" if is_container(value) else "static")
    place = Place(path, value, "node")
    if (aux := _aux_data(value)) is not None:
        place.children.append(Place(path, aux, "static", is_aux=True))
    return place


def _aux_data(node: Any) -> Any:
    """Give what a hand-registered class keeps in the treedef, where no field shows it."""
    cls = type(node)
    if cls is TorchNode:
        names = [getattr(key, "key", getattr(key, "name", None)) for key in node.keys]
        only_keys = type(node.context) in (list, tuple) and list(node.context) == names
        return None if only_keys else node.context
    has_fields = layout_of(cls) or dataclasses.is_dataclass(cls) or issubclass(cls, Wrapper)
    return None if has_fields or is_container(node) else open_node(node)[2].node_data()[1]


def _foreign_slot(leaf: Any) -> ArraySlot | None:
    """Give the slot that a tensor or an abstract array would have as a JAX array."""
    if is_shaped(leaf) and not is_node(leaf):
        with contextlib.suppress(TypeError):  # JAX lacks the dtype.
            dtype = jnp.dtype(str(leaf.dtype).rpartition(".")[2])
            numeric = jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_
            if numeric and all(isinstance(size, int) for size in leaf.shape):
                return ArraySlot(tuple(leaf.shape), jax.dtypes.canonicalize_dtype(dtype))
    return None


def _reason(leaf: Any, trainable: bool) -> str:
    if not trainable:
        return "trainable=False"
    if is_enum(leaf):
        return "enum"
    if type(leaf) in (int, bool):
        return f"Python {type(leaf).__name__}"
    if isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return "PRNG key"
    return "not numeric"
