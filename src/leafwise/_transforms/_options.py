"""The options of `filter_jit`, and how those for whole arguments reach each array."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from leafwise._core.leaves import TreeDef, is_jax_array
from leafwise._core.statics import freeze
from leafwise._core.support import signature_of
from leafwise._core.traversal import Form, flatten, suggestion

Donated = tuple[frozenset[int], frozenset[str]]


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
        given["donate_argnums"], given["donate_argnames"] = self.donated or ((), ())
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

    def donates(self, argument: int | str) -> bool:
        """Tell whether the argument with this position or name is donated."""
        return self.donated is not None and argument in self.donated[type(argument) is str]

    def donated_leaves(self, form: Form) -> list[bool]:
        """Mark the donated leaves of a call, which is `(owner, args, kwargs)`."""
        owner, args, kwargs = form.treedef.children()
        names = kwargs.node_data()[1] or ()
        arguments = [
            *enumerate(args.children()),
            *zip(names, kwargs.children(), strict=True),
        ]
        gifts = [False] * owner.num_leaves
        for name, argument in arguments:
            gifts += [self.donates(name)] * argument.num_leaves
        return gifts

    def placed_leaves(self, form: Form) -> list[Any]:
        """Give the sharding of each leaf of a call. Only positional arguments have any."""
        placements: list[Any] = [None] * form.treedef.num_leaves
        if self.inputs:
            parts = self.inputs.covered(form.skeleton()[1])
            for sharding, part in zip(self.inputs.each, parts, strict=True):
                for index in flatten(part)[0]:
                    placements[index] = sharding
        return placements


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


def _donated_arguments(fun: Any, argnums: Any, argnames: Any) -> Donated | None:
    """Give each donated argument by position and by name, since a call may use either."""
    positions = {argnums} if isinstance(argnums, int) else set(argnums or ())
    names = {argnames} if isinstance(argnames, str) else set(argnames or ())
    if not (positions or names):
        return None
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
    chosen = [
        (i, name) for i, name in enumerate(ordered) if i in positions or name in names
    ]
    return frozenset(positions.union(i for i, _ in chosen)), frozenset(
        names.union(n for _, n in chosen)
    )
