"""Some leaves of a tree as one real vector, and the way back to the tree."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from leafwise._core.fields import with_exact_defaults
from leafwise._core.leaves import is_enum
from leafwise._core.traversal import flatten, walk

_SORTED = (dict, collections.defaultdict)


class Template:
    """Rebuilds a tree with some new leaves, and with its dicts in the caller's order."""

    def __init__(self, tree: Any) -> None:
        self.leaves, self.form = flatten(tree, is_enum)
        self._orders = [list(each) for each in self._dicts(tree)]
        if self._orders:
            rebuilt = self._dicts(self.form.unflatten(self.leaves))
            self._orders = [] if self._orders == list(map(list, rebuilt)) else self._orders

    def exact(self, leaves: list[Any]) -> list[Any]:
        """Give the `leaves` with the doubles of `array()` defaults in place of rounded ones."""
        if not self.form.classes:
            return leaves
        return flatten(with_exact_defaults(self.form.unflatten(leaves)), is_enum)[0]

    def _dicts(self, tree: Any) -> list[dict[Any, Any]]:
        """List the dicts that JAX rebuilds with sorted keys."""
        if self.form.classes:  # A class may show JAX something else in place of its dict.
            return [v.value for v in walk(tree) if v.parts and type(v.value) in _SORTED]
        if type(tree) is dict and self.form.treedef.num_nodes == 1 + len(self.leaves):
            return [tree]  # This is the usual case, and much quicker.
        nodes: list[Any] = []
        jax.tree.leaves(tree, lambda node: bool(nodes.append(node)))  # type: ignore[func-returns-value]
        return [node for node in nodes if type(node) in _SORTED]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Give the tree with these leaves."""
        tree = self.form.unflatten(leaves)
        # These dicts are new, so they can be put in order in place.
        dicts = self._dicts(tree) if self._orders else []
        for keys, each in zip(self._orders, dicts, strict=False):
            for key in keys if each.keys() == set(keys) else ():
                each[key] = each.pop(key)
        return tree

    def tree(self, indices: Iterable[int], new: Iterable[Any]) -> Any:
        """Give the tree with `new` leaves at the positions `indices`."""
        leaves = dict(enumerate(self.leaves)) | dict(zip(indices, new, strict=True))
        return self.unflatten(leaves.values())

    def name(self, root: str, index: int) -> str:
        """Spell a leaf of the tree that the user knows as `root`."""
        return root + jax.tree_util.keystr(self.form.paths()[index])

    def given_order(self) -> list[int]:
        """Give the positions of the leaves in the order in which the caller wrote them."""
        return list(_unsorted_leaves(self.unflatten(range(len(self.leaves)))))


def _unsorted_leaves(tree: Any) -> Iterator[Any]:
    for leaf in jax.tree.leaves(tree, lambda node: type(node) in _SORTED):
        yield from _unsorted_leaves([*leaf.values()]) if type(leaf) in _SORTED else [leaf]


class Embedding:
    """The leaves at `indices`, as a vector of doubles. A complex element takes two entries.

    Attributes:
        spans: The entries of each leaf, by its index.
    """

    def __init__(self, leaves: Any, indices: Sequence[Any]) -> None:
        self.indices = tuple(indices)
        self.shapes = tuple(np.shape(leaves[index]) for index in indices)
        self.is_complex = tuple(np.iscomplexobj(leaves[index]) for index in indices)
        pairs = zip(self.shapes, self.is_complex, strict=True)
        self.real_shapes = tuple((*shape, 2) if both else shape for shape, both in pairs)
        self.offsets = (0, *itertools.accumulate(map(math.prod, self.real_shapes)))
        slices = itertools.starmap(slice, itertools.pairwise(self.offsets))
        self.spans = dict(zip(self.indices, slices, strict=True))

    def vector(self, arrays: Iterable[Any], batch: tuple[int, ...] = ()) -> np.ndarray:
        """Join one array per leaf. Each has the leading axes `batch`."""
        parts = [
            np.array(each, complex, order="C").reshape(*batch, -1).view(float)
            if both
            else np.asarray(each, float).reshape(*batch, -1)
            for each, both in zip(arrays, self.is_complex, strict=True)
        ]
        return np.concatenate(parts, axis=-1)

    def arrays(self, vector: np.ndarray) -> list[np.ndarray]:
        """Undo `vector`. Leading axes become those of each array."""
        layout = zip(self.spans.values(), self.shapes, self.is_complex, strict=True)
        return [
            np.array(vector[..., span], float, order="C")
            .view(complex if both else float)
            .reshape(vector.shape[:-1] + shape)
            for span, shape, both in layout
        ]

    def per_entry(self, arrays: Iterable[Any]) -> np.ndarray:
        """Join one real array per leaf, whose elements hold for both parts of a complex one."""
        layout = zip(arrays, self.shapes, self.is_complex, strict=True)
        return np.concatenate([np.full(s, a).repeat(1 + both) for a, s, both in layout])

    def entry_names(self, names: Iterable[list[str]]) -> list[str]:
        """Name the entries, given the names of each leaf's elements."""
        return [
            name + part
            for own, both in zip(names, self.is_complex, strict=True)
            for name in own
            for part in ((".real", ".imag") if both else ("",))
        ]
