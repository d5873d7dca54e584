"""Registers bound methods and `warp.array` with JAX when leafwise is imported.

A method's owner is its child, keyed `__self__`, if the owner is a pytree. Otherwise the
method has no leaves, and is compared by its owner's identity. A Warp array is an opaque
handle with no leaves, compared by identity; Warp is not imported for this.

A type that another library has registered is left alone. Set `LEAFWISE_PRELUDE=0`
before the import to register neither.
"""

import os

from leafwise.tree.prelude._methods import register_methods
from leafwise.tree.prelude._warp import register_warp_on_import

__all__: list[str] = []

if os.environ.get("LEAFWISE_PRELUDE") != "0":
    register_methods()
    register_warp_on_import()
