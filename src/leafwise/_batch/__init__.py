"""Trees along an axis."""

from leafwise._batch._dtypes import is_numpy, refuse_foreign
from leafwise._batch._rows import put, take
from leafwise._batch._rule import Batch, Leaves, is_axis, is_inner, with_axis
from leafwise._batch._stack import concatenate, stack
from leafwise._batch._unstack import unstack
from leafwise._batch._where import pick, select, where

__all__ = [
    "Batch",
    "Leaves",
    "concatenate",
    "is_axis",
    "is_inner",
    "is_numpy",
    "pick",
    "put",
    "refuse_foreign",
    "select",
    "stack",
    "take",
    "unstack",
    "where",
    "with_axis",
]
