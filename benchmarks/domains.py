"""A gradient through an unconstrained `unravel`, beside the same maps written by hand."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import leafwise as lw
from benchmarks.harness import Job
from benchmarks.libraries import OURS

BY_HAND = "the maps by hand"


@lw.frozen
class Mixture:
    """A field for each kind of map."""

    weights: Any = lw.array(domain=lw.domains.simplex)
    means: Any = lw.array()
    covariances: Any = lw.array(domain=lw.domains.positive_definite)
    rate: Any = lw.array(bounds=(0, None))
    share: Any = lw.array(bounds=(0, 1))


def unconstrained_gradient(library: str, count: int, *, side: int, points: int) -> Job:
    """Differentiate the log posterior of `count` Gaussians. Without `points`, only the maps."""
    rng = np.random.default_rng(0)
    start = Mixture(
        jnp.ones(count) / count,
        jnp.zeros((count, side)),
        jnp.tile(jnp.eye(side), (count, 1, 1)),
        1.0,
        0.5,
    )
    vector, structure = lw.ravel(start, unconstrained=True)
    vector += rng.normal(scale=0.1, size=vector.size).astype(np.float32)
    data = jnp.asarray(rng.normal(size=(points, side)), jnp.float32)
    rows, columns = np.tril_indices(side)
    cuts = np.cumsum([count - 1, count * side, count * rows.size, 1])
    diagonal = np.arange(side)

    def ours(x: jax.Array) -> tuple[Mixture, jax.Array]:
        return structure.unravel(x), structure.log_det(x)

    def by_hand(x: jax.Array) -> tuple[Mixture, jax.Array]:
        logits, means, entries, [rate], [share] = jnp.split(x, cuts)
        logits = jnp.append(logits, 0)
        factor = jnp.zeros((count, side, side))
        factor = factor.at[:, rows, columns].set(entries.reshape(count, -1))
        logs = factor[:, diagonal, diagonal]
        factor = factor.at[:, diagonal, diagonal].set(jnp.exp(logs))
        model = Mixture(
            jax.nn.softmax(logits),
            means.reshape(count, side),
            factor @ factor.mT,
            jnp.exp(rate),
            jax.nn.sigmoid(share),
        )
        log_det = jax.nn.log_softmax(logits).sum() + rate
        log_det += (logs * (side + 1 - diagonal)).sum() + count * side * np.log(2)
        return model, log_det + jax.nn.log_sigmoid(share) + jax.nn.log_sigmoid(-share)

    @jax.jit
    @jax.value_and_grad
    def gradient(x: jax.Array, data: jax.Array) -> jax.Array:
        model, log_det = (ours if library == OURS else by_hand)(x)
        total = log_det - sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(model))
        if not points:
            return total
        densities = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0), -1)
        each = densities(data, model.means, model.covariances) + jnp.log(model.weights)
        return total + jax.nn.logsumexp(each, axis=-1).sum()

    return Job(lambda: jax.block_until_ready(gradient(vector, data)))
