"""Separate a tree's arrays from the rest, and put them together again."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax.tree_util as jtu

from leafwise._core.fields import CHILD
from leafwise._core.leaves import TreeDef, is_array, is_leaf, path_text
from leafwise._core.statics import StaticFieldError, freeze, thaw
from leafwise._core.traversal._flatten import Form, flatten


@jtu.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class AuxData:
    """What `partition` leaves of a tree: its treedef and its static leaves.

    It is hashable and has no leaves, so it crosses `jit` in either way.
    """

    _form: Form
    _entries: tuple[Any, ...]

    @property
    def treedef(self) -> TreeDef:
        """The structure of the whole tree."""
        return self._form.treedef

    @property
    def meta_leaves(self) -> tuple[Any, ...]:
        """The static leaves, with `None` in the positions of the data."""
        return tuple(None if entry is CHILD else thaw(entry) for entry in self._entries)

    def __repr__(self) -> str:
        return f"AuxData(meta_leaves={self.meta_leaves}, treedef={self.treedef})"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._form.skeleton(), self.meta_leaves

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        entries = tuple(CHILD if leaf is None else freeze(leaf) for leaf in state[1])
        object.__setattr__(self, "_form", flatten(state[0])[1])
        object.__setattr__(self, "_entries", entries)


def partition(tree: Any) -> tuple[list[Any], AuxData]:
    """Give the leaves of `tree`, with `None` in static positions, and all the rest.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    leaves, aux = tree.partition([jnp.ones(2), "relu"])
    assert leaves[1] is None
    assert tree.combine(leaves, aux)[1] == "relu"
    ```
    """
    leaves, form = flatten(tree)
    return partition_leaves(leaves)[0], AuxData(form, entries_of(leaves, form, is_array))


def combine(data_leaves: Iterable[Any], aux: AuxData) -> Any:
    """Undo [`partition`][leafwise.tree.partition], with the same leaves or new ones."""
    return aux.treedef.unflatten(combine_leaves(data_leaves, aux.meta_leaves))


def partition_leaves(leaves: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Split a list of leaves into the data and the rest, each padded with `None`."""
    marked = [(leaf, is_leaf(leaf)) for leaf in leaves]
    return (
        [leaf if data else None for leaf, data in marked],
        [None if data else leaf for leaf, data in marked],
    )


def combine_leaves(data_leaves: Iterable[Any], meta_leaves: Iterable[Any]) -> list[Any]:
    """Undo [`partition_leaves`][leafwise.tree.partition_leaves]."""
    data, meta = list(data_leaves), list(meta_leaves)
    if len(data) != len(meta):
        raise ValueError(
            f"Expected {len(meta)} leaves, got {len(data)}. "
            "Keep the None that stands in each static position."
        )
    for index, (leaf, static) in enumerate(zip(data, meta, strict=True)):
        if leaf is not None and static is not None:
            raise ValueError(
                f"Leaf {index} is given both as data and as the static {static!r}. "
                "Keep the None that stands in each static position."
            )
        data[index] = leaf if static is None else static
    return data


def entries_of(
    leaves: list[Any], form: Form, is_dynamic: Callable[[Any], bool]
) -> tuple[Any, ...]:
    """Give `CHILD` for each dynamic leaf, and the static key of each other one."""
    try:
        return tuple([CHILD if is_dynamic(leaf) else freeze(leaf) for leaf in leaves])
    except StaticFieldError:  # Paths are slow to find, so only a second pass names one.
        for path, leaf in zip(form.paths(), leaves, strict=True):
            if not is_dynamic(leaf):
                freeze(leaf, f"The {type(leaf).__name__} at {path_text(path)}")
        raise


def merge(entries: Iterable[Any], dynamic: Iterable[Any]) -> list[Any]:
    """Undo `entries_of`, given the dynamic leaves in order."""
    remaining = iter(dynamic)
    return [next(remaining) if entry is CHILD else thaw(entry) for entry in entries]
