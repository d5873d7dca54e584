"""The domains whose members are vectors."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from leafwise.domains._arrays import like, namespace, padded, stick_breaking, tail_sums
from leafwise.domains._domain import Box, BuiltIn


class _Shares(Box):
    """A simplex by stick breaking: each entry's share of what the earlier ones leave."""

    def limits(self, n: int) -> tuple[Any, Any]:
        return np.zeros(n - 1), 1

    def constrain(self, x: Any) -> Any:
        # `count * log(weight)` must have two finite derivatives where both are zero. So a
        # traced loss sees a floor whose cube is the least float. Results come from NumPy.
        floor = 0 if namespace(x) is np else float(jax.numpy.finfo(x.dtype).tiny) ** (1 / 3)
        return stick_breaking(x, 1 - x) + floor

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        left = value[..., :-1] + tail_sums(value)
        return np.where(left > 0, value[..., :-1] / left, 0.5)

    def equivalents(self, x: np.ndarray) -> Iterator[np.ndarray]:
        # Once a share takes all, the later ones have no effect, yet they decide which entry
        # grows if it gives way. The slope is linear in them, so try each entry alone.
        is_idle = padded((1 - x).cumprod(axis=-1), 1, 0, 1)[..., :-1] < 1e-6
        count = x.shape[-1]
        for entry in range(1, count + 1):
            if is_idle[..., min(entry, count - 1)].any():
                yield np.where(is_idle, np.arange(count) == entry, x)


class Simplex(BuiltIn):
    """The additive log-ratio transform."""

    ndim, box = 1, _Shares()

    def _shifted(self, x: Any) -> Any:
        # With a largest entry of zero, no exponential overflows.
        logits = padded(x, 0, 1, 0)
        largest = logits.max(axis=-1, keepdims=True)
        return logits - (largest if namespace(x) is np else jax.lax.stop_gradient(largest))

    def constrain(self, x: Any) -> Any:
        weights = namespace(x).exp(self._shifted(x))
        return weights / weights.sum(axis=-1, keepdims=True)

    def unconstrain(self, value: Any) -> Any:
        logs = namespace(value).log(value)
        return logs[..., :-1] - logs[..., -1:]

    def log_det(self, x: Any) -> Any:
        # The determinant is the product of all weights.
        xp, logits = namespace(x), self._shifted(x)
        return logits - xp.log(xp.exp(logits).sum(axis=-1, keepdims=True))

    def faults(self, value: np.ndarray, tolerance: float) -> dict[str, Any]:
        return {
            "has a negative entry": (value < 0).any(axis=-1),
            "does not sum to one": abs(value.sum(axis=-1) - 1) > tolerance,
        }


class _Gaps(Box):
    """The first entry, and the gaps."""

    def limits(self, n: int) -> tuple[Any, Any]:
        return np.where(np.arange(n), 0, -np.inf), np.inf

    def constrain(self, x: Any) -> Any:
        return x.cumsum(axis=-1)

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        return np.diff(value, prepend=0)


class Increasing(BuiltIn):
    """The first entry, and the logarithms of the gaps."""

    ndim, box = 1, _Gaps()

    def constrain(self, x: Any) -> Any:
        xp = namespace(x)
        return xp.concatenate([x[..., :1], xp.exp(x[..., 1:])], axis=-1).cumsum(axis=-1)

    def unconstrain(self, value: Any) -> Any:
        xp = namespace(value)
        return xp.concatenate([value[..., :1], xp.log(xp.diff(value))], axis=-1)

    def log_det(self, x: Any) -> Any:
        return x[..., 1:]

    def faults(self, value: np.ndarray, tolerance: float) -> dict[str, Any]:
        return {"has an entry below the one before": (np.diff(value) < 0).any(axis=-1)}


class _Angles(Box):
    """Spherical angles without limits, so that a fit can go all the way round."""

    def _reflected(self, vector: Any) -> Any:
        # The angles are singular at their poles. Starts and answers often lie on an axis,
        # so a Householder reflection moves the poles to an irrational direction.
        normal = np.sqrt(np.arange(vector.shape[-1]) + np.pi)
        normal = like(vector, normal / np.linalg.norm(normal))
        return vector - 2 * (vector * normal).sum(axis=-1, keepdims=True) * normal

    def limits(self, n: int) -> tuple[Any, Any]:
        return np.full(n - 1, -np.inf), np.inf

    def constrain(self, x: Any) -> Any:
        xp = namespace(x)
        return self._reflected(stick_breaking(xp.sin(x), xp.cos(x)))

    def unconstrain(self, value: np.ndarray) -> np.ndarray:
        value = self._reflected(value)
        rest = np.sqrt(tail_sums(value**2))
        rest[..., -1:] = value[..., -1:]  # The last angle also gives the last entry's sign.
        return np.arctan2(value[..., :-1], rest)


class UnitVector(BuiltIn):
    """A vector divided by its length, as in Stan."""

    ndim, box = 1, _Angles()

    def constrain(self, x: Any) -> Any:
        xp = namespace(x)
        # Scale first, so that the squares neither overflow nor vanish.
        largest = abs(x).max(axis=-1, keepdims=True)
        first_axis = like(x, np.arange(x.shape[-1]) == 0)
        x = xp.where(largest == 0, first_axis, x / xp.where(largest == 0, 1, largest))
        return x / xp.sqrt((x * x).sum(axis=-1, keepdims=True))

    def unconstrain(self, value: Any) -> Any:
        return value

    def log_det(self, x: Any) -> Any:
        # That of the map to the direction and to the chi distribution's CDF at the length.
        half = x.shape[-1] / 2
        return -(x * x).sum(axis=-1) / 2 - (half - 1) * math.log(2) - math.lgamma(half)

    def faults(self, value: np.ndarray, tolerance: float) -> dict[str, Any]:
        length = np.linalg.norm(value, axis=-1)
        return {"does not have length one": abs(length - 1) > tolerance}
