"""Convert the arrays of a tree between JAX and Warp."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import warp as wp

from leafwise._core import leaves
from leafwise._core.leaves import describe, dtype_name
from leafwise._core.traversal import Steps, flatten, steps_of
from leafwise._select import covering, prefix_places
from leafwise._text import brief
from leafwise.warp import _dtypes

# A kernel takes no array without axes, so a lone element gets one, until `to_jax`.
_padded: weakref.WeakSet[Any] = weakref.WeakSet()

_WHEN_UNREADABLE = {
    "traced": "Convert it outside of jit, or call Warp through jax_kernel or jax_callable.",
    "deleted": "Convert it before it is donated.",
    "distributed": "Convert its addressable_shards one by one.",
}


def to_warp(
    array: Any, dtype: Any = None, *, requires_grad: bool | None = None, device: Any = None
) -> Any:
    """Give an array as a Warp array, or a tree with each of its arrays converted.

    ```python
    import jax.numpy as jnp
    import warp as wp
    from leafwise.warp import to_warp

    points = to_warp(jnp.zeros((5, 3)), (-1, None))
    assert points.dtype is wp.vec3f and points.shape == (5,)

    state = to_warp({"x": jnp.zeros((5, 3)), "mass": jnp.ones(5)}, {"x": wp.vec3})
    assert state["x"].dtype is wp.vec3f and state["mass"].dtype is wp.float32
    ```

    The result shares the memory of a JAX array, so `wp.clone` it before writing to it.
    NumPy arrays are copied, and so is a Warp array that lacks what you ask for. Classes,
    statics, enums, PRNG keys, Python numbers and the roles of `auto()` fields stay as they
    are. A lone scalar, vector or matrix becomes an array of length 1, and `to_jax` gives it
    its shape back.

    Args:
        array: A JAX, NumPy or Warp array, or any pytree.
        dtype: The element type. `None` or `typing.Any` keeps the array's scalars.
            `(length, scalar)` is a vector and `(rows, columns, scalar)` a matrix, where
            a size of -1 is read from the trailing axes and a scalar of `None` from the
            array. A Warp type is taken as it is. For a tree, give one for all arrays,
            or a prefix tree of them, in which a dict may stand for a class.
        requires_grad: Whether the results get a gradient array, for `wp.Tape`. With
            `None`, only a Warp array that has one keeps it.
        device: The Warp device of the results, such as `"cuda:0"`. An array that is
            elsewhere is copied. With `None`, each array stays where it is.

    Raises:
        TypeError: If `dtype` can't hold every value of the array's own dtype.
        ValueError: If an array is split over devices.
    """
    return arrays_to_warp(array, dtype, requires_grad, device, narrow=False)


def arrays_to_warp(
    array: Any, dtype: Any, requires_grad: bool | None, device: Any, *, narrow: bool
) -> Any:
    """Do what `to_warp` does. With `narrow`, integers may take any type that their values fit."""
    wp.init()
    device = None if device is None else wp.get_device(device)
    settings: dict[Steps, Any] = {(): dtype}
    if not (_is_setting(dtype) or _is_convertible(array)):
        places = prefix_places(array, dtype, _is_setting, "Warp dtypes", partial=True)
        settings = {steps_of(place.path): setting for place, setting in places}

    def convert(leaf: Any, steps: Steps, where: str) -> Any:
        converted = _array_to_warp(leaf, covering(settings, steps), where, narrow)
        return _with_options(converted, requires_grad, device, is_new=converted is not leaf)

    # Warp has 64-bit types whatever JAX's mode is.
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return _map(array, _is_convertible, convert)


def to_jax(array: Any) -> Any:
    """Give a Warp array as a JAX array, or a tree with each of its Warp arrays converted.

    ```python
    import warp as wp
    from leafwise.warp import to_jax

    state = to_jax({"x": wp.zeros(5, dtype=wp.vec3), "name": "dust"})
    assert state["x"].shape == (5, 3) and state["name"] == "dust"
    ```

    Vectors and matrices become trailing axes. The result shares the memory of a
    contiguous, aligned array, so convert a `wp.clone` if Warp is to write to it again.
    An array on the CPU goes to JAX's default device, as a NumPy array does, and is free to
    follow the other arguments of a call. One on a GPU stays there.
    With `LEAFWISE_PRELUDE=0`, a Warp array that you assign to an `auto()` field is static,
    and stays as it is. One that `to_warp` put there comes back.

    Args:
        array: A Warp array, or any pytree.

    Raises:
        TypeError: If JAX would narrow a 64-bit type, or is tracing a function.
    """
    # Even a constant is a tracer while `jit` records.
    recording = leaves.is_traced(jax.lax.iota(np.int32, 1))

    def convert(leaf: Any, _: Steps, where: str) -> jax.Array:
        _dtypes.refuse_narrowing(leaf.dtype, where)
        if recording:
            raise TypeError(
                f"JAX is tracing, so compiled code would keep the present contents of {where} "
                "for good. Call to_jax outside of jit, and pass the result as an argument."
            )
        result = _array_to_jax(leaf, where)
        # DLPack commits an array to the CPU, and `jit` would follow it there from any device.
        return jax.device_put(jax.device_get(result)) if leaf.device.is_cpu else result

    return _map(array, _is_warp_array, convert)


def _map(
    tree: Any, wanted: Callable[[Any], bool], convert: Callable[[Any, Steps, str], Any]
) -> Any:
    # With the prelude, a Warp array is a node that JAX would pass over.
    found, form = flatten(tree, lambda node: leaves.is_enum(node) or _is_warp_array(node))
    return form.unflatten(
        convert(leaf, steps_of(path), leaves.path_text(path) if path else "the array")
        if wanted(leaf)
        else leaf
        for path, leaf in zip(form.paths(), found, strict=True)
    )


def _is_warp_array(value: Any) -> bool:
    return isinstance(value, (wp.array, wp.indexedarray))


def _is_convertible(value: Any) -> bool:
    return _is_warp_array(value) or (leaves.is_array(value) and not leaves.is_key(value))


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return bool(value) and isinstance(value[0], (int, np.integer))
    return value is None or isinstance(value, (type, np.dtype))


def _array_to_jax(array: Any, where: str) -> jax.Array:
    inner, dtype = _dtypes.split(array.dtype)[1], _dtypes.jax_dtype(array.dtype, where)
    if not array.size:  # It has no pointer to share.
        return jnp.zeros(array.shape + inner, dtype, device=wp.device_to_jax(array.device))
    result: jax.Array = wp.to_jax(array.contiguous())
    return result.reshape(inner) if array in _padded else result


def _array_to_warp(array: Any, setting: Any, where: str, narrow: bool) -> Any:
    given = array
    if _is_warp_array(given):
        if setting is None or setting is Any:
            return given
        array = _array_to_jax(given, where)
    element = _element_type(array, setting, where)
    if _is_warp_array(given) and wp.types.types_equal(given.dtype, element):
        return given
    dtype = _dtypes.jax_dtype(element, where)
    if narrow and array.dtype.kind in "iu" and dtype.kind in "iu":
        leaves.refuse_lossy(array, lambda: where, dtype)
    elif not _dtypes.widens(array.dtype.newbyteorder("="), dtype):
        raise TypeError(
            f"{_dtypes.type_name(element)} can't hold every value of {where}, which is "
            f"{describe(array)}. Cast it to {dtype_name(dtype)} first, or give None as the "
            "scalar type."
        )
    axes = array.ndim - len(_dtypes.split(element)[1])
    if axes > _dtypes.MAX_AXES:
        raise ValueError(
            f"A Warp array has at most {_dtypes.MAX_AXES} axes, but {where} is "
            f"{describe(array)}. Reshape it, or ask for vectors or matrices."
        )
    array = _on_one_device(array, where).astype(dtype)
    if not array.size:
        device = wp.device_from_jax(array.device)
        return wp.empty(array.shape[:axes], dtype=element, device=device)
    result = wp.from_jax(array if axes else array[None], element)
    if not axes:
        _padded.add(result)
    return result


def _with_options(
    array: Any, requires_grad: bool | None, device: Any, *, is_new: bool
) -> Any:
    has_grad = getattr(array, "requires_grad", False)
    wants_grad = has_grad if requires_grad is None else bool(requires_grad)
    if device is None or device == array.device:
        if wants_grad == has_grad:
            return array
        if is_new:  # The caller's own Warp array must stay as it is.
            array.requires_grad = wants_grad
            return array
    result = wp.clone(array, device=device, requires_grad=wants_grad)
    if array in _padded:
        _padded.add(result)
    return result


def _on_one_device(array: Any, where: str) -> Any:
    """Give a JAX array in row-major order, whose one buffer Warp can take."""
    if hasattr(array, "mask"):
        raise TypeError(f"Warp has no masks, but {where} is a masked array. Use .filled().")
    if not leaves.is_jax_array(array):
        return jnp.asarray(np.array(array, array.dtype.newbyteorder("="), order="C"))
    if reason := leaves.why_unreadable(array):
        raise TypeError(
            f"Warp can't read {where}: it is {reason}. {_WHEN_UNREADABLE[reason]}"
        )
    if not array.is_fully_replicated:
        raise ValueError(
            f"A Warp array lives on one device, but {where} is split over "
            f"{len(array.devices())}. Gather it with jax.device_put, or convert its shards."
        )
    array = array.addressable_data(0)
    # Warp takes any memory for row-major, and `ravel` copies into that order.
    order = array.format.layout.major_to_minor
    return array if list(order) == sorted(order) else array.ravel().reshape(array.shape)


def _element_type(array: Any, setting: Any, where: str) -> Any:
    """Fill in what `setting` leaves open from the array."""
    own = _dtypes.warp_scalar(array.dtype, where)
    *sizes, scalar = setting if type(setting) is tuple and setting else (setting,)
    is_type = isinstance(scalar, (type, np.dtype))
    composite = is_type and wp.types.type_is_composite(scalar)
    if (
        not (_is_setting(setting) and (is_type or scalar is None))
        or len(sizes) > (0 if composite else 2)
        or not all(isinstance(n, (int, np.integer)) and (n > 0 or n == -1) for n in sizes)
    ):
        raise TypeError(
            f"{brief(setting)} is no dtype for {where}. Give a Warp type, (length, scalar) "
            "or (rows, columns, scalar), with -1 and None for what the array decides."
        )
    needed = _dtypes.split(scalar)[1] if composite else tuple(sizes)
    inner = array.shape[array.ndim - len(needed) :]
    if not _dtypes.fits(needed, inner):
        raise ValueError(
            f"The dtype needs the trailing axes {needed}, but {where} is "
            f"{describe(array)}. Reshape it, or give each field its own dtype in a dict."
        )
    if composite:
        return scalar
    scalar = own if scalar is None or scalar is Any else _dtypes.split(scalar)[0]
    if not (
        wp.types.type_is_scalar(scalar) or scalar is wp.bool
    ):  # A dtype of NumPy or JAX.
        scalar = _dtypes.warp_scalar(scalar, f"the result for {where}")
    return _dtypes.compose(scalar, inner)
