"""Let an attrs class be constructed and assigned to in code that torch traces.

Dynamo gets stand-ins for the generated methods, so that other callers pay nothing.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import torch

from leafwise._classes import STATIC_CHECK, plain_setattr
from leafwise._core import (
    generated_init,
    is_numeric,
    plain_hooks,
    plain_init,
    store,
    with_factory,
)
from leafwise.torch._statics import check
from leafwise.torch._torch_internals import is_transforming, traced_as


@contextlib.contextmanager
def traceable(cls: type) -> Iterator[None]:
    """Adapt the methods that attrs and `define` generated for `cls` itself."""
    with contextlib.ExitStack() as undo:
        init = generated_init(cls)
        for field in attrs.fields(cls):
            if factory := _tensor_factory(field.default):
                undo.enter_context(with_factory(init, field.name, factory))
        stand_in = plain_init(init, {STATIC_CHECK: check})
        undo.enter_context(traced_as(init, stand_in))
        if setter := _traceable_setattr(cls):
            undo.enter_context(traced_as(vars(cls)["__setattr__"], setter))
        yield


def _traceable_setattr(cls: type) -> Any:
    """Give a stand-in that leaves out the pins of auto fields, which go by `id`."""
    wrapped = plain_setattr(cls)
    if hooked := plain_hooks(wrapped or vars(cls).get("__setattr__")):
        return hooked
    return store if wrapped is object.__setattr__ else wrapped


def _tensor_factory(default: Any) -> Callable[[], Any] | None:
    """Make an `array(default=...)` a tensor under torch's transforms, which refuse JAX's."""
    factory: Any = getattr(default, "factory", None)
    if getattr(factory, "func", None) is not jax.tree.map:
        return None
    value = factory.args[-1]
    if not is_numeric(value):
        return None
    numbers = np.asarray(value).tolist()
    dtype = getattr(torch, jnp.result_type(value).name, None)
    if dtype is None:
        return None

    def make() -> Any:
        return torch.tensor(numbers, dtype=dtype) if is_transforming() else factory()

    return make
