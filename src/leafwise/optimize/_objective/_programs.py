"""What is compiled for a fit: a function of the real vector, and its derivatives.

Each program gives a tuple of arrays. Reverse mode runs on the pieces of the vector, whose
gradients are then joined, since that compiles quickest. A Jacobian comes transposed, as forward
mode computes it: XLA takes longer to transpose one than to compute it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from leafwise._vectors import Buffer, concatenate

Arrays = Sequence[jax.Array]


class Programs(NamedTuple):
    """A user's function during a trace.

    Attributes:
        function: Maps the pieces of the vector to a scalar or a real vector, and the
            arrays of the auxiliary result.
    """

    function: Callable[[Arrays], tuple[jax.Array, Arrays]]
    buffer: Buffer

    def _weighted(self, weights: Any) -> Self:
        def function(pieces: Arrays) -> tuple[jax.Array, Arrays]:
            value = self.function(pieces)[0]
            return jnp.sum(value * weights.astype(value.dtype)), ()

        return self._replace(function=function)

    def value(self, x: jax.Array) -> Arrays:
        """Give the output."""
        return self.function(self.buffer.split(x))[:1]

    def values(self, points: jax.Array) -> Arrays:
        """Give the output at each row of `points`."""
        return jax.vmap(self.value)(points)

    def aux(self, x: jax.Array) -> Arrays:
        """Give the arrays of the auxiliary result."""
        return self.function(self.buffer.split(x))[1]

    def forward(self, x: jax.Array) -> Arrays:
        """Give the output and its derivative, column by column."""
        return self.along(x, jnp.eye(x.size, dtype=x.dtype))

    def reverse(self, x: jax.Array) -> Arrays:
        """Give the output and its derivative, row by row."""
        value, pull = jax.vjp(lambda pieces: self.function(pieces)[0], self.buffer.split(x))

        def row(weights: jax.Array) -> jax.Array:
            return concatenate(pull(weights)[0], self.buffer.dtype)

        if value.ndim:
            return value, jax.vmap(row, out_axes=1)(jnp.eye(value.size, dtype=value.dtype))
        return value, row(jnp.ones_like(value))

    def along(self, x: jax.Array, directions: jax.Array) -> Arrays:
        """Give the output, and its slope along each row of `directions`."""
        push = jax.vmap(lambda p: jax.jvp(self.value, (x,), (p,)), out_axes=(None, 0))
        return jax.tree.leaves(push(directions))

    def mixed_hessp(self, x: jax.Array, p: jax.Array, weights: jax.Array) -> Arrays:
        """Multiply `p` by the Hessian of the outputs' weighted sum, forward over reverse."""
        return jax.jvp(self._weighted(weights).reverse, (x,), (p,))[1][1:]

    def forward_hessp(self, x: jax.Array, p: jax.Array, weights: jax.Array) -> Arrays:
        """Do the same for a function with a `while_loop`, which has no reverse mode."""
        return jax.jvp(self._weighted(weights).forward, (x,), (p,))[1][1:]
