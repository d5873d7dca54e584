"""Match the arguments of a call to the parameters of a kernel or a function."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import warp as wp

from leafwise._core import is_array, suggestion
from leafwise._text import brief
from leafwise.warp import _dtypes
from leafwise.warp._call import Call, Target
from leafwise.warp._overloads import Parameter, choose, value_for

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
        kernel: Any,
    ) -> None:
        declared = list(inspect.signature(function).parameters.values())
        for each in declared:
            if each.name not in annotations or each.kind > each.POSITIONAL_OR_KEYWORD:
                raise TypeError(
                    f"{target.name}'s argument {each.name!r} must be positional and have a "
                    "Warp type. Annotate it as in a kernel: wp.array[float]."
                )
        self._target, self._kernel = target, kernel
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
        launch_dims: Dims | None = None,
    ) -> tuple[Call, list[Any]]:
        """Give the static part of a call, and its input arrays."""
        target, kernel = self._target, self._kernel
        arguments = self._arguments(args, kwargs)
        overloads = list(kernel.overloads.values()) if kernel else []
        declared = [self._read(each.adj.arg_types) for each in overloads]
        parameters = choose(self._parameters, arguments, declared)
        inputs, outputs = parameters[: self._num_inputs], parameters[self._num_inputs :]
        for each in parameters:
            if each.ndim is not None:
                _dtypes.refuse_narrowing(
                    _dtypes.jax_dtype(each.element, each.where), each.where
                )
        if kernel and kernel.is_generic:
            # Now, so that it is compiled with its module and not in the middle of a run.
            wp.overload(kernel, [each.annotation for each in parameters])
        pairs = list(zip(inputs, arguments, strict=True))
        shapes = [
            array.shape[: each.ndim] for each, array in pairs if each.ndim is not None
        ]
        grid = self._grid(launch_dims, shapes)
        default = shapes[0] if grid is None and shapes else grid
        call = Call(
            target,
            inputs,
            outputs,
            tuple(value_for(each, x).tobytes() for each, x in pairs if each.ndim is None),
            _output_shapes(outputs, output_dims, default),
            grid,
        )
        return call, [array for each, array in pairs if each.ndim is not None]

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
                raise TypeError(
                    f"Expected a JAX or NumPy array for {each.where}, got "
                    f"{brief(arguments[index])}. Convert it with jnp.asarray, or with to_jax."
                )
            if not arguments[index].ndim:  # As in `to_warp`, a scalar is element 0.
                arguments[index] = arguments[index].reshape(1)
        return arguments

    def _grid(self, dims: Dims | None, shapes: list[_dtypes.Shape]) -> _dtypes.Shape | None:
        name = self._target.name
        if dims is None:
            if self._kernel and not shapes:
                raise ValueError(f"{name} has no input array to count. Give launch_dims.")
            return None
        if self._target.vmap_method == "broadcast_all":
            raise ValueError(
                f'{name} has launch_dims, but "broadcast_all" launches one thread per '
                "element of all lanes. Leave out one of the two."
            )
        return _shape(dims, f"launch_dims of {name}")


def _check_options(target: Target) -> None:
    if target.vmap_method not in _VMAP_METHODS:
        raise ValueError(
            f"vmap_method of {target.name} is {target.vmap_method!r}. "
            f"Use one of {', '.join(map(repr, _VMAP_METHODS))}."
        )
    known = list(inspect.signature(wp.jax_callable).parameters)[1:]
    for option in target.options:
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
