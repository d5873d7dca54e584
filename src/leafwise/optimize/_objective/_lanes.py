"""The fits of a batch, its *lanes*: read `in_axes`, and evaluate a function in all of them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._batch import is_axis, stack
from leafwise._core.leaves import is_array, is_enum, is_inexact, is_key
from leafwise._core.traversal import flatten, steps_of
from leafwise._select import covering, prefix_places
from leafwise._text import brief
from leafwise.optimize._coordinates import Template
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._internals import unlogged_callbacks
from leafwise.optimize._objective._programs import Programs
from leafwise.optimize._objective._traced import UNSUPPORTED, Traced

# A chunk's Jacobians should stay in the cache, and every lane waits for the slowest.
_ENTRIES_PER_CHUNK = 1 << 17
_MAX_LANES = 256


def axes_of(tree: Any, in_axes: Any, name: str) -> dict[int, int]:
    """Give the mapped axis of each leaf that a prefix tree of axes covers, by its position."""
    if in_axes is None:
        return {}
    found = prefix_places(tree, in_axes, is_axis, "axes", partial=True)
    settings, axes = {steps_of(place.path): int(axis) for place, axis in found}, {}
    leaves, form = flatten(tree, is_enum)
    for index, (path, leaf) in enumerate(zip(form.paths(), leaves, strict=True)):
        axis = covering(settings, steps_of(path))
        if axis is None or not (is_array(leaf) or is_enum(leaf) or is_inexact(leaf)):
            continue
        ndim = np.ndim(jax.tree.leaves(leaf)[0])
        if not -ndim <= axis < ndim:
            raise ValueError(
                f"in_axes maps {name}{jax.tree_util.keystr(path)} along axis {axis}, but "
                f"it is {brief(leaf)}. Give one array with that axis, not a list or a "
                "DataFrame, or give None in in_axes."
            )
        axes[index] = axis
    return axes


def _module(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def lanes_first(tree: Any, axis: int) -> Any:
    """Move the mapped axis of each array to the front."""
    return jax.tree.map(lambda a: _module(a).moveaxis(a, axis, 0) if axis else a, tree)


def split_lanes(
    trees: Sequence[Any], in_axes: Sequence[Any], names: Sequence[str]
) -> tuple[list[Any], dict[int, Any], int]:
    """Give the trees of the first lane, the mapped leaves by position, and the lanes' number."""
    first, mapped, counts, offset = [], {}, dict[int, Any](), 0
    for tree, axes, name in zip(trees, in_axes, names, strict=True):
        template, rows = Template(tree), {}
        for index, axis in axes_of(tree, axes, name).items():
            [array], treedef = jax.tree.flatten(lanes_first(template.leaves[index], axis))
            counts.setdefault(len(array), (template, name, index))
            if len(counts) > 1 or 0 in counts:
                sizes = [f"{Template.name(*at)} has {n}" for n, at in counts.items()]
                rule = "in_axes needs the same number of fits, at least 1, everywhere"
                raise ValueError(f"{rule}: {', and '.join(sizes)}.")
            mapped[offset + index] = jax.tree.unflatten(treedef, [array])
            rows[index] = jax.tree.unflatten(treedef, [array[0, ...]])
        first.append(template.tree(rows, rows.values()) if rows else tree)
        offset += len(template.leaves)
    if not counts:
        raise ValueError("in_axes maps no array. Give an axis for one, or leave it out.")
    return first, mapped, next(iter(counts))


class Vectorized:
    """Evaluates a function in a chunk of lanes, in compiled code if it is traced.

    Attributes:
        modes: The programs that give the derivative, if the function is traced.
        chunks: All lanes, in groups whose Jacobians take bounded memory.
    """

    def __init__(self, function: Function, count: int) -> None:
        self._function: Any = function
        self.modes = function.modes if isinstance(function, Traced) else ()
        fitting = _ENTRIES_PER_CHUNK // (function.size * function.coordinates.start.size)
        # A power of two lets batches of similar sizes share their compiled code.
        self._width = max(1, min(fitting, _MAX_LANES, 1 << (count - 1).bit_length()))
        self.chunks = np.split(np.arange(count), range(self._width, count, self._width))

    def _run(self, programs: Any, lanes: np.ndarray, x: np.ndarray, *shared: Any) -> Any:
        # The last chunk is filled up, so that one compiled shape serves all.
        rows = np.minimum(np.arange(self._width), len(lanes) - 1)
        arrays = self._function.run(tuple(programs), x[rows], *shared, lanes=lanes[rows])
        return [(a if is_key(a) else np.asarray(a))[: len(lanes)] for a in arrays]

    def first(self, programs: Sequence[Any], *arguments: Any) -> list[np.ndarray]:
        """Run the first of the `programs` that works. None does if a callback raises.

        The `arguments` are the lanes, a row of `x` for each, and vectors that all share.
        """
        errors = *UNSUPPORTED, jax.errors.JaxRuntimeError
        if programs and self.modes:
            with contextlib.suppress(*errors), unlogged_callbacks():
                return [np.asarray(a, float) for a in self._run(programs, *arguments)]
        return []

    def values(self, lanes: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Give the values at several points in each lane. The lanes are the second axis."""
        if found := self.first([Programs.values], lanes, x.swapaxes(0, 1)):
            return found[0].swapaxes(0, 1)
        alone = list(map(self._alone, lanes))
        return np.array([list(map(Function.value, alone, points)) for points in x])

    def derivatives(self, lanes: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        """Give the values and the derivatives in the `lanes`."""
        shape = len(lanes), self._function.size, x.shape[1]
        values, slopes = np.full(shape[:2], np.nan), np.full(shape, np.nan)
        if found := self.first(self.modes, lanes, x):
            values[:], slopes.mT[:] = found
        # A single lane can take differences, as where the chain rule met 0 times infinity.
        for n in np.flatnonzero(np.isnan(slopes.sum((1, 2))) & np.isfinite(x).all(1)):
            alone = self._alone(lanes[n])
            slopes[n], values[n] = alone.derivative(x[n]), alone.value(x[n])
        return [values, slopes]

    def _alone(self, lane: int) -> Function:
        function = self._function.lane(lane)
        function.trouble = []
        return function

    def joined(self, method: Callable[..., list[Any]], x: np.ndarray) -> list[Any]:
        """Give the arrays of a method, such as `derivatives`, for all lanes."""
        chunks = [method(lanes, x[lanes]) for lanes in self.chunks]
        return [_module(parts[0]).concatenate(parts) for parts in zip(*chunks, strict=True)]

    def aux(self, x: np.ndarray) -> Any:
        """Give the auxiliary results of all lanes, as one tree."""
        if not self.modes:
            return stack([self._function.lane(lane).aux(row) for lane, row in enumerate(x)])
        arrays = self.joined(lambda *each: self._run([Programs.aux], *each), x)
        return self._function.aux_tree(arrays)
