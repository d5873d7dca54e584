"""Slips in a class body that attrs would accept."""

import dataclasses
import inspect
import itertools
import re
import types
from collections.abc import Collection
from typing import Any

import attrs

from leafwise._core.fields import array, auto, declared_fields, field, static
from leafwise._core.leaves import is_inexact
from leafwise._core.support import Specifier, annotations_of, warn

_FOREIGN_HOOKS = {"__post_init__": "a dataclass", "__check_init__": "Equinox"}


def refuse_lost_fields(cls: type) -> None:
    """Refuse a body in which attrs would miss a field, or take a specifier for a default."""
    annotations = annotations_of(cls)
    bare = [
        name
        for name, annotation in annotations.items()
        if type(vars(cls).get(name)) is not Specifier and not _is_class_variable(annotation)
    ]
    for name, annotation in annotations.items():
        if name == "_" and re.search(r"\b_?KW_ONLY", str(annotation)):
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
        if any(value is specifier for specifier in (array, auto, field, static)):
            raise TypeError(f"{where} lacks parentheses. Write {value.__name__}().")


def _is_class_variable(annotation: Any) -> bool:
    text = str(getattr(annotation, "__forward_arg__", annotation))
    return bool(re.match(r"""['"]?(\w+\.)?ClassVar\b""", text))


def refuse_ignored_specifiers(cls: type, these: dict[str, Any] | None) -> None:
    """Refuse a specifier in the body if `these` replaces the body's fields."""
    for name, value in vars(cls).items():
        if these is not None and type(value) is Specifier and name not in these:
            raise TypeError(
                f"{cls.__name__}.{name} is a field specifier that attrs ignores, since "
                "these= is given. Move it into these=."
            )


def warn_of_unused_hooks(cls: type) -> None:
    """Warn of another library's hook that attrs never runs, unless a method calls it."""
    for hook, origin in _FOREIGN_HOOKS.items():
        if inspect.isfunction(getattr(cls, hook, None)) and not _is_used(cls, hook):
            warn(
                f"{cls.__name__}.{hook} never runs: it is a hook of {origin}, not of attrs. "
                "Rename it to __attrs_post_init__, or call it from there."
            )


def warn_of_dropped_fields(cls: type) -> None:
    """Warn of the fields of a dataclass base, which attrs does not inherit."""
    if dataclasses.is_dataclass(cls):
        known = {*(f.name for f in declared_fields(cls)), *_annotated_below_dataclass(cls)}
        if names := [f.name for f in dataclasses.fields(cls) if f.name not in known]:
            warn(
                f"{cls.__name__} does not inherit the fields {names} of its dataclass base, "
                "so they are no arguments and no leaves. Define the base with "
                "leafwise.define, or declare them again, as ClassVar if they are constants."
            )


def _annotated_below_dataclass(cls: type) -> list[str]:
    below = itertools.takewhile(
        lambda c: "__dataclass_fields__" not in vars(c), cls.__mro__
    )
    return [name for each in below for name in annotations_of(each)]


def warn_of_undecorated_fields(cls: type, fields: Collection[str]) -> None:
    """Warn of `name: float = 1.0` in a subclass that no decorator has read."""
    for name, annotation in annotations_of(cls).items():
        if name not in fields and not _is_constant(cls, name, annotation):
            if is_inexact(vars(cls).get(name)):
                warn(
                    f"{cls.__name__}.{name} looks like a field, but is no leaf and gets no "
                    f"gradient. Decorate {cls.__name__} as its base class is, or annotate "
                    "the constant with ClassVar."
                )


def _is_constant(cls: type, name: str, annotation: Any) -> bool:
    """Tell whether the annotation says so, or a base has the name and it is no field there."""
    return (
        _is_class_variable(annotation)
        or bool(re.match(r"""['"]?(\w+\.)?Final\b""", str(annotation)))
        or any(
            name in vars(base) or _is_class_variable(annotations_of(base).get(name))
            for base in cls.__mro__[1:]
        )
    )


def _is_used(cls: Any, hook: str) -> bool:
    for base in cls.__mro__:
        for name, value in vars(base).items():
            # The `__init__` of a dataclass base calls the hook, but attrs has replaced it.
            replaced = (
                name == "__init__" and base is not cls and attrs.inspect(cls).added_init
            )
            is_method = type(value) in (types.FunctionType, classmethod, staticmethod)
            method = inspect.unwrap(value) if is_method else None
            if name != hook and not replaced and inspect.isfunction(method):
                code = method.__code__  # `getattr(self, hook)` has it as a constant.
                if value is getattr(cls, hook) or hook in code.co_names + code.co_consts:
                    return True
    return False
