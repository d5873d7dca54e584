"""One call of a user's function on the tree: its leaves, their names, and its result."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import describe, is_array, is_key, is_numeric, path_text
from leafwise._core.traversal import flatten_with_paths
from leafwise._text import brief
from leafwise.optimize._coordinates import Template


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """Give a function's main result, and its auxiliary one or `None`."""
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError("With has_aux=True, the function must return (value, aux).")
    return (result[0], result[1]) if has_aux else (result, None)


@dataclasses.dataclass(frozen=True)
class Call:
    """`function(params, *args)`. Its leaves are those of `params`, and then the rest.

    Attributes:
        names: What messages call each of `args`, if not by its position.
        floats: The position in `args` of a tree whose integers should arrive as floats.
        mapped: In a batch, the leaves that have one row per fit, by position. The trees
            hold the first row.
    """

    function: Any
    params: Template
    args: tuple[Any, ...] = ()
    scalar: bool = False
    has_aux: bool = False
    names: Sequence[str] | None = None
    floats: int | None = None
    mapped: Mapping[int, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                f"Expected a function first, then the parameters; got {brief(self.function)}."
            )

    @functools.cached_property
    def rest(self) -> Template:
        """The arguments and the function, which may be a pytree too."""
        return Template((*self.args, self.function))

    @functools.cached_property
    def leaves(self) -> list[Any]:
        """All leaves, as precise as they are known. Mapped ones have their batch axis."""
        leaves = [*self.params.exact_leaves, *self.rest.exact_leaves]
        return [self.mapped.get(index, leaf) for index, leaf in enumerate(leaves)]

    def name(self, index: int) -> str:
        """Spell where a leaf came from."""
        if (own := index - len(self.params.leaves)) < 0:
            return self.params.name("params", index)
        first, *path = self.rest.form.paths()[own]
        names = self.names or [f"args[{n}]" for n in range(len(self.args))]
        return [*names, "the function"][first.idx] + jax.tree_util.keystr(tuple(path))

    def integers(self, argument: int | None = None) -> list[int]:
        """List the integer arrays among all leaves, or in one of `args`."""
        indices = range(len(self.leaves))
        if argument is not None:
            sizes = [each.num_leaves for each in self.rest.form.treedef.children()]
            indices = indices[len(self.params.leaves) + sum(sizes[:argument]) :]
            indices = indices[: sizes[argument]]
        arrays = (
            i for i in indices if is_array(self.leaves[i]) and not is_key(self.leaves[i])
        )
        return [index for index in arrays if self.leaves[index].dtype.kind in "iu"]

    def outputs(self, result: Any, xp: Any) -> dict[Any, Any]:
        """Check the main result, and give its leaves by path as arrays of the module `xp`."""
        if self.scalar:
            return {(): _loss(result, xp)}
        paths, leaves = (
            ([()], [result]) if is_array(result) else flatten_with_paths(result)[:2]
        )
        arrays = {
            path: _residual(path, leaf, xp)
            for path, leaf in zip(paths, leaves, strict=True)
        }
        if not any(array.size for array in arrays.values()):
            raise ValueError("The function gives no residuals. Return at least one number.")
        return arrays


def _loss(value: Any, xp: Any) -> Any:
    if is_numeric(value) and not is_key(value):
        loss = xp.asarray(value)
        if loss.size == 1 and loss.dtype.kind != "c":
            return loss
        found, repair = describe(loss), "Sum it, or use least_squares for residuals."
        if loss.size == 1:
            repair = "Take its real part or its magnitude."
    else:
        found, repair = brief(value), "For a result (loss, aux), pass has_aux=True."
    raise TypeError(f"The loss must be a real scalar, but is {found}. {repair}")


def _residual(path: Any, leaf: Any, xp: Any) -> Any:
    if xp is np and hasattr(leaf, "to_numpy"):
        leaf = leaf.to_numpy()
    if not is_numeric(leaf) or is_key(leaf):
        raise TypeError(
            f"The residual at {path_text(path)} is {brief(leaf)}, not a number. "
            "For a result (residuals, aux), pass has_aux=True."
        )
    array = leaf if isinstance(leaf, xp.ndarray) else xp.asarray(leaf)
    if array.dtype == bool:
        raise TypeError(
            f"The result at {path_text(path)} is a bool, which has no slope. "
            "Write a difference: `2 - x` for `x < 2`, and `x - 2` for `x == 2`."
        )
    return array
