"""Refuse class bodies in which attrs would silently ignore something."""

import dataclasses
import inspect
import re
import types
from typing import Any

import attrs

from leafwise._core import fields
from leafwise._core.fields import declared_fields, has_own_fields
from leafwise._core.leaves import is_inexact
from leafwise._core.support import Specifier, annotations_of, is_attrs_class

_FOREIGN_HOOKS = {"__post_init__": "a dataclass", "__check_init__": "Equinox"}
_SPECIFIERS = fields.array, fields.auto, fields.field, fields.static
_METHODS: Any = types.FunctionType, classmethod, staticmethod


def check_body(cls: type) -> None:
    """Refuse a body in which attrs would miss a field, or take a specifier for a default."""
    annotations = annotations_of(cls)
    bare = [
        name
        for name, annotation in annotations.items()
        if type(vars(cls).get(name)) is not Specifier and not _is(annotation, "ClassVar")
    ]
    if "KW_ONLY" in str(annotations.get("_")):
        raise TypeError(
            f"{cls.__name__} has the marker KW_ONLY of a dataclass, which attrs takes for "
            "a field. Give kw_only=True to the decorator, or to each field."
        )
    for name, value in vars(cls).items():
        where = f"{cls.__name__}.{name}"
        if type(value) is Specifier and name not in annotations and bare:
            raise TypeError(
                f"{where} has no annotation, which would make attrs ignore the field "
                f"{bare[0]!r}. Annotate it: `{name}: object = ...`."
            )
        if type(value) is tuple and Specifier in map(type, value):
            raise TypeError(f"{where} is a tuple of a field specifier. Remove the comma.")
        if type(value) is dataclasses.Field:
            raise TypeError(f"{where} is a dataclasses.field(). Use leafwise.field().")
        if inspect.isfunction(value) and value in _SPECIFIERS:
            raise TypeError(f"{where} lacks parentheses. Write {value.__name__}().")


def check_foreign_parts(cls: type) -> None:
    """Refuse the hooks and fields of other libraries, which attrs knows nothing of."""
    for hook, origin in _FOREIGN_HOOKS.items():
        if inspect.isfunction(getattr(cls, hook, None)) and not _is_called(cls, hook):
            raise TypeError(
                f"{cls.__name__}.{hook} would never run: it is a hook of {origin}, not of "
                "attrs. Rename it to __attrs_post_init__, or call it from there."
            )
    if dataclasses.is_dataclass(cls):
        known = {each.name for each in declared_fields(cls)}
        for base in cls.__mro__:
            if "__dataclass_fields__" in vars(base):
                break
            known.update(annotations_of(base))
        if names := [f.name for f in dataclasses.fields(cls) if f.name not in known]:
            raise TypeError(
                f"{cls.__name__} can't inherit the fields {names} of its dataclass base, "
                "so they would be no arguments and no leaves. Define the base with "
                "leafwise.define, or declare them again, as ClassVar if they are constants."
            )


def check_unread_fields(cls: type) -> None:
    """Refuse what looks like a field of `cls`, but that no decorator has read."""
    defaults = {each.name: each.default for each in declared_fields(cls)}
    # attrs leaves the specifier of a field that a transformer has renamed or removed.
    transformed = is_attrs_class(cls) and attrs.inspect(cls).field_transformer is not None
    for name, value in [*({} if transformed else vars(cls)).items(), *defaults.items()]:
        if type(value) is Specifier:
            raise TypeError(
                f"{cls.__name__}.{name} is a field specifier that no attrs decorator has "
                f"read. Decorate {cls.__name__} with @leafwise.define, or give a "
                "dataclass field metadata={'static': ...}."
            )
    # A copy, since from Python 3.14 on, reading the annotations adds to the class.
    for name, value in ({} if has_own_fields(cls) else vars(cls).copy()).items():
        is_default = name in defaults and not inspect.isdatadescriptor(value)
        if is_default or (is_inexact(value) and not _is_constant(cls, name)):
            raise TypeError(
                f"{cls.__name__}.{name} looks like a field, but the constructor ignores it, "
                f"and it gets no gradient. Decorate {cls.__name__} as its base class is, or "
                "annotate a constant with ClassVar."
            )


def _is(annotation: Any, qualifier: str) -> bool:
    """Tell whether `annotation`, which may be quoted, has a qualifier such as `ClassVar`."""
    text = str(getattr(annotation, "__forward_arg__", annotation))
    return bool(re.match(rf"""['"]?(\w+\.)?({qualifier})\b""", text))


def _is_constant(cls: type, name: str) -> bool:
    """Tell whether the annotation says so or is absent, or a base has such a constant."""
    return (
        name not in annotations_of(cls)
        or any(name in vars(base) for base in cls.__mro__[1:])
        or any(_is(annotations_of(c).get(name), "ClassVar|Final") for c in cls.__mro__)
    )


def _is_called(cls: type, hook: str) -> bool:
    """Tell whether another method of `cls` is the hook, or names it."""
    # The `__init__` of a dataclass base calls the hook, but attrs has replaced it.
    skipped = (hook, "__init__") if attrs.inspect(cls).added_init else (hook,)
    members = (item for base in cls.__mro__ for item in vars(base).items())
    for name, value in members:
        if name not in skipped and isinstance(value, _METHODS):
            code = getattr(inspect.unwrap(value), "__code__", None)
            names = (*code.co_names, *code.co_consts) if code else ()
            if value is getattr(cls, hook) or hook in names:
                return True
    return False
