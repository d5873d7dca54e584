"""How the instances of a class are compared, and how they come back."""

import collections
import enum
import functools
import io
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import jax
import numpy as np

from leafwise._core.statics._records import is_by_fields, is_frozen
from leafwise._core.support import cached_names, native_base, slots_of

MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
SCALARS = (str, bytes, int, float, complex)
MUTABLE = frozenset({*MAPPINGS, list, set, bytearray, collections.deque, np.ndarray})
_BOUND = (functools.partial, types.MethodType)  # Their own `==` goes by identity.
_RECORDS = (object, types.SimpleNamespace, types.MappingProxyType, tuple, frozenset)
KNOWN_BASES = MUTABLE.union(SCALARS, _RECORDS, _BOUND)

# These stand for code, or for something outside the program's values, such as a device.
_OPAQUE_CLASSES = (type, types.ModuleType, io.IOBase, np.dtype)
_OPAQUE_LIBRARIES = frozenset({"jax", "jaxlib", "warp", "logging", "threading"})


class Traits(NamedTuple):
    """What is decided once for each class.

    | kind | compared by | comes back |
    | --- | --- | --- |
    | constant | contents | itself, or around copies of its parts |
    | container | contents | as a copy |
    | record | contents | itself, or rebuilt if it has changed |
    | frozen | contents | as a record, but only mutable parts can have changed |
    | object | its own `==`, which is mostly identity, and contents | itself |
    | opaque | its own `==` and `hash` | itself |
    | scalar | NumPy's bytes | itself |
    | enum, jax | identity | itself |
    """

    kind: str
    base: Any
    """The nearest base that is written in C."""
    slots: dict[str, Any]
    derived: frozenset[str]
    """The cached properties of a frozen class. They follow from its fields."""


def _traits_of(cls: Any) -> Traits:
    """Decide how to treat the instances of `cls`."""
    base, derived = native_base(cls), cached_names(cls) if is_frozen(cls) else frozenset()
    return Traits(_kind(cls, base), base, slots_of(cls), derived)


traits_of: Callable[[Any], Traits] = functools.lru_cache(maxsize=1024)(_traits_of)


def _kind(cls: Any, base: Any) -> str:
    if issubclass(cls, (jax.Array, jax.core.Tracer)):
        return "jax"
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, np.generic) and not issubclass(cls, np.void):
        return "scalar"
    if cls.__hash__ is not None and _is_opaque(cls):
        return "opaque"
    if base not in KNOWN_BASES or (cls.__eq__ is object.__eq__ and base not in _BOUND):
        return "object"
    is_named_tuple = base is tuple and hasattr(cls, "_fields") and not cls.__dictoffset__
    if is_named_tuple or cls in (tuple, frozenset):
        return "constant"
    if base in MUTABLE:
        return "container"
    # A subclass of a frozen dataclass may still gain attributes.
    is_decorated = attrs.has(cls) or "__dataclass_params__" in vars(cls)
    return "frozen" if is_decorated and is_frozen(cls) else "record"


def _is_opaque(cls: Any) -> bool:
    library = str(cls.__module__).partition(".")[0]
    # JAX's own pytrees, such as `Partial`, hold the user's values.
    is_tree = library == "jax" and jax.tree_util.is_tree_node(cls)
    if issubclass(cls, _OPAQUE_CLASSES) or (library in _OPAQUE_LIBRARIES and not is_tree):
        return True
    methods = cls.__eq__, cls.__hash__
    return (
        any(type(method) is types.FunctionType for method in methods)
        and not any(map(is_by_fields, methods))
        and cls.__eq__ is not object.__eq__
    )
