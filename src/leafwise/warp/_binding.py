"""Match the arguments of a call to the parameters of a kernel or a function."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import warp as wp

from leafwise._core.leaves import is_array, is_enum
from leafwise._core.traversal import suggestion
from leafwise._text import brief
from leafwise.warp import _dtypes
from leafwise.warp._call import GRID, Call, Signature, Target
from leafwise.warp._factories import call_factory, scalars_of
from leafwise.warp._overloads import Parameter, check_arguments, choose, value_for
from leafwise.warp._values import Carrier

Dims: TypeAlias = int | Sequence[int]
OutputDims: TypeAlias = Dims | Mapping[str, Dims]

_VMAP_METHODS = ("sequential", "sequential_unrolled", "broadcast_all")


class Binder:
    """Checks a declaration once, and then turns arguments into a `Call`."""

    def __init__(
        self,
        target: Target,
        function: Callable[..., Any],
        annotations: Mapping[str, Any],
        num_outputs: int,
        arg_types_factory: Callable[..., Any] | None = None,
    ) -> None:
        declared = list(inspect.signature(function).parameters.values())
        for each in declared:
            if each.name not in annotations or each.kind > each.POSITIONAL_OR_KEYWORD:
                raise TypeError(
                    f"{target.name}'s argument {each.name!r} must be positional and have a "
                    "Warp type. Annotate it as in a kernel: wp.array[float]."
                )
        self._target, self._arg_types_factory = target, arg_types_factory
        self._kernel = target.callee if isinstance(target.callee, wp.Kernel) else None
        self._parameters = self._read(
            {each.name: annotations[each.name] for each in declared}
        )
        self._num_inputs = len(declared) - num_outputs + len(target.in_out)
        self._check_outputs(num_outputs)
        self._signature = inspect.Signature(declared[: self._num_inputs])
        _check_options(target)

    def bind(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        output_dims: OutputDims | None,
        vmap_method: str | None,
        launch_dims: Dims | None = None,
    ) -> tuple[Call, list[Any]]:
        """Give the static part of a call, and its input arrays."""
        target = self._target
        if vmap_method is not None:
            target = dataclasses.replace(target, vmap_method=vmap_method)
            _check_vmap_method(target)
        arguments = self._arguments(args, kwargs)
        parameters = self._concrete(arguments)
        inputs, outputs = parameters[: self._num_inputs], parameters[self._num_inputs :]
        pairs = list(zip(inputs, arguments, strict=True))
        arrays = {each: array for each, array in pairs if each.ndim is not None}
        values = {each: value_for(each, x) for each, x in pairs if each.ndim is None}
        shapes = [array.shape[: each.ndim] for each, array in arrays.items()]
        grid = self._grid(target, launch_dims, shapes)
        if grid is not None:
            sizes = Parameter(
                GRID, "launch_dims", wp.types.vector(len(grid), wp.int64), None
            )
            values[sizes] = np.array(grid, np.int64)
        carrier = Carrier(tuple(values), as_array=not wp.is_cuda_available())
        constants, words = carrier.pack(list(values.values()))
        default = shapes[0] if grid is None and shapes else grid
        call = Call(
            Signature(target, inputs, outputs, carrier),
            constants,
            _output_shapes(outputs, output_dims, default),
        )
        return call, [*words, *arrays.values()]

    def _concrete(self, arguments: list[Any]) -> tuple[Parameter, ...]:
        """Give the parameters with the types that they have in this call."""
        kernel = self._kernel
        if self._arg_types_factory is not None:
            parameters = self._from_factory(self._arg_types_factory, arguments)
        else:
            overloads = list(kernel.overloads.values()) if kernel else []
            declared = [self._read(each.adj.arg_types) for each in overloads]
            parameters = choose(self._parameters, arguments, declared)
        for each in parameters:
            if each.ndim is not None:
                _dtypes.refuse_narrowing(
                    _dtypes.jax_dtype(each.element, each.where), each.where
                )
        if kernel and kernel.is_generic:
            # Now, so that it is compiled with its module and not in the middle of a run.
            wp.overload(kernel, [each.annotation for each in parameters])
        return parameters

    def _from_factory(
        self, factory: Callable[..., Any], arguments: list[Any]
    ) -> tuple[Parameter, ...]:
        arrays = {
            each.where: array
            for each, array in zip(self._parameters, arguments, strict=False)
            if each.ndim is not None
        }
        where = f"arg_types_factory of {self._target.name}"
        types = call_factory(factory, scalars_of(arrays), where)
        if not isinstance(types, (list, tuple, dict)):
            raise TypeError(
                f"{where} gave {brief(types)}. Return the types of the kernel's arguments, "
                "in a list or in a dict by name."
            )
        kernel = self._target.callee
        overload = wp.overload(kernel, types if isinstance(types, dict) else [*types])
        parameters = tuple(self._read(overload.adj.arg_types))
        check_arguments(parameters, arguments)
        return parameters

    def _read(self, annotations: Mapping[str, Any]) -> list[Parameter]:
        return [Parameter.of(self._target.name, *item) for item in annotations.items()]

    def _check_outputs(self, num_outputs: int) -> None:
        name, in_out = self._target.name, self._target.in_out
        least, most = max(1, len(in_out)), len(self._parameters)
        if not least <= num_outputs <= most:
            raise ValueError(
                f"num_outputs of {name} must be from {least} to {most}, got {num_outputs}. "
                "Count the arrays that it writes, with those in in_out_argnames."
            )
        inputs = self._parameters[: self._num_inputs]
        arrays = [each.name for each in inputs if each.ndim is not None]
        for wanted in in_out:
            if wanted not in arrays:
                raise ValueError(
                    f"in_out_argnames lists {wanted!r}, which is no input array of {name}. "
                    f"{suggestion(wanted, arrays)}"
                )
        for each in self._parameters[self._num_inputs :]:
            if each.ndim is None:
                raise TypeError(
                    f"{each.where} is an output, but no array. Put the outputs last, and "
                    "check num_outputs."
                )

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"{self._target.name} takes ({', '.join(self._signature.parameters)}) and "
                f"returns its outputs: {error}. Check the call, and num_outputs."
            ) from None
        bound.apply_defaults()
        arguments = list(bound.args)
        for index, each in enumerate(self._parameters[: self._num_inputs]):
            if each.ndim is None:
                continue
            if not is_array(arguments[index]):
                repair = "Convert it with jnp.asarray, or with to_jax."
                if is_enum(arguments[index]):
                    repair = "Pass jnp.asarray of its .value."
                raise TypeError(
                    f"Expected a JAX or NumPy array for {each.where}, got "
                    f"{brief(arguments[index])}. {repair}"
                )
            if not arguments[index].ndim:  # As in `to_warp`, a scalar is element 0.
                arguments[index] = arguments[index].reshape(1)
        return arguments

    def _grid(
        self, target: Target, dims: Dims | None, shapes: list[_dtypes.Shape]
    ) -> _dtypes.Shape | None:
        name = target.name
        if dims is None:
            if self._kernel and not shapes:
                raise ValueError(f"{name} has no input array to count. Give launch_dims.")
            return None
        if target.vmap_method == "broadcast_all":
            raise ValueError(
                f'{name} has launch_dims, but "broadcast_all" launches one thread per '
                "element of all lanes. Leave out one of the two."
            )
        return _shape(dims, f"launch_dims of {name}")


def _check_vmap_method(target: Target) -> None:
    if target.vmap_method not in _VMAP_METHODS:
        raise ValueError(
            f"vmap_method of {target.name} is {target.vmap_method!r}. "
            f"Use one of {', '.join(map(repr, _VMAP_METHODS))}."
        )


def _check_options(target: Target) -> None:
    _check_vmap_method(target)
    known = list(inspect.signature(wp.jax_callable).parameters)[1:]
    for option, _ in target.options:
        if option not in known:
            raise TypeError(f"There is no option {option!r}. {suggestion(option, known)}")


def _output_shapes(
    outputs: Sequence[Parameter], dims: OutputDims | None, default: _dtypes.Shape | None
) -> tuple[_dtypes.Shape, ...]:
    names = [each.name for each in outputs]
    by_name = dims if isinstance(dims, Mapping) else dict.fromkeys(names, dims)
    for name in by_name:
        if name not in names:
            raise ValueError(
                f"output_dims lists {name!r}, which is no output. {suggestion(name, names)}"
            )
    shapes = []
    for each in outputs:
        given = by_name.get(each.name)
        shape = default if given is None else _shape(given, f"output_dims of {each.where}")
        inner = _dtypes.split(each.element)[1]
        if given is not None and shape and shape[each.ndim :] == inner:
            shape = shape[: each.ndim]  # As in Warp, it may be the shape of the JAX array.
        if shape is None or len(shape) != each.ndim:
            raise ValueError(
                f"{each.where} is {each.ndim}-dimensional, but its shape would be {shape}. "
                "Give output_dims, without the axes of vectors and matrices."
            )
        shapes.append(shape)
    return tuple(shapes)


def _shape(dims: Any, where: str) -> _dtypes.Shape:
    try:
        shape = tuple(map(operator.index, dims if isinstance(dims, Sequence) else [dims]))
        if shape and min(shape) >= 0:
            return shape
    except TypeError:
        pass
    raise ValueError(f"{where} is {brief(dims)}. Give one or more sizes, as Python ints.")
