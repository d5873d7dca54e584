"""Make pytrees, and work on any pytree."""

from leafwise._batch import concatenate, put, select, stack, take, unstack, where
from leafwise._classes import (
    CallableProxy,
    Enum,
    Partial,
    PyTreeProxy,
    PyTreeType,
    define,
    frozen,
    frozen_static,
    partial,
    register_fieldz,
    register_generic,
    unpickle_with_roles,
)
from leafwise._compare import Difference, diff, equal
from leafwise._core.fields import FieldType, Mixed, array, auto, field, static
from leafwise._core.leaves import is_data, is_leaf
from leafwise._core.statics import StaticFieldError, unpickle_static
from leafwise._core.support import publish
from leafwise._core.traversal import (
    AuxData,
    combine,
    combine_leaves,
    partition,
    partition_leaves,
)
from leafwise._select import apply, find, mask, replace, update
from leafwise._text import Table, summary
from leafwise._vectors import BoundMethod, Packed, Structure, pack, ravel, unpickle_aux
from leafwise.tree import codegen, prelude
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
    "concatenate",
    "define",
    "diff",
    "equal",
    "field",
    "find",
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
    "put",
    "ravel",
    "register_fieldz",
    "register_generic",
    "replace",
    "select",
    "stack",
    "static",
    "summary",
    "take",
    "unstack",
    "update",
    "where",
]

# Stored pickles also name these here.
publish(
    __name__,
    BoundMethod,
    CallableProxy,
    Mixed,
    Table,
    unpickle_aux,
    unpickle_static,
    unpickle_with_roles,
)
