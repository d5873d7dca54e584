"""How an enum crosses JAX: as one int32 leaf."""

import collections
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.tree_util as jtu
import numpy as np

from leafwise._core.leaves import is_jax_array, is_traced, why_unreadable

UNKNOWN = "<unknown>"

_INT32 = np.dtype(np.int32)
_KEY = jtu.GetAttrKey("value")
_TREE_FILES = {f.__code__.co_filename for f in (jtu.tree_flatten, jax.tree.flatten)}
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
        return ((_KEY, flatten(instance, 2)[0][0]),), None

    jtu.register_pytree_node(cls, flatten, _resolver(cls), flatten_with_keys)


def _flatten_to_numpy(instance: Any) -> tuple[tuple[Any], None]:
    value = instance._value_
    # An array, since Orbax refuses a NumPy scalar in the target of a restore.
    return (value if instance._name_ is UNKNOWN else np.array(value, _INT32),), None


def _flatten_to_device(cls: Any) -> Callable[..., tuple[Any, None]]:
    """Make a flatten function that gives JAX arrays, which `jit` needs for its fast path.

    A new array takes as long as ten calls, and a shared one would be deleted for all its
    holders when one donates it. So JAX's transforms and leafwise borrow arrays that nothing
    else refers to. Only `jax.tree` always shows the same one, as `equinox.tree_at` demands.
    """
    shown: dict[int, Any] = {}
    stocks: dict[int, collections.deque[Any]] = collections.defaultdict(
        lambda: collections.deque(maxlen=_MOST_ARRAYS)
    )

    def flatten(instance: Any, depth: int = 1) -> tuple[Any, None]:
        value = instance._value_
        if instance._name_ is UNKNOWN:
            return (value,), None
        if not cls.__resolve__:
            return _flatten_to_numpy(instance)
        try:
            caller = sys._getframe(depth)
        except ValueError:  # Native code called `jit`, with no Python around it.
            caller = sys._getframe()
        if caller.f_code.co_filename in _TREE_FILES and _is_for_a_user(caller):
            array = shown.get(value)
            if array is None or array.is_deleted():
                array = shown[value] = _new_array(value)
        else:
            array = _borrow(stocks[value], value)
        return _flatten_to_numpy(instance) if array is None else ((array,), None)

    return flatten


def _is_for_a_user(frame: Any) -> bool:
    """Tell whether the function of `jax.tree` was called from outside JAX and leafwise."""
    while frame.f_back and frame.f_code.co_filename in _TREE_FILES:
        frame = frame.f_back
    return not str(frame.f_globals.get("__name__")).startswith(("jax.", "leafwise."))


def _borrow(stock: collections.deque[Any], value: int) -> Any:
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
            return box[0]
    if (array := _new_array(value)) is not None:
        # With spares in proportion, many holders don't make each loan search them all.
        stock.extendleft([_new_array(value) for _ in range(len(stock) // 8)])
        stock.append(array)
    return array


def _new_array(value: int) -> Any:
    with jax.ensure_compile_time_eval():
        array = jax.device_put(np.int32(value))
    # An array made under a mesh or `shard_map` would tie later calls to that.
    tied = is_traced(array) or isinstance(array.sharding, jax.NamedSharding)
    return None if tied else array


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
