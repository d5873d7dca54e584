"""Give public objects public homes, so that no pickle names a private module."""

import inspect
import sys
from typing import Any


def publish(module_name: str, *stored: Any) -> None:
    """Make a module the home of what its `__all__` lists, and of other `stored` objects.

    The price is that `inspect.getsource` finds a class's methods, but not the class:
    `pickle` and `inspect` both go by `__module__`.
    """
    module = sys.modules[module_name]
    for value in (*(vars(module).get(name) for name in module.__all__), *stored):
        members = vars(value).values() if inspect.isclass(value) else ()
        for each in (*(getattr(m, "__func__", m) for m in members), value):
            # A method that classes share, such as their `__repr__`, is found only in its module.
            is_own = inspect.isfunction(each) and each.__qualname__.startswith(
                f"{getattr(value, '__qualname__', '')}."
            )
            if is_own or each is value:
                home = getattr(each, "__module__", "")
                if home.startswith("leafwise.") and "._" in home:
                    each.__module__ = module_name
