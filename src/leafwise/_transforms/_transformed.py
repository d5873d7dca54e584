"""What the results of `filter_jit` and `filter_vmap` share: they pickle as functions do."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any


def check_callable(transform: str, fun: Any) -> None:
    """Refuse an option that was given in the function's place."""
    if not callable(fun):
        raise TypeError(
            f"{transform} takes a callable, got {fun!r}. Give options by keyword."
        )


class Transformed:
    """A function that is pickled by its name if it has one, and else is made again."""

    def _recipe(self) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        """Give the transform, the callable and the options that make this function."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name in ("_pickled_object", "_pickled_state") and vars(self):
            transform, *state = self._recipe()
            made = _pickled_parts(self, functools.partial(transform, len), tuple(state))
            return vars(self).setdefault(name, made[name])
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        transform, fun, options = self._recipe()
        if not _is_importable(self, fun):
            return functools.partial(transform, **options), (fun,)
        if _may_go_by_value(self.__module__):
            return self._pickled_object, (), self._pickled_state
        return self.__qualname__

    def __setstate__(self, state: Callable[[], tuple[Any, dict[str, Any]]]) -> None:
        (fun, options), (transform, current, _) = state(), self._recipe()
        if fun is not current:
            vars(self).update(vars(transform(fun, **options)))

    def __repr__(self) -> str:
        transform, fun, _ = self._recipe()
        return f"{transform.__name__}({getattr(fun, '__qualname__', None) or fun!r})"


def _is_importable(made: Any, fun: Any) -> bool:
    """Tell whether `made` is what its module has under the name of `fun`."""
    try:
        module: Any = inspect.getmodule(fun)
        return functools.reduce(getattr, made.__qualname__.split("."), module) is made
    except AttributeError:
        return False


def _may_go_by_value(module: str) -> bool:
    """Tell whether cloudpickle stores the code of a module's functions, and not their names."""
    cloudpickle = sys.modules.get("cloudpickle")
    listed = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return any(f"{module}.".startswith(f"{name}.") for name in ("__main__", *listed))


class _Original:
    """Gives the original when called. Its pickle gives a blank in place of that."""

    def __init__(self, original: Any, make_blank: Callable[[], Any]) -> None:
        self._original, self._make_blank = original, make_blank

    def __call__(self) -> Any:
        return self._original

    def __reduce__(self) -> Any:
        return self._make_blank.__reduce__()


def _pickled_parts(owner: Any, make_blank: Any, state: Any) -> dict[str, Any]:
    """Give two functions, to be attributes of `owner`, that stand for it in a pickle.

    `__reduce__` is not told which pickler asks, so it leaves the choice to these. `pickle`
    stores their names, which lead back to `owner`. cloudpickle stores their contents: a
    blank, and then its state, which may refer to the blank if the function is recursive.
    """
    original = _Original(owner, make_blank)
    made = {"_pickled_object": lambda: original(), "_pickled_state": lambda: state}
    for name, function in made.items():
        function.__module__ = owner.__module__
        function.__qualname__ = f"{owner.__qualname__}.{name}"
    return made
