"""Flatten as JAX does, but refuse a cycle before it exhausts JAX's stack."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.tree_util as jtu

from leafwise._core.leaves import JAX_TYPES, MAX_DEPTH, TreeDef, is_node, path_text
from leafwise._core.traversal._paths import Path, refuse_endless

_ALWAYS_TOLD_APART = frozenset({dict, list, tuple, type(None), str, int, float, bool})


class Form(NamedTuple):
    """A treedef that is safe as a cache key.

    JAX's treedefs of two classes from `register_dataclass`, such as Flax structs, can
    compare equal. A cache keyed by them would rebuild the wrong class.
    """

    treedef: TreeDef
    classes: tuple[type, ...]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Build the tree with these leaves."""
        return self.treedef.unflatten(leaves)

    def skeleton(self) -> Any:
        """Give a tree of numbers of this form. It pickles without private classes."""
        return self.treedef.unflatten(range(self.treedef.num_leaves))

    def paths(self) -> list[Path]:
        """Give the path of each leaf."""
        return [path for path, _ in jtu.tree_leaves_with_path(self.skeleton())]

    def leaf_name(self, index: int) -> str:
        """Spell one leaf's path. This is slow, and meant for errors."""
        return path_text(self.paths()[index])


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Form]:
    """Give the leaves and the form of `tree`."""
    classes: list[type] = []
    budget = MAX_DEPTH

    def stop(node: Any) -> bool:
        nonlocal budget
        cls = type(node)
        if cls in JAX_TYPES:
            return False
        if cls not in _ALWAYS_TOLD_APART:
            if not is_node(node) or (is_leaf is not None and is_leaf(node)):
                return True
            classes.append(cls)
        budget -= 1
        return budget < 0

    # A tree with few nodes can't be deep. Any other has its depth checked first.
    leaves, treedef = jtu.tree_flatten(tree, stop)
    if budget < 0:
        classes.clear()
        budget = 1 << 62
        keyed, treedef = _flatten_keyed(tree, stop)
        leaves = [leaf for _, leaf in keyed]
    # This is faster than `Form(...)`, whose `__new__` is written in Python.
    return leaves, tuple.__new__(Form, (treedef, tuple(classes)))


def flatten_with_paths(tree: Any) -> tuple[list[Path], list[Any], TreeDef]:
    """Give the paths, the leaves and the treedef of `tree`."""
    keyed, treedef = _flatten_keyed(tree, lambda _: False)
    return [path for path, _ in keyed], [leaf for _, leaf in keyed], treedef


def _flatten_keyed(
    tree: Any, is_leaf: Callable[[Any], bool]
) -> tuple[list[tuple[Path, Any]], TreeDef]:
    cut: list[Path] = []

    def stop(path: Path, node: Any) -> bool:
        # Raising from here would leak the stack depth that jaxlib has counted.
        if cut or len(path) > MAX_DEPTH:
            cut.append(path)
            return True
        return type(node) not in JAX_TYPES and is_leaf(node)

    flattened = jtu.tree_flatten_with_path(tree, stop, is_leaf_takes_path=True)
    if cut:
        raise refuse_endless(tree, cut[0])
    return flattened
