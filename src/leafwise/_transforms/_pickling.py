"""How a `filter_jit` function is pickled: by its name wherever a function would be."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any


def is_importable(jitted: Any, fun: Any) -> bool:
    """Tell whether `jitted` is what its module has under the name of `fun`."""
    try:
        module: Any = inspect.getmodule(fun)
        return functools.reduce(getattr, jitted.__qualname__.split("."), module) is jitted
    except AttributeError:
        return False


def may_go_by_value(module: str) -> bool:
    """Tell whether cloudpickle stores the code of a module's functions, and not their names."""
    cloudpickle = sys.modules.get("cloudpickle")
    listed = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return any(f"{module}.".startswith(f"{name}.") for name in ("__main__", *listed))


class _Original:
    """Gives the original when called. Its pickle gives a blank in place of that."""

    def __init__(self, original: Any, make_blank: Callable[[], Any]) -> None:
        self._original = original
        self._make_blank = make_blank

    def __call__(self) -> Any:
        return self._original

    def __reduce__(self) -> Any:
        return self._make_blank.__reduce__()


def couriers(jitted: Any, make_blank: Callable[[], Any], state: Any) -> dict[str, Any]:
    """Give two functions, to be attributes of `jitted`, that stand for it in a pickle.

    `__reduce__` is not told which pickler asks, so it leaves the choice to these. `pickle`
    stores their names, which lead back to `jitted`. cloudpickle stores their contents: a
    blank, and then its state, which may refer to the blank if the function is recursive.
    """
    original = _Original(jitted, make_blank)
    made = {"_pickled_object": lambda: original(), "_pickled_state": lambda: state}
    for name, function in made.items():
        function.__module__ = jitted.__module__
        function.__qualname__ = f"{jitted.__qualname__}.{name}"
    return made
