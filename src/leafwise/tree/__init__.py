"""Make pytrees, and work on any pytree."""

from leafwise.tree import codegen, prelude
from leafwise.tree._compare import diff, equal
from leafwise.tree._define import PyTreeType, define, frozen, frozen_static
from leafwise.tree._diff import Difference
from leafwise.tree._edit import apply, mask, replace, update
from leafwise.tree._enum import Enum
from leafwise.tree._fields import array, auto, field, static
from leafwise.tree._filters import is_data, is_leaf
from leafwise.tree._layout import FieldType
from leafwise.tree._mixed import Mixed
from leafwise.tree._pack import Packed, pack
from leafwise.tree._partial import Partial, partial
from leafwise.tree._partition import (
    AuxData,
    combine,
    combine_leaves,
    partition,
    partition_leaves,
)
from leafwise.tree._pickling import unpickle_with_roles
from leafwise.tree._proxy import CallableProxy, PyTreeProxy
from leafwise.tree._ravel import Structure, ravel
from leafwise.tree._register import register_fieldz, register_generic
from leafwise.tree._stack import stack, unstack
from leafwise.tree._static import StaticFieldError, unpickle_static
from leafwise.tree._summary import summary
from leafwise.tree._where import select, where
from leafwise.tree.codegen import codegen_pytree_functions

__all__ = [
    "AuxData",
    "Difference",
    "Enum",
    "FieldType",
    "Packed",
    "Partial",
    "PyTreeProxy",
    "PyTreeType",
    "StaticFieldError",
    "Structure",
    "apply",
    "array",
    "auto",
    "codegen",
    "codegen_pytree_functions",
    "combine",
    "combine_leaves",
    "define",
    "diff",
    "equal",
    "field",
    "frozen",
    "frozen_static",
    "is_data",
    "is_leaf",
    "mask",
    "pack",
    "partial",
    "partition",
    "partition_leaves",
    "prelude",
    "ravel",
    "register_fieldz",
    "register_generic",
    "replace",
    "select",
    "stack",
    "static",
    "summary",
    "unstack",
    "update",
    "where",
]

# Pickles name these by this module, which stays when the private ones move.
for _stored in (
    AuxData,
    CallableProxy,
    Difference,
    FieldType,
    Mixed,
    Packed,
    Partial,
    PyTreeProxy,
    PyTreeType,
    StaticFieldError,
    Structure,
    unpickle_static,
    unpickle_with_roles,
):
    _stored.__module__ = __name__
