"""The options of `filter_jit`, and how those for whole arguments reach each array."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from leafwise._core.leaves import TreeDef, is_jax_array
from leafwise._core.statics import freeze
from leafwise._core.support import signature_of
from leafwise._core.traversal import suggestion
from leafwise._transforms._graph import Graph, build, split
from leafwise._transforms._snapshot import leaves_of


class Shardings(NamedTuple):
    """A prefix tree of shardings, taken apart."""

    name: str
    each: tuple[Any, ...]
    prefix: TreeDef

    def covered(self, tree: Any) -> list[Any]:
        """Give the part of `tree` that each sharding covers."""
        try:
            return self.prefix.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(
                f"{self.name} must be one sharding, or a prefix tree of them with None for "
                f"the parts that JAX may place. {error}"
            ) from None


class Options:
    """What `filter_jit` was given beside the function. Equal options share compiled code."""

    def __init__(self, fun: Any, given: dict[str, Any]) -> None:
        self.given = given
        self.for_jax = rest = dict(given)
        for name in ("static_argnums", "static_argnames"):
            if name in rest:
                raise TypeError(
                    f"filter_jit has no {name}: every leaf that is no array is static "
                    "already. Leave it out, and pass a tuple for an array that must be static."
                )
        self.explain = bool(rest.pop("explain"))
        self.mutate = bool(rest.pop("mutate"))
        self.donated = _donated_arguments(
            fun, rest.pop("donate_argnums"), rest.pop("donate_argnames")
        )
        # The given ones may be iterators, and a pickle needs them again.
        given["donate_argnums"] = [x for x in self.donated if type(x) is int]
        given["donate_argnames"] = [x for x in self.donated if type(x) is str]
        if isinstance(rest.get("in_shardings"), list):
            rest["in_shardings"] = tuple(rest["in_shardings"])
        self.inputs, self.outputs = (
            _shardings(name, rest.pop(name, None))
            for name in ("in_shardings", "out_shardings")
        )
        self._key: Hashable = (
            (self.explain, self.mutate, self.donated, freeze(rest) if rest else None),
            *(s and (freeze(s.each), s.prefix) for s in (self.inputs, self.outputs)),
        )
        jax.jit(len, **rest)  # JAX refuses an unknown option now, not at the first call.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def for_arrays(self, graph: Graph, arrays: list[Any]) -> dict[str, Any]:
        """Give the options of `jax.jit` for a function of a call's arrays."""
        options = dict(self.for_jax)
        if self.outputs:
            options["out_shardings"] = self.outputs.each, None
        if not (self.donated or self.inputs):
            return options
        (owner, args, kwargs), positions = _located(graph, arrays)
        if self.donated:
            # An object that is also in an argument that is not donated keeps its arrays.
            named = [*enumerate(args), *(kwargs or {}).items()]
            kept = positions([owner, *(x for name, x in named if name not in self.donated)])
            options["donate_argnums"] = sorted(set(range(len(arrays))).difference(kept))
        if self.inputs:
            placed = zip(self.inputs.each, self.inputs.covered(args), strict=True)
            found = {i: sharding for sharding, part in placed for i in positions(part)}
            options["in_shardings"] = tuple(map(found.get, range(len(arrays))))
        return options

    def placed_outputs(self, result: Any) -> list[list[int]]:
        """Give the positions of the arrays of `result` that each of `out_shardings` covers."""
        arrays, _, graph = split([result])
        (tree,), positions = _located(graph, arrays)
        return list(map(positions, self.outputs.covered(tree))) if self.outputs else []


def _located(
    graph: Graph, arrays: list[Any]
) -> tuple[list[Any], Callable[[Any], list[int]]]:
    """Give stand-ins for trees, and a function that lists the arrays in a part of those."""
    stand_ins = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    index = {id(x): i for i, x in enumerate(stand_ins)}
    return build(graph, stand_ins)[0], lambda part: [
        index[id(x)] for x in leaves_of(part) if id(x) in index
    ]


def distinct(arrays: list[Any], donated: Sequence[int]) -> list[Any]:
    """Copy a donated array that is passed twice, which JAX would refuse."""
    if len(set(map(id, arrays))) == len(arrays):
        return arrays
    arrays, counts = list(arrays), collections.Counter(map(id, arrays))
    for index in donated:
        array = arrays[index]
        if counts[id(array)] > 1 and is_jax_array(array):
            counts[id(array)] -= 1
            arrays[index] = jnp.copy(array)
    return arrays


def _shardings(name: str, tree: Any) -> Shardings | None:
    if tree is None:
        return None
    each, prefix = jtu.tree_flatten(tree, lambda node: node is None)
    return Shardings(name, tuple(each), prefix)


def _donated_arguments(fun: Any, argnums: Any, argnames: Any) -> frozenset[int | str]:
    """Give each donated argument by position and by name, since a call may use either."""
    positions = {argnums} if isinstance(argnums, int) else set(argnums or ())
    names = {argnames} if isinstance(argnames, str) else set(argnames or ())
    if not (positions or names):
        return frozenset()
    parameters = signature_of(fun).parameters.values()
    kinds = {parameter.kind.name for parameter in parameters}
    ordered = [p.name for p in parameters if p.kind.name.startswith("POSITIONAL")]
    for position in positions:
        if position < 0 or (position >= len(ordered) and "VAR_POSITIONAL" not in kinds):
            raise ValueError(
                f"donate_argnums has {position}, but the positional arguments are {ordered}."
            )
    every = [parameter.name for parameter in parameters]
    for name in names.difference(every):
        if "VAR_KEYWORD" not in kinds:
            raise ValueError(
                f"donate_argnames has the unknown {name!r}. {suggestion(name, every)}"
            )
    given = positions | names
    return frozenset(
        given.union(*(pair for pair in enumerate(ordered) if given & set(pair)))
    )
