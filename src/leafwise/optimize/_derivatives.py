"""What is compiled for a fit: a function of the real vector, and its derivatives.

Reverse mode runs on the pieces of the vector, whose gradients are then joined. Through
the slices it would compile one kernel per leaf, each of the whole vector's size.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from leafwise._vectors import concatenate

Pieces = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Traced:
    """A user's function during a trace. Its output is a scalar, or a real vector."""

    function: Callable[[Pieces], jax.Array]
    split: Callable[[jax.Array], Pieces]
    dtype: Any

    def _join(self, pieces: Pieces) -> jax.Array:
        return concatenate(pieces, self.dtype)

    def value(self, x: jax.Array) -> jax.Array:
        """Give the output."""
        return self.function(self.split(x))

    def reverse_gradient(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Give a scalar output with its gradient."""
        value, pieces = jax.value_and_grad(self.function)(self.split(x))
        return value, self._join(pieces)

    def forward_gradient(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Do the same for a function with a `while_loop`, which has no reverse mode."""
        return self.value(x), self.forward_jacobian(x)

    def forward_jacobian(self, x: jax.Array) -> jax.Array:
        """Give the Jacobian column by column."""
        return jax.jacfwd(self.value)(x)

    def reverse_jacobian(self, x: jax.Array) -> jax.Array:
        """Give the Jacobian row by row."""
        value, pull = jax.vjp(self.function, self.split(x))
        return jax.vmap(lambda row: self._join(pull(row)[0]))(
            jnp.eye(value.size, dtype=value.dtype)
        )

    def mixed_hessp(self, x: jax.Array, p: jax.Array) -> jax.Array:
        """Give a Hessian-vector product, forward over reverse."""
        return jax.jvp(lambda x: self.reverse_gradient(x)[1], (x,), (p,))[1]

    def reverse_hessp(self, x: jax.Array, p: jax.Array) -> jax.Array:
        """Do the same for a function with a `custom_vjp`, which has no forward mode."""
        return self._join(
            jax.vjp(jax.grad(self.function), self.split(x))[1](self.split(p))[0]
        )

    def forward_hessp(self, x: jax.Array, p: jax.Array) -> jax.Array:
        """Do the same without reverse mode."""
        return jax.jvp(self.forward_jacobian, (x,), (p,))[1]

    def hessian(self, product: str, x: jax.Array, weights: jax.Array | None) -> jax.Array:
        """Give the Hessian of the output, or of a weighted sum of it, by a `product` above."""
        scalar = self
        if weights is not None:
            scalar = dataclasses.replace(
                self, function=lambda pieces: self.function(pieces) @ weights
            )
        return jax.vmap(lambda p: getattr(scalar, product)(x, p))(
            jnp.eye(x.size, dtype=x.dtype)
        )
