"""Let an attrs class be constructed and assigned to in code that torch traces.

Dynamo gets stand-ins for the generated methods, so that other callers pay nothing.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np
import torch

from leafwise._classes import plain_setattr, with_static_check
from leafwise._core import support
from leafwise._core.fields import ArrayDefault
from leafwise._core.leaves import is_numeric
from leafwise._core.support import store
from leafwise.torch._statics import check
from leafwise.torch._torch_internals import is_transforming, trace_as

# Set for each copy of `_run_hooks`. Dynamo can't guard on the closure of a `__setattr__`.
hooks: dict[str, tuple[Any, Any, bool]] = {}


def make_traceable(undo: contextlib.ExitStack, cls: type) -> None:
    """Adapt the methods that attrs and `define` generated for `cls` itself."""
    outer = vars(cls)[support.init_name(cls)]
    init = inspect.unwrap(outer)  # `define` wraps attrs' own, to check the statics.
    for field in attrs.fields(cls):
        if factory := _tensor_factory(field.default):
            undo.enter_context(support.with_factory(init, field.name, factory))
    trace_as(undo, init, support.plain_init(init))
    if stand_in := with_static_check(outer, check):
        trace_as(undo, outer, stand_in)
    if setter := _traceable_setattr(cls):
        trace_as(undo, vars(cls)["__setattr__"], setter)


def _traceable_setattr(cls: type) -> Any:
    """Give a stand-in that leaves out the pins of auto fields, which go by `id`."""
    wrapped = plain_setattr(cls)
    if hooks := support.setattr_hooks(wrapped or vars(cls).get("__setattr__")):
        namespace = {"hooks": hooks, "store": store, "__builtins__": __builtins__}
        return support.with_globals(_run_hooks, namespace)
    return store if wrapped is object.__setattr__ else wrapped


def _run_hooks(self: Any, name: str, value: Any) -> None:
    """Assign through attrs' `on_setattr` hooks. Each class gets a copy, with its own globals."""
    if name not in hooks:
        return store(self, name, value)
    field, hook, is_generator = hooks[name]
    if not is_generator:
        return store(self, name, hook(self, field, value))
    steps = hook(self, field, value)
    store(self, name, next(steps))
    for _ in steps:
        raise RuntimeError("An on_setattr hook yielded more than once.")
    return None


def _tensor_factory(default: Any) -> Callable[[], Any] | None:
    """Make an `array(default=...)` a tensor under torch's transforms, which refuse JAX's."""
    factory: Any = getattr(default, "factory", None)
    if not isinstance(factory, ArrayDefault) or not is_numeric(factory.value):
        return None
    dtype = getattr(torch, jnp.result_type(factory.value).name, None)
    if dtype is None:
        return None
    numbers = np.asarray(factory.value).tolist()

    def make() -> Any:
        return torch.tensor(numbers, dtype=dtype) if is_transforming() else factory()

    return make
