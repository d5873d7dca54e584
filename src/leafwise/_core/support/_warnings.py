"""The one warning of leafwise."""

import contextlib
import os
import pathlib
import sys
import warnings

import jax

_LIBRARIES = (
    os.path.dirname(jax.__file__) + os.sep,
    str(pathlib.Path(__file__).parents[2]) + os.sep,
    contextlib.__file__,
)


class LeafwiseWarning(UserWarning):
    """A call is right for some programs, but may be a slip. The message has the repair."""


def warn(message: str) -> None:
    """Give a `LeafwiseWarning` that points at the user's line, also from inside a trace."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LeafwiseWarning, stacklevel=level)
