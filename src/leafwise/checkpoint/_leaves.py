"""From a leaf to the array that a file holds, and back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_enum, is_jax_array, is_key, why_unreadable
from leafwise._encoding import UnknownNameError
from leafwise.checkpoint._entries import ARRAYS, Entry, described, dumps
from leafwise.checkpoint._outline import Outline

# What both safetensors and Orbax write and read as NumPy arrays.
_PORTABLE = {
    *map(
        np.dtype,
        ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8"],
    ),
    np.dtype(jnp.bfloat16),
}


def contents(tree: Any) -> tuple[str, dict[str, Any]]:
    """Give the description of a tree, and the arrays that go with it."""
    outline = Outline(tree)
    entries = described(outline, outline.values)
    names = [name for name, entry in entries.items() if entry.kind in ARRAYS]
    return dumps(entries), {name: stored(outline.values[name], name) for name in names}


def stored(leaf: Any, name: str) -> Any:
    """Give the array that stands for a leaf: a key's data, or an enum's values."""
    if is_enum(leaf):
        leaf = leaf.value
    reason = why_unreadable(leaf)
    if reason not in (None, "distributed"):
        raise ValueError(
            f"{name or 'The tree'} is {reason}, so it has no values to save. Save the result "
            "of a jitted function, outside it, and before it is donated."
        )
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def portable(array: Any) -> np.ndarray:
    """Give a NumPy array for a file. Another dtype is spread along a new last axis."""
    # safetensors writes the memory as it lies, whatever the strides.
    array = np.asarray(array, order="C")
    return array if array.dtype in _PORTABLE else array[..., None].view(_unit(array.dtype))


def _unit(dtype: np.dtype) -> type:
    return np.float64 if dtype == np.complex128 else np.uint8


def empty(entry: Entry) -> np.ndarray:
    """Give the stored array of an entry that has no elements."""
    if entry.kind != "key":
        return np.empty(entry.shape, entry.dtype)
    data = jax.random.key_data(jax.random.key(0, impl=entry.dtype))
    return np.empty((*entry.shape, *data.shape), data.dtype)


def checked(array: Any, entry: Entry, name: str) -> Any:
    """Undo `portable`, and hold what a file gave to its description."""
    if entry.kind == "key":
        matches = array.shape[:-1] == entry.shape
    else:
        dtype = np.dtype(entry.dtype)
        if array.dtype != dtype and dtype not in _PORTABLE and array.dtype == _unit(dtype):
            array = array.view(dtype).squeeze(-1)
        matches = (array.dtype, array.shape) == (dtype, entry.shape)
    if not matches:
        raise ValueError(f"{name} holds {array.dtype}{list(array.shape)}, not {entry}")
    return array


def narrowed(array: np.ndarray, name: str) -> np.ndarray:
    """Give 64-bit integers as 32-bit ones, if they fit."""
    if not np.array_equal(result := array.astype(np.int32), array):
        raise UnknownNameError(
            f"{name} holds an integer that int32 can't hold. Put a NumPy int64 array in "
            "`like`, or enable x64."
        )
    return result


def finished(array: Any, entry: Entry) -> Any:
    """Give a loaded array the type that it was saved with."""
    if entry.kind == "key":
        return jax.random.wrap_key_data(array, impl=entry.dtype)
    if entry.kind == "weak":
        return _weakly_typed(array)
    return array[()] if entry.kind == "scalar" and not is_jax_array(array) else array


@jax.jit
def _weakly_typed(array: jax.Array) -> jax.Array:
    zero = np.zeros((), array.dtype).item()
    if jnp.result_type(zero) != array.dtype:  # Under x64, a weak float32 can't be made.
        return array
    # `full_like` is JAX's only public way to a weak type, and it takes scalars only.
    return jnp.vectorize(functools.partial(jax.lax.full_like, zero))(array)


def as_enum(cls: Any, leaf: Any, entry: Entry, name: str) -> Any:
    """Give the members of `cls` that have the names of the saved ones."""
    now = {old: cls[n].value for n, old in entry.members if n in cls.__members__}
    is_changed = entry.members and {old: old for _, old in entry.members} != now
    if is_changed and np.dtype(entry.dtype).kind in "iu":
        xp = jnp if is_jax_array(leaf) else np
        if not xp.isin(leaf, xp.array(list(now), int)).all():
            gone = [n for n, old in entry.members if old not in now and xp.any(leaf == old)]
            raise UnknownNameError(
                f"{name} holds {', '.join(gone) or 'a value'}, which is no member of "
                f"{cls.__name__} here. Add it again, if only as an alias of another."
            )
        values = xp.select([leaf == old for old in now], list(now.values()))
        leaf = int(values) if type(leaf) is int else values.astype(entry.dtype)
    if type(leaf) is int:
        return cls(leaf)
    return jax.tree.map(lambda _: leaf, next(iter(cls)))
