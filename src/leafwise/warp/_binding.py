"""Match the arguments of a call to the parameters of a kernel or a function."""

import contextlib
import inspect
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import warp as wp

from leafwise._core.leaves import is_array, is_enum
from leafwise._core.traversal import suggestion
from leafwise._text import brief
from leafwise.warp import _dtypes, _overloads
from leafwise.warp._call import GRID, Call, Signature, Target
from leafwise.warp._dtypes import Shape
from leafwise.warp._factories import call_factory, scalars_of
from leafwise.warp._overloads import Parameter, Parameters, value_for
from leafwise.warp._values import Carrier

Dims: TypeAlias = int | Sequence[int]
OutputDims: TypeAlias = Dims | Mapping[str, Dims]


class Binder:
    """Checks a declaration once, and then turns arguments into a `Call`."""

    def __init__(
        self,
        target: Target,
        types: Mapping[str, Any],
        num_outputs: int,
        factory: Any = None,
    ) -> None:
        """`types` are the annotations, and `factory` is a kernel's `arg_types_factory`."""
        function = target.callee.func if target.is_kernel else target.callee
        declared = list(inspect.signature(function).parameters.values())
        for each in declared:
            if each.name not in types or each.kind > each.POSITIONAL_OR_KEYWORD:
                raise TypeError(
                    f"{target.name}'s argument {each.name!r} must be positional and have a "
                    "Warp type. Annotate it as in a kernel: wp.array[float]."
                )
        self._target, self._factory = target, factory
        self._parameters = self._read({each.name: types[each.name] for each in declared})
        self._num_inputs = len(declared) - num_outputs + len(target.in_out)
        self._check_outputs(num_outputs)
        self._signature = inspect.Signature(declared[: self._num_inputs])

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
            target = attrs.evolve(target, vmap_method=vmap_method)
        arguments = self._arguments(args, kwargs)
        parameters = self._concrete(arguments)
        inputs, outputs = parameters[: self._num_inputs], parameters[self._num_inputs :]
        pairs = list(zip(inputs, arguments, strict=True))
        arrays = {each: array for each, array in pairs if each.ndim is not None}
        values = {each: value_for(each, x) for each, x in pairs if each.ndim is None}
        shapes = [array.shape[: each.ndim] for each, array in arrays.items()]
        grid = _grid(target, launch_dims, has_arrays=bool(arrays))
        if grid is not None:
            sizes = wp.types.vector(len(grid), wp.int64)
            values[Parameter(GRID, "launch_dims", sizes, None)] = np.array(grid, np.int64)
        carrier = Carrier(tuple(values), as_array=not wp.is_cuda_available())
        constants, words = carrier.pack(list(values.values()))
        default = shapes[0] if grid is None and shapes else grid
        dims = _output_shapes(outputs, output_dims, default)
        signature = Signature(target, inputs, outputs, carrier)
        return Call(signature, constants, dims), [*words, *arrays.values()]

    def _concrete(self, arguments: list[Any]) -> Parameters:
        """Give the parameters with the types that they have in this call."""
        callee = self._target.callee
        is_generic = self._target.is_kernel and callee.is_generic
        if self._factory is not None:
            parameters = _overloads.checked(self._from_factory(arguments), arguments)
        else:
            overloads = list(callee.overloads.values()) if is_generic else []
            declared = [self._read(each.adj.arg_types) for each in overloads]
            parameters = _overloads.choose(self._parameters, arguments, declared)
        for each in parameters:
            if each.ndim is not None:
                _dtypes.refuse_narrowing(each.element, each.where)
        if is_generic:
            # Now, so that it is compiled with its module and not in the middle of a run.
            wp.overload(callee, [each.annotation for each in parameters])
        return parameters

    def _from_factory(self, arguments: list[Any]) -> Parameters:
        pairs = zip(self._parameters, arguments, strict=False)
        arrays = {each.where: array for each, array in pairs if each.ndim is not None}
        where = f"arg_types_factory of {self._target.name}"
        types = call_factory(self._factory, scalars_of(arrays), where)
        if not isinstance(types, (list, tuple, dict)):
            raise TypeError(
                f"{where} gave {brief(types)}. Return the types of the kernel's arguments, "
                "in a list or in a dict by name."
            )
        types = types if isinstance(types, dict) else list(types)
        return self._read(wp.overload(self._target.callee, types).adj.arg_types)

    def _read(self, types: Mapping[str, Any]) -> Parameters:
        return _overloads.read_parameters(self._target.name, types)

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
        _check_listed(in_out, arrays, "in_out_argnames", f"input array of {name}")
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
        pairs = zip(self._parameters, bound.args, strict=False)
        return [x if each.ndim is None else _as_array(x, each.where) for each, x in pairs]


def _as_array(value: Any, where: str) -> Any:
    if is_array(value):
        return value if value.ndim else value.reshape(1)  # As in `to_warp`: element 0.
    repair = "its .value" if is_enum(value) else "it"
    raise TypeError(
        f"Expected a JAX or NumPy array for {where}, got {brief(value)}. "
        f"Pass jnp.asarray of {repair}, or to_jax of a Warp array."
    )


def _check_listed(listed: Iterable[str], known: list[str], option: str, kind: str) -> None:
    for name in listed:
        if name not in known:
            hint = suggestion(name, known)
            raise ValueError(f"{option} lists {name!r}, which is no {kind}. {hint}")


def _grid(target: Target, dims: Dims | None, *, has_arrays: bool) -> Shape | None:
    """Give the grid of threads, or `None` where the first array decides it."""
    if dims is None:
        if target.is_kernel and not has_arrays:
            raise ValueError(f"{target.name} has no input array. Give launch_dims.")
        return None
    if target.vmap_method == "broadcast_all":
        raise ValueError(
            f'{target.name} has launch_dims, but "broadcast_all" launches one thread per '
            "element of all lanes. Leave out one of the two."
        )
    return _shape(dims, f"launch_dims of {target.name}")


def _output_shapes(outputs: Parameters, dims: Any, default: Any) -> tuple[Shape, ...]:
    names = [each.name for each in outputs]
    by_name = dims if isinstance(dims, Mapping) else dict.fromkeys(names, dims)
    _check_listed(by_name, names, "output_dims", "output")
    shapes = []
    for each in outputs:
        given = by_name.get(each.name)
        shape = default if given is None else _shape(given, f"output_dims of {each.where}")
        if given is not None and shape and shape[each.ndim :] == each.shape:
            shape = shape[: each.ndim]  # As in Warp, it may be the shape of the JAX array.
        if shape is None or len(shape) != each.ndim:
            raise ValueError(
                f"{each.where} is {each.ndim}-dimensional, but its shape would be {shape}. "
                "Give output_dims, without the axes of vectors and matrices."
            )
        shapes.append(shape)
    return tuple(shapes)


def _shape(dims: Any, where: str) -> Shape:
    with contextlib.suppress(TypeError):
        shape = tuple(map(operator.index, dims if isinstance(dims, Sequence) else [dims]))
        if shape and min(shape) >= 0:
            return shape
    raise ValueError(f"{where} is {brief(dims)}. Give one or more sizes, as Python ints.")
