"""Let an attrs class be constructed and assigned to in code that torch traces.

Dynamo gets stand-ins for the generated methods, so that other callers pay nothing.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np
import torch

from leafwise._classes import plain_setattr, with_static_check
from leafwise._core.fields import ArrayDefault
from leafwise._core.leaves import is_numeric
from leafwise._core.support import (
    compile_source,
    init_name,
    plain_init,
    setattr_hooks,
    store,
    with_factory,
)
from leafwise.torch._statics import check
from leafwise.torch._torch_internals import is_transforming, traced_as

# The hooks are a global, because Dynamo can't guard on the closure of a `__setattr__`.
_RUN_HOOKS = """\
def __setattr__(self, name, value):
    if name not in hooks:
        return store(self, name, value)
    field, hook, is_generator = hooks[name]
    if not is_generator:
        return store(self, name, hook(self, field, value))
    steps = hook(self, field, value)
    store(self, name, next(steps))
    for _ in steps:
        raise RuntimeError("An on_setattr hook yielded more than once.")
"""


@contextlib.contextmanager
def traceable(cls: type) -> Iterator[None]:
    """Adapt the methods that attrs and `define` generated for `cls` itself."""
    with contextlib.ExitStack() as undo:
        outer = vars(cls)[init_name(cls)]
        init = inspect.unwrap(outer)
        for field in attrs.fields(cls):
            if factory := _tensor_factory(field.default):
                undo.enter_context(with_factory(init, field.name, factory))
        undo.enter_context(traced_as(init, plain_init(init)))
        if stand_in := with_static_check(outer, check):
            undo.enter_context(traced_as(outer, stand_in))
        if setter := _traceable_setattr(cls):
            undo.enter_context(traced_as(vars(cls)["__setattr__"], setter))
        yield


def _traceable_setattr(cls: type) -> Any:
    """Give a stand-in that leaves out the pins of auto fields, which go by `id`."""
    wrapped = plain_setattr(cls)
    if hooks := setattr_hooks(wrapped or vars(cls).get("__setattr__")):
        namespace: dict[str, Any] = {"hooks": hooks, "store": store}
        exec(compile_source(_RUN_HOOKS, f"{cls.__qualname__}.__setattr__"), namespace)  # noqa: S102
        return namespace["__setattr__"]
    return store if wrapped is object.__setattr__ else wrapped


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
