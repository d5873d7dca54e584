"""Which arrays of a call are donated."""

import inspect
from typing import Any

import jax.numpy as jnp

from leafwise._core import Form, is_jax_array, suggestion

Donated = tuple[frozenset[int], frozenset[str]]


def donated_arguments(fun: Any, argnums: Any, argnames: Any) -> Donated | None:
    """Give each donated argument by position and by name, since a call may use either."""
    positions = {argnums} if isinstance(argnums, int) else set(argnums)
    names = {argnames} if isinstance(argnames, str) else set(argnames)
    if not (positions or names):
        return None
    parameters = inspect.signature(fun).parameters.values()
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


def donated_leaves(form: Form, names: list[str], donated: Donated) -> list[bool]:
    """Mark the donated leaves of `(owner, args, kwargs)`, whose sorted keywords are `names`."""
    owner, args, kwargs = form.treedef.children()
    gifts = [False] * owner.num_leaves
    for position, argument in enumerate(args.children()):
        gifts += [position in donated[0]] * argument.num_leaves
    for name, argument in zip(names, kwargs.children(), strict=True):
        gifts += [name in donated[1]] * argument.num_leaves
    return gifts


def distinct(given: list[Any], kept: list[Any]) -> list[Any]:
    """Copy an array that is passed twice, as an enum member's is: JAX can't donate it."""
    seen = set(map(id, kept))
    arrays = []
    for array in given:
        arrays.append(
            jnp.copy(array) if id(array) in seen and is_jax_array(array) else array
        )
        seen.add(id(array))
    return arrays
