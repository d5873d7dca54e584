"""Warp types whose scalar follows JAX's x64 mode.

```python
import jax
import warp as wp
from leafwise.warp import types

assert types.floating is wp.float32 and types.vec3 is wp.vec3f
with jax.enable_x64(True):
    assert types.floating is wp.float64 and types.mat33 is wp.mat33d
```

The names are `floating`, `vec1` to `vec9`, and `mat11` to `mat99`. Each is looked up when
it is read, so set JAX's mode before you define a kernel that uses them.
"""

import itertools
from typing import Any

import jax
import numpy as np
import warp as wp

from leafwise.warp import _dtypes

_SHAPES: dict[str, _dtypes.Shape] = {
    "floating": (),
    **{f"vec{n}": (n,) for n in range(1, 10)},
    **{f"mat{n}{m}": (n, m) for n, m in itertools.product(range(1, 10), repeat=2)},
}

__all__ = ["matrix", "vector"]
__all__ += _SHAPES


def vector(length: int) -> Any:
    """Give the type of a vector of `floating`, of any length: `vector(12)`."""
    if not _is_size(length):
        raise ValueError(f"A vector's length is {length!r}. Give a positive int.")
    return _of_shape((int(length),))


def matrix(shape: tuple[int, int]) -> Any:
    """Give the type of a matrix of `floating`, of any shape: `matrix((3, 12))`."""
    if not (
        isinstance(shape, (tuple, list)) and len(shape) == 2 and all(map(_is_size, shape))
    ):
        raise ValueError(f"A matrix's shape is {shape!r}. Give a pair of positive ints.")
    return _of_shape(tuple(map(int, shape)))


def _is_size(size: Any) -> bool:
    return isinstance(size, (int, np.integer)) and bool(size > 0)


def _of_shape(shape: _dtypes.Shape) -> Any:
    x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    return _dtypes.compose(wp.float64 if x64 else wp.float32, shape)


def __getattr__(name: str) -> Any:
    if name not in _SHAPES:
        raise AttributeError(
            f"{__name__} has no attribute {name!r}. Use floating, vec1 to vec9, mat11 to "
            "mat99, vector(n) or matrix((n, m))."
        )
    return _of_shape(_SHAPES[name])


def __dir__() -> list[str]:
    return __all__
