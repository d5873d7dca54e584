"""Static values in a torch context, compared by the same key as in a JAX treedef.

Strict export and `torch.compile` trace flatten and unflatten, and Dynamo can't follow
the code that makes a key. So traced code only lists the parts of a value, which guards
on them, and `untraced` functions do the rest while Dynamo compiles.
"""

import enum
import itertools
import types
from typing import Any

import numpy as np
import torch

from leafwise._core import fields, statics
from leafwise._core.leaves import describe, is_container
from leafwise._core.statics import StaticFieldError
from leafwise._core.support import CACHED_HASH, caches_hash, native_base, store
from leafwise.torch._containers import places, refilled
from leafwise.torch._torch_internals import NODES, after_code, specialized, untraced

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Dynamo can't guard on what an `untraced` function returns, so such a function leaves
# its entry here and returns the name, under which compiled code reads it.
_compiled = types.SimpleNamespace()
_serial = itertools.count()


class Held(enum.Enum):
    """Holds the key of a static value.

    It is an enum without members, because strict export needs a context made of
    constants, and an enum is the one kind of object that Dynamo accepts as such.
    """

    key: Any
    snapshot: Any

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
    is_compiling = torch.compiler.is_dynamo_compiling()
    if value is None or type(value) is str or type(value) is int:
        return specialized(value) if is_compiling and type(value) is int else value
    if is_compiling:
        return getattr(_compiled, _freeze_parts(_parts(value, where), where))
    key = statics.freeze(value, where)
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
        return statics.thaw(entry.key)
    _take_snapshot(entry)
    return _copied(entry.snapshot)


@untraced
def _take_snapshot(entry: Held) -> None:
    # The object that was frozen may have changed since.
    vars(entry)["snapshot"] = statics.thaw(entry.key)


def _copied(value: Any) -> Any:
    """Copy the containers and records in a value, so that each compiled call has its own."""
    if is_container(value):
        return refilled(value, {place: _copied(value[place]) for place in places(value)})
    cls = type(value)
    if not _is_record(cls):
        return value
    copy = object.__new__(cls)
    if _caches_hash(cls):
        store(copy, CACHED_HASH, None)
    for name in _stored_names(value):
        store(copy, name, _copied(getattr(value, name)))
    return copy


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
    if type(value) in statics.PLAIN or id(value) in seen:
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
    elif fields.has_layout(type(value)) or fields.declared_fields(type(value)):
        parts = fields.attributes(value).values()
    elif type(value) in NODES and not isinstance(value, enum.Enum):
        parts = NODES[type(value)].flatten_fn(value)[0]
    else:
        return
    for part in parts:
        _refuse_tensors(part, where, seen)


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
    names = _stored_names(value)
    if _is_record(cls):
        return "fields", cls, [(n, _parts(getattr(value, n), where)) for n in names]
    return "held", _freeze_object(value, len(names), where)


@untraced
def _is_record(cls: type) -> bool:
    """Tell whether instances of `cls` are equal, and can be rebuilt, by their attributes."""
    return statics.compared_fields(cls) is not None and native_base(cls) is object


@untraced
def _caches_hash(cls: type) -> bool:
    return caches_hash(cls)


def _stored_names(value: Any) -> list[str]:
    """List the attributes that `value` stores, without its caches."""
    slots, caches = _storage(type(value))
    in_dict = [] if caches is None else [n for n in value.__dict__ if n not in caches]
    return [name for name in slots if hasattr(value, name)] + in_dict


@untraced
def _storage(cls: type) -> tuple[tuple[str, ...], tuple[str, ...] | None]:
    """Give the slots of `cls` and, if it has a `__dict__`, the names to pass over in that."""
    if not fields.is_plain_class(cls) or issubclass(cls, (enum.Enum, torch.nn.Module)):
        return (), None
    caches = tuple(fields.disposable_names(cls)) if cls.__dictoffset__ else None
    return tuple(fields.slot_names(cls)), caches


def _assemble(parts: tuple[Any, ...]) -> Any:
    kind, first, *rest = parts
    if not rest:
        return thaw(getattr(_compiled, first)) if kind == "held" else first
    items = {place: _assemble(part) for place, part in rest[0]}
    return refilled(first, items) if kind == "container" else fields.build(first, items)


def _publish(entry: Any) -> str:
    """Keep `entry` in `_compiled` as long as the code being compiled, and give its name."""
    name = f"entry{next(_serial)}"
    setattr(_compiled, name, entry)
    after_code(lambda: delattr(_compiled, name))
    return name


@untraced
def _freeze_parts(parts: tuple[Any, ...], where: str) -> str:
    return _publish(freeze(_assemble(parts), where))


@untraced
def _freeze_object(value: Any, attributes: int, where: str) -> str:
    # For an object that it saw built, Dynamo passes a blank one.
    if len(_stored_names(value)) != attributes:
        raise TypeError(
            f"{where} is static but holds a {type(value).__name__} that was built in "
            "compiled code. Build it outside, or make it a frozen dataclass."
        )
    return _publish(freeze(value, where))


@untraced
def _same(a: Held, b: Held) -> bool:
    return a.key is b.key or bool(a.key == b.key)
