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
from leafwise.optimize._coordinates import Coordinates, Template


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """Give a function's main result, and its auxiliary one or `None`."""
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError("With has_aux=True, the function must return (value, aux).")
    return (result[0], result[1]) if has_aux else (result, None)


@dataclasses.dataclass
class Call:
    """`function(params, *args)`. Its `leaves` are those of `params`, and then of the `rest`.

    Attributes:
        names: What messages call each of `args`, if not by its position.
        floats: The position in `args` of a tree whose integers should arrive as floats.
        mapped: In a batch, the leaves that have one row per fit, by position. The trees
            hold the first row.
    """

    function: Any
    coordinates: Coordinates
    args: tuple[Any, ...] = ()
    scalar: bool = False
    has_aux: bool = False
    names: Sequence[str] | None = None
    floats: int | None = None
    mapped: Mapping[int, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.function):
            found = brief(self.function)
            raise TypeError(f"Expected a function first, then the parameters; got {found}.")
        self.params = self.coordinates.template
        self.rest = Template((*self.args, self.function))  # The function may be a tree too.
        given, count = self.params.leaves + self.rest.leaves, len(self.params.leaves)
        leaves = [self.mapped.get(index, leaf) for index, leaf in enumerate(given)]
        self.leaves = self.params.exact(leaves[:count]) + self.rest.exact(leaves[count:])

    @functools.cached_property
    def places(self) -> list[tuple[int, Any]]:
        """For each leaf, its position in `args`, which is -1 for `params`, and its path there."""
        rest = [(first.idx, path) for first, *path in self.rest.form.paths()]
        return [(-1, path) for path in self.params.form.paths()] + rest

    def name(self, index: int) -> str:
        """Spell where a leaf came from."""
        argument, path = self.places[index]
        names = self.names or [f"args[{n}]" for n in range(len(self.args))]
        return [*names, "the function", "params"][argument] + jax.tree_util.keystr(path)

    def outputs(self, result: Any, xp: Any) -> dict[Any, Any]:
        """Check the main result, and give its leaves by path as arrays of the module `xp`."""
        is_one = self.scalar or is_array(result)
        found = ([()], [result]) if is_one else flatten_with_paths(result)[:2]
        arrays = {p: _numbers(p, leaf, xp) for p, leaf in zip(*found, strict=True)}
        if self.scalar and (arrays[()].size != 1 or arrays[()].dtype.kind == "c"):
            raise TypeError(
                f"The loss must be a real scalar, but is {describe(arrays[()])}. Sum it, take "
                "its real part or its magnitude, or use least_squares for residuals."
            )
        if not any(array.size for array in arrays.values()):
            raise ValueError("The function gives no residuals. Return at least one number.")
        return arrays


def _numbers(path: Any, leaf: Any, xp: Any) -> Any:
    if xp is np and hasattr(leaf, "__array__"):
        # A mask may mark where the function is undefined, as that of `np.ma.log` does.
        leaf = np.ma.filled(leaf * 1.0, np.nan) if np.ma.isMA(leaf) else np.asarray(leaf)
    if not is_numeric(leaf) or is_key(leaf):
        raise TypeError(
            f"The result at {path_text(path)} is {brief(leaf)}, not a number. "
            "For a result (value, aux), pass has_aux=True."
        )
    if (array := leaf if isinstance(leaf, xp.ndarray) else xp.asarray(leaf)).dtype == bool:
        raise TypeError(
            f"The result at {path_text(path)} is a bool, which has no slope. "
            "Write a difference: `2 - x` for `x < 2`, and `x - 2` for `x == 2`."
        )
    return array
