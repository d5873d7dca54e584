"""Static values in a torch context, compared by the same key as in a JAX treedef.

Strict export and `torch.compile` trace flatten and unflatten, and Dynamo can't follow
the code that makes a key. So traced code only lists the parts of a value, which guards
on them, and `untraced` functions do the rest while Dynamo compiles.
"""

import enum
import itertools
import types
import weakref
from typing import Any

import numpy as np
import torch

from leafwise._core.fields import (
    build,
    declared_fields,
    is_plain_class,
    layout_of,
    slot_names,
)
from leafwise._core.leaves import describe, is_container
from leafwise._core.statics import PLAIN, Static, StaticFieldError, compared_fields
from leafwise._core.statics import freeze as core_freeze
from leafwise._core.statics import thaw as core_thaw
from leafwise.torch._containers import places, refilled
from leafwise.torch._torch_internals import (
    NODES,
    keep_with_compiled_code,
    specialized,
    untraced,
)

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Dynamo can't guard on what an `untraced` function returns, so such a function leaves
# its entry here and returns the name. Compiled code reads it, and so holds a lease.
_compiled = types.SimpleNamespace()
_leases: "weakref.WeakValueDictionary[Any, _Lease]" = weakref.WeakValueDictionary()
_serial = itertools.count()


class Held(enum.Enum):
    """Holds the key of a static value.

    It is an enum without members, because strict export needs a context made of
    constants, and an enum is the one kind of object that Dynamo accepts as such.
    """

    key: Any

    def __eq__(self, other: object) -> bool:
        return type(other) is Held and _same(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return repr(self.key)

    __str__ = __repr__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return unpickle_static, (thaw(self),)


def freeze(value: Any, where: str) -> Any:
    """Give the context entry for `value`. `where` names it in errors."""
    if value is None or type(value) is str:
        return value
    if torch.compiler.is_dynamo_compiling():
        if type(value) is int:
            return specialized(value)
        return getattr(_compiled, _freeze_parts(_parts(value, where), where))
    if type(value) is int:
        return value
    key = core_freeze(value, where)
    _refuse_tensors(value, where, {})
    held = object.__new__(Held)
    vars(held).update(key=key, _name_="static", _value_=None)
    return held


def unpickle_static(value: Any) -> Any:
    """Rebuild an entry. Stored treespecs call this as `leafwise.torch.unpickle_static`."""
    return freeze(value, "A static value")


def thaw(entry: Any) -> Any:
    """Give back the value that `freeze` was given."""
    if type(entry) is not Held:
        return entry
    if not torch.compiler.is_dynamo_compiling():
        return core_thaw(entry.key)
    return _unshared(entry.key.value) if type(entry.key) is Static else entry.key


def _unshared(value: Any) -> Any:
    if not is_container(value):
        return value
    return refilled(value, {place: _unshared(value[place]) for place in places(value)})


def check(value: Any, where: str) -> None:
    """Refuse a tensor as a static value, in a constructor that Dynamo traces."""
    if isinstance(value, torch.Tensor):
        raise _holds_tensor(where, "")


def _holds_tensor(where: str, detail: str) -> Exception:
    return StaticFieldError(
        f"{where} is static but holds a torch tensor{detail}.\n"
        "Static values are fixed in a compiled program. "
        "Declare it with array(), or auto() if it varies."
    )


def _refuse_tensors(value: Any, where: str, seen: dict[int, Any]) -> None:
    if type(value) in PLAIN or id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        raise _holds_tensor(where, f" {describe(value)}")
    if isinstance(value, _SYMBOLS):
        raise StaticFieldError(
            f"{where} is static but holds the dynamic size {value}, which differs "
            "between calls. Declare it with array(), or read it from a tensor's shape."
        )
    parts: Any
    if isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, (tuple, list, set, frozenset)):
        parts = value
    elif (names := _field_names(type(value))) is not None:
        parts = [getattr(value, name, None) for name in names]
    elif type(value) in NODES and not isinstance(value, enum.Enum):
        parts = NODES[type(value)].flatten_fn(value)[0]
    else:
        return
    for part in parts:
        _refuse_tensors(part, where, seen)


@untraced
def _field_names(cls: type) -> tuple[str, ...] | None:
    layout = layout_of(cls)
    return (
        tuple(f.name for f in (layout.fields if layout else declared_fields(cls))) or None
    )


def _parts(value: Any, where: str) -> tuple[Any, ...]:
    """Describe `value` by constants: Dynamo has no value for an object it saw built."""
    check(value, where)
    if isinstance(value, np.ndarray):
        raise TypeError(
            f"{where} is static but holds a NumPy array, which Dynamo makes a tensor. "
            "Use a tuple, or export with strict=False."
        )
    cls = type(value)
    if cls is int or cls is float or cls is bool:
        return "value", specialized(value)
    if is_container(value):
        found = [(place, _parts(value[place], where)) for place in places(value)]
        return "container", refilled(value, {place: None for place, _ in found}), found
    if cls is torch.Size:
        return "value", torch.Size([specialized(size) for size in value])
    names = _field_names(cls)
    if names is not None and _compares_by_fields(cls):
        return "fields", cls, [(n, _parts(getattr(value, n), where)) for n in names]
    return "held", _freeze_object(value, _attribute_count(value), where)


def _attribute_count(value: Any) -> int:
    """Count what `value` stores, which tells a real object from Dynamo's blank one."""
    slots, with_dict = _storage(type(value))
    filled = [name for name in slots if hasattr(value, name)]
    return len(filled) + (len(value.__dict__) if with_dict else 0)


def _assemble(parts: tuple[Any, ...]) -> Any:
    kind, first, *rest = parts
    if not rest:
        return thaw(getattr(_compiled, first)) if kind == "held" else first
    items = {place: _assemble(part) for place, part in rest[0]}
    return refilled(first, items) if kind == "container" else build(first, items)


class _Lease:
    """Keeps an entry in `_compiled`, until Dynamo has dropped all code that reads it."""

    def __init__(self, entry: Any) -> None:
        self.name = f"entry{next(_serial)}"
        setattr(_compiled, self.name, entry)
        weakref.finalize(self, delattr, _compiled, self.name).atexit = False


def _publish(entry: Any) -> str:
    """Give the attribute of `_compiled` that holds `entry`."""
    lease = _leases.get(entry)
    if lease is None:
        lease = _leases[entry] = _Lease(entry)
    keep_with_compiled_code(lease)
    return lease.name


@untraced
def _freeze_parts(parts: tuple[Any, ...], where: str) -> str:
    return _publish(freeze(_assemble(parts), where))


@untraced
def _freeze_object(value: Any, attributes: int, where: str) -> str:
    if _attribute_count(value) != attributes:
        raise TypeError(
            f"{where} is static but holds a {type(value).__name__} that was built in "
            "compiled code. Build it outside, or make it a frozen dataclass."
        )
    return _publish(freeze(value, where))


@untraced
def _same(a: Held, b: Held) -> bool:
    return a.key is b.key or bool(a.key == b.key)


@untraced
def _compares_by_fields(cls: type) -> bool:
    return compared_fields(cls) is not None


@untraced
def _storage(cls: type) -> tuple[tuple[str, ...], bool]:
    if not is_plain_class(cls) or issubclass(cls, (enum.Enum, torch.nn.Module)):
        return (), False
    return tuple(slot_names(cls)), cls.__dictoffset__ != 0
