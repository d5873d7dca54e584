"""Choose the concrete types of a kernel's parameters from its arguments."""

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np
import warp as wp

from leafwise._core.leaves import describe, dtype_name, is_array, is_traced, refuse_lossy
from leafwise._text import brief
from leafwise.warp import _dtypes

_FAMILIES: dict[Any, Any] = {
    Any: np.generic,
    wp.Scalar: jnp.number,
    wp.Float: jnp.floating,
    wp.Int: jnp.integer,
}


@attrs.frozen
class Parameter:
    """One parameter of a kernel or a function."""

    name: str
    where: str
    """Its name in messages."""
    element: Any
    ndim: int | None
    """The number of axes of an array, or `None` for a plain value."""

    @property
    def dtype(self) -> np.dtype:
        """JAX's type for the scalars of a concrete element."""
        return _dtypes.jax_dtype(self.element, self.where)

    @property
    def shape(self) -> _dtypes.Shape:
        """The shape of one element."""
        return _dtypes.split(self.element)[1]

    @property
    def is_generic(self) -> bool:
        """Whether the arguments decide part of the type."""
        return _dtypes.split(self.element)[0] in _FAMILIES or 0 in self.shape

    @property
    def annotation(self) -> Any:
        """The type as Warp takes it."""
        if self.ndim is None:
            return self.element
        return wp.array(dtype=self.element, ndim=self.ndim)


Parameters = tuple[Parameter, ...]


def read_parameters(owner: str, annotations: Mapping[str, Any]) -> Parameters:
    """Give the parameters of the kernel or function called `owner`."""
    parameters = []
    for name, kind in annotations.items():
        where = f"{owner}'s argument {name!r}"
        element, ndim = (kind.dtype, kind.ndim) if wp.types.is_array(kind) else (kind, None)
        if not isinstance(ndim, int | None):
            raise TypeError(
                f"The number of axes of {where} is open. Fix it, as wp.array2d[Any] does."
            )
        parameters.append(Parameter(name, where, element, ndim))
    return tuple(parameters)


def choose(
    generic: Parameters, arguments: list[Any], declared: list[Parameters]
) -> Parameters:
    """Give the parameters with concrete types that take `arguments`, the leading ones.

    `declared` lists a kernel's existing overloads. One that fits wins over a guess.
    """
    fitting = []
    for overload in declared:
        with contextlib.suppress(TypeError):
            fitting.append(checked(overload, arguments))
    if len(fitting) == 1:
        return fitting[0]
    return checked(_infer(generic, arguments), arguments)


def checked(parameters: Parameters, arguments: list[Any]) -> Parameters:
    """Give `parameters`, or refuse `arguments` if the leading ones don't take them."""
    for parameter, argument in zip(parameters, arguments, strict=False):
        (value_for if parameter.ndim is None else _check_array)(parameter, argument)
    return parameters


def value_for(parameter: Parameter, argument: Any) -> Any:
    """Give the argument of a plain parameter as a NumPy array of its exact type."""
    where, dtype = parameter.where, parameter.dtype
    items = argument if type(argument) in (list, tuple) else [argument]
    if any(map(is_traced, items)):
        raise TypeError(
            f"Warp needs the value of {where} while tracing, but it is traced. Keep it in a "
            "static() field, or declare it as an array and read element 0 in the kernel."
        )
    with contextlib.suppress(ValueError):
        given = np.asarray(argument)
        if is_array(given) and given.shape == parameter.shape and given.dtype.kind != "c":
            # A Python float takes a quick path.
            number = argument if type(argument) is float else given
            refuse_lossy(number, lambda: where, dtype)
            return given.astype(dtype)
    raise TypeError(
        f"{_dtypes.type_name(parameter.element)}, the type of {where}, can't hold "
        f"{brief(argument)}. Pass a value of that type, or change the annotation."
    )


def _check_array(parameter: Parameter, array: Any) -> None:
    dtype, inner, ndim = parameter.dtype, parameter.shape, parameter.ndim or 0
    if array.dtype != dtype or array.ndim < ndim or array.shape[ndim:] != inner:
        wanted = ",".join(["_"] * ndim + list(map(str, inner)))
        raise TypeError(
            f"Expected {dtype_name(dtype)}[{wanted}] for {parameter.where}, got "
            f"{describe(array)}. Cast or reshape it, or change the annotation."
        )


def _infer(parameters: Parameters, arguments: list[Any]) -> Parameters:
    """Give each generic parameter a type: the arrays first, since the others follow them."""
    inputs = dict(zip(parameters, arguments, strict=False))
    generic = [each for each in inputs if each.is_generic]
    found: dict[Parameter, Any] = {}
    for each in sorted(generic, key=lambda each: each.ndim is None):
        found[each] = _for_input(each, inputs[each], list(found.values()))
    outputs = [each for each in parameters[len(arguments) :] if each.is_generic]
    found |= {each: _for_output(each, found) for each in outputs}
    return tuple(attrs.evolve(p, element=found.get(p, p.element)) for p in parameters)


def _for_input(parameter: Parameter, value: Any, earlier: list[Any]) -> Any:
    cls, ndim = type(value), parameter.ndim or 0
    is_warp_scalar = wp.types.type_is_scalar(cls) and cls not in (int, float)
    if is_warp_scalar or wp.types.is_composite(value):
        return cls
    if is_array(value):
        scalars = [_dtypes.warp_scalar(value.dtype, parameter.where)]
        shape = value.shape[ndim:]
    else:
        # Python numbers are weakly typed: they follow the arrays.
        scalars = [wp.bool] if cls is bool else []
        scalars += [_dtypes.split(element)[0] for element in earlier]
        scalars += [wp.int32, wp.float32] if cls is int else [wp.float32]
        shape = np.shape(value) if cls in (list, tuple) else ()
    for scalar in scalars:
        if (element := _filled(parameter.element, scalar, shape)) is not None:
            return element
    shown = describe(value) if is_array(value) else brief(value)
    raise TypeError(
        f"{shown} does not fit {parameter.where}, whose type is "
        f"{_dtypes.type_name(parameter.annotation)}. Cast or reshape it."
    )


def _for_output(parameter: Parameter, inputs: dict[Parameter, Any]) -> Any:
    """Follow the first input that is annotated alike, or else the first that fits."""
    template = parameter.element
    own_scalar, own_shape = _dtypes.split(template)
    for model in sorted(inputs, key=lambda each: each.element is not template):
        if template is Any:
            return inputs[model]
        scalar, shape = _dtypes.split(inputs[model])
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
    is_member = family in _FAMILIES and jnp.issubdtype(dtype, _FAMILIES[family])
    if not ((is_member or family is scalar) and _dtypes.fits(sizes, shape)):
        return None
    if wp.types.type_is_quaternion(template):
        return wp.types.quaternion(scalar)
    if wp.types.type_is_transformation(template):
        return wp.types.transformation(scalar)
    return _dtypes.compose(scalar, shape)
