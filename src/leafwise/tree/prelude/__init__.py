"""Registers bound methods and `warp.array` with JAX when leafwise is imported.

A method's owner is its child, keyed `__self__`, if the owner is a pytree. Otherwise the
method has no leaves, and is compared by its owner's identity. A Warp array is an opaque
handle with no leaves, compared by identity; Warp is not imported for this.

A type that another library has registered is left alone. Set `LEAFWISE_PRELUDE=0`
before the import to register neither. `liblaf.jarp` registers the same two types, and
fails if they are taken, so access `jarp.tree` before you import leafwise.

Other libraries see methods as pytrees too. If a model stores a method of another pytree,
`equinox.filter_grad` differentiates that pytree's arrays. These uses raise an error until
you wrap the method in a `lambda`:

- a method as an Optax mask, or as an Equinox filter spec or `in_axes`;
- a tree of methods mapped with a tree of values;
- `self.f = self.g` or `self.f = self.part.g` in a Flax NNX module.
"""

import os

from leafwise.tree.prelude._methods import register_methods
from leafwise.tree.prelude._warp import register_warp_on_import

__all__: list[str] = []

if os.environ.get("LEAFWISE_PRELUDE") != "0":
    register_methods()
    register_warp_on_import()
