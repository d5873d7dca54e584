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


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """A kernel or a function, with the options that hold for all of its calls."""

    name: str
    module: str
    """The Warp module to compile before the call."""
    run: Callable[["Call", list[Any]], None]
    in_out: tuple[str, ...]
    vmap_method: str
    enable_backward: bool
    options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Call:
    """All that compiled code depends on, besides the types of the input arrays."""

    target: Target
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    """The parameters that are only written."""
    values: tuple[bytes, ...]
    """The plain arguments, which compare by their bits."""
    output_dims: tuple[_dtypes.Shape, ...]
    launch_dims: _dtypes.Shape | None

    @property
    def arrays(self) -> list[Parameter]:
        """The inputs that are arrays."""
        return [each for each in self.inputs if each.ndim is not None]

    @functools.cached_property
    def _constants(self) -> dict[str, Any]:
        plain = [each for each in self.inputs if each.ndim is None]
        constants = {}
        for each, bits in zip(plain, self.values, strict=True):
            numbers = np.frombuffer(bits, _dtypes.jax_dtype(each.element, each.where))
            constants[each.name] = each.element(*numbers.tolist())
        return constants

    def run(self, arrays: Mapping[str, Any]) -> None:
        """Run the target on Warp arrays, given by name."""
        given = {**arrays, **self._constants}
        self.target.run(self, [given[each.name] for each in (*self.inputs, *self.outputs)])


def _forward(call: Call, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    target = call.target

    def forward(given: dict[str, Any]) -> None:
        # XLA hands over used memory, and a kernel may accumulate or skip elements.
        for each in call.outputs:
            given[each.name].zero_()
        call.run(given)

    operation = wp.jax_callable(
        _annotated(forward, [*call.arrays, *call.outputs], target),
        num_outputs=len(call.outputs) + len(target.in_out),
        in_out_argnames=target.in_out,
        vmap_method=target.vmap_method,
        **target.options,
    )
    dims = {each.name: d for each, d in zip(call.outputs, call.output_dims, strict=True)}
    return tuple(operation(*arrays, output_dims=dims))


def _backward(
    call: Call, arrays: Sequence[jax.Array], cotangents: Sequence[Any]
) -> tuple[jax.Array | None, ...]:
    target = call.target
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
    sources = {
        each.name: _renamed(each) for each in call.arrays if _dtypes.is_float(each.element)
    }
    seeds = [_renamed(each) for each in call.outputs]
    # An integer output has no cotangent. Zeros in its place still tell its shape.
    seed_arrays = [
        cotangent
        if _dtypes.is_float(each.element)
        else np.zeros(cotangent.shape, _dtypes.jax_dtype(each.element, each.where))
        for each, cotangent in zip(call.outputs, cotangents, strict=True)
    ]

    def backward(given: dict[str, Any]) -> None:
        for name, gradient in sources.items():
            given[gradient.name].zero_()
            given[name].grad = given[gradient.name]
        seeded = {}
        for each, seed in zip(call.outputs, seeds, strict=True):
            is_float = _dtypes.is_float(each.element)
            given[each.name] = wp.zeros_like(given[seed.name], requires_grad=is_float)
            if is_float:
                seeded[each.where] = given[each.name], given[seed.name]
        pull_back(lambda: call.run(given), seeded)

    operation = wp.jax_callable(
        _annotated(backward, [*call.arrays, *seeds, *sources.values()], target),
        num_outputs=len(sources),
        vmap_method=target.vmap_method,
        # It allocates, which not every device allows while a graph is captured.
        graph_mode=wp.JaxCallableGraphMode.NONE,
    )
    dims = {
        sources[each.name].name: array.shape[: each.ndim]
        for each, array in zip(call.arrays, arrays, strict=True)
        if each.name in sources
    }
    gradients = dict(
        zip(sources, operation(*arrays, *seed_arrays, output_dims=dims), strict=True)
    )
    return tuple(gradients.get(each.name) for each in call.arrays)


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
