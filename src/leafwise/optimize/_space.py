"""The parameters of a fit, as the real vector that SciPy works on."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from leafwise._core import (
    Steps,
    checked_bounds,
    flatten,
    is_array,
    is_enum,
    is_inexact,
    is_numeric,
    is_traced,
    path_text,
    steps_of,
    warn,
)
from leafwise._select import covering, free_steps, prefix_places, settings_of
from leafwise._vectors import Buffer, Flattened, Plan, plan_for


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """Maps real pieces to the tree. A complex leaf has a last axis for its two parts."""

    plan: Plan

    @functools.cached_property
    def is_complex(self) -> list[bool]:
        """Whether each leaf in the vector is complex."""
        return [dtype.kind == "c" for dtype in self.plan.buffer.dtypes]

    @functools.cached_property
    def buffer(self) -> Buffer:
        """The layout of the real vector."""
        buffer = self.plan.buffer
        pairs = zip(buffer.shapes, self.is_complex, strict=True)
        return Buffer(
            tuple((*shape, 2) if paired else shape for shape, paired in pairs),
            tuple(jnp.finfo(dtype).dtype for dtype in buffer.dtypes),
            jnp.finfo(buffer.dtype).dtype,
        )

    def leaves(self, pieces: Sequence[jax.Array]) -> list[jax.Array]:
        """Give the leaves that the pieces of a vector stand for."""
        return [
            jax.lax.complex(piece[..., 0], piece[..., 1]) if paired else piece
            for piece, paired in zip(pieces, self.is_complex, strict=True)
        ]


_coordinates = functools.lru_cache(maxsize=128)(Coordinates)


class Space:
    """A start, its bounds, and the way back from a vector to the tree."""

    def __init__(self, params: Any, free: Any, bounds: Any, x64: bool) -> None:
        self._widens = x64
        self._x64 = x64 or _x64_is_on()
        with self.mode():
            self.original = flatten(params, is_enum)[0]
            flattened = Flattened.of(self.widened(params))
            selected = free_steps(params, free)
            self.plan = plan = plan_for(flattened, selected, inexact_only=True)
        _check_parameters(flattened, plan, selected)
        self.coordinates = _coordinates(plan)
        self.held = [flattened.leaves[index] for index in plan.held]
        self.x0 = self._real([flattened.leaves[index] for index in plan.free], _pairs)
        self.low, self.high = self._bounds(params, bounds)
        self._check_start()

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        """Enter the precision of this fit, in this thread only."""
        return jax.enable_x64(self._x64)

    def widened(self, tree: Any) -> Any:
        """Give `tree` with floats in double precision, if the fit asked for that."""
        if not self._widens:
            return tree
        leaves, form = flatten(tree, is_enum)
        return form.unflatten(
            leaf.astype(np.complex128 if leaf.dtype.kind == "c" else np.float64)
            if is_array(leaf) and is_inexact(leaf)
            else leaf
            for leaf in leaves
        )

    @functools.cached_property
    def bounded_name(self) -> str | None:
        """The name of an entry that has a bound, if there is one."""
        bounded = np.isfinite(self.low) | np.isfinite(self.high)
        return self.first_name(bounded) if bounded.any() else None

    @functools.cached_property
    def eps(self) -> float:
        """The relative spacing of the coarsest parameter."""
        return max(
            float(jnp.finfo(dtype).eps) for dtype in set(self.coordinates.buffer.dtypes)
        )

    @functools.cached_property
    def names(self) -> list[str]:
        """A name for each entry of the vector."""
        return [
            name + part
            for index, paired in zip(
                self.plan.free, self.coordinates.is_complex, strict=True
            )
            for name in self.plan.names(index)
            for part in ((".real", ".imag") if paired else ("",))
        ]

    def first_name(self, where: np.ndarray) -> str:
        """Name the first entry at which `where` holds."""
        return self.names[int(np.argmax(where))] or "the parameter"

    def checked(self, x: Any, *, batches: bool = False) -> np.ndarray:
        """Give `x` as a new vector in the dtype of the parameters."""
        with np.errstate(over="ignore"):
            vector = np.array(x, self.coordinates.buffer.dtype)
        if vector.shape[-1:] != self.x0.shape or (vector.ndim > 1 and not batches):
            raise ValueError(
                f"Expected a vector of length {self.x0.size}, got the shape {vector.shape}."
            )
        return vector

    def tree(self, x: Any) -> Any:
        """Give the tree at `x`. Its other leaves are the user's own."""
        vector = self.checked(x, batches=True)
        held = [self.original[index] for index in self.plan.held]
        with self.mode():
            leaves: list[Any] = self.coordinates.leaves(
                self.coordinates.buffer.split(vector)
            )
            leaves = self.plan.placed(leaves, vector.ndim - 1)
        if self._x64 and not _x64_is_on():
            # Outside x64, JAX would narrow its own arrays at the first operation.
            leaves = [np.array(leaf) for leaf in leaves]
        return self.plan.tree(leaves, held)

    def _real(self, arrays: Sequence[Any], pair: Any) -> np.ndarray:
        pairs = zip(arrays, self.coordinates.is_complex, strict=True)
        parts = [
            pair(np.asarray(each)) if paired else np.asarray(each) for each, paired in pairs
        ]
        return np.concatenate([part.astype(float) for part in parts], axis=None)

    def _bounds(self, params: Any, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(bounds, scipy.optimize.Bounds):
            sides = checked_bounds((bounds.lb, bounds.ub), "bounds=")
            if not {side.size for side in sides} <= {1, self.x0.size}:
                raise ValueError(
                    f"Bounds must have {self.x0.size} entries, one per parameter."
                )
            return sides[0] + np.zeros_like(self.x0), sides[1] + np.zeros_like(self.x0)
        given: dict[Steps, Any] = {}
        for place, pair in prefix_places(
            params, bounds, _is_pair, "(low, high) pairs", partial=True
        ):
            given[steps_of(place.path)] = checked_bounds(
                pair, f"bounds= at {path_text(place.path)}"
            )
        limits = []
        for index in self.plan.free:
            steps = steps_of(self.plan.settings[index].path) if given else ()
            limits.append(self.plan.bounds(index, covering(given, steps)))
        low, high = ([pair[side] for pair in limits] for side in (0, 1))
        return self._real(low, _twice), self._real(high, _twice)

    def _check_start(self) -> None:
        x0 = self.x0
        if not np.isfinite(x0).all():
            raise ValueError(
                f"{self.first_name(~np.isfinite(x0))} is not finite at the start. Give it a value."
            )
        # A start that was written as its bound may have been rounded past it.
        inside = np.clip(x0, self.low, self.high)
        outside = np.abs(inside - x0) > self.eps * np.abs(x0)
        if outside.any():
            at = np.argmax(outside)
            raise ValueError(
                f"{self.first_name(outside)} starts at {x0[at]:g}, outside its bounds "
                f"[{self.low[at]:g}, {self.high[at]:g}]. Move the start, or widen them."
            )
        self.x0 = inside


def _x64_is_on() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


def _pairs(array: np.ndarray) -> np.ndarray:
    return np.stack([array.real, array.imag], axis=-1)


def _twice(array: np.ndarray) -> np.ndarray:
    return np.stack([array, array], axis=-1)


def _is_pair(value: Any) -> bool:
    return (
        type(value) in (tuple, list)
        and len(value) == 2
        and all(side is None or is_numeric(side) for side in value)
    )


def _check_parameters(
    tree: Flattened, plan: Plan, selected: frozenset[Steps] | None
) -> None:
    """Refuse a tree with nothing to fit, and warn of ints that look like parameters."""
    if not tree.concrete and any(map(is_traced, jax.tree.leaves(tree.leaves))):
        raise TypeError(
            "SciPy runs on the host, so a fit can't run inside jit, grad or vmap."
        )
    suspects = []
    if len(plan.free) < len(tree.leaves):
        for leaf, (path, free, bounds) in zip(
            tree.leaves, settings_of(tree.form, selected), strict=True
        ):
            # An integer array is a counter, unless it is selected by name or has bounds.
            meant = bounds or steps_of(path) in (selected or ())
            integers = is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
            if free and (type(leaf) is int or (integers and meant)):
                suspects.append(path_text(path))
    advice = (
        f"{', '.join(suspects[:8])} {'are ints' if suspects[1:] else 'is an int'}, and so "
        "not optimized. To fit one, make it a "
        "float: write 1.0 for 1. To keep it fixed, declare it static() or "
        "array(trainable=False), or leave it out with free=."
    )
    if not plan.buffer.size:
        raise ValueError(
            "There is nothing to optimize: no float or complex leaf is free. "
            + (
                advice
                if suspects
                else "Check free=, trainable=False, and that the class is a pytree."
            )
        )
    if suspects:
        warn(advice)
