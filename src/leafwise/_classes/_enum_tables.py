"""Pick from a dict that is keyed by members, for an enum that may be traced."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise import lax
from leafwise._batch import pick
from leafwise._classes._enum_leaves import UNKNOWN
from leafwise._core.leaves import describe, is_enum
from leafwise._transforms import call_on_copies, filter_vmap


class _Absent:
    def __repr__(self) -> str:
        return "<no default>"


ABSENT: Any = _Absent()


def lookup(value: Any, table: Mapping[Any, Any], default: Any) -> Any:
    """Do the work of `Enum.lookup`."""
    keys, entries = _entries(value, table, default, "lookup", "entry")
    leaves, treedef = jax.tree.flatten(([*table.values()], default), is_enum)

    def look_up_row(row: Any) -> Any:
        own_leaves = [row if leaf is value else leaf for leaf in leaves]
        own, own_default = jax.tree.unflatten(treedef, own_leaves)
        return lookup(row, dict(zip(table, own, strict=True)), own_default)

    # As an entry, a batch stands for each row's own member.
    if value.ndim and any(leaf is value for leaf in leaves):
        return filter_vmap(look_up_row)(value)
    position = _position(value, keys, default is not ABSENT)
    return pick(position, list(entries.values()), list(entries))


def switch(value: Any, table: Mapping[Any, Any], operands: Any, default: Any) -> Any:
    """Do the work of `Enum.switch`."""
    keys, branches = _entries(value, table, default, "switch", "branch")
    if value._name_ is not UNKNOWN:
        # On copies, as for a traced value, so that an assignment does the same both ways.
        return call_on_copies(table.get(value, default), operands)
    if np.ndim(value.value):
        raise TypeError(
            f"switch takes one {type(value).__name__}, not a batch {describe(value.value)}. "
            "Use filter_vmap, or .lookup() to pick values."
        )
    position = _position(value, keys, default is not ABSENT)
    try:
        return lax.switch(position, list(branches.values()), *operands)
    except TypeError as error:
        for number, name in enumerate(branches):
            if f"branches[{number}]" in str(error):
                error.add_note(f"branches[{number}] is the branch for {name}.")
        raise


def _entries(
    value: Any, table: Mapping[Any, Any], default: Any, method: str, noun: str
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Give the values of a table's keys, and its entries by name, with the default last."""
    cls = type(value)
    if not isinstance(table, Mapping):
        raise TypeError(
            f"{method} takes a dict keyed by members of {cls.__name__}, not a "
            f"{type(table).__name__}."
        )
    for key in table:
        cls._own(key)
    names = {member: f"{cls.__name__}.{member.name}" for member in cls}
    entries = {name: table[member] for member, name in names.items() if member in table}
    if default is not ABSENT:
        entries["default"] = default
    elif missing := [name for name in names.values() if name not in entries]:
        raise ValueError(
            f"{method} has no {noun} for {', '.join(missing)}. Give every member one, or "
            "pass default=."
        )
    return tuple(member.value for member in cls if member in table), entries


def _position(value: Any, keys: tuple[int, ...], has_default: bool) -> jax.Array:
    """Find `value` among `keys`. Any other value gets the default, or else the first."""
    [leaf] = jax.tree.leaves(value)
    if isinstance(leaf, (np.ndarray, np.generic)):
        leaf = jax.device_put(leaf)
    return _search(leaf, keys, len(keys) if has_default else 0)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _search(leaf: Any, keys: tuple[int, ...], fallback: int) -> jax.Array:
    # Equal ranks and dtypes, so that JAX's strict modes have nothing to promote.
    rows = jnp.asarray(leaf).astype(jnp.int32)[..., None]
    hits = rows == np.array(keys, np.int32).reshape((1,) * (rows.ndim - 1) + (len(keys),))
    steps = np.arange(len(keys), dtype=np.int32) - np.int32(fallback)
    return fallback + jnp.where(hits, steps, 0).sum(-1, dtype=jnp.int32)
