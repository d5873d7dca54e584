"""Bound methods as pytrees."""

import types
from typing import Any

import jax.tree_util as jtu

from leafwise._core.leaves import is_node
from leafwise._core.statics import Identity, StaticFieldError, freeze

_KEY = jtu.GetAttrKey("__self__")


def register_methods() -> None:
    """Register bound methods, unless another library has."""
    if not jtu.is_tree_node(types.MethodType):
        jtu.register_pytree_node(types.MethodType, _flatten, _unflatten, _flatten_with_keys)


def _flatten(method: types.MethodType) -> tuple[tuple[Any, ...], Any]:
    owner = method.__self__
    if is_node(owner):
        return (owner,), (method.__func__, None)
    return (), (method.__func__, (Identity(owner), _key_of(owner)))


def _key_of(owner: Any) -> Any:
    """Give a key that changes with what `owner` holds, as that of any static does."""
    try:
        # Inside a namespace, a JAX array counts by identity, and is not refused.
        return freeze(types.SimpleNamespace(owner=owner))
    except (StaticFieldError, ValueError):
        # Other libraries flatten methods too, so this must not raise. A key that equals
        # no other only costs a new trace.
        return object()


def _flatten_with_keys(method: types.MethodType) -> tuple[list[Any], Any]:
    children, aux = _flatten(method)
    return [(_KEY, child) for child in children], aux


def _unflatten(aux: Any, children: Any) -> types.MethodType:
    function, handle = aux
    (owner,) = children if handle is None else (handle[0].value,)
    return types.MethodType(function, owner)
