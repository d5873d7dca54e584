"""Move the arrays of a tree between JAX and torch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from leafwise._classes import UNKNOWN, unresolved
from leafwise._core import leaves
from leafwise._core.fields import FieldType, current_role, keep_role, layout_of
from leafwise.torch import _auto
from leafwise.torch._callbacks import Callbacks
from leafwise.torch._containers import refilled
from leafwise.torch._derive import derive, read_layout
from leafwise.torch._torch_internals import NODES

T = TypeVar("T")


def to_torch(tree: T) -> T:
    """Give `tree` with a tensor for each JAX or NumPy array, sharing memory if possible.

    ```python
    import jax.numpy as jnp
    import torch
    import leafwise as lw
    from leafwise.torch import to_torch

    @lw.frozen
    class Signal:
        samples: object
        unit: str = lw.static(default="V")

    signal = to_torch(Signal(jnp.ones(3), "mV"))
    assert isinstance(signal.samples, torch.Tensor) and signal.unit == "mV"
    ```

    Classes, statics, enums and the roles of auto fields stay, and no class needs to be
    registered with torch. JAX takes its arrays to be constant, so clone a tensor before
    you write to it.

    Raises:
        TypeError: For a PRNG key, a tracer, or an array on several devices.
    """
    return _convert(tree, _tensor, ())


def to_jax(tree: T) -> T:
    """Give `tree` with a JAX array for each tensor or NumPy array, sharing memory if possible.

    ```python
    import jax
    import torch
    from leafwise.torch import to_jax

    batch = to_jax({"image": torch.ones(2, 3), "name": "first"})
    assert isinstance(batch["image"], jax.Array) and batch["name"] == "first"
    ```

    It keeps what [`to_torch`][leafwise.torch.to_torch] keeps. Gradients do not cross. A CPU
    tensor goes to JAX's default device, as a NumPy array does, and is free to follow the other
    arguments of a `jit` call. A tensor on an accelerator stays there. So does a transposed one
    when the CPU is the default device, since JAX shares its memory only that way; call
    `.contiguous()` first if it should be free to move.

    Raises:
        TypeError: If JAX would narrow a dtype, as it does 64-bit ones outside x64 mode, or
            a tensor is sparse.
    """
    return _convert(tree, _jax_array, ())


def _tensor(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf
    if not leaves.is_jax_array(leaf):
        array = _native(leaf)
        if array.dtype.kind == "V":  # NumPy exports no bfloat16 or float8.
            return from_dlpack(jnp.asarray(array))
        # torch has neither read-only tensors nor negative strides.
        shareable = array.flags.writeable and all(
            stride >= 0 and stride % array.itemsize == 0 for stride in array.strides
        )
        return from_dlpack(array if shareable else array.copy())
    if leaves.is_key(leaf):
        raise TypeError("torch has no PRNG keys. Pass jax.random.key_data(key).")
    if reason := leaves.why_unreadable(leaf):
        raise TypeError(f"It is {reason}. Convert arrays that this process can read.")
    if len(leaf.devices()) > 1:
        raise TypeError("It is on several devices. Move it to one with jax.device_put.")
    return from_dlpack(leaf)


def _jax_array(leaf: Any) -> Any:
    if leaves.is_jax_array(leaf):
        return leaf
    if not isinstance(leaf, torch.Tensor):
        array = _native(leaf)
        _refuse_narrowing(array.dtype)
        return jnp.asarray(array)
    if dtype := getattr(jnp, str(leaf.dtype).removeprefix("torch."), None):
        _refuse_narrowing(np.dtype(dtype))
    if leaf.layout != torch.strided:
        raise TypeError("JAX takes only dense tensors. Call .to_dense().")
    tensor = leaf.detach().resolve_conj().resolve_neg()
    # JAX takes transposed memory as it is, but no gaps and no broadcasts.
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if not tensor.permute(axes).is_contiguous():
        tensor = tensor.contiguous()
    shared = jax.dlpack.from_dlpack(tensor)
    with jax.ensure_compile_time_eval():
        # DLPack commits an array to the CPU, and `jit` would follow it there from any device.
        # So it is placed as a NumPy array is, unless that would only copy transposed memory.
        if not tensor.is_cpu or (not tensor.is_contiguous() and _is_at_default(shared)):
            return shared
        return jax.device_put(jax.device_get(shared))


def _is_at_default(array: Any) -> bool:
    return bool(array.devices() == jax.device_put(np.int8(0)).devices())


def _native(leaf: Any) -> Any:
    if hasattr(leaf, "mask"):
        raise TypeError("Its mask would be lost. Use .filled().")
    return np.asarray(leaf, leaf.dtype.newbyteorder("="))


def _refuse_narrowing(dtype: Any) -> None:
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    if narrow != dtype:
        raise TypeError(
            f"JAX would narrow {dtype} to {narrow}. Cast it to {narrow} first, or call "
            'jax.config.update("jax_enable_x64", True).'
        )


def _convert(value: Any, convert: Callable[[Any], Any], path: tuple[Any, ...]) -> Any:
    """Map over a tree that may mix JAX's nodes, torch's, and classes that are neither."""
    if isinstance(value, torch.Tensor) or leaves.is_array(value):
        try:
            return convert(value)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise TypeError(
                f"Can't convert {leaves.describe(value)} at {_spell(path)}. {error}"
            ) from error
    if leaves.is_enum(value):
        if value._name_ is not UNKNOWN:
            return value
        return unresolved(type(value), _convert(value.value, convert, (*path, ".value")))
    opened = _open(value)
    if opened is None:
        return value
    if len(path) > leaves.MAX_DEPTH:
        raise leaves.endless(f"The tree below {_spell(path[:8])}")
    keyed, rebuild = opened
    children = []
    for key, child in keyed:  # A comprehension would cost a second frame per level.
        children.append(_convert(child, convert, (*path, key)))
    node = rebuild(children)
    if convert is _tensor:
        _pin_for_jax(node)
    return node


def _spell(path: tuple[Any, ...]) -> str:
    return "".join(map(str, path)) or "the root"


def _open(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """Give the keyed children of `node` and a function that rebuilds it from new ones."""
    cls: Any = type(node)
    if leaves.is_container(node) and isinstance(node, dict):  # JAX would sort the keys.
        keyed = [(f"[{key!r}]", item) for key, item in node.items()]
        return keyed, lambda items: refilled(node, dict(zip(node, items, strict=True)))
    if leaves.is_node(node) and not layout_of(cls):
        keys, children, treedef = leaves.open_node(node)
        return list(zip(keys, children, strict=True)), treedef.unflatten
    if cls in NODES and not layout_of(cls):
        known = NODES[cls]
        # Only this context is sure to unflatten: that of the keyed callback may differ.
        children, context = known.flatten_fn(node)
        keyed = [(f"[{index}]", child) for index, child in enumerate(children)]
        if known.flatten_with_keys_fn:
            keyed = known.flatten_with_keys_fn(node)[0]
        return keyed, lambda items: known.unflatten_fn(items, context)
    derived = _auto.MIXED if cls is _auto.Mixed else _derived(cls)
    if derived is None:
        return None
    keyed, context = derived.flatten_with_keys(node)
    return keyed, lambda items: derived.unflatten(items, context)


@functools.lru_cache(maxsize=256)
def _derived(cls: type) -> Callbacks | None:
    return derive(cls) if issubclass(cls, dict) or read_layout(cls) else None


def _pin_for_jax(node: Any) -> None:
    """Pin the auto fields that hold tensors, which JAX would take for static values."""
    if layout := layout_of(type(node)):
        rule = _auto.rule_of(layout)
        for name in layout.names(FieldType.AUTO):
            value = getattr(node, name)
            if role := current_role(node, name, value, rule):
                keep_role(node, name, value, role, layout.role_of)
