"""Two networks with many small leaves. Each is a list of layers of one form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Layer = dict[str, jax.Array]


class Network(NamedTuple):
    """The shapes of one layer's parameters, and what the layer does to a batch."""

    shapes: dict[str, tuple[int, ...]]
    batch: tuple[int, int]
    layer: Callable[[Layer, jax.Array], jax.Array]

    def parameters(self, leaves: int) -> list[Layer]:
        rng = np.random.default_rng(0)
        layers = [
            {k: np.float32(rng.normal(0, 0.15, shape)) for k, shape in self.shapes.items()}
            for _ in range(leaves // len(self.shapes))
        ]
        return jax.block_until_ready(jax.device_put(layers))

    def loss(self, layers: list[Layer]) -> jax.Array:
        h = self._inputs()
        for each in layers:
            h = self.layer(each, h)
        return jnp.mean(h**2)

    def stacked_loss(self, stacked: Layer) -> jax.Array:
        h, _ = jax.lax.scan(lambda h, p: (self.layer(p, h), None), self._inputs(), stacked)
        return jnp.mean(h**2)

    def _inputs(self) -> Any:
        return np.float32(np.random.default_rng(1).normal(size=self.batch))


def _residual(p: Layer, h: jax.Array) -> jax.Array:
    return h + p["gain"] * jnp.tanh(h @ p["weight"] + p["bias"])


def _attention(p: Layer, h: jax.Array) -> jax.Array:
    scores = p["sharpness"] * (h @ p["query"]) @ (h @ p["key"]).T
    h = h + p["gain"] * (jax.nn.softmax(scores) @ (h @ p["value"]))
    return h + 0.1 * (jax.nn.silu(h @ p["up"] + p["up_bias"]) @ p["down"] + p["down_bias"])


NETWORKS = {
    "residual network": Network(
        {"weight": (16, 16), "bias": (16,), "gain": (16,)}, (32, 16), _residual
    ),
    "transformer": Network(
        {
            "query": (12, 8),
            "key": (12, 8),
            "value": (12, 12),
            "sharpness": (),
            "gain": (12,),
            "up": (12, 24),
            "up_bias": (24,),
            "down": (24, 12),
            "down_bias": (12,),
        },
        (10, 12),
        _attention,
    ),
}
