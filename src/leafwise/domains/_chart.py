"""The map between a leaf and its coordinates: one mechanism for bounds, domains and masks."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_traced, path_text, replicated
from leafwise._core.traversal import Path
from leafwise.domains._arrays import namespace
from leafwise.domains._domain import BuiltIn, Domain
from leafwise.domains._interval import Interval
from leafwise.domains._matrices import least_eigenvalue

Shape = tuple[int, ...]


def entry_names(path: Path, places: Iterable[Sequence[int]]) -> list[str]:
    """Name some places in the array at `path`."""
    name = jax.tree_util.keystr(path)
    return [f"{name}[{','.join(map(str, at))}]" if at else name for at in places]


class Chart:
    """The coordinates of one leaf.

    The leaf is a stack of *members*: those of its domain, or else its single entries. Each
    free member has coordinates. With `unconstrained`, they take all real values. Otherwise
    they lie in a box, whose faces are the bounds or the edge of the domain. All methods take
    leading batch axes, and keep NumPy arrays in NumPy.

    Attributes:
        free: Which entries of the leaf are free.
        shape: The shape of the coordinates.
        bounds: The box: `low` and `high`, in that shape.
    """

    def __init__(
        self,
        path: Path,
        free: np.ndarray,
        bounds: Sequence[np.ndarray],
        domain: Any = None,
        unconstrained: bool = False,
    ) -> None:
        self._path, self.free, self.domain = path, free, domain
        self._ndim = 0 if domain is None else _member_ndim(domain, path, free.shape)
        axes = tuple(range(free.ndim - self._ndim, free.ndim))
        self._members = members = np.asarray(free.all(axis=axes))
        if (members != free.any(axis=axes)).any() and free.size:
            raise ValueError(
                f"free= holds only some entries of {path_text(path)}, but its domain ties "
                "them together. Hold all of a row or matrix, or none of it."
            )
        whole = (slice(None),) * self._ndim
        self._index: Any = None if members.all() else (..., *members.nonzero(), *whole)
        limits: Any = [self._free_members(side) for side in bounds]
        self.shape: Shape = limits[0].shape
        split = len(self.shape) - self._ndim
        stack, member = self.shape[:split], self.shape[split:]
        # `_map` gives the members at some coordinates, and `_set` knows which are valid.
        self._map: Any = domain
        self._set: Any = domain
        if unconstrained and np.isfinite(limits).any():
            if domain is not None:
                raise ValueError(
                    f"{path_text(path)} has a domain, and a field above it has bounds. No "
                    "map keeps to both. Declare the bounds on the fields that need them."
                )
            self._map = self._set = Interval(*limits)
            limits = -np.inf, np.inf
        elif isinstance(domain, BuiltIn) and not unconstrained:
            self._map, limits = domain.box, domain.box.limits(member[-1])
            self.shape = stack + limits[0].shape
        elif domain is not None:
            own = jax.eval_shape(lambda: domain.unconstrain(jnp.zeros(member))).shape
            self.shape, limits = stack + own, (-np.inf, np.inf)
            if not isinstance(domain, BuiltIn):
                self._map = self._set = _Stacked(domain, member, own)
        self.low, self.high = self.bounds = [np.broadcast_to(x, self.shape) for x in limits]

    def _free_members(self, leaf: Any) -> Any:
        if self._index is None:
            return leaf
        return (replicated(leaf) if is_traced(leaf) else np.asarray(leaf))[self._index]

    def _member_names(self) -> list[str]:
        return entry_names(self._path, np.argwhere(self._members).tolist())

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
                f"{path_text(self._path)} is {dtype}, but only real floats can be mapped "
                f"into {self._set!r}. Cast it, or leave it out with free=."
            )
        if is_traced(leaf):
            return self._map.unconstrain(self._free_members(leaf))
        value = self._free_members(np.asarray(leaf, float))
        # Doubles are often copies of singles, so they get the same allowance for rounding.
        tolerance = max(float(jnp.finfo(dtype).eps), 2.0**-23) ** (2 / 3)
        with np.errstate(all="ignore"):
            self._refuse("is not finite", ~np.isfinite(value), value)
            for cause, where in self._set.faults(value, tolerance).items():
                self._refuse(f"{cause}, so it is outside {self._set!r}", where, value)
            x = np.asarray(self._map.unconstrain(value))
        edge = f"is on the edge of {self._set!r}, where its coordinates are infinite"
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
                f"{names[at % len(names)]} {cause}: it is {text}. Start from a value inside, "
                "or hold it with free=."
            )

    def value(self, x: Any, leaf: Any = None) -> Any:
        """Give the leaf at the coordinates `x`, with the held entries of `leaf`."""
        members = x if self._map is None else self._map.constrain(x).astype(x.dtype)
        if self._index is None:
            return members[()]
        shape = x.shape[: x.ndim - len(self.shape)] + self.free.shape
        if namespace(x) is np and not is_traced(leaf):
            whole = np.array(np.broadcast_to(leaf, shape), x.dtype)
            whole[self._index] = members
            return whole
        held = jnp.broadcast_to(replicated(jnp.asarray(leaf, jnp.result_type(x))), shape)
        return held.at[self._index].set(members, unique_indices=True)

    @functools.cached_property
    def compiled_value(self) -> Callable[..., Any]:
        """`value` for JAX arrays. Outside a trace, that is one dispatch in place of dozens."""
        return jax.jit(lambda x, leaf: self.value(x, leaf))

    def log_det(self, x: Any) -> Any:
        """Give the log of the determinant of the Jacobian of `value`."""
        if self._map is None:
            return 0
        terms = self._map.log_det(x)
        return terms.sum(axis=tuple(range(x.ndim - len(self.shape), terms.ndim)))

    def is_on_edge(self, x: np.ndarray) -> bool:
        """Tell whether a flat point of the box gives a value on the edge of the domain."""
        x = x.reshape(self.shape)
        if isinstance(self.domain, BuiltIn) and self._ndim == 2:
            # A matrix that lacks two or more ranks may lie on no face. Fits work in doubles,
            # and find the factor to half their digits.
            if (least_eigenvalue(self._map.constrain(x)) < 1e-12).any():
                return True
        return self.domain is not None and bool(((x <= self.low) | (x >= self.high)).any())

    def equivalents(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """Yield other flat points of the box with the same value, if `x` is on the edge."""
        if isinstance(self.domain, BuiltIn):
            yield from map(np.ravel, self.domain.box.equivalents(x.reshape(self.shape)))


def _member_ndim(domain: Any, path: Path, shape: Shape) -> int:
    if not isinstance(domain, Domain):
        raise TypeError(
            f"The domain of {path_text(path)} is {domain!r}. Give one from leafwise.domains, or an "
            "instance of a subclass of leafwise.domains.Domain."
        )
    ndim = len(shape) if domain.ndim is None else domain.ndim
    sides = set(shape[len(shape) - ndim :])
    is_square = len(sides) == 1 and 0 not in sides
    if len(shape) < ndim or (isinstance(domain, BuiltIn) and not is_square):
        raise ValueError(
            f"{path_text(path)} has the shape {shape}, but {domain!r} needs one that ends "
            f"in ({', '.join('n' * ndim)}). Reshape it, or declare another domain."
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
