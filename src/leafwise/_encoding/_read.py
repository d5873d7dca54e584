"""From JSON data to a static value."""

import base64
import collections
import enum
import re
from typing import Any

import numpy as np

from leafwise._core.fields import build
from leafwise._encoding._names import find
from leafwise._encoding._records import record_fields

_COLLECTIONS = {cls.__name__: cls for cls in (tuple, list, set, frozenset)}
_DTYPE = re.compile(r"[<>|][biufcSUVmM]\d+(\[\w+\])?|(b?float|u?int|b?complex)\d\w*")


class UnknownNameError(ValueError):
    """Well-formed text names something that this process lacks, or has in another form."""


class Reader:
    """Decodes values. A subclass may look names up its own way."""

    def read(self, node: Any) -> Any:
        """Give the value that `write` gave `node` for."""
        if node is None or type(node) in (bool, int, str):
            return node
        match node:
            case ["tuple" | "list" | "set" | "frozenset" as tag, *items]:
                return _COLLECTIONS[tag](map(self.read, items))
            case ["float", str(bits)]:
                return _float(bits)
            case ["complex", str(real), str(imag)]:
                return complex(_float(real), _float(imag))
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["str", str(data)]:
                return _bytes(data).decode("utf-8", "surrogatepass")
            case ["bytes", str(data)]:
                return _bytes(data)
            case ["bytearray", str(data)]:
                return bytearray(_bytes(data))
            case ["ellipsis"]:
                return ...
            case ["slice" | "range" as tag, start, stop, step]:
                cls: Any = slice if tag == "slice" else range
                return cls(self.read(start), self.read(stop), self.read(step))
            case ["dict", *pairs]:
                return dict(map(self._pair, pairs))
            case ["ordereddict", *pairs]:
                return collections.OrderedDict(map(self._pair, pairs))
            case ["defaultdict", factory, *pairs]:
                return collections.defaultdict(self.read(factory), map(self._pair, pairs))
            case ["dtype", str(dtype)]:
                return _dtype(dtype)
            case ["array", str(dtype), list(shape), str(data)]:
                return np.frombuffer(_bytes(data), _dtype(dtype)).reshape(shape).copy()
            case ["scalar", str(dtype), str(data)]:
                return np.frombuffer(_bytes(data), _dtype(dtype)).reshape(()).copy()[()]
            case ["name", str(name)]:
                return self.function(name)
            case ["enum", str(name), str(member)]:
                members = self.subclass(name, enum.Enum).__members__
                if member not in members:
                    raise _changed(f"{name} has no member {member} here")
                return members[member]
            case ["flag", str(name), value]:
                return self.subclass(name, enum.Flag)(self.read(value))
            case ["namedtuple" | "record" as tag, str(name), dict(fields)]:
                return self._record(name, fields, is_tuple=tag == "namedtuple")
        raise ValueError(f"{node!r:.60} is no encoded value")

    def function(self, name: str) -> Any:
        """Give the function or class that a value names."""
        found = find(name)
        if callable(found):
            return found
        module, colon, _ = name.partition(":")
        repair = f"Loading imports nothing: import {module} first, and check its names."
        if not colon:
            repair = f"First call leafwise.export.register(cls, name={name!r})."
        raise UnknownNameError(
            f"A stored static value needs {name}, which is no class or function here. {repair}"
        )

    def subclass(self, name: str, base: type) -> Any:
        """Give the class of a stored instance."""
        cls = self.function(name)
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise _changed(f"{name} is no subclass of {base.__name__} here")
        return cls

    def _pair(self, node: Any) -> tuple[Any, Any]:
        if type(node) is not list or len(node) != 2:
            raise ValueError(f"{node!r:.60} is no pair of a key and a value")
        return self.read(node[0]), self.read(node[1])

    def _record(self, name: str, stored: dict[str, Any], is_tuple: bool) -> Any:
        cls = self.subclass(name, tuple if is_tuple else object)
        names = record_fields(cls)
        if names is None or issubclass(cls, tuple) != is_tuple:
            kind = "named tuple" if is_tuple else "frozen record"
            raise _changed(f"{name} is no {kind} here")
        if set(names) != stored.keys():
            raise _changed(f"{name} has the fields {names} here, not {list(stored)}")
        fields = {field: self.read(stored[field]) for field in names}
        return tuple.__new__(cls, fields.values()) if is_tuple else build(cls, fields)


def _float(bits: str) -> float:
    return np.frombuffer(bytes.fromhex(bits), ">f8").item()


def _bytes(data: str) -> bytes:
    return base64.b64decode(data, validate=True)


def _dtype(text: str) -> np.dtype:
    if not _DTYPE.fullmatch(text):
        raise ValueError(f"{text!r} is no plain dtype")
    return np.dtype(text)


def _changed(cause: str) -> UnknownNameError:
    return UnknownNameError(
        f"A stored static value does not fit its class: {cause}. "
        "Load it with the definition that wrote it, or write it again."
    )
