"""Which values are data, and which are static."""

import types
from typing import Any, TypeAlias

from leafwise._core.leaves._arrays import is_array, is_jax_array
from leafwise._core.leaves._nodes import (
    MAX_DEPTH,
    endless,
    is_container,
    is_node,
    open_node,
)

Role: TypeAlias = "bool | tuple[Role, ...]"
"""`True` for a child, `False` for a static value, or one role per item of a container."""

DATA_TYPES: set[type] = {types.NoneType}
"""The types met so far whose every instance is a child: a fast path for `is_data`."""


def is_data(value: object) -> bool:
    """Tell whether an `auto()` field makes `value` a child.

    ```python
    import jax.numpy as jnp
    from leafwise import is_data

    assert is_data(jnp.ones(3)) and is_data([jnp.ones(3), "relu"]) and is_data(None)
    assert not is_data(1.5) and not is_data((2, 3))
    ```

    Data are JAX arrays and tracers, numeric NumPy arrays and scalars, `None`, and
    instances of registered pytree classes. A list, tuple or dict is data if it holds
    an array or a registered instance, and a bound method if its owner is data.
    """
    return role_of(value) is not False


def is_leaf(value: object) -> bool:
    """Tell whether `value` is data with no parts: an array, or `None`.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    assert tree.is_leaf(jnp.ones(3)) and tree.is_leaf(None)
    assert not tree.is_leaf("relu") and not tree.is_leaf([jnp.ones(3)])
    ```
    """
    return value is None or is_array(value)


def role_of(value: Any, depth: int = 0) -> Role:
    """Decide which parts of `value` an `auto()` field shows to JAX."""
    cls = type(value)
    if cls in DATA_TYPES:
        return True
    if depth > MAX_DEPTH:
        raise endless(f"A {cls.__name__}")
    if is_container(value):
        items = value.values() if isinstance(value, dict) else value
        roles = {}
        for item in items:
            roles[id(item)] = role_of(item, depth + 1)
        if all(roles[id(item)] is False or item is None for item in items):
            return False
        if all(role is True for role in roles.values()):
            return True
        return tuple(roles[id(item)] for item in open_node(value)[1])
    if cls is types.MethodType:
        return is_node(value) and role_of(value.__self__, depth + 1) is True
    if is_jax_array(value) or is_node(value):
        DATA_TYPES.add(cls)
        return True
    return is_array(value)
