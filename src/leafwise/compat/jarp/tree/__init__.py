"""The names of `liblaf.jarp.tree`."""

from leafwise import Partial, PyTreeProxy, array, auto, partial, static
from leafwise._core.support import publish
from leafwise.compat.jarp.tree import attrs, codegen, prelude
from leafwise.compat.jarp.tree._enum import Enum
from leafwise.compat.jarp.tree._filters import is_data, is_leaf, partition
from leafwise.compat.jarp.tree._ravel import Structure, ravel
from leafwise.compat.jarp.tree.attrs import (
    FieldType,
    PyTreeType,
    define,
    field,
    frozen,
    frozen_static,
    register_fieldz,
)
from leafwise.compat.jarp.tree.codegen import codegen_pytree_functions, register_generic
from leafwise.tree import AuxData, combine, combine_leaves, partition_leaves, select, where

__all__ = [
    "AuxData",
    "Enum",
    "FieldType",
    "Partial",
    "PyTreeProxy",
    "PyTreeType",
    "Structure",
    "array",
    "attrs",
    "auto",
    "codegen",
    "codegen_pytree_functions",
    "combine",
    "combine_leaves",
    "define",
    "field",
    "frozen",
    "frozen_static",
    "is_data",
    "is_leaf",
    "partial",
    "partition",
    "partition_leaves",
    "prelude",
    "ravel",
    "register_fieldz",
    "register_generic",
    "select",
    "static",
    "where",
]

publish(__name__)
