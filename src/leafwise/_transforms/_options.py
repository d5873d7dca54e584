"""The options of `filter_jit`, and how those for whole arguments reach each array."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from leafwise._core.leaves import is_array, is_jax_array
from leafwise._core.statics import freeze
from leafwise._core.support import signature_of
from leafwise._transforms._graph import Graph, build, leaves_of, split
from leafwise._transforms._naming import parameter_names

_DONATION = ("donate_argnums", "donate_argnames")


class Options:
    """What `filter_jit` was given beside the function. Equal keys share compiled code."""

    def __init__(self, fun: Any, given: dict[str, Any]) -> None:
        for name in given.keys() & {"static_argnums", "static_argnames"}:
            raise TypeError(
                f"filter_jit has no {name}: every leaf that is no array is static "
                "already. Leave it out, and pass a tuple for an array that must be static."
            )
        self._for_jax = rest = dict(given)
        donation: Any = {k: _listed(rest.pop(k)) for k in _DONATION}
        self.given = given | donation
        self.key = freeze(self.given)
        self.explain, self.mutate = rest.pop("explain"), rest.pop("mutate")
        self._inputs = rest.pop("in_shardings", None)
        self._outputs = rest.pop("out_shardings", None)
        self.places = self._outputs is not None
        self.donated = set().union(*donation.values())
        if rest or self.donated:
            # JAX's own reading of the signature fails on an annotation that is not defined.
            stand_in: Any = functools.partial(fun)
            with contextlib.suppress(TypeError, ValueError):  # A built-in may have none.
                stand_in.__signature__ = signature_of(fun)
            # JAX refuses an unknown option or argument now, and not at the first call.
            jax.jit(stand_in, **rest, **donation)
            # A call may give a donated argument by position or by name.
            pairs = [p for p in enumerate(parameter_names(fun)) if self.donated & set(p)]
            self.donated.update(*pairs)
        if min(donation["donate_argnums"], default=0) < 0:
            raise ValueError(
                "donate_argnums has a negative position. Count from the start."
            )

    def for_arrays(self, graph: Graph, arrays: list[Any]) -> dict[str, Any]:
        """Give the options of `jax.jit` for a function of a call's arrays."""
        options: dict[str, Any] = self._for_jax | {"donate_argnums": []}
        if self.places:
            options["out_shardings"] = tuple(_flatten(self._outputs)[0]), None
        if not self.donated and self._inputs is None:
            return options
        (owner, args, kwargs), positions = _located(graph, arrays)
        # An object that is also in an argument that is not donated keeps its arrays.
        named = [*enumerate(args), *(kwargs or {}).items()]
        kept = positions([owner, *(x for name, x in named if name not in self.donated)])
        options["donate_argnums"] = sorted(set(range(len(arrays))).difference(kept))
        if self._inputs is not None:
            prefix = tuple(self._inputs) if type(self._inputs) is list else self._inputs
            placed = _covered("in_shardings", prefix, args)
            found = {i: sharding for sharding, part in placed for i in positions(part)}
            options["in_shardings"] = tuple(map(found.get, range(len(arrays))))
        return options

    def placed_outputs(self, result: Any) -> list[list[int]]:
        """Give the positions of the arrays of `result` that each of `out_shardings` covers."""
        if not self.places:
            return []
        arrays, _, graph = split([result], is_array)
        (tree,), positions = _located(graph, arrays)
        return [positions(x) for _, x in _covered("out_shardings", self._outputs, tree)]


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, int | str) else sorted(given or ())


def _flatten(shardings: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(shardings, lambda node: node is None)


def _covered(name: str, shardings: Any, tree: Any) -> list[tuple[Any, Any]]:
    """Give each sharding of a prefix tree, with the part of `tree` that it covers."""
    each, prefix = _flatten(shardings)
    try:
        return list(zip(each, prefix.flatten_up_to(tree), strict=True))
    except ValueError as error:
        raise ValueError(
            f"{name} must be one sharding, or a prefix tree of them with None for the parts "
            f"that JAX may place. {error}"
        ) from None


def _located(graph: Graph, arrays: list[Any]) -> tuple[Any, Callable[[Any], list[int]]]:
    """Give stand-ins for trees, and a function that lists the arrays in a part of those."""
    # One array may be in several positions, so each position gets an object of its own.
    stand_ins = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    index = {id(x): i for i, x in enumerate(stand_ins)}
    trees = build(graph, stand_ins)[0]
    return trees, lambda part: [index[id(x)] for x in leaves_of(part) if id(x) in index]


def distinct(arrays: list[Any], donated: Sequence[int]) -> list[Any]:
    """Copy a donated array that is passed twice, which JAX would refuse."""
    if len(set(map(id, arrays))) == len(arrays):
        return arrays
    arrays, counts = list(arrays), collections.Counter(map(id, arrays))
    for index in donated:
        if counts[id(array := arrays[index])] > 1 and is_jax_array(array):
            counts[id(array)] -= 1
            arrays[index] = jnp.copy(array)
    return arrays
