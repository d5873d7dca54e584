"""The methods that `define` puts in place of attrs' own, which know no arrays."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from leafwise._compare import instance_eq, instance_hash
from leafwise._core import fields
from leafwise._core.statics import PLAIN, freeze
from leafwise._core.support import (
    cached,
    compile_source,
    init_name,
    signature_of,
    with_globals,
)
from leafwise._text import instance_repr, treescope_repr

_SCALARS = PLAIN | {bool, float, complex, bytes}


def add_value_methods(cls: Any) -> None:
    """Replace the `==`, `hash` and `repr` that attrs generated. A user's own stay."""
    made = attrs.inspect(cls)
    if made.added_eq:
        cls.__eq__ = instance_eq
        if made.hashability.name == "HASHABLE":
            cls.__hash__ = instance_hash
        elif made.hashability.name == "HASHABLE_CACHED":
            cls.__hash__ = cached(instance_hash)
    if made.added_repr:
        cls.__repr__ = instance_repr
    if not hasattr(cls, "__treescope_repr__"):
        cls.__treescope_repr__ = treescope_repr


def add_guards(cls: type, *, is_pytree: bool) -> None:
    """Check an instance at construction, and let assignment reset an auto role.

    Flatten checks static fields too, but an exception there leaks stack depth in jaxlib.
    """
    statics, has_autos = [], False
    for each in attrs.fields(cls) if is_pytree else ():
        role = fields.read_field(cls, each).type
        has_autos |= role is fields.FieldType.AUTO
        is_set = each.init or each.default is not attrs.NOTHING
        if role is fields.FieldType.META and is_set:
            statics.append(each.name)
    if statics or getattr(cls, fields.TYPECHECKER, None):
        _check_after_init(cls, statics)
    if has_autos and not attrs.inspect(cls).is_frozen:
        _reset_roles_on_assignment(cls)


def _check_after_init(cls: type, statics: list[str]) -> None:
    """Wrap attrs' initializer in one with the same parameters.

    A wrapper that takes `*args` and `**kwargs`, or a validator per field, would more than
    double the cost of an instance.
    """
    name = init_name(cls)
    init = vars(cls)[name]
    parameters = signature_of(init).parameters.values()
    positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
    keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    lines = [
        f"def {name}({', '.join([*positional, '*', *keywords] if keywords else positional)}):",
        f"    _leafwise_init({', '.join([*positional, *(f'{k}={k}' for k in keywords)])})",
    ]
    for index, field in enumerate(statics):
        value, where = f"self.{field}", f"{cls.__name__}.{field}"
        lines += [
            f"    if {value}.__class__ is not _leafwise_str:",
            f"        if _leafwise_type({value}) not in _leafwise_scalars:",
            f"            if {value} is not _leafwise_passed[{index}]:",
            f"                _leafwise_check({value}, {where!r}, _leafwise_passed, {index})",
        ]
    if getattr(cls, fields.TYPECHECKER, None):
        lines.append("    _leafwise_annotations(self)")
    # The prefix keeps a parameter, such as `type`, from shadowing a global.
    namespace: dict[str, Any] = {
        "_leafwise_init": init,
        "_leafwise_type": type,
        "_leafwise_str": str,
        "_leafwise_scalars": _SCALARS,
        "_leafwise_passed": _Passed([None] * len(statics)),
        "_leafwise_check": _check_static,
        "_leafwise_annotations": fields.check_annotations,
    }
    label = f"{cls.__module__}.{cls.__qualname__}.{name}"
    exec(compile_source("\n".join([*lines, ""]), label), namespace)  # noqa: S102
    checking: Any = functools.update_wrapper(namespace[name], init)
    checking.__annotations__ = init.__annotations__
    checking.__defaults__, checking.__kwdefaults__ = init.__defaults__, init.__kwdefaults__
    setattr(cls, name, checking)


class _Passed(list[Any]):
    """For each static field, the latest immutable value that passed. Instances share most."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Passed, ([None] * len(self),)


def _check_static(value: Any, where: str, passed: _Passed, index: int) -> None:
    freeze(value, where)
    if fields.is_immutable(value):
        passed[index] = value


def with_static_check(init: Any, check: Callable[[Any, str], None]) -> Any:
    """Copy an initializer that checks static fields, with another check and no memory.

    Gives `None` for any other initializer.
    """
    names = init.__globals__
    if "_leafwise_passed" not in names:
        return None
    namespace = {
        **names,
        "_leafwise_passed": (None,) * len(names["_leafwise_passed"]),
        "_leafwise_check": lambda value, where, *_: check(value, where),
    }
    return with_globals(init, namespace)


def plain_setattr(cls: type) -> Any:
    """Give what the `__setattr__` that `add_guards` put on `cls` wraps, or `None`."""
    return getattr(vars(cls).get("__setattr__"), "without_roles", None)


def _reset_roles_on_assignment(cls: Any) -> None:
    store = getattr(cls.__setattr__, "without_roles", cls.__setattr__)

    def __setattr__(self: Any, name: str, value: Any) -> None:  # noqa: N807
        store(self, name, value)
        # Through the module: cloudpickle would send a copy of a global table.
        if fields.pins:
            fields.forget_role(self, name)

    vars(__setattr__)["without_roles"] = store
    cls.__setattr__ = __setattr__
