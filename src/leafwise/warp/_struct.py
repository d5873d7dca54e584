"""Warp structs that are generic in their scalar type."""

import functools
import inspect
import re
import threading
from collections.abc import Mapping
from typing import Any

import warp as wp

from leafwise._text import brief
from leafwise.warp import _dtypes, types

_FACTORY = "__annotations_factory__"
_CONCRETE = "__leafwise_concrete__"

# Two structs for one type would not fit the same kernel.
_lock = threading.RLock()


def struct(cls: type | None = None, **options: Any) -> Any:
    """Declare a Warp struct, as `wp.struct` does, or a generic one.

    ```python
    import warp as wp
    from leafwise.warp import struct

    @struct
    class Spring:
        @classmethod
        def __annotations_factory__(cls, dtype):
            return {"stiffness": dtype, "anchor": wp.types.vector(3, dtype)}

    assert Spring[wp.float64].vars["stiffness"].type is wp.float64
    assert isinstance(Spring(), Spring[wp.float32].instance_type)
    ```

    A class is generic if it has the classmethod `__annotations_factory__`, which gives its
    fields for a scalar type. `Spring[dtype]` is then a struct type, to annotate a kernel
    with, and `Spring()` is an instance for `types.floating`. The type is the same object
    each time. To build a struct inside a kernel, name that type outside, and call the name.

    Args:
        cls: The class. Leave it out to get a decorator.
        **options: The options of `wp.struct`.
    """
    if cls is None:
        return functools.partial(struct, **options)
    if not isinstance(cls, type):
        raise TypeError(f"Expected a class, got {brief(cls)}. Give options by keyword.")
    if not hasattr(cls, _FACTORY):
        return wp.struct(cls, **options)
    if inspect.isfunction(inspect.getattr_static(cls, _FACTORY)):
        raise TypeError(f"{cls.__name__}.{_FACTORY} needs @classmethod above it.")

    @functools.cache
    def concrete(owner: type, dtype: Any) -> Any:
        return wp.struct(_with_fields(owner, dtype), **options)

    def subscript(owner: type, dtype: Any) -> Any:
        with _lock:
            return concrete(owner, _warp_type(dtype, owner))

    def new(owner: type, *args: Any, **kwargs: Any) -> Any:
        # Warp's class of instances derives from the user's, and so comes here too.
        if hasattr(owner, _CONCRETE):
            return object.__new__(owner)
        if args or kwargs:
            raise TypeError(f"{owner.__name__}() takes no arguments. Assign to its fields.")
        return subscript(owner, types.floating)()

    cls.__class_getitem__ = classmethod(subscript)  # type: ignore[attr-defined]
    cls.__new__ = staticmethod(new)  # type: ignore[assignment,method-assign]
    return cls


def _warp_type(dtype: Any, owner: type) -> Any:
    if isinstance(dtype, type) and wp.types.type_is_value(dtype):
        return dtype if wp.types.type_is_composite(dtype) else _dtypes.split(dtype)[0]
    raise TypeError(
        f"{owner.__name__}[...] needs a Warp type, got {brief(dtype)}. "
        f"Write {owner.__name__}[wp.float32], or convert a dtype with wp.dtype_from_jax."
    )


def _with_fields(generic: type, dtype: Any) -> type:
    """Give a subclass that is annotated for `dtype`."""
    fields = getattr(generic, _FACTORY)(dtype)
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"{generic.__name__}.{_FACTORY} gave {brief(fields)}. "
            "Return a dict from the names of the fields to their Warp types."
        )
    fixed = {
        name: annotation
        for base in reversed(generic.__mro__)
        for name, annotation in inspect.get_annotations(base).items()
        if name not in fields
    }
    # Warp tells structs apart by their names, and writes those into C++.
    suffix = re.sub(r"\W+", "_", _dtypes.type_name(dtype))
    body = {
        "__annotations__": {**fields, **fixed},
        "__doc__": generic.__doc__,
        "__module__": generic.__module__,
        "__qualname__": f"{generic.__qualname__}_{suffix}",
        _CONCRETE: True,
    }
    return type(f"{generic.__name__}_{suffix}", (generic,), body)
