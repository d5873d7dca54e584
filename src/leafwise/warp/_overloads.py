"""Choose the concrete types of a kernel's parameters from its arguments."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import warp as wp

from leafwise._core.leaves import describe, dtype_name, is_array, is_traced
from leafwise._text import brief
from leafwise.warp import _dtypes

_FAMILIES: dict[Any, Any] = {
    Any: np.generic,
    wp.Scalar: jnp.number,
    wp.Float: jnp.floating,
    wp.Int: jnp.integer,
}


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel or a function."""

    name: str
    where: str
    """Its name in messages."""
    element: Any
    ndim: int | None
    """The number of axes of an array, or `None` for a plain value."""

    @classmethod
    def of(cls, owner: str, name: str, annotation: Any) -> "Parameter":
        """Read an annotation."""
        where = f"{owner}'s argument {name!r}"
        if not wp.types.is_array(annotation):
            return cls(name, where, annotation, None)
        if not isinstance(annotation.ndim, int):
            raise TypeError(
                f"The number of axes of {where} is open. Fix it, as wp.array2d[Any] does."
            )
        return cls(name, where, annotation.dtype, annotation.ndim)

    @property
    def is_generic(self) -> bool:
        """Whether the arguments decide part of the type."""
        scalar, shape = _dtypes.split(self.element)
        return scalar in _FAMILIES or 0 in shape

    @property
    def annotation(self) -> Any:
        """The type as Warp takes it."""
        if self.ndim is None:
            return self.element
        return wp.array(dtype=self.element, ndim=self.ndim)


def choose(
    parameters: Sequence[Parameter],
    arguments: Sequence[Any],
    declared: Iterable[Sequence[Parameter]],
) -> tuple[Parameter, ...]:
    """Give the parameters with concrete types that take `arguments`, the leading ones.

    `declared` lists a kernel's existing overloads. One that fits wins over a guess.
    """
    fitting = [tuple(overload) for overload in declared if _takes(overload, arguments)]
    if len(fitting) == 1:
        return fitting[0]
    inferred = _infer(parameters, arguments)
    check_arguments(inferred, arguments)
    return inferred


def check_arguments(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> None:
    """Refuse `arguments` unless the leading parameters take them."""
    for parameter, argument in zip(parameters, arguments, strict=False):
        (value_for if parameter.ndim is None else _check_array)(parameter, argument)


def value_for(parameter: Parameter, argument: Any) -> Any:
    """Give the argument of a plain parameter as a NumPy array of its exact type."""
    where, element = parameter.where, parameter.element
    items = argument if type(argument) in (list, tuple) else [argument]
    if any(map(is_traced, items)):
        raise TypeError(
            f"Warp needs the value of {where} while tracing, but it is traced. Keep it in a "
            "static() field, or declare it as an array and read element 0 in the kernel."
        )
    dtype, shape = _dtypes.jax_dtype(element, where), _dtypes.split(element)[1]
    given = np.asarray(argument)
    if is_array(given) and given.shape == shape and given.dtype.kind != "c":
        with np.errstate(all="ignore"):
            value = given.astype(dtype)
        # A float may round, as a Python float does in JAX.
        if _dtypes.is_float(element):
            if np.array_equal(np.isfinite(value), np.isfinite(given)):
                return value
        elif np.array_equal(value, given):
            return value
    raise TypeError(
        f"{_dtypes.type_name(element)}, the type of {where}, can't hold {brief(argument)}. "
        "Pass a value of that type, or change the annotation."
    )


def _takes(overload: Sequence[Parameter], arguments: Sequence[Any]) -> bool:
    try:
        check_arguments(overload, arguments)
    except TypeError:
        return False
    return True


def _check_array(parameter: Parameter, array: Any) -> None:
    dtype = _dtypes.jax_dtype(parameter.element, parameter.where)
    inner, ndim = _dtypes.split(parameter.element)[1], parameter.ndim or 0
    if array.dtype != dtype or array.ndim < ndim or array.shape[ndim:] != inner:
        wanted = ",".join(["_"] * ndim + list(map(str, inner)))
        raise TypeError(
            f"Expected {dtype_name(dtype)}[{wanted}] for {parameter.where}, got "
            f"{describe(array)}. Cast or reshape it, or change the annotation."
        )


def _infer(
    parameters: Sequence[Parameter], arguments: Sequence[Any]
) -> tuple[Parameter, ...]:
    found = {
        parameter.name: _from_array(parameter, argument, parameter.ndim)
        for parameter, argument in zip(parameters, arguments, strict=False)
        if parameter.is_generic and parameter.ndim is not None
    }
    models = [(each, found[each.name]) for each in parameters if each.name in found]
    for index, parameter in enumerate(parameters):
        if parameter.is_generic and parameter.name not in found:
            if index < len(arguments):
                found[parameter.name] = _from_value(parameter, arguments[index], models)
                models.append((parameter, found[parameter.name]))
            else:
                found[parameter.name] = _for_output(parameter, models)
    return tuple(
        dataclasses.replace(each, element=found.get(each.name, each.element))
        for each in parameters
    )


def _from_array(parameter: Parameter, array: Any, ndim: int) -> Any:
    scalar = _dtypes.warp_scalar(array.dtype, parameter.where)
    element = _filled(parameter.element, scalar, array.shape[ndim:])
    if element is None:
        raise TypeError(
            f"{describe(array)} does not fit {parameter.where}, which has {ndim} axes of "
            f"{_dtypes.type_name(parameter.element)}. Cast or reshape it."
        )
    return element


def _from_value(
    parameter: Parameter, value: Any, models: list[tuple[Parameter, Any]]
) -> Any:
    if wp.types.is_composite(value) or wp.types.type_is_scalar(type(value)):
        if type(value) not in (int, float):
            return type(value)
    if is_array(value):
        return _from_array(parameter, value, 0)
    # Python numbers are weakly typed: they follow the arrays.
    own = [wp.bool] if type(value) is bool else []
    scalars = [*own, *(_dtypes.split(element)[0] for _, element in models)]
    scalars += [wp.int32, wp.float32] if type(value) is int else [wp.float32]
    shape = np.shape(value) if type(value) in (list, tuple) else ()
    for scalar in scalars:
        if (element := _filled(parameter.element, scalar, shape)) is not None:
            return element
    raise TypeError(
        f"{brief(value)} does not fit {parameter.where}, which is a "
        f"{_dtypes.type_name(parameter.element)}. Pass a value of that kind."
    )


def _for_output(parameter: Parameter, models: list[tuple[Parameter, Any]]) -> Any:
    """Follow the first input that is annotated alike, or else the first that fits."""
    template = parameter.element
    ordered = sorted(models, key=lambda model: model[0].element is not template)
    for _, element in ordered:
        if template is Any:
            return element
        scalar, shape = _dtypes.split(element)
        own_scalar, own_shape = _dtypes.split(template)
        scalar = scalar if own_scalar in _FAMILIES else own_scalar
        if filled := _filled(template, scalar, shape if 0 in own_shape else own_shape):
            return filled
    raise TypeError(
        f"No input decides the type of {parameter.where}. Annotate it with a concrete "
        "type, or declare the kernel's overloads with wp.overload."
    )


def _filled(template: Any, scalar: Any, shape: _dtypes.Shape) -> Any:
    """Give the instance of a generic type with this scalar and shape, if it has one."""
    if template is Any:
        return _dtypes.compose(scalar, shape) if len(shape) <= 2 and all(shape) else None
    family, sizes = _dtypes.split(template)
    dtype = wp.dtype_to_jax(scalar)
    if not (
        jnp.issubdtype(dtype, _FAMILIES[family])
        if family in _FAMILIES
        else family is scalar
    ):
        return None
    if len(sizes) != len(shape) or not all(
        found and size in (0, found) for size, found in zip(sizes, shape, strict=True)
    ):
        return None
    if wp.types.type_is_quaternion(template):
        return wp.types.quaternion(scalar)
    if wp.types.type_is_transformation(template):
        return wp.types.transformation(scalar)
    return _dtypes.compose(scalar, shape)
