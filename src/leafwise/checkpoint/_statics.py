"""Static values in a checkpoint: how they are named, and what a file may bring back."""

import enum
import functools
import pathlib
import sys
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from leafwise._core.fields import attributes, build, has_layout, is_plain_class
from leafwise._core.traversal import Wrapper
from leafwise._encoding import Reader, UnknownNameError, Writer, field_names, find, name_of

_ARRAY_MODULES = (
    *("jax.lax", "jax.nn", "jax.nn.initializers", "jax.scipy.special"),
    *("jax.numpy", "jax.numpy.fft", "jax.numpy.linalg"),
)
_BUILT_IN_TYPES = (bool, int, float, complex, str, list, tuple, dict, set)


def short_name(value: Any) -> str:
    """Give the name by which a class or function is compared, so that it may move."""
    if isinstance(value, type):
        return value.__name__
    return getattr(value, "__qualname__", None) or value.__name__


def full_name(value: Any) -> str:
    """Give the name by which a class or function is looked up."""
    if name := name_of(value):
        return name
    path = getattr(value, "__qualname__", None) or value.__name__
    name = f"{getattr(value, '__module__', None)}:{path}"
    # `jax.grad(jnp.tanh)` bears the name of `jnp.tanh`, and must not come back as that.
    return name if isinstance(value, type) or find(name) is None else f"{name} (wrapped)"


class StaticWriter(Writer):
    """Writes short names, and notes the full ones in `homes`."""

    def __init__(self, locate: Callable[[Any], str]) -> None:
        self.homes: dict[str, str] = {}
        self._locate = locate

    def name(self, value: Any, where: str) -> str:
        name, home = short_name(value), self._locate(value)
        if self.homes.setdefault(name, home) != home:  # Two namesakes in one value.
            name = self.homes[home] = home
        return name

    def write_object(self, value: Any, where: str) -> list[Any]:
        cls = type(value)
        if cls is functools.partial:
            return ["partial", self.write((value.func, value.args, value.keywords), where)]
        if isinstance(value, pathlib.Path):
            return ["path", str(value)]
        if callable(value) and isinstance(value, Hashable) and hasattr(value, "__name__"):
            # A record or a wrapper may show a function's name, and yet hold more than that.
            if field_names(cls) is None and not issubclass(cls, Wrapper):
                return ["name", self.name(value, where)]
        if not is_plain_class(cls):
            return super().write_object(value, where)
        held = sorted(attributes(value).items())
        fields = {name: self.write(item, f"{where}.{name}") for name, item in held}
        return ["object", self.name(cls, where), fields]


class StaticReader(Reader):
    """Reads what `StaticWriter` wrote. It imports nothing, and calls nothing that is named."""

    def __init__(self, homes: Mapping[str, str], allow: Collection[Any]) -> None:
        self._homes, self._allow = homes, allow

    def read(self, node: Any) -> Any:
        match node:
            case ["partial", bound]:
                function, args, keywords = self.read(bound)
                return functools.partial(function, *args, **keywords)
            case ["path", str(path)]:
                return pathlib.Path(path)
            case ["object", str(name), dict(fields)]:
                cls = self.subclass(name, object)
                declared = field_names(cls)
                # Any other class may act on its attributes, if only in its `__del__`.
                if declared is None and cls is not types.SimpleNamespace:
                    cls = self._allowed(name)
                if missing := set(declared or ()) - fields.keys():
                    raise UnknownNameError(
                        f"{name} has the fields {sorted(missing)}, which were not saved. "
                        "Pass like=, with statics='like'."
                    )
                return build(cls, {n: self.read(item) for n, item in fields.items()})
        return super().read(node)

    def function(self, name: str) -> Any:
        found = find(self._homes[name])
        return found if _is_harmless(found) else self._allowed(name)

    def subclass(self, name: str, base: type) -> Any:
        home = self._homes[name]
        found = self._listed(name) or [find(home)]
        if found == [None]:
            found = _classes_named(home)
        if len(found) == 1 and isinstance(found[0], type) and issubclass(found[0], base):
            return found[0]
        raise UnknownNameError(
            f"It needs the class {home}, which is not defined here, or not just once. Loading "
            "imports nothing: import it first, list it in allow=, or pass like=."
        )

    def _listed(self, name: str) -> list[Any]:
        return [each for each in self._allow if name in (short_name(each), full_name(each))]

    def _allowed(self, name: str) -> Any:
        found = self._listed(name)
        if len(found) == 1 and not name.endswith("<lambda>"):
            return found[0]
        raise UnknownNameError(
            f"It holds {self._homes[name]}, and a file may not choose what code runs. Pass "
            "like=, or list that in allow=, once. A lambda has no name, so it needs like=."
        )


def _is_harmless(value: Any) -> bool:
    """Tell whether `value` is a type of data, or one of JAX's functions on arrays."""
    if isinstance(value, type):
        is_dtype = issubclass(value, np.generic) or isinstance(value, type(jnp.float32))
        is_own = issubclass(value, enum.Enum) or has_layout(value)
        return is_dtype or is_own or value in _BUILT_IN_TYPES
    modules = [vars(sys.modules[name]) for name in _ARRAY_MODULES if name in sys.modules]
    if not any(value is each for module in modules for each in module.values()):
        return False
    # `jax.numpy` also offers NumPy's own `save`, and reads files.
    is_jax = str(getattr(value, "__module__", None)).startswith("jax.")
    return callable(value) and is_jax and value not in (jnp.load, jnp.fromfile)


def _classes_named(home: str) -> list[type]:
    """Find the classes of this name that no module holds, such as those of a function."""
    seen: set[type] = set()
    pending: list[type] = [object]
    while pending:
        fresh: set[type] = set(type.__subclasses__(pending.pop())) - seen
        seen |= fresh
        pending += fresh
    found = [cls for cls in seen if f"{cls.__module__}:{cls.__qualname__}" == home]
    # attrs builds a slotted class twice, and the first may not have been collected yet.
    return list(filter(jtu.is_tree_node, found)) or found
