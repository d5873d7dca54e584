"""Flatten a tree, and keep what JAX forgets: the order of dicts, and objects that come twice."""

import collections
import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import jax.tree_util as jtu

from leafwise._core.fields import CHILD, Mixed
from leafwise._core.leaves import JAX_TYPES, MAX_DEPTH, endless, is_enum
from leafwise._core.statics import freeze, thaw
from leafwise._core.traversal import flatten

Graph: TypeAlias = tuple[tuple[Any, ...], Any]
"""A tree without its arrays, fit for a cache key: its tokens, and the aux data of its nodes.

Children come before their parent. A token is `CHILD` for an array, a string or `None` for
itself, and otherwise `(kind, number of children, detail)`.
"""

_STATIC, _REPEAT, _NODE = "static", "repeat", "node"
_LEAF = jtu.tree_structure(0)
_NUMBERS = frozenset({bool, int, float, complex})
_STRINGS = frozenset({str})
_open = jtu.default_registry.flatten_one_level


class _AuxData(list[Any]):
    # As in a treedef, aux data is only compared: other libraries' may be unhashable.
    __hash__ = list.__len__  # type: ignore[assignment]


def _open_dict(node: dict[Any, Any]) -> tuple[Any, Any]:
    keys = tuple(node)
    # `1` and `True` are equal, yet not the same key.
    return node.values(), keys if _STRINGS.issuperset(map(type, keys)) else freeze(keys)


# These replace JAX's own ways to open a node. Each gives the children and the aux data.
_ORDERED: dict[type, Callable[[Any], Any]] = {
    dict: _open_dict,
    collections.defaultdict: lambda d: (d.values(), (d.default_factory, _open_dict(d)[1])),
    Mixed: lambda mixed: (mixed.children, (mixed.aux, mixed.order)),
}
_SORTED: dict[type, Callable[[Any], Any]] = {Mixed: lambda m: (m.children, (m.aux, None))}


def split(
    trees: Iterable[Any],
    is_dynamic: Callable[[Any], bool] = lambda _: True,
    *,
    ordered: bool = True,
    repeats: bool = True,
    whole: Iterable[int] = (),
    label: Callable[[Any], Hashable] = id,
) -> tuple[list[Any], list[Any], Graph]:
    """Give the dynamic leaves of `trees`, their objects, and the graph that joins them.

    Equal graphs have corresponding objects in the same positions.

    Args:
        trees: The trees. An object in several of them counts as repeated.
        is_dynamic: Which leaves stay out of the graph. JAX arrays always do, strings never.
            By default all others do, so that `split` and `build` only copy the nodes.
        ordered: Whether dicts keep their order, or are sorted as JAX sorts them.
        repeats: Whether an object that comes twice stays one object.
        whole: The `id`s of objects to treat as dynamic leaves.
        label: What tells whether two objects are the same.
    """
    leaves: list[Any] = []
    objects: list[Any] = []
    tokens: list[Any] = []
    auxes = _AuxData()
    seen = dict.fromkeys(whole) if whole else {}
    openers = _ORDERED if ordered else _SORTED
    state = leaves, objects, tokens, auxes, seen, is_dynamic, openers, repeats, label
    _visit(trees, 0, state)
    return leaves, objects, (tuple(tokens), auxes)


def _visit(children: Iterable[Any], depth: int, state: tuple[Any, ...]) -> None:
    # Every call of a jitted function runs this, so it is one loop with few calls.
    leaves, objects, tokens, auxes, seen, is_dynamic, openers, repeats, label = state
    if depth > MAX_DEPTH:
        raise endless("The tree")
    for node in children:
        cls = type(node)
        if cls in JAX_TYPES:
            leaves.append(node)
            tokens.append(CHILD)
        elif cls is str or node is None:
            tokens.append(node)
        elif cls is tuple:
            _visit(node, depth + 1, state)
            tokens.append((tuple, len(node), None))
        elif seen.get(key := label(node)) is not None:
            tokens.append((_REPEAT, 0, seen[key]))
        elif key in seen or (
            not (opened := openers.get(cls, _open)(node)) and is_dynamic(node)
        ):
            leaves.append(node)
            tokens.append(CHILD)
        else:
            if opened:
                _visit(parts := tuple(opened[0]), depth + 1, state)
                auxes.append(opened[1])
            token = (_NODE, len(parts), cls) if opened else (_STATIC, 0, freeze(node))
            tokens.append(token)
            # Whether two numbers or members are one object is chance, and must not retrace.
            if repeats and cls not in _NUMBERS and not isinstance(cls, enum.EnumType):
                seen[key] = len(objects)
            objects.append(node)  # This also keeps its `id` its own.


def has_repeats(graph: Graph) -> bool:
    """Tell whether an object comes twice."""
    return any(type(token) is tuple and token[0] is _REPEAT for token in graph[0])


class Program:
    """Steps that each append one value to a list of slots, made from earlier slots."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._steps: list[tuple[Callable[[list[Any]], Any], Sequence[int]]] = []

    def add(self, make: Callable[[list[Any]], Any], parts: Sequence[int] = ()) -> int:
        """Add a step that calls `make` with the values in `parts`, and give its slot."""
        self._steps.append((make, parts))
        return self._inputs + len(self._steps) - 1

    def add_static(self, entry: Any) -> int:
        """Add a step that gives the static value of `entry`."""
        return self.add(lambda _: thaw(entry))

    def add_graph(self, graph: Graph, leaves: Iterable[int]) -> tuple[list[int], list[int]]:
        """Add the steps that undo `split`. Give the slots of the trees and of the objects."""
        auxes, leaves = iter(graph[1]), iter(leaves)
        stack: list[int] = []
        objects: list[int] = []
        for token in graph[0]:
            if type(token) is not tuple:
                stack.append(next(leaves) if token is CHILD else self.add_static(token))
                continue
            kind, count, detail = token
            if kind is _REPEAT:
                slot = objects[detail]
            elif kind is _STATIC:
                slot = self.add_static(detail)
            else:
                parts = [stack.pop() for _ in range(count)][::-1]
                make = tuple if kind is tuple else _maker(detail, next(auxes), count)
                slot = self.add(make, parts)
            stack.append(slot)
            if kind not in (tuple, _REPEAT):
                objects.append(slot)
        return stack, objects

    def run(self, slots: list[Any]) -> list[Any]:
        """Extend `slots`, which holds the inputs, and give it."""
        read = slots.__getitem__
        for make, parts in self._steps:
            slots.append(make([*map(read, parts)]))
        return slots


def _maker(cls: type, aux: Any, count: int) -> Callable[[list[Any]], Any]:
    """Give the function that makes a node from its children."""
    if cls in (dict, collections.defaultdict):
        keys = thaw(aux if cls is dict else aux[1])
        make = dict if cls is dict else functools.partial(cls, aux[0])
        return lambda values: make(zip(keys, values))  # noqa: B905
    if cls is Mixed:
        return functools.partial(Mixed, aux[0], order=aux[1])
    return jtu.PyTreeDef.from_node_data_and_children(
        jtu.default_registry, (cls, aux), [_LEAF] * count
    ).unflatten


def build(graph: Graph, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Undo `split`: give new trees around `leaves`, and their objects."""
    program = Program(len(leaves))
    trees, objects = program.add_graph(graph, range(len(leaves)))
    slots = program.run(list(leaves))
    return [slots[i] for i in trees], [slots[i] for i in objects]


def leaves_of(tree: Any) -> list[Any]:
    """Give the leaves of `tree`, but for its strings."""
    return split([tree])[0]


def members_in(trees: Sequence[Any]) -> set[int]:
    """Give the `id`s of the enum members in `trees`, for `whole`."""
    enums = filter(is_enum, split(trees)[1])
    return {id(each) for each in enums if each._name_ in type(each).__members__}


def every_object(tree: Any) -> list[Any]:
    """Give the objects of `tree` in JAX's order, so that they pair up with those of a copy."""
    return split([tree], ordered=False, repeats=False)[1]


def rejoin(copy: Any, original: Any, axes: Sequence[int | None]) -> Any:
    """Make one object in `copy` of what is one in `original`, and is mapped alike.

    `copy` was unflattened from the treedef of `original`. `axes` has an entry for each leaf.
    """
    if not has_repeats(split([original])[2]):
        return copy
    copied = flatten(copy)[0]  # Kept, so that the `id`s stay theirs.
    axis_of = dict(zip(map(id, copied), axes, strict=True))
    labels = {
        id(own): (id(other), *(axis_of.get(id(leaf)) for leaf in flatten(own)[0]))
        for other, own in zip(every_object(original), every_object(copy), strict=True)
    }
    leaves, _, graph = split([copy], label=lambda x: labels.get(id(x), id(x)))
    return build(graph, leaves)[0][0]
