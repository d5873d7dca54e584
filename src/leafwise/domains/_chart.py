"""The map between a leaf and its coordinates: one mechanism for bounds, domains and masks."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_traced
from leafwise.domains._domain import BuiltIn, Domain, namespace
from leafwise.domains._interval import Interval

Shape = tuple[int, ...]


class Chart:
    """The coordinates of one leaf.

    The leaf is a stack of *members*: those of its domain, or else its single entries. Each
    free member has coordinates. With `unconstrained`, they take all real values. Otherwise
    they lie in a box, whose faces are the bounds or the edge of the domain. All methods take
    leading batch axes, and keep NumPy arrays in NumPy.

    Attributes:
        free: Which entries of the leaf are free.
        shape: The shape of the coordinates.
        low: The lower limits of the coordinates, in their shape. `high` has the upper ones.
    """

    def __init__(
        self,
        path: str,
        free: np.ndarray,
        bounds: tuple[np.ndarray, np.ndarray],
        domain: Any = None,
        *,
        unconstrained: bool = False,
    ) -> None:
        self.path, self.free, self.domain = path, free, domain
        self._ndim = 0 if domain is None else _member_ndim(domain, path, free.shape)
        axes = tuple(range(free.ndim - self._ndim, free.ndim))
        self._members = members = np.asarray(free.all(axis=axes))
        if (members != free.any(axis=axes)).any():
            raise ValueError(
                f"free= holds only some entries of {path}, but {domain!r} ties them "
                "together. Hold all of a row or matrix, or none of it."
            )
        self._index = (
            None if members.all() else (..., *members.nonzero(), *[slice(None)] * len(axes))
        )
        self.low, self.high = map(self._free_members, bounds)
        self.shape: Shape = self.low.shape
        self._map: Any = None
        self._valid: Any = domain
        is_bounded = unconstrained and np.isfinite([self.low, self.high]).any()
        if domain is None and not is_bounded:
            return
        stack, member = (
            self.shape[: len(self.shape) - len(axes)],
            free.shape[members.ndim :],
        )
        limits: Any = (-np.inf, np.inf)
        if domain is None:
            self._map = self._valid = Interval(self.low, self.high)
        elif is_bounded:
            raise ValueError(
                f"{path} has the domain {domain!r}, and a field above it has bounds. No map "
                "keeps to both. Declare the bounds on the fields that need them."
            )
        elif isinstance(domain, BuiltIn) and not unconstrained:
            self._map, limits = domain.box, domain.box.limits(member[-1])
            self.shape = stack + limits[0].shape
        else:
            own = jax.eval_shape(lambda: domain.unconstrain(jnp.zeros(member))).shape
            self._map = (
                domain if isinstance(domain, BuiltIn) else _Stacked(domain, member, own)
            )
            self._valid, self.shape = self._map, stack + own
        self.low, self.high = (np.broadcast_to(each, self.shape) for each in limits)

    @property
    def is_identity(self) -> bool:
        """Whether the coordinates are the leaf itself."""
        return self._map is None and self._index is None

    def _free_members(self, leaf: Any) -> Any:
        return leaf if self._index is None else leaf[self._index]

    def _member_names(self) -> list[str]:
        places = np.argwhere(self._members).tolist()
        return [
            f"{self.path}[{','.join(map(str, at))}]" if at else self.path for at in places
        ]

    @property
    def names(self) -> list[str]:
        """A name for each coordinate: `.w[2]` for an entry, and `.w<2>` in a domain."""
        names = self._member_names()
        count = math.prod(self.shape) // max(len(names), 1)
        if not self._ndim and count == 1:
            return names
        return [f"{name}<{n}>" for name in names for n in range(count)]

    def coordinates(self, leaf: Any) -> Any:
        """Give the coordinates of a leaf. Unless it is traced, it must be valid."""
        if self._map is None:
            return self._free_members(leaf)
        dtype = leaf.dtype if hasattr(leaf, "dtype") else np.result_type(leaf)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"{self.path} is {dtype}, but only real floats can be mapped into "
                f"{self._valid!r}. Cast it, or leave it out with free=."
            )
        if is_traced(leaf):
            return self._map.unconstrain(self._free_members(leaf))
        value = self._free_members(np.asarray(leaf, float))
        # Doubles are often copies of singles, so they get the same allowance for rounding.
        tolerance = max(float(jnp.finfo(dtype).eps), 2.0**-23) ** (2 / 3)
        with np.errstate(all="ignore"):
            self._refuse("is not finite", ~np.isfinite(value), value)
            for cause, where in self._valid.faults(value, tolerance).items():
                self._refuse(f"{cause}, so it is outside {self._valid!r}", where, value)
            x = np.asarray(self._map.unconstrain(value))
        edge = f"is on the edge of {self._valid!r}, where its coordinates are infinite"
        self._refuse(edge, ~np.isfinite(x), value)
        return x

    def _refuse(self, cause: str, where: Any, value: np.ndarray) -> None:
        """Refuse the first member of `value` at which `where` holds."""
        if np.any(where):
            members = value.reshape(-1, *value.shape[value.ndim - self._ndim :])
            at = np.reshape(where, (len(members), -1)).any(axis=1).argmax()
            names = self._member_names()
            text = np.array2string(members[at], threshold=16, precision=7).replace("\n", "")
            raise ValueError(
                f"{names[at % len(names)] or 'The value'} {cause}: it is {text}. Start from a "
                "value inside, or hold it with free=."
            )

    def value(self, x: Any, leaf: Any = None) -> Any:
        """Give the leaf at the coordinates `x`, with the held entries of `leaf`."""
        members = x if self._map is None else self._map.constrain(x).astype(x.dtype)
        if self._index is None:
            return members
        shape = x.shape[: x.ndim - len(self.shape)] + self.free.shape
        if namespace(x) is np and not is_traced(leaf):
            whole = np.array(np.broadcast_to(leaf, shape), x.dtype)
            whole[self._index] = members
            return whole
        held = jnp.broadcast_to(jnp.asarray(leaf, jnp.result_type(x)), shape)
        return held.at[self._index].set(members, unique_indices=True)

    def log_det(self, x: Any) -> Any:
        """Give the log of the determinant of the Jacobian of `value`."""
        if self._map is None:
            return 0
        terms = self._map.log_det(x)
        return terms.sum(axis=tuple(range(x.ndim - len(self.shape), terms.ndim)))

    def equivalents(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """Yield other flat points of the box with the same value, if `x` is on the edge."""
        if isinstance(self.domain, BuiltIn):
            yield from map(np.ravel, self.domain.box.equivalents(x.reshape(self.shape)))


def _member_ndim(domain: Any, path: str, shape: Shape) -> int:
    if not isinstance(domain, Domain):
        raise TypeError(
            f"The domain of {path} is {domain!r}. Give one from leafwise.domains, or an "
            "instance of a subclass of leafwise.domains.Domain."
        )
    ndim = len(shape) if domain.ndim is None else domain.ndim
    sides = set(shape[len(shape) - ndim :])
    if len(shape) < ndim or (
        isinstance(domain, BuiltIn) and (len(sides) > 1 or 0 in sides)
    ):
        raise ValueError(
            f"{path} has the shape {shape}, but {domain!r} needs one that ends in "
            f"({', '.join('n' * ndim)}). Reshape it, or declare another domain."
        )
    return ndim


class _Stacked:
    """A user's domain, which is written in JAX for one member, as one of ours."""

    def __init__(self, domain: Domain, member: Shape, coordinates: Shape) -> None:
        self._domain, self._ndim = domain, len(member)
        self.unconstrain = functools.partial(_mapped, domain.unconstrain, len(member))
        self.constrain = functools.partial(_mapped, domain.constrain, len(coordinates))
        self.log_det = functools.partial(_mapped, domain.log_det, len(coordinates))

    def faults(self, value: np.ndarray, tolerance: float) -> dict[str, Any]:
        axes = tuple(range(-self._ndim, 0))
        error = abs(self.constrain(self.unconstrain(value)) - value).max(axis=axes)
        # A value near zero may come back with the rounding of a sum near one.
        is_back = error <= tolerance * abs(value).max(axis=axes) + np.finfo(float).eps * 16
        return {"does not come back from unconstrain and constrain": ~is_back}

    def __repr__(self) -> str:
        return f"the domain {type(self._domain).__name__}"


def _mapped(function: Any, ndim: int, x: Any) -> Any:
    """Apply `function` to the last `ndim` axes of `x`."""
    for _ in range(x.ndim - ndim):
        function = jax.vmap(function)
    if namespace(x) is not np:
        return function(x)
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return np.asarray(function(jnp.asarray(x)))
