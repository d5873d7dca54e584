"""A transparent wrapper that makes any object a pytree."""

import copy
import enum
import types
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.tree_util as jtu
import wrapt

from leafwise._classes._flax import register_with_flax
from leafwise._core.fields import (
    CHILD,
    Mixed,
    Rule,
    attributes,
    build,
    current_role,
    forget_role,
    is_plain_class,
    join,
    keep_role,
    pinned_roles,
    split,
    stored_key,
)
from leafwise._core.leaves import Key, Role, is_array, is_node, open_node, role_of, step_of
from leafwise._core.traversal import Part, Wrapper, flatten
from leafwise._text import brief

_WHOLE = "__wrapped__"

_Form = tuple[str, Any]
"""How to rebuild a value: a kind, and a class or treedef. Pickled treedefs hold it."""


class PyTreeProxy(wrapt.ObjectProxy, Wrapper):  # type: ignore[type-arg,misc,unused-ignore]
    """Behaves as `value`, and shows JAX its arrays while the rest stays static.

    ```python
    import types
    import jax
    import jax.numpy as jnp
    import leafwise as lw

    mesh = lw.PyTreeProxy(types.SimpleNamespace(points=jnp.ones(3), name="cube"))
    moved = jax.tree.map(lambda points: points + 1, mesh)
    assert moved.name == "cube" and moved.points[0] == 2
    ```

    For an object that is no pytree, each attribute is treated like an `auto()` field.
    It is rebuilt without its `__init__`. The object itself is `proxy.__wrapped__`.
    """

    def __new__(cls, value: Any) -> Any:
        chosen = CallableProxy if cls is PyTreeProxy and callable(value) else cls
        return super().__new__(chosen)

    def __init__(self, value: Any) -> None:
        super().__init__(value)

    def __init_subclass__(cls) -> None:
        _register(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        forget_role(self, name)

    def _self_parts(self) -> list[Part]:
        keys, items, form = _open(self)
        return [
            Part(key, item, current_role(self, step_of(key), item, _rule(form)))
            for key, item in zip(keys, items, strict=True)
        ]

    @staticmethod
    def _self_class(aux: Any) -> type | None:
        kind, builder = aux[1]
        return builder.node_data()[0] if kind == "pytree" else None

    def _self_with(self, values: Mapping[Any, Any]) -> Any:
        items = _items(self) | dict(values)
        return type(self)(_rebuild(_open(self)[2], list(items), list(items.values())))

    def __repr__(self) -> str:
        return f"PyTreeProxy({brief(self.__wrapped__, 400)})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        roles = pinned_roles(self, _items(self).get)
        cls = PyTreeProxy if type(self) is CallableProxy else type(self)
        return cls, (self.__wrapped__,), roles or None

    def __setstate__(self, roles: dict[Hashable, Role]) -> None:
        if _WHOLE in roles:
            keep_role(self, _WHOLE, self.__wrapped__, roles[_WHOLE])
        items = _items(self)
        for step, role in roles.items():
            keep_role(self, step, items[step], role)

    def __copy__(self) -> Any:
        return self._copy_with(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: Any) -> Any:
        return self._copy_with(copy.deepcopy(self.__wrapped__, memo))

    def _copy_with(self, value: Any) -> Any:
        cls, _, roles = self.__reduce_ex__(4)
        proxy = cls(value)
        proxy.__setstate__(roles or {})
        return proxy


def _rule(form: _Form) -> Rule:
    """Give the rule for the parts of a value, by the form that `_open` gave."""
    return _arrays_only if form[0] == "pytree" else role_of


def _rebuild(form: _Form, steps: Sequence[Any], items: Sequence[Any]) -> Any:
    kind, builder = form
    if kind == "attributes":
        return build(builder, dict(zip(steps, items, strict=True)))
    return builder.unflatten(items) if kind == "pytree" else items[0]


def _arrays_only(value: Any) -> Role:
    """Make children of the arrays in `value`, at any depth, and of nothing else."""
    leaves = flatten(value)[0]
    if not is_node(value):
        return is_array(value)
    # The node above needs its own `Mixed` back. Shown whole, `from_child` would unwrap that.
    is_whole = type(value) is not Mixed and all(map(is_array, leaves))
    return is_whole or tuple(map(_arrays_only, open_node(value)[1]))


def _open(proxy: Any) -> tuple[list[Key], list[Any], _Form]:
    value = proxy.__wrapped__
    whole = [jtu.GetAttrKey(_WHOLE)], [value], ("whole", None)
    # A pin means that the value is a placeholder for an array.
    if is_array(value) or _WHOLE in pinned_roles(proxy, lambda _: value):
        return whole
    if is_node(value):
        keys, items, treedef = open_node(value)
        return keys, items, ("pytree", treedef)
    cls = type(value)
    if is_plain_class(cls) and not isinstance(value, (enum.Enum, types.ModuleType)):
        found = dict(sorted(attributes(value).items()))
        if found:
            keys = list(map(jtu.GetAttrKey, found))
            return keys, list(found.values()), ("attributes", cls)
    return whole


def _items(proxy: Any) -> dict[Hashable, Any]:
    keys, items, _ = _open(proxy)
    return dict(zip(map(step_of, keys), items, strict=True))


def _flatten_with_keys(proxy: Any) -> tuple[list[tuple[Key, Any]], Any]:
    keys, items, form = _open(proxy)
    steps, rule = tuple(map(step_of, keys)), _rule(form)
    entries, children = [], []
    for key, step, item in zip(keys, steps, items, strict=True):
        entry, child = split(proxy, step, item, rule, f"PyTreeProxy{key}")
        entries.append(entry)
        if entry is CHILD:
            children.append((stored_key(key), child))
    return children, (type(proxy), form, steps, tuple(entries))


def _flatten(proxy: Any) -> tuple[list[Any], Any]:
    keyed, aux = _flatten_with_keys(proxy)
    return [child for _, child in keyed], aux


def _unflatten(aux: Any, children: Any) -> Any:
    cls, form, steps, entries = aux
    proxy = wrapt.ObjectProxy.__new__(cls)
    remaining, rule = iter(children), _rule(form)
    items = [
        join(proxy, step, entry, next(remaining) if entry is CHILD else None, rule)
        for step, entry in zip(steps, entries, strict=True)
    ]
    wrapt.ObjectProxy.__init__(proxy, _rebuild(form, steps, items))
    return proxy


def _register(cls: type) -> None:
    jtu.register_pytree_node(cls, _flatten, _unflatten, _flatten_with_keys)
    register_with_flax(cls)


_register(PyTreeProxy)


class CallableProxy(PyTreeProxy):
    """Only the proxy of a callable is callable, since Optax and others test for that."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)
