"""The part of a tree that a `Structure` and a `Packed` keep as their aux data."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from leafwise._core.statics import freeze, thaw
from leafwise._core.traversal import Form, flatten


class Record:
    """A tree's form and static leaves, which are the caller's own, and a shared layout."""

    restored: ClassVar[Any]
    """A class method that builds the record from what `stored` gave."""

    def __init__(self, form: Form, statics: dict[int, Any], layout: Any) -> None:
        self.form = form
        self.statics = statics
        """The static key of each leaf that has no slot, by its position."""
        self.layout = layout
        self._token = object()

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        if self._token is other._token:
            return True
        ours = self.layout, self.form, self.statics
        if ours != (other.layout, other.form, other.statics):
            return False
        # `jit` compares the same two on every call, so they remember that they are equal.
        self._token = other._token = min(self._token, other._token, key=id)
        return True

    def __hash__(self) -> int:
        return hash(self.form)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a treedef from release 0.1, which stored this object itself."""
        vars(self).update(vars(self.restored(state)))

    def static_leaves(self) -> list[Any]:
        """Give all leaves, with `None` for those that are not static."""
        leaves = [None] * self.form.treedef.num_leaves
        for index, entry in self.statics.items():
            leaves[index] = thaw(entry)
        return leaves

    def stored(self, slots: Sequence[tuple[Any, ...] | None]) -> dict[str, Any]:
        """Give what a pickle holds: a plain tuple per slot, and a list per static leaf."""
        pairs = zip(slots, self.static_leaves(), strict=True)
        leaves = [[leaf] if slot is None else tuple(slot) for slot, leaf in pairs]
        return {"tree": self.form.skeleton(), "leaves": leaves}


def restored(state: dict[str, Any]) -> tuple[Form, dict[int, Any], list[Any]]:
    """Undo `Record.stored`: give the form, the statics, and the slots as plain tuples.

    In a treedef from release 0.1, the state has the form itself, and static keys.
    """
    if "form" in state:
        form, entries = state["form"], state["slots"]
    else:
        form = flatten(state["tree"])[1]
        entries = [freeze(x[0]) if type(x) is list else x for x in state["leaves"]]
    statics = {index: x for index, x in enumerate(entries) if type(x) is not tuple}
    return form, statics, [x if type(x) is tuple else None for x in entries]


def unpickle_aux(node: Any) -> Any:
    """Give a node's aux data. Stored treedefs call this as `leafwise.tree.unpickle_aux`."""
    treedef: Any = jax.tree.structure(node)
    return treedef.node_data()[1]
