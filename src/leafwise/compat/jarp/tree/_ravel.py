"""`ravel`, with a structure that also takes masks."""

from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

import leafwise as lw
from leafwise._core.leaves import is_array, is_enum
from leafwise._core.traversal import flatten
from leafwise._vectors import equal_by_owner

T = TypeVar("T")


def ravel(tree: T, *, free: Any = None) -> "tuple[jax.Array, Structure[T]]":
    """Give the parameters of `tree` as one vector, and the `Structure` that undoes it."""
    vector, structure = lw.ravel(tree, free=free)
    return vector, Structure(structure)


@lw.frozen
class Structure(Generic[T]):
    """Wraps a [`leafwise.Structure`][leafwise.tree.Structure], and has its attributes."""

    wrapped: lw.Structure[T]

    @equal_by_owner
    def ravel(self, tree: Any) -> jax.Array:
        """Give the vector of a matching tree. A tree of bools gives a bool vector."""
        (leaves, form), shapes = flatten(tree, is_enum), self.wrapped.shapes
        in_vector = [n for n, shape in enumerate(shapes) if shape is not None]
        # An array may be a finished vector, which has no shapes to go by.
        chosen = [0] if is_array(tree) else in_vector
        if not (chosen and all(n < len(leaves) and _is_bool(leaves[n]) for n in chosen)):
            return self.wrapped.ravel(tree)
        for n in chosen:
            if type(leaves[n]) is bool:  # Otherwise it would count as a static.
                leaves[n] = np.bool_(leaves[n])
        return self.wrapped.ravel(form.unflatten(leaves)).astype(bool)

    @equal_by_owner
    def unravel(self, flat: Any, dtype: DTypeLike | None = None, *, like: Any = None) -> T:
        """Rebuild the tree from the vector `flat`."""
        return self.wrapped.unravel(flat, dtype, like=like)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)


def _is_bool(leaf: Any) -> bool:
    return type(leaf) is bool or (is_array(leaf) and leaf.dtype == bool)
