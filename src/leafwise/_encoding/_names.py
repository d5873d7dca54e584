"""The names under which classes and functions are stored."""

import sys
import types
from typing import Any

import numpy as np

_UFUNC_HOMES = ["numpy", "numpy.strings", "scipy.special"]

# A declared name outlives a move of the class, and serves one that no module holds.
_declared: dict[str, type] = {}
_declared_names: dict[type, str] = {}


def declare(cls: type, name: str) -> None:
    """Store `cls` as `name` from now on. The caller keeps names unique."""
    _declared[name] = cls
    _declared_names[cls] = name


def declared_name(cls: type) -> str | None:
    """Give the name that was declared for `cls`, if any."""
    return _declared_names.get(cls)


def declared_class(name: str) -> type | None:
    """Give the class that was declared as `name`, if any."""
    return _declared.get(name)


def name_of(value: Any) -> str | None:
    """Give a name by which `find` gives `value`, through a public module if possible."""
    if isinstance(value, type) and value in _declared_names:
        return _declared_names[value]
    module = getattr(value, "__module__", None)
    # SciPy's ufuncs name no module, and NumPy's do only since version 2.2.
    homes = _UFUNC_HOMES if isinstance(value, np.ufunc) else []
    if isinstance(module, str):
        homes = [*_public_relatives(module), module]
    # The qualified name of a built-in such as `torch.relu` is not where it is found.
    paths = [getattr(value, name, None) for name in ("__qualname__", "__name__")]
    names = (f"{home}:{path}" for path in paths for home in homes)
    return next((name for name in names if find(name) is value), None)


def find(name: str) -> Any:
    """Give what `name` stands for among the imported modules, or `None`."""
    if name in _declared:
        return _declared[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        if not issubclass(type(found), (types.ModuleType, type)):
            return None
        # Not `getattr`: a module's `__getattr__` or a lazy module would import.
        base = type if issubclass(type(found), type) else object
        found = base.__getattribute__(found, "__dict__").get(step)  # type: ignore[call-arg,arg-type]
        if type(found) is staticmethod:
            found = found.__func__
    return found


def _public_relatives(module: str) -> list[str]:
    """List the public modules that may re-export from a private one, likeliest first."""
    if module == "__main__" or not _is_private(module):
        return []
    parts = [part.lstrip("_") for part in module.split(".")]
    family = [name for name in sys.modules.copy() if name.partition(".")[0] == parts[0]]
    found = [name for name in family if not _is_private(name)]
    return sorted(found, key=lambda n: (len({*n.split(".")} - {*parts}), n.count("."), n))


def _is_private(module: str) -> bool:
    return "._" in f".{module}"
