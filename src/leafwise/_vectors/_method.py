"""Methods that are equal if their owners are. Python's own compare owners by identity."""

import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax.tree_util as jtu

F = TypeVar("F", bound=Callable[..., Any])


class BoundMethod:
    # `structure.unravel` or `structure.ravel`: a pytree whose child is the structure.
    # Stored treedefs name it `leafwise.tree.BoundMethod`.

    __slots__ = ("__func__", "__self__", "__weakref__")

    def __init__(self, function: Callable[..., Any], owner: Any) -> None:
        self.__func__ = function
        self.__self__ = owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        if type(other) is not BoundMethod:
            return NotImplemented
        return (self.__func__, self.__self__) == (other.__func__, other.__self__)

    def __hash__(self) -> int:
        return hash((self.__func__, self.__self__))

    def __getattr__(self, name: str) -> Any:
        if name == "__signature__":
            return inspect.signature(types.MethodType(self.__func__, self.__self__))
        if name in ("__name__", "__qualname__"):
            return getattr(self.__func__, name)
        raise AttributeError(f"A bound method has no attribute {name!r}.")

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__func__.__doc__

    def __repr__(self) -> str:
        return f"<bound method {self.__qualname__} of {self.__self__!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)


class _Binder:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.__func__ = function

    def __get__(self, owner: Any, _: type | None = None) -> Any:
        return self.__func__ if owner is None else BoundMethod(self.__func__, owner)


def equal_by_owner(function: F) -> F:
    """Decorate a method, so that as a static value it shares code between equal owners."""
    return cast(F, _Binder(function))


jtu.register_pytree_with_keys(
    BoundMethod,
    lambda method: ([(jtu.GetAttrKey("__self__"), method.__self__)], method.__func__),
    lambda function, children: BoundMethod(function, *children),
)
