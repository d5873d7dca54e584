"""Defaults of which each instance gets its own copy."""

import functools
import types
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.fields._auto import keep_role, pinned_roles
from leafwise._core.fields._instances import attributes
from leafwise._core.fields._layout import FieldType, has_layout, layout_of
from leafwise._core.leaves import (
    is_array,
    is_data,
    is_enum,
    is_inexact,
    is_jax_array,
    is_numeric,
    open_node,
    refuse_lossy,
    why_unreadable,
)
from leafwise._core.statics import copy_parts, is_frozen

_SINGLE = {np.dtype(np.float64): np.float32, np.dtype(np.complex128): np.complex64}


def with_exact_defaults(tree: Any) -> Any:
    """Put the doubles of `array()` defaults back where `tree` still holds them rounded.

    They are read from the fields, so a copy of an instance is as exact as the instance.
    """

    def visit(node: Any) -> Any:
        if not _is_attrs_node(node):
            return node
        keys, children, treedef = open_node(node)
        defaults = {field.name: field.default for field in attrs.fields(type(node))}
        for index, key in enumerate(keys):
            children[index] = with_exact_defaults(children[index])
            factory = getattr(defaults.get(key.name), "factory", None)
            if type(factory) is ArrayDefault:
                children[index] = factory.exact(children[index])
        return treedef.unflatten(children)

    return jax.tree.map(visit, tree, is_leaf=lambda x: is_enum(x) or _is_attrs_node(x))


def _is_attrs_node(value: Any) -> bool:
    return has_layout(type(value)) and attrs.has(type(value))


def _exact_leaf(leaf: Any, default: Any) -> Any:
    if not is_jax_array(leaf) or why_unreadable(leaf) or not is_inexact(default):
        return leaf
    wide = np.asarray(default)
    # A batch has the default in each row.
    fits = leaf.shape[leaf.ndim - wide.ndim :] == wide.shape
    if not fits or leaf.dtype != _SINGLE.get(wide.dtype, "V"):
        return leaf
    values = jax.device_get(leaf)
    with np.errstate(over="ignore"):
        rounded = (values == wide.astype(leaf.dtype)) & (values != wide)
    return np.where(rounded, wide, values) if rounded.any() else leaf


class ArrayDefault:
    """The factory of an `array()` field: it makes JAX arrays of the numbers in `value`."""

    def __init__(self, value: Any, where: str) -> None:
        self.value, self.where = value, where

    def __call__(self) -> Any:
        return jax.tree.map(self._fresh, self.value, is_leaf=is_enum)

    def exact(self, value: Any) -> Any:
        """Undo the rounding in those entries of `value` that still equal this default."""
        leaves, treedef = jax.tree.flatten(value, is_enum)
        defaults, expected = jax.tree.flatten(self.value, is_enum)
        if treedef != expected:  # type: ignore[operator]
            return value
        return jax.tree.unflatten(treedef, map(_exact_leaf, leaves, defaults))

    def _fresh(self, leaf: Any) -> Any:
        if is_jax_array(leaf) or not is_numeric(leaf):
            return _own_array(leaf)
        try:
            refuse_lossy(leaf, lambda: self.where)
        except ValueError as error:
            if is_inexact(leaf):
                raise
            raise OverflowError(*error.args) from None
        # `array()` asks for this transfer. An explicit dtype avoids a weak type.
        with jax.transfer_guard_host_to_device("allow"):
            return jnp.array(leaf, dtype=jnp.result_type(leaf))


def array_default(default: Any, where: str) -> Any:
    """Turn the default of an `array()` field into a factory of JAX arrays."""
    if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        if not isinstance(default.factory, ArrayDefault):
            return default
        return attrs.Factory(ArrayDefault(default.factory.value, where))
    if default is attrs.NOTHING or default is None or is_enum(default):
        return default
    leaves = jax.tree.leaves(default, is_enum)
    if not all(is_numeric(leaf) or is_enum(leaf) for leaf in leaves):
        raise TypeError(
            f"{where} is {default!r}, which can't become a JAX array. "
            "Declare the field with static(), or auto() if it varies."
        )
    if type(default) in (list, tuple) and not any(map(is_array, leaves)):
        if all(map(is_numeric, leaves)):
            numbers = np.array(default)
            all_ints = leaves and all(type(leaf) is int for leaf in leaves)
            if numbers.dtype.kind == "O" or (all_ints and numbers.dtype.kind == "f"):
                raise OverflowError(
                    f"{where} holds integers that no dtype can hold. Make them floats, or "
                    "declare the field with static()."
                )
            default = numbers
    return attrs.Factory(ArrayDefault(default, where))


def unshared_default(default: Any, where: str, *, static: bool) -> Any:
    """Turn a default into a factory if one instance could spoil it for the others.

    Donation deletes a JAX array, and a list, a NumPy array or any other unhashable
    value can change in place. So can a pytree that holds one, although it has a hash.
    """
    try:
        snapshot = _copied(default, static)
    except (TypeError, AttributeError, RecursionError) as error:
        raise TypeError(
            f"{where} is mutable, and can't be copied for each instance: {error}. "
            "Give the field a factory= instead."
        ) from error
    if snapshot is default:
        return default
    return attrs.Factory(functools.partial(_copied, snapshot, static))


def _copied(root: Any, static: bool) -> Any:
    """Make a deep copy that shares the hashable parts.

    `copy.deepcopy` would also copy a part that compares by identity, such as a sentinel.
    The defaults of two instances would then differ, and `jit` would compile for each.
    """
    copies: dict[int, Any] = {}  # `root` holds the originals, so no `id` is reused.

    def visit(value: Any) -> Any:
        if is_enum(value) or _is_shared(value, static):
            # In a static, an array is never donated, and a copy would be another value.
            return value if static else _with_own_arrays(value)
        if id(value) not in copies:
            new = copy_parts(value, visit, copies)
            for name, role in pinned_roles(value).items():
                keep_role(new, name, getattr(new, str(name)), role)
        return copies[id(value)]

    return visit(root)


def is_immutable(value: Any) -> bool:
    """Tell whether `value` is taken to be immutable: it is hashable, or a JAX array."""
    try:
        hash(value)
    except (TypeError, ValueError):
        return is_jax_array(value)
    return True


def _is_shared(value: Any, static: bool) -> bool:
    """Tell whether all instances may have `value` itself, in a `static` field or another."""
    if type(value) is types.MappingProxyType:  # It is read-only, but has no hash.
        return all(_is_shared(item, static) for item in value.values())
    if not is_immutable(value):
        return False
    if type(value) is tuple:
        return all(_is_shared(item, static) for item in value)
    cls, layout = type(value), layout_of(type(value))
    if layout is None or (static and cls.__eq__ is object.__eq__):  # type: ignore[comparison-overlap]
        return True  # A copy would be another static value.
    statics = layout.names(FieldType.META)
    children = [part for name, part in attributes(value).items() if name not in statics]
    if not is_frozen(cls):
        return static or not children
    return all(_is_shared(child, static) for child in children)


def _with_own_arrays(value: Any) -> Any:
    if is_data(value) and any(map(is_jax_array, jax.tree.leaves(value, is_enum))):
        return jax.tree.map(_own_array, value, is_leaf=is_enum)
    return value


def _own_array(leaf: Any) -> Any:
    # An explicit dtype avoids a weak type, which would cost a second trace.
    return jnp.array(leaf, dtype=jnp.result_type(leaf)) if is_jax_array(leaf) else leaf
