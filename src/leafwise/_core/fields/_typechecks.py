"""Check the fields of an instance against their annotations, through jaxtyping."""

import collections.abc
import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import attrs
import jax
import numpy as np

from leafwise._core.fields._fields import read_field
from leafwise._core.fields._layout import FieldType
from leafwise._core.support import needs_extra

TYPECHECKER = "__leafwise_typechecker__"

_NUMBERS = {bool: bool, int: int, float: float | int, complex: complex | float | int}
_CONTAINERS = list, tuple, dict, collections.abc.Sequence, collections.abc.Mapping


def check_annotations(obj: Any) -> None:
    """Check all fields of `obj` together, if its class has a typechecker."""
    if getattr(type(obj), TYPECHECKER, None) is not None:
        names = (field.name for field in attrs.fields(type(obj)))
        values = {name: getattr(obj, name) for name in names if hasattr(obj, name)}
        _checker(obj.__class__)(**values)


@functools.cache
def _checker(cls: Any) -> Callable[..., None]:
    """Make a function with one parameter per field, so that all share their axis names."""
    with needs_extra("typecheck", "define(typechecker=...)"):
        import jaxtyping

    # This runs at the first instance, when the names in quoted annotations exist.
    bases = {base.__name__: base for base in reversed(cls.__mro__)}
    try:
        hints = typing.get_type_hints(cls, localns=bases, include_extras=True)
    except NameError as error:
        raise NameError(
            f"The annotations of {cls.__name__} can't be checked: {error}. Define or import "
            "that name at the top level of the module, and not under TYPE_CHECKING."
        ) from error
    parameters = []
    for field in attrs.fields(cls):
        hint = hints.get(field.name, field.type or Any)
        if read_field(cls, field).type is not FieldType.META:
            hint = _with_arrays(hint)
        # The default stands for a field that is not set. Defaults are not checked.
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(field.name, kind, default=None, annotation=hint)
        )

    def check(**values: Any) -> None: ...

    vars(check)["__signature__"] = inspect.Signature(parameters)
    check.__module__, check.__qualname__ = cls.__module__, cls.__qualname__
    return jaxtyping.jaxtyped(check, typechecker=getattr(cls, TYPECHECKER))


def _with_arrays(hint: Any) -> Any:
    """Let an array pass for a Python number, since `jit` turns one into the other."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(_with_arrays, arguments))
    if origin in _CONTAINERS and arguments:
        return origin[tuple(map(_with_arrays, arguments))]
    if type(hint) is type and hint in _NUMBERS:
        return _NUMBERS[hint] | jax.Array | np.ndarray | np.generic
    return hint
