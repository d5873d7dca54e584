"""The static key: when two values may share compiled code."""

from leafwise._core.statics._contents import copy_container
from leafwise._core.statics._records import compared_fields, is_frozen
from leafwise._core.statics._scan import PLAIN, Identity, StaticFieldError
from leafwise._core.statics._static import (
    Static,
    freeze,
    recent,
    thaw,
    unpickle_static,
)

__all__ = [
    "PLAIN",
    "Identity",
    "Static",
    "StaticFieldError",
    "compared_fields",
    "copy_container",
    "freeze",
    "is_frozen",
    "recent",
    "thaw",
    "unpickle_static",
]
