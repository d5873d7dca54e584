"""What is compiled for a fit: a function of the real vector, and its derivatives.

Each program gives a tuple of arrays. Reverse mode runs on the pieces of the vector, whose
gradients are then joined, since that compiles quickest.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from leafwise._vectors import Buffer, concatenate

Pieces = list[jax.Array]
Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Programs:
    """A user's function during a trace. Its output is a scalar, or a real vector."""

    function: Callable[[Pieces], jax.Array]
    auxiliary: Callable[[Pieces], Arrays]
    buffer: Buffer

    def _at(self, x: jax.Array) -> jax.Array:
        return self.function(self.buffer.split(x))

    def _join(self, pieces: Pieces) -> jax.Array:
        return concatenate(pieces, self.buffer.dtype)

    def _weighted(self, weights: Any) -> "Programs":
        def function(pieces: Pieces) -> jax.Array:
            value = self.function(pieces)
            return jnp.sum(value * weights.astype(value.dtype))

        return dataclasses.replace(self, function=function)

    def value(self, x: jax.Array) -> Arrays:
        """Give the output."""
        return (self._at(x),)

    def aux(self, x: jax.Array) -> Arrays:
        """Give the arrays of the auxiliary result."""
        return self.auxiliary(self.buffer.split(x))

    def forward(self, x: jax.Array) -> Arrays:
        """Give the output and its derivative, column by column."""
        return self.along(x, jnp.eye(x.size, dtype=x.dtype))

    def reverse(self, x: jax.Array) -> Arrays:
        """Give the output and its derivative, row by row."""
        value, pull = jax.vjp(self.function, self.buffer.split(x))
        if not value.ndim:
            return value, self._join(pull(jnp.ones_like(value))[0])
        rows = jnp.eye(value.size, dtype=value.dtype)
        return value, jax.vmap(lambda row: self._join(pull(row)[0]))(rows)

    def along(self, x: jax.Array, directions: jax.Array) -> Arrays:
        """Give the output, and its slope along each row of `directions` on a last axis."""
        return jax.vmap(lambda p: jax.jvp(self._at, (x,), (p,)), out_axes=(None, -1))(
            directions
        )

    def mixed_hessp(self, x: jax.Array, p: jax.Array, weights: jax.Array) -> Arrays:
        """Multiply `p` by the Hessian of the outputs' weighted sum, forward over reverse."""
        return jax.jvp(lambda x: self._weighted(weights).reverse(x)[1], (x,), (p,))[1:]

    def forward_hessp(self, x: jax.Array, p: jax.Array, weights: jax.Array) -> Arrays:
        """Do the same for a function with a `while_loop`, which has no reverse mode."""
        return jax.jvp(lambda x: self._weighted(weights).forward(x)[1], (x,), (p,))[1:]
