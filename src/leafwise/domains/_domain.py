"""What a domain is."""

import abc
from collections.abc import Iterator
from typing import Any

import numpy as np


class Domain(abc.ABC):
    """A set of valid values, given by a smooth map from real numbers onto it.

    ```python
    import jax.numpy as jnp
    import leafwise as lw

    class AboveOne(lw.domains.Domain):
        ndim = 0

        def constrain(self, x):
            return 1 + jnp.exp(x)

        def unconstrain(self, value):
            return jnp.log(value - 1)

        def log_det(self, x):
            return x
    ```

    The three methods get JAX arrays, and must be traceable. A fit moves `x`, so it can't
    reach the edge of such a domain.
    """

    ndim: int | None = None
    """How many axes one member has. The methods then see one member at a time, and a leaf
    may be a stack of them. With `None`, they see the whole leaf."""

    @abc.abstractmethod
    def constrain(self, x: Any) -> Any:
        """Give the valid value for any real array `x`."""

    @abc.abstractmethod
    def unconstrain(self, value: Any) -> Any:
        """Give the `x` of a valid value. It may have another shape."""

    @abc.abstractmethod
    def log_det(self, x: Any) -> Any:
        """Give the log of the determinant of `constrain`'s Jacobian, or terms that sum to it."""


class Box(abc.ABC):
    """A map from a box onto a domain and its edge, in which a fit can end on that edge."""

    @abc.abstractmethod
    def limits(self, n: int) -> tuple[Any, Any]:
        """Give the box of a member whose last axis has length `n`. The lows are an array."""

    @abc.abstractmethod
    def constrain(self, x: Any) -> Any:
        """Give the value at a point of the box, in NumPy or in JAX."""

    @abc.abstractmethod
    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        """Give a point of the box for a value, which may lie on the edge."""

    def equivalents(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """Yield other points with the value of `x`, from which other values are in reach."""
        yield from ()


class BuiltIn(Domain):
    """One of our domains. Its methods take stacks, and keep NumPy arrays in NumPy."""

    ndim: int
    box: Box

    def __init__(self, name: str) -> None:
        self._name = name

    @abc.abstractmethod
    def faults(self, value: np.ndarray, tolerance: float) -> dict[str, Any]:
        """Give each cause for being outside, and for which members it holds.

        `tolerance` is the relative error that counts as rounding.
        """

    def __repr__(self) -> str:
        return f"leafwise.domains.{self._name}"

    def __reduce__(self) -> str:
        return self._name

    def __init_subclass__(cls) -> None:
        cls.__module__ = "leafwise.domains"  # Where pickle looks for the name.
