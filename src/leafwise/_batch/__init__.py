"""Trees along an axis."""

from leafwise._batch._stack import stack, unstack
from leafwise._batch._where import select, where

__all__ = [
    "select",
    "stack",
    "unstack",
    "where",
]
