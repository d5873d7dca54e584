"""How an enum crosses JAX: as one int32 leaf."""

import collections
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.tree_util as jtu
import numpy as np

from leafwise._core import is_jax_array, is_traced, why_unreadable

UNKNOWN = "<unknown>"

_INT32 = np.dtype(np.int32)
_KEY = jtu.GetAttrKey("value")
_MOST_ARRAYS = 4096
# Python counts a local variable differently from one version to the next, but not an item.
_BOX = [object()]
_UNSHARED = sys.getrefcount(_BOX[0])
_concrete_types: set[type] = {np.int32, np.ndarray}


def unresolved(cls: type, leaf: Any) -> Any:
    """Make an instance of `cls` that is no member and holds `leaf`."""
    instance: Any = object.__new__(cls)
    instance.__dict__.update(_value_=leaf, _name_=UNKNOWN)
    return instance


def register_enum(cls: Any) -> None:
    """Register an enum class that has members."""
    # `__resolve__` is read on each call: cloudpickle sets it after it has made the class.
    flatten = _flatten_to_device(cls)

    def flatten_with_keys(instance: Any) -> tuple[Any, None]:
        return ((_KEY, flatten(instance)[0][0]),), None

    jtu.register_pytree_node(cls, flatten, _resolver(cls), flatten_with_keys)


def _flatten_to_numpy(instance: Any) -> tuple[tuple[Any], None]:
    value = instance._value_
    # An array, since Orbax refuses a NumPy scalar in the target of a restore.
    return (value if instance._name_ is UNKNOWN else np.array(value, _INT32),), None


def _flatten_to_device(cls: Any) -> Callable[[Any], tuple[Any, None]]:
    # `jit` flattens its result again, and leaves its fast path unless that gives JAX arrays.
    # A new array takes as long as ten calls, and a shared one would be deleted for all its
    # holders when one donates it. So a member lends each of its arrays to one at a time.
    stocks: dict[int, collections.deque[Any]] = collections.defaultdict(
        lambda: collections.deque(maxlen=_MOST_ARRAYS)
    )

    def flatten(instance: Any) -> tuple[Any, None]:
        value = instance._value_
        if instance._name_ is UNKNOWN:
            return (value,), None
        if not cls.__resolve__:
            return _flatten_to_numpy(instance)
        stock = stocks[value]
        unseen = len(stock)
        while unseen:
            unseen -= 1
            try:
                box = [stock.popleft()]  # This is atomic, so threads need no lock.
            except IndexError:
                break
            if sys.getrefcount(box[0]) > _UNSHARED:
                stock.append(box[0])
            elif not box[0].is_deleted():
                stock.append(box[0])
                return box, None
        return _flatten_to_new(instance, stock)

    return flatten


def _flatten_to_new(
    instance: Any, stock: collections.deque[Any]
) -> tuple[tuple[Any], None]:
    # With spares in proportion, many holders don't make each loan search them all.
    for _ in range(1 + len(stock) // 8):
        with jax.ensure_compile_time_eval():
            array = jax.device_put(np.int32(instance._value_))
        # An array made under a mesh or `shard_map` would tie later calls to that.
        if is_traced(array) or isinstance(array.sharding, jax.NamedSharding):
            return _flatten_to_numpy(instance)
        stock.appendleft(array)
    stock.rotate(-1)
    return (array,), None


def _resolver(cls: Any) -> Callable[[None, Any], Any]:
    members = {member.value: member for member in cls}

    def unflatten(_: None, children: Any) -> Any:
        (leaf,) = children
        # Other leaves are placeholders such as axes and masks, which must come back as is.
        if cls.__resolve__ and (type(leaf) in _concrete_types or _is_concrete(leaf)):
            if leaf.shape == () and leaf.dtype == _INT32:
                try:
                    return members[np.asarray(leaf).item()]
                except KeyError:
                    pass
                except RuntimeError:
                    if not why_unreadable(leaf):
                        raise
        return unresolved(cls, leaf)

    return unflatten


def _is_concrete(leaf: Any) -> bool:
    if is_jax_array(leaf) and not is_traced(leaf):
        _concrete_types.add(type(leaf))
        return True
    return False
