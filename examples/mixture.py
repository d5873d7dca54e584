"""A Gaussian mixture, declared once: fitted by `minimize`, Optax and BlackJAX."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import logsumexp
from jax.scipy.stats import multivariate_normal
from jax.typing import ArrayLike

import leafwise as lw
from leafwise.optimize import FitResult, minimize


@lw.frozen
class Mixture:
    """Gaussian components, stacked along the first axis of each field."""

    weights: jax.Array = lw.array(domain=lw.domains.simplex)
    means: jax.Array = lw.array()
    covariances: jax.Array = lw.array(domain=lw.domains.positive_definite)

    def log_likelihood(self, points: ArrayLike) -> jax.Array:
        densities = jax.vmap(multivariate_normal.logpdf, (None, 0, 0), -1)
        each = densities(points, self.means, self.covariances)
        return logsumexp(each + jnp.log(self.weights), axis=-1).sum()


def loss(model: Mixture, points: ArrayLike) -> jax.Array:
    return -model.log_likelihood(points)


def fit(start: Mixture, points: ArrayLike) -> FitResult:
    """Give the maximum of the likelihood, with errors."""
    return minimize(loss, start, (points,), errordef=0.5)


def train(start: Mixture, points: ArrayLike, steps: int = 1000) -> Mixture:
    """Find the same maximum with Adam. Every step gives a valid mixture."""
    vector, structure = lw.ravel(start, unconstrained=True)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, steps))

    @jax.jit
    def step(vector: jax.Array, state: optax.OptState) -> tuple[jax.Array, optax.OptState]:
        gradient = jax.grad(lambda v: loss(structure.unravel(v), points))(vector)
        updates, state = optimizer.update(gradient, state)
        return vector + updates, state

    state = optimizer.init(vector)
    for _ in range(steps):
        vector, state = step(vector, state)
    return structure.unravel(vector)


def sample(start: Mixture, points: ArrayLike, key: jax.Array, draws: int = 1000) -> Mixture:
    """Draw from the posterior under a flat prior. Each field gains a leading axis."""
    vector, structure = lw.ravel(start, unconstrained=True)

    def log_density(vector: jax.Array) -> jax.Array:
        return structure.unravel(vector).log_likelihood(points) + structure.log_det(vector)

    sampler = blackjax.hmc(log_density, 0.02, jnp.ones(vector.size), 10)
    _, (states, _) = blackjax.util.run_inference_algorithm(
        key, sampler, draws, initial_position=vector
    )
    return structure.unravel(states.position)


def problem() -> tuple[Mixture, np.ndarray]:
    """Give a rough start, and points from two clusters."""
    rng = np.random.default_rng(0)
    first = rng.multivariate_normal([-2, 0], [[1, 0.6], [0.6, 1]], 350)
    second = rng.multivariate_normal([2, 1], [[0.5, -0.2], [-0.2, 1.5]], 150)
    start = Mixture(
        weights=jnp.array([0.5, 0.5]),
        means=jnp.array([[-1.0, 0.0], [1.0, 0.0]]),
        covariances=jnp.stack([jnp.eye(2)] * 2),
    )
    return start, np.concatenate([first, second])


def main() -> tuple[FitResult, Mixture, Mixture]:
    start, points = problem()
    best = fit(start, points)
    print(best.summary())
    trained = train(start, points)
    print("Weights by Adam:", trained.weights)
    draws = sample(best.params, points, jax.random.key(0))
    print("Weights by sampling:", draws.weights.mean(0), "+-", draws.weights.std(0))
    return best, trained, draws


if __name__ == "__main__":
    main()
