"""How an enum crosses JAX: as one int32 leaf."""

import collections
import concurrent.futures
import functools
from typing import Any

import jax
import jax.tree_util as jtu
import numpy as np

from leafwise._classes._flax import register_with_flax
from leafwise._core.leaves import is_array, is_traced, why_unreadable

UNKNOWN = "<unknown>"

_INT32 = np.dtype(np.int32)
_KEY = jtu.GetAttrKey("value")
# A compiled call costs several times more than each array that it returns.
_ARRAYS_PER_CALL = 32


def unresolved(cls: type, leaf: Any) -> Any:
    """Make an instance of `cls` that is no member and holds `leaf`."""
    instance: Any = object.__new__(cls)
    instance.__dict__.update(_value_=leaf, _name_=UNKNOWN)
    return instance


def register_enum(cls: Any) -> None:
    """Register an enum class that has members."""
    members = {member.value: member for member in cls}
    unused: dict[int, list[Any]] = collections.defaultdict(list)

    def flatten(instance: Any) -> tuple[tuple[Any], None]:
        value = instance._value_
        if instance._name_ is UNKNOWN:
            return (value,), None
        # A JAX array, since a NumPy scalar takes `jit` off its fast path. No array is
        # given out twice, since donating it would delete it for every holder.
        while True:
            try:
                array = unused[value].pop()  # This is atomic, so threads need no lock.
            except IndexError:
                unused[value] = _new_arrays(value)
                continue
            if not array.is_deleted():  # Programs free memory through `jax.live_arrays`.
                return (array,), None

    def flatten_with_keys(instance: Any) -> tuple[Any, None]:
        return ((_KEY, flatten(instance)[0][0]),), None

    def unflatten(_: None, children: Any) -> Any:
        (leaf,) = children
        # `__resolve__` is read here because cloudpickle sets it after it has made the class.
        if cls.__resolve__ and is_array(leaf) and not is_traced(leaf):
            if leaf.shape == () and leaf.dtype == _INT32:
                try:
                    return members[np.asarray(leaf).item()]
                except KeyError:
                    pass
                except RuntimeError:
                    if not why_unreadable(leaf):
                        raise
        # Any other leaf, such as an axis or a mask, must come back as it is.
        return unresolved(cls, leaf)

    jtu.register_pytree_node(cls, flatten, unflatten, flatten_with_keys)
    register_with_flax(cls)


def _new_arrays(value: int) -> list[Any]:
    # A compiled function gives concrete arrays even inside a trace.
    with jax.transfer_guard_host_to_device("allow"), jax.disable_jit(False):
        return list(_compiled_copies()(np.int32(value)))


@functools.cache
def _compiled_copies() -> Any:
    copies = jax.jit(lambda value: [value.copy() for _ in range(_ARRAYS_PER_CALL)])
    # JAX's contexts are per thread. The caller's mesh would tie every array to its devices.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: copies.lower(np.int32(0)).compile()).result()
