"""One call of Warp as a JAX operation with a gradient, through Warp's FFI."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import jax
import numpy as np
import warp as wp

from leafwise._core.traversal import suggestion
from leafwise.warp import _dtypes
from leafwise.warp._overloads import Parameter, Parameters
from leafwise.warp._tape import pull_back
from leafwise.warp._values import Carrier

GRID = "_launch_dims_"
"""The name under which `launch_dims` travels with the plain values."""

_VMAP_METHODS = ("sequential", "sequential_unrolled", "broadcast_all")
_WARP_OPTIONS = list(inspect.signature(wp.jax_callable).parameters)[1:]


def _names(names: Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _hashable(options: Any) -> tuple[tuple[str, Any], ...]:
    pairs = sorted(dict(options).items())
    return tuple((k, _names(v) if k.endswith("_argnames") else v) for k, v in pairs)


@attrs.frozen
class Target:
    """A kernel or a function, with the options that hold for all of its calls."""

    callee: Any
    in_out: tuple[str, ...] = attrs.field(converter=_names)
    vmap_method: str
    enable_backward: bool
    options: tuple[tuple[str, Any], ...] = attrs.field(converter=_hashable)
    """Those that go to `wp.jax_callable` as they are."""
    block_dim: int | None = None

    def __attrs_post_init__(self) -> None:
        if self.vmap_method not in _VMAP_METHODS:
            raise ValueError(
                f"vmap_method of {self.name} is {self.vmap_method!r}. "
                f"Use one of {', '.join(map(repr, _VMAP_METHODS))}."
            )
        for name, _ in self.options:
            if name not in _WARP_OPTIONS:
                raise TypeError(f"{name!r} is no option. {suggestion(name, _WARP_OPTIONS)}")

    @property
    def is_kernel(self) -> bool:
        """Whether it is launched, and not called."""
        return isinstance(self.callee, wp.Kernel)

    @property
    def name(self) -> str:
        """Its name in messages."""
        return str((self.callee.func if self.is_kernel else self.callee).__name__)

    def run(self, arguments: list[Any], grid: Any) -> None:
        """Call the function, or launch the kernel."""
        if not self.is_kernel:
            self.callee(*arguments)
            return
        if grid is None:
            # Under "broadcast_all", only the arrays know the size of the joined lanes.
            grid = next(each.shape for each in arguments if isinstance(each, wp.array))
        options = {"block_dim": self.block_dim} if self.block_dim else {}
        wp.launch(self.callee, tuple(grid), arguments, **options)


@attrs.frozen
class Signature:
    """A target with concrete types. It has no values and no shapes."""

    target: Target
    inputs: Parameters
    outputs: Parameters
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


@attrs.frozen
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
        seed if _dtypes.is_float(each.element) else np.zeros(seed.shape, each.dtype)
        for each, seed in zip(signature.outputs, cotangents, strict=True)
    ]
    given = dict(zip(signature.operands[len(call.constants) :], arrays, strict=True))
    dims = {_renamed(p).name: given[p].shape[: p.ndim] for p in signature.sources}
    operation = _backward_operation(signature)
    results = operation(*call.constants, *arrays, *seeds, output_dims=dims)
    gradients = dict(zip(signature.sources, results, strict=True))
    return tuple(map(gradients.get, given))


def _renamed(parameter: Parameter) -> Parameter:
    return attrs.evolve(parameter, name=f"_gradient_of_{parameter.name}")


def _annotated(function: Any, parameters: list[Parameter], target: Target) -> Any:
    """Give `function` the signature from which Warp reads the types of its arrays."""
    names = [each.name for each in parameters]

    def callback(*arrays: Any) -> None:
        function(dict(zip(names, arrays, strict=True)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    declared = [inspect.Parameter(name, kind) for name in names]
    vars(callback)["__signature__"] = inspect.Signature(declared)
    callback.__annotations__ = {each.name: each.annotation for each in parameters}
    callback.__qualname__ = f"{target.name}_{function.__name__}"
    # Warp compiles the module of this name before the call.
    callee = target.callee
    callback.__module__ = callee.module.name if target.is_kernel else callee.__module__
    return callback


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_differentiable.defvjp(lambda call, *arrays: (_forward(call, *arrays), arrays), _backward)


# Warp numbers each trace, so an eager call would otherwise compile every time.
@functools.partial(jax.jit, static_argnums=0)
def apply(call: Call, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Give the outputs of a call for its input arrays."""
    # Under `shard_map`, this cast makes JAX sum the gradient of an input that shards share.
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    lacking = [tuple(frozenset().union(*own) - axes) for axes in own]
    pairs = zip(arrays, lacking, strict=True)
    cast = [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]
    return _differentiable(call, *cast)
