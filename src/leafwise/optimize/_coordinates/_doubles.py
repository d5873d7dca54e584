"""Remember the doubles behind a result's float32 leaves, so that a refit goes on from them."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from leafwise._core.fields import unrounded

_fitted: dict[int, np.ndarray] = {}
"""By `id` of a living array."""


def remember(leaves: Iterable[Any], doubles: Iterable[np.ndarray]) -> None:
    """Note that `leaves` are the rounded results of a fit in double precision."""
    for leaf, value in zip(leaves, doubles, strict=True):
        if leaf.dtype != value.dtype:
            _fitted[id(leaf)] = value
            weakref.finalize(leaf, _fitted.pop, id(leaf), None).atexit = False


def fitted(leaf: Any) -> Any:
    """Give the doubles of a leaf that a fit returned, and any other leaf as it is."""
    return _fitted.get(id(leaf), leaf)


def in_double(leaf: Any) -> Any:
    """Give the most precise value that is known of a fit's result or a field's default."""
    return unrounded(fitted(leaf))
