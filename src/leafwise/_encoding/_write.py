"""From a static value to JSON data."""

import base64
import collections
import enum
import json
import re
import struct
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from leafwise._core.fields import attributes
from leafwise._core.leaves import describe, is_jax_array
from leafwise._encoding._names import name_of
from leafwise._encoding._records import record_fields

_MAX_DEPTH = 100  # Leaves room on the stack for `json`, and for the reader.
_EXACT_IN_JSON = 2**53
_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN = "numbers, strings, containers, NumPy arrays, enum members, frozen records"


class Writer:
    """Encodes values. A subclass may name things its own way, and take more objects."""

    _depth = 0

    def write(self, value: Any, where: str) -> Any:
        """Give the JSON data for `value`. `where` names it in errors, which end a writer's use."""
        if self._depth > _MAX_DEPTH:
            root, cause = where.partition("[")[0], f"a cycle, or over {_MAX_DEPTH} levels"
            raise _refusal(root, cause, "Refer to a parent by name or index.")
        self._depth += 1
        node = self._node(value, where)
        self._depth -= 1
        return node

    def _node(self, value: Any, where: str) -> Any:
        cls = type(value)
        # JSON would join two lone surrogates into one character.
        if cls is str and _SURROGATE.search(value):
            return ["str", _base64(value.encode("utf-8", "surrogatepass"))]
        if cls is int and abs(value) >= _EXACT_IN_JSON:
            return ["int", hex(value)]
        if value is None or cls in (bool, int, str):
            return value
        if cls is float:
            return ["float", _bits(value)]
        if cls is complex:
            return ["complex", _bits(value.real), _bits(value.imag)]
        if cls is bytes or cls is bytearray:
            return [cls.__name__, _base64(value)]
        if value is ...:
            return ["ellipsis"]
        if cls is tuple or cls is list:
            return [cls.__name__, *self._items(value, where)]
        if cls is set or cls is frozenset:
            return [cls.__name__, *sorted(self._items(value, where), key=json.dumps)]
        if cls is slice or cls is range:
            ends = value.start, value.stop, value.step
            return [cls.__name__, *self._items(ends, where)]
        if cls is dict or cls is collections.OrderedDict:
            return [cls.__name__.lower(), *self._pairs(value, where)]
        if cls is collections.defaultdict:
            factory = self.write(value.default_factory, f"{where}.default_factory")
            return ["defaultdict", factory, *self._pairs(value, where)]
        if issubclass(cls, enum.Enum):
            return self._member(value, where)
        if issubclass(cls, (np.ndarray, np.generic, np.dtype)):
            return _numpy(value, where)
        return self.write_object(value, where)

    def _items(self, values: Iterable[Any], where: str) -> list[Any]:
        return [self.write(item, f"{where}[{n}]") for n, item in enumerate(values)]

    def _pairs(self, mapping: dict[Any, Any], where: str) -> Iterable[list[Any]]:
        for n, (key, item) in enumerate(mapping.items()):
            stored_key = self.write(key, f"{where}.keys()[{n}]")
            step = repr(key) if type(key) is str else json.dumps(stored_key)
            yield [stored_key, self.write(item, f"{where}[{step}]")]

    def _member(self, value: Any, where: str) -> list[Any]:
        cls = type(value)
        if cls.__members__.get(value._name_) is value:
            return ["enum", self.name(cls, where), value.name]
        if isinstance(value, enum.Flag):
            return ["flag", self.name(cls, where), self.write(value.value, where)]
        raise _refusal(where, f"{value!r}, which is no member", "Use its .tolist().")

    def write_object(self, value: Any, where: str) -> list[Any]:
        """Encode a record, a function or a class."""
        if is_jax_array(value):
            repair = "Declare the field with array(), or use a NumPy array."
            raise _refusal(where, f"a JAX array {describe(value)}", repair)
        if (names := record_fields(type(value))) is not None:
            return self._record(value, names, where)
        is_defined = isinstance(value, (type, types.FunctionType))
        if is_defined or (callable(value) and name_of(value)):
            return ["name", self.name(value, where)]
        cause = f"an object of type {type(value).__name__}"
        raise _refusal(where, cause, f"Use {_PLAIN} or module-level functions.")

    def _record(self, value: Any, names: list[str], where: str) -> list[Any]:
        cls, is_tuple = type(value), isinstance(value, tuple)
        if cls.__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
            cause = f"a {cls.__name__}, which compares by identity"
            raise _refusal(where, cause, "No loaded one would match: leave out eq=False.")
        if unset := [name for name in names if not hasattr(value, name)]:
            raise _refusal(f"{where}.{unset[0]}", "no value", "Give the field a default.")
        if extra := min(attributes(value).keys() - names, default=None):
            raise _refusal(f"{where}.{extra}", "a value but is no field", "Declare it.")
        items = value if is_tuple else [getattr(value, name) for name in names]
        pairs = zip(names, items, strict=True)
        fields = {name: self.write(item, f"{where}.{name}") for name, item in pairs}
        return ["namedtuple" if is_tuple else "record", self.name(cls, where), fields]

    def name(self, value: Any, where: str) -> str:
        """Give the name under which a class or function is stored."""
        if name := name_of(value):
            return name
        kind = "class" if isinstance(value, type) else "function"
        cause = f"the {kind} {value.__qualname__}, which no module holds under that name"
        how = "" if kind == "class" else " with def"
        raise _refusal(where, cause, f"Define it{how} at the top level of a module.")


def _numpy(value: Any, where: str) -> list[Any]:
    if isinstance(value, np.dtype):
        return ["dtype", _dtype(value, where)]
    dtype = _dtype(value.dtype, where)
    if type(value) is np.ndarray:
        return ["array", dtype, list(value.shape), _base64(value.tobytes())]
    if type(value) is np.dtype(dtype).type:
        array = np.asarray(value)  # An empty string gets a width here.
        return ["scalar", _dtype(array.dtype, where), _base64(array.tobytes())]
    raise _refusal(where, f"a {type(value).__name__}", "Convert it with np.asarray.")


def _dtype(dtype: np.dtype, where: str) -> str:
    if not (dtype.hasobject or dtype.metadata or dtype.names is not None or dtype.shape):
        # bfloat16 and its relatives have only their name: their `str` says "void".
        return dtype.name if dtype.isbuiltin == 2 else dtype.str
    raise _refusal(where, f"the dtype {dtype}", "Use a numeric, string or time dtype.")


def _bits(number: float) -> str:
    return struct.pack(">d", number).hex()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")


def _refusal(where: str, cause: str, repair: str) -> TypeError:
    return TypeError(f"{where} can't be serialized: it holds {cause}. {repair}")
