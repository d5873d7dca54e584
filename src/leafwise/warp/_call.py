"""One call of Warp as a JAX operation with a gradient, through Warp's FFI."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import warp as wp

from leafwise.warp import _dtypes
from leafwise.warp._overloads import Parameter
from leafwise.warp._tape import pull_back
from leafwise.warp._values import Carrier

GRID = "_launch_dims_"
"""The name under which `launch_dims` travels with the plain values."""


@dataclasses.dataclass(frozen=True)
class Target:
    """A kernel or a function, with the options that hold for all of its calls."""

    callee: Any
    name: str
    module: str
    """The Warp module to compile before the call."""
    in_out: tuple[str, ...]
    vmap_method: str
    enable_backward: bool
    options: tuple[tuple[str, Any], ...]
    block_dim: int | None = None

    def run(self, arguments: list[Any], grid: Any) -> None:
        """Call the function, or launch the kernel."""
        if not isinstance(self.callee, wp.Kernel):
            self.callee(*arguments)
            return
        if grid is None:
            # Under "broadcast_all", only the arrays know the size of the joined lanes.
            grid = next(each.shape for each in arguments if isinstance(each, wp.array))
        options = {"block_dim": self.block_dim} if self.block_dim else {}
        wp.launch(self.callee, tuple(grid), arguments, **options)


@dataclasses.dataclass(frozen=True)
class Signature:
    """A target with concrete types. It has no values and no shapes."""

    target: Target
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    """The parameters that are only written."""
    carrier: Carrier

    @property
    def operands(self) -> list[Parameter]:
        """What JAX passes in: the words of the plain values, and then the arrays."""
        arrays = [each for each in self.inputs if each.ndim is not None]
        return [*self.carrier.parameters, *arrays]

    @property
    def sources(self) -> list[Parameter]:
        """The operands that get a gradient."""
        return [each for each in self.operands if _dtypes.is_float(each.element)]

    def run(self, arguments: Mapping[str, Any]) -> None:
        """Run the target on the arguments of a callback, given by name."""
        given = {**arguments, **self.carrier.unpack(arguments)}
        ordered = [given[each.name] for each in (*self.inputs, *self.outputs)]
        self.target.run(ordered, given.get(GRID))


@dataclasses.dataclass(frozen=True)
class Call:
    """All that compiled code depends on, besides the types of the input arrays."""

    signature: Signature
    constants: tuple[int, ...]
    """The leading operands, which are no arrays."""
    output_dims: tuple[_dtypes.Shape, ...]


# Warp keeps each callback for good, so these two make only one for each signature.
@functools.cache
def _forward_operation(signature: Signature) -> Callable[..., Sequence[jax.Array]]:
    target, outputs = signature.target, signature.outputs

    def forward(given: dict[str, Any]) -> None:
        # XLA hands over used memory, and a kernel may accumulate or skip elements.
        for each in outputs:
            given[each.name].zero_()
        signature.run(given)

    return wp.jax_callable(
        _annotated(forward, [*signature.operands, *outputs], target),
        num_outputs=len(outputs) + len(target.in_out),
        in_out_argnames=target.in_out,
        vmap_method=target.vmap_method,
        **dict(target.options),
    )


@functools.cache
def _backward_operation(signature: Signature) -> Callable[..., Sequence[jax.Array]]:
    target, outputs, sources = signature.target, signature.outputs, signature.sources
    seeds, gradients = list(map(_renamed, outputs)), list(map(_renamed, sources))

    def backward(given: dict[str, Any]) -> None:
        for each, gradient in zip(sources, gradients, strict=True):
            given[gradient.name].zero_()
            given[each.name].grad = given[gradient.name]
        seeded = {}
        for each, seed in zip(outputs, seeds, strict=True):
            is_float = _dtypes.is_float(each.element)
            given[each.name] = wp.zeros_like(given[seed.name], requires_grad=is_float)
            if is_float:
                seeded[each.where] = given[each.name], given[seed.name]
        pull_back(lambda: signature.run(given), seeded)

    return wp.jax_callable(
        _annotated(backward, [*signature.operands, *seeds, *gradients], target),
        num_outputs=len(gradients),
        vmap_method=target.vmap_method,
        # It allocates, which not every device allows while a graph is captured.
        graph_mode=wp.JaxCallableGraphMode.NONE,
    )


def _forward(call: Call, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    names = [each.name for each in call.signature.outputs]
    dims = dict(zip(names, call.output_dims, strict=True))
    operation = _forward_operation(call.signature)
    return tuple(operation(*call.constants, *arrays, output_dims=dims))


def _backward(
    call: Call, arrays: Sequence[jax.Array], cotangents: Sequence[Any]
) -> tuple[jax.Array | None, ...]:
    signature, target = call.signature, call.signature.target
    if target.in_out:
        raise TypeError(
            f"{target.name} overwrites {target.in_out[0]!r}, so Warp can't differentiate "
            "it. Write to a separate output, without in_out_argnames."
        )
    if not target.enable_backward:
        raise TypeError(
            f"{target.name} has no gradient, since enable_backward is False for it or its "
            "module. Turn that option on, or use jax.lax.stop_gradient on its inputs."
        )
    # An integer output has no cotangent. Zeros in its place still tell its shape.
    seeds = [
        cotangent
        if _dtypes.is_float(each.element)
        else np.zeros(cotangent.shape, _dtypes.jax_dtype(each.element, each.where))
        for each, cotangent in zip(signature.outputs, cotangents, strict=True)
    ]
    given = dict(zip(signature.operands[len(call.constants) :], arrays, strict=True))
    dims = {
        _renamed(each).name: given[each].shape[: each.ndim] for each in signature.sources
    }
    operation = _backward_operation(signature)
    results = operation(*call.constants, *arrays, *seeds, output_dims=dims)
    gradients = dict(zip(signature.sources, results, strict=True))
    return tuple(map(gradients.get, given))


def _renamed(parameter: Parameter) -> Parameter:
    return dataclasses.replace(parameter, name=f"_gradient_of_{parameter.name}")


def _annotated(
    function: Callable[[dict[str, Any]], None],
    parameters: Sequence[Parameter],
    target: Target,
) -> Callable[..., None]:
    """Give `function` the signature from which Warp reads the types of its arrays."""
    names = [each.name for each in parameters]

    def callback(*arrays: Any) -> None:
        function(dict(zip(names, arrays, strict=True)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(callback)["__signature__"] = inspect.Signature(
        [inspect.Parameter(name, kind) for name in names]
    )
    callback.__annotations__ = {each.name: each.annotation for each in parameters}
    callback.__qualname__ = f"{target.name}_{function.__name__}"
    callback.__module__ = target.module
    return callback


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_differentiable.defvjp(lambda call, *arrays: (_forward(call, *arrays), arrays), _backward)


# Warp numbers each trace, so an eager call would otherwise compile every time.
@functools.partial(jax.jit, static_argnums=0)
def apply(call: Call, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Give the outputs of a call for its input arrays."""
    # Under `shard_map`, this cast makes JAX sum the gradient of an input that shards share.
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    varying = frozenset().union(*own)
    cast = [
        jax.lax.pcast(array, tuple(varying - axes), to="varying")
        if varying - axes
        else array
        for array, axes in zip(arrays, own, strict=True)
    ]
    return _differentiable(call, *cast)
