"""Warp kernels and functions as functions of JAX arrays."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack, overload

import jax
import warp as wp

from leafwise._text import brief
from leafwise.warp._binding import Binder, Dims, OutputDims
from leafwise.warp._call import Target, apply
from leafwise.warp._factories import by_scalars
from leafwise.warp._tape import has_adjoint

Wrapped: TypeAlias = Callable[..., tuple[jax.Array, ...]]


class _Options(TypedDict, total=False):
    """What both decorators take, for type checkers. The last six are Warp's own."""

    num_outputs: int
    output_dims: OutputDims | None
    in_out_argnames: Sequence[str]
    vmap_method: str
    enable_backward: bool
    graph_mode: Any
    graph_cache_max: int | None
    stage_in_argnames: Sequence[str]
    stage_out_argnames: Sequence[str]
    module_preload_mode: Any
    has_side_effect: bool


class _KernelOptions(_Options, total=False):
    launch_dims: Dims | None
    block_dim: int | None
    arg_types_factory: Callable[..., Any] | None


@overload
def jax_kernel(
    kernel: None = None, **options: Unpack[_KernelOptions]
) -> Callable[[wp.Kernel], Wrapped]: ...
@overload
def jax_kernel(kernel: wp.Kernel, **options: Unpack[_KernelOptions]) -> Wrapped: ...
def jax_kernel(
    kernel: Any = None,
    *,
    num_outputs: int = 1,
    launch_dims: Dims | None = None,
    output_dims: OutputDims | None = None,
    in_out_argnames: Sequence[str] = (),
    vmap_method: str = "sequential",
    enable_backward: bool = True,
    block_dim: int | None = None,
    arg_types_factory: Callable[..., Any] | None = None,
    **options: Any,
) -> Any:
    """Make a Warp kernel a function of JAX arrays, for `jit`, `vmap` and `grad`.

    ```python
    from typing import Any
    import jax
    import jax.numpy as jnp
    import warp as wp
    from leafwise.warp import jax_kernel

    @jax_kernel
    @wp.kernel
    def square(x: wp.array[Any], out: wp.array[Any]):
        i = wp.tid()
        out[i] = x[i] * x[i]

    (out,) = jax.jit(square)(jnp.array([1.0, 3.0]))
    assert out.tolist() == [1.0, 9.0]
    assert jax.grad(lambda x: square(x)[0].sum())(out).tolist() == [2.0, 18.0]
    ```

    The function takes the kernel's inputs and gives a tuple of its outputs, which start
    as zeros. A call may give `launch_dims=`, `output_dims=` and `vmap_method=` of its own.

    If exactly one of a generic kernel's overloads takes the arguments, it is used. Declare
    overloads with `wp.overload` for quaternions, or for outputs of another type. Otherwise
    the types are inferred:

    - An input array has its argument's dtype. One axis more than the annotation has makes a
      vector, and two make a matrix.
    - A Python number has the scalar type of the first generic array that fits.
    - An output follows the first input annotated alike, or else the first generic one that fits.

    Args:
        kernel: The kernel, with its outputs last. Leave it out to get a decorator.
        num_outputs: How many arrays it writes, counting `in_out_argnames`.
        launch_dims: The grid of threads. The default is the shape of the first array.
        output_dims: The shape of all outputs, or of some by name, without the axes of
            vectors and matrices, or with them. The default is `launch_dims`.
        in_out_argnames: The inputs that it also writes. They come first in the result,
            and the caller's arrays stay as they were.
        vmap_method: `"sequential"` launches once per lane. `"broadcast_all"` joins the
            lanes in one launch, which is right only for an elementwise kernel.
        enable_backward: Whether to allow gradients.
        block_dim: The number of threads in a block, as for `wp.launch`.
        arg_types_factory: Chooses a generic kernel's overload. It takes the Warp scalar
            type of each input array, and gives the argument types for `wp.overload`.
        **options: Further options of `wp.jax_callable`, such as `has_side_effect`.
    """

    def decorate(given: Any) -> Wrapped:
        if not isinstance(given, wp.Kernel):
            raise TypeError(
                f"Expected a Warp kernel, got {brief(given)}. Put @wp.kernel below "
                "@jax_kernel, or use jax_callable for a function that launches kernels."
            )
        backward = enable_backward and has_adjoint(given)
        target = Target(given, in_out_argnames, vmap_method, backward, options, block_dim)
        if arg_types_factory is not None and not given.is_generic:
            raise TypeError(
                f"{target.name} has concrete types, so arg_types_factory has nothing to "
                "choose. Leave it out, or annotate the kernel's arguments with Any."
            )
        binder = Binder(target, given.adj.arg_types, num_outputs, arg_types_factory)
        dims = {"launch_dims": launch_dims, "output_dims": output_dims}
        return _function(lambda _: binder, given.func, **dims)

    return decorate if kernel is None else decorate(kernel)


@overload
def jax_callable(
    func: None = None, *, generic: bool = False, **options: Unpack[_Options]
) -> Callable[[Callable[..., Any]], Wrapped]: ...
@overload
def jax_callable(
    func: Callable[..., Any], *, generic: bool = False, **options: Unpack[_Options]
) -> Wrapped: ...
def jax_callable(
    func: Any = None,
    *,
    num_outputs: int = 1,
    output_dims: OutputDims | None = None,
    in_out_argnames: Sequence[str] = (),
    vmap_method: str = "sequential",
    enable_backward: bool = True,
    generic: bool = False,
    **options: Any,
) -> Any:
    """Make a Python function that launches Warp kernels a function of JAX arrays.

    ```python
    from typing import Any
    import jax
    import jax.numpy as jnp
    import warp as wp
    from leafwise.warp import jax_callable

    @wp.kernel
    def square(x: wp.array[Any], out: wp.array[Any]):
        i = wp.tid()
        out[i] = x[i] * x[i]

    @jax_callable
    def fourth_power(x: wp.array[Any], out: wp.array[Any]):
        squares = wp.empty_like(x)
        wp.launch(square, x.shape, [x, squares])
        wp.launch(square, x.shape, [squares, out])

    (out,) = jax.jit(fourth_power)(jnp.array([1.0, 2.0]))
    assert out.tolist() == [1.0, 16.0]

    @jax_callable(generic=True)
    def squared(dtype):
        def run(x: wp.array[dtype], out: wp.array[dtype]):
            wp.launch(square, x.shape, [x, out])

        return run

    assert squared(jnp.array([2, 3]))[0].tolist() == [4, 9]
    ```

    It is called like the result of [`jax_kernel`][leafwise.warp.jax_kernel]. For a
    gradient, `func` runs again on a `wp.Tape`, and must keep to the tape's rules.

    Args:
        func: A function annotated like a kernel, with its outputs last. Leave it out to
            get a decorator.
        num_outputs: How many arrays it writes, counting `in_out_argnames`.
        output_dims: The shape of all outputs, or of some by name, without the axes of
            vectors and matrices. The default is the shape of the first array.
        in_out_argnames: The inputs that it also writes. They come first in the result.
        vmap_method: `"sequential"` calls it once per lane. `"broadcast_all"` joins the
            lanes in one call, which is right only for an elementwise function.
        enable_backward: Whether to allow gradients.
        generic: If true, `func` is a factory. It takes the Warp scalar type of each array
            that a call passes by position, and gives the function to call. It is called once
            for each combination of types.
        **options: Further options of `wp.jax_callable`, such as `graph_mode`.
    """

    def binder_of(given: Any, scope: Mapping[str, Any]) -> Binder:
        if not (inspect.isfunction(given) or inspect.ismethod(given)):
            raise TypeError(
                f"Expected an annotated Python function, got {brief(given)}. "
                "For a Warp kernel, use jax_kernel."
            )
        target = Target(given, in_out_argnames, vmap_method, enable_backward, options)
        # An annotation that is a string may name a variable of an enclosing function.
        enclosing = {**scope, **inspect.getclosurevars(given).nonlocals}
        annotations = inspect.get_annotations(given, locals=enclosing, eval_str=True)
        return Binder(target, annotations, num_outputs)

    def decorate(given: Any) -> Wrapped:
        if generic:
            return _function(by_scalars(given, binder_of), given, output_dims=output_dims)
        binder = binder_of(given, {})
        return _function(lambda _: binder, given, output_dims=output_dims)

    return decorate if func is None else decorate(func)


def _function(binder_for: Callable[..., Binder], model: Any, **defaults: Any) -> Wrapped:
    """Give the function that users call. `defaults` has the dims that a call may replace."""

    def function(*args: Any, vmap_method: str | None = None, **kwargs: Any) -> Any:
        wp.init()
        given = {name: kwargs.pop(name, None) for name in defaults}
        dims = {name: defaults[name] if d is None else d for name, d in given.items()}
        call, arrays = binder_for(args).bind(args, kwargs, vmap_method=vmap_method, **dims)
        return apply(call, *arrays)

    # Not `functools.wraps`: JAX would read the model's signature, outputs included.
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(function, name, getattr(model, name, getattr(function, name)))
    return function
