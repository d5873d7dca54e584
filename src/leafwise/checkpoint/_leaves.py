"""From a leaf to the array that a file holds, and back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_jax_array
from leafwise._encoding import UnknownNameError
from leafwise.checkpoint._entries import ARRAYS, HOSTED, NARROWED, Entry, Source, fits_jax
from leafwise.checkpoint._outline import sharding_of

# What both safetensors and Orbax write and read as NumPy arrays.
_NUMERIC = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8"
_PORTABLE = {np.dtype(each) for each in (*_NUMERIC, jnp.bfloat16)}


def portable(array: Any) -> np.ndarray:
    """Give a NumPy array for a file. Another dtype is spread along a new last axis."""
    # safetensors writes the memory as it lies, whatever the strides.
    array = np.asarray(array, order="C")
    return array if array.dtype in _PORTABLE else array[..., None].view(_unit(array.dtype))


def _unit(dtype: np.dtype) -> type:
    return np.float64 if dtype == np.complex128 else np.uint8


def read_leaves(
    source: Source, saved: dict[str, Entry], origin: dict[str, str], like: dict[str, Any]
) -> dict[str, Any]:
    """Read the arrays and numbers among `saved`, and place them as `like` says."""
    arrays = {name: entry for name, entry in saved.items() if entry.kind in ARRAYS}
    is_jax = functools.cache(fits_jax)
    shardings = {}
    for name, entry in arrays.items():
        sharding, is_host = sharding_of(like.get(name)), entry.kind in HOSTED
        if is_jax(entry) and (sharding is not None or not is_host):
            shardings[name] = sharding
        elif not is_host:
            raise UnknownNameError(
                f"{name} is a JAX array of {entry.dtype}, which would be cut to 32 bits. "
                "First call jax.config.update('jax_enable_x64', True)."
            )
    # Orbax refuses empty arrays, so it holds only their entries.
    wanted = [name for name, entry in arrays.items() if 0 not in entry.shape]
    read = source.read({origin[name]: shardings.get(name) for name in wanted})
    values = {}
    for name, entry in arrays.items():
        array = _empty(entry) if 0 in entry.shape else read.pop(origin[name])
        if not source.is_described and (array.dtype, entry.dtype) == NARROWED:
            array = _narrowed(array, name)
        array = _checked(array, entry, name)
        values[name] = array if name in shardings else np.asarray(array)
    # One call places thousands of small arrays twice as fast as a call for each.
    placed = jax.device_put([values[name] for name in shardings], list(shardings.values()))
    values.update(zip(shardings, placed, strict=True))
    numbers = {name: e.value() for name, e in saved.items() if e.kind == "python"}
    return numbers | {name: _finished(values[name], e) for name, e in arrays.items()}


def _empty(entry: Entry) -> np.ndarray:
    if entry.kind != "key":
        return np.empty(entry.shape, entry.dtype)
    data = jax.random.key_data(jax.random.key(0, impl=entry.dtype))
    return np.empty((*entry.shape, *data.shape), data.dtype)


def _checked(array: Any, entry: Entry, name: str) -> Any:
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


def _narrowed(array: np.ndarray, name: str) -> np.ndarray:
    if not np.array_equal(result := array.astype(np.int32), array):
        repair = "Put a NumPy int64 array in `like`, or enable x64."
        raise UnknownNameError(f"{name} holds an integer that int32 can't hold. {repair}")
    return result


def _finished(array: Any, entry: Entry) -> Any:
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
