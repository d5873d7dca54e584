"""attrs classes as JAX pytrees that are fast and never silently wrong."""

from leafwise import _released as _released
from leafwise import domains, lax, tree
from leafwise._core.support import LeafwiseWarning, publish
from leafwise._transforms import filter_grad, filter_jit, filter_value_and_grad, filter_vmap
from leafwise.tree import (
    Enum,
    Packed,
    Partial,
    PyTreeProxy,
    StaticFieldError,
    Structure,
    array,
    auto,
    define,
    field,
    frozen,
    frozen_static,
    is_data,
    pack,
    partial,
    ravel,
    register_fieldz,
    register_generic,
    replace,
    static,
)

__version__ = "0.2.0"

__all__ = [
    "Enum",
    "LeafwiseWarning",
    "Packed",
    "Partial",
    "PyTreeProxy",
    "StaticFieldError",
    "Structure",
    "array",
    "auto",
    "define",
    "domains",
    "field",
    "filter_grad",
    "filter_jit",
    "filter_value_and_grad",
    "filter_vmap",
    "frozen",
    "frozen_static",
    "is_data",
    "lax",
    "pack",
    "partial",
    "ravel",
    "register_fieldz",
    "register_generic",
    "replace",
    "static",
    "tree",
]

publish(__name__)
