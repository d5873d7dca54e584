"""Partial application whose bound arrays stay visible to JAX."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import jax.tree_util as jtu

from leafwise._classes._flax import register_with_flax
from leafwise._compare import equal_parts, hash_parts
from leafwise._core.fields import CHILD, fits, from_child, to_child
from leafwise._core.leaves import Role, is_container, open_node, role_of
from leafwise._core.statics import freeze, thaw
from leafwise._core.support import signature_of
from leafwise._core.traversal import Part, Wrapper
from leafwise._text import brief

T_co = TypeVar("T_co", covariant=True)

_KEYS = tuple(map(jtu.GetAttrKey, ("_self_args", "_self_kwargs", "__wrapped__")))


class Partial(Wrapper, Generic[T_co]):
    """The pytree that [`partial`][leafwise.tree.partial] gives."""

    __slots__ = ("__weakref__", "__wrapped__", "_roles", "_self_args", "_self_kwargs")

    def __init__(self, func: Callable[..., T_co], /, *args: Any, **kwargs: Any) -> None:
        if not callable(func):
            raise TypeError(f"partial takes a callable first, got {brief(func)}.")
        self.__wrapped__ = func
        self._self_args = args
        self._self_kwargs = kwargs
        self._roles: tuple[Role, ...] = _roles(args), _roles(kwargs), role_of(func)

    @property
    def func(self) -> Callable[..., T_co]:
        """The function."""
        return self.__wrapped__

    @property
    def args(self) -> tuple[Any, ...]:
        """The bound positional arguments."""
        return self._self_args

    @property
    def keywords(self) -> dict[str, Any]:
        """The bound keyword arguments."""
        return self._self_kwargs

    def __call__(self, /, *args: Any, **kwargs: Any) -> T_co:
        """Call the function with the bound arguments, and then these."""
        return self.__wrapped__(*self._self_args, *args, **{**self._self_kwargs, **kwargs})

    def __getattr__(self, name: str) -> Any:
        # Not a property, which `inspect.signature(Partial)` would trip over.
        if name == "__signature__":
            with contextlib.suppress(ValueError):  # Some built-ins have no signature.
                bound = functools.partial(self.func, *self.args, **self.keywords)
                return signature_of(bound)
        if name in ("__name__", "__qualname__") or not name.startswith("_"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def _self_parts(self) -> list[Part]:
        values = self._self_args, self._self_kwargs, self.__wrapped__
        return [
            Part(key, value, role if fits(value, role) else _roles(value))
            for key, value, role in zip(_KEYS, values, self._roles, strict=True)
        ]

    def _self_with(self, values: Mapping[Any, Any]) -> Any:
        args, kwargs, func = (
            values.get(key.name, value) for key, value, _ in self._self_parts()
        )
        return Partial(func, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Partial):
            return NotImplemented
        return self is other or equal_parts(self._self_parts(), other._self_parts(), self)

    vars(__eq__)["by_fields"] = True  # As a static, it is compared by all that it holds.

    def __hash__(self) -> int:
        return hash_parts(self._self_parts())

    def __repr__(self) -> str:
        keywords = [f"{name}={brief(value)}" for name, value in self.keywords.items()]
        return f"partial({', '.join([*map(brief, (self.func, *self.args)), *keywords])})"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._self_args, self._self_kwargs, self.__wrapped__, self._roles

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._self_args, self._self_kwargs, self.__wrapped__, self._roles = state


def partial(func: Callable[..., T_co], /, *args: Any, **kwargs: Any) -> Partial[T_co]:
    """Bind arguments to `func`. Arrays and numbers become leaves, and the rest is static.

    ```python
    import jax
    import leafwise as lw

    def scale(factor, x, unit):
        return factor * x

    double = lw.partial(scale, 2.0, unit="m")
    assert jax.tree.leaves(double) == [2.0]
    assert jax.jit(lambda f: f(3.0))(double) == 6.0
    ```

    Floats are leaves at any depth of a tuple, list or dict. Ints are leaves only as
    arguments of their own, so a shape stays static. So does a bool. JAX sorts the keys of
    a dict that has leaves. In paths, the arguments and the function are named `_self_args`,
    `_self_kwargs` and `__wrapped__`.
    """
    return Partial(func, *args, **kwargs)


def _roles(arguments: Any) -> Role:
    items = open_node(arguments)[1]
    roles = tuple(type(value) is int or _role(value) for value in items)
    return all(role is True for role in roles) or roles


def _role(value: Any) -> Role:
    """Decide as an auto field does, but make children of floats too."""
    role = role_of(value)  # This refuses a cycle.
    if role is True or not _holds_floats(value):
        return role
    try:
        items = open_node(value)[1] if is_container(value) else ()
    except ValueError as error:
        raise TypeError(
            f"partial can't make leaves of the floats in {brief(value)}, since JAX can't sort "
            "its keys. Give an OrderedDict, or keep it static with functools.partial."
        ) from error
    roles = tuple(map(_role, items))
    return all(role is True for role in roles) or roles


def _holds_floats(value: Any) -> bool:
    if is_container(value):
        return any(map(_holds_floats, value.values() if isinstance(value, dict) else value))
    return type(value) in (float, complex)


def _flatten(bound: Partial[Any]) -> tuple[list[Any], Any]:
    args, kwargs, func = bound._self_parts()
    children = [
        to_child(part.value, part.role, "A partial's argument ") for part in (args, kwargs)
    ]
    if func.role is False:
        # No placeholder child: Orbax would replace a `None`, and expect it to stay so.
        return children, freeze(func.value, "A partial's function")
    return [*children, func.value], CHILD


def _flatten_with_keys(bound: Partial[Any]) -> tuple[list[Any], Any]:
    children, aux = _flatten(bound)
    return list(zip(_KEYS, children, strict=False)), aux


def _unflatten(aux: Any, children: Any) -> Partial[Any]:
    (args, args_role), (kwargs, kwargs_role), *func = map(from_child, children)
    bound: Partial[Any] = object.__new__(Partial)
    roles = args_role, kwargs_role, aux is CHILD
    bound.__setstate__((args, kwargs, func[0][0] if func else thaw(aux), roles))
    return bound


jtu.register_pytree_node(Partial, _flatten, _unflatten, _flatten_with_keys)
register_with_flax(Partial)
