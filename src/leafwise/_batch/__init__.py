"""Trees along an axis."""

from leafwise._batch._rows import put, take
from leafwise._batch._rule import Batch, is_axis, with_axis
from leafwise._batch._stack import concatenate, stack
from leafwise._batch._unstack import unstack
from leafwise._batch._where import pick, select, where

__all__ = [
    "Batch",
    "concatenate",
    "is_axis",
    "pick",
    "put",
    "select",
    "stack",
    "take",
    "unstack",
    "where",
    "with_axis",
]
