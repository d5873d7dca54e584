"""Run one traced function over many lanes, in chunks of bounded memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._batch import is_axis
from leafwise._core.leaves import is_array, is_enum
from leafwise._core.traversal import flatten, steps_of
from leafwise._select import covering, prefix_places
from leafwise._text import brief
from leafwise.optimize._coordinates._doubles import fitted
from leafwise.optimize._coordinates._embedding import Template
from leafwise.optimize._tracing._data import as_input, check_resolution
from leafwise.optimize._tracing._derivatives import Programs
from leafwise.optimize._tracing._objective import UNSUPPORTED, Objective

# A chunk's Jacobians should stay in the cache, and every lane waits for the slowest.
_ENTRIES_PER_CHUNK = 1 << 17
_MAX_LANES = 128


def axes_of(tree: Any, in_axes: Any, name: str) -> dict[int, int]:
    """Give the mapped axis of each leaf that a prefix tree of axes covers, by its position."""
    if in_axes is None:
        return {}
    found = prefix_places(tree, in_axes, is_axis, "axes", partial=True)
    settings, axes = {steps_of(place.path): int(axis) for place, axis in found}, {}
    leaves, form = flatten(tree, is_enum)
    for index, (path, leaf) in enumerate(zip(form.paths(), leaves, strict=True)):
        axis = covering(settings, steps_of(path))
        if axis is None or not (
            is_array(leaf) or is_enum(leaf) or isinstance(leaf, (float, complex))
        ):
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


def lanes_first(leaf: Any, axis: int) -> Any:
    """Move the mapped axis of a leaf to the front."""
    return jax.tree.map(
        lambda a: (
            a
            if not axis
            else (jnp if isinstance(a, jax.Array) else np).moveaxis(a, axis, 0)
        ),
        leaf,
    )


def _largest_lane(array: Any) -> int:
    sizes = np.abs(np.asarray(array, float)).reshape(len(array), -1)
    return int(np.fmax.reduce(sizes, axis=1, initial=0).argmax())


def _sample(leaf: Any) -> Any:
    """Give one lane to trace with. Whether integers become floats depends on their size."""
    is_integer = is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
    return pick(leaf, _largest_lane(leaf) if is_integer else 0)


class Lanes:
    """The mapped leaves of the trees of a call, each with the lanes on its first axis.

    Attributes:
        first: Each tree with one lane of its mapped leaves, for the trace.
        mapped: For each tree, its mapped leaves by position.
    """

    def __init__(
        self, trees: Sequence[Any], in_axes: Sequence[Any], names: Sequence[str]
    ) -> None:
        self.first: list[Any] = []
        self.mapped: list[dict[int, Any]] = []
        self._sizes: list[int] = []
        counts: dict[int, str] = {}
        for tree, axes, name in zip(trees, in_axes, names, strict=True):
            template = Template(tree)
            self._sizes.append(len(template.leaves))
            mapped = {
                index: lanes_first(fitted(template.leaves[index]), axis)
                for index, axis in axes_of(tree, axes, name).items()
            }
            for index, leaf in mapped.items():
                if (count := len(jax.tree.leaves(leaf)[0])) not in counts:
                    counts[count] = template.name(name, index)
            if len(counts) > 1 or 0 in counts:
                sizes = ", and ".join(f"{where} has {n}" for n, where in counts.items())
                raise ValueError(
                    f"in_axes needs the same number of fits, at least 1, everywhere: {sizes}."
                )
            self.mapped.append(mapped)
            self.first.append(
                template.tree(mapped, map(_sample, mapped.values())) if mapped else tree
            )
        if not counts:
            raise ValueError(
                "in_axes maps no array. Give an axis for one, or leave in_axes out."
            )
        [self.count] = counts

    def inputs(self, objective: Objective, widens: bool) -> dict[int, Any]:
        """Give the mapped inputs of a call on `first`, whose later trees are the `args`."""
        call = objective.call
        in_args: dict[int, Any] = {}
        offset = call.argument_leaves - sum(self._sizes[1:])
        for mapped, size in zip(self.mapped[1:], self._sizes[1:], strict=True):
            in_args |= {offset + index: leaf for index, leaf in mapped.items()}
            offset += size
        sources = self.mapped[0], in_args
        with jax.enable_x64(objective.x64):
            return {
                number: _like(
                    call.inputs[number], sources[which][index], widens, call.namer(number)
                )
                for number, (which, index) in enumerate(call.places)
                if index in sources[which]
            }


def _like(first: Any, leaf: Any, widens: bool, name: Callable[[], str]) -> Any:
    """Give a mapped leaf the dtype in which its `first` lane was traced."""
    if (
        is_array(leaf)
        and jnp.issubdtype(leaf.dtype, jnp.integer)
        and first.dtype.kind == "f"
    ):
        return np.asarray(leaf, first.dtype)
    is_rounded = is_array(leaf) and leaf.dtype == np.float64 and first.dtype != np.float64
    if is_rounded and (lane := _largest_lane(leaf)):  # The trace has checked lane 0.
        check_resolution(leaf[lane], lambda: f"In lane {lane}, {name()}")
    leaf = as_input(leaf, widens, name)
    return (
        leaf.astype(first.dtype) if is_array(leaf) and leaf.dtype != first.dtype else leaf
    )


def pick(tree: Any, lanes: Any) -> Any:
    """Give some lanes of every array in `tree`."""
    return jax.tree.map(lambda array: array[lanes, ...], tree)


def one_lane(objective: Objective, inputs: dict[int, Any], lane: int) -> Objective:
    """Give the function of a single lane."""
    with jax.enable_x64(objective.x64):
        own = pick(inputs, lane)
    return objective.with_inputs(
        [own.get(n, each) for n, each in enumerate(objective.call.inputs)]
    )


def in_chunks(
    objective: Objective,
    kind: Hashable,
    program: Callable[..., Sequence[Any]],
    inputs: dict[int, Any],
    x: np.ndarray,
    *shared: Any,
) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """Yield some lanes, and the arrays of `program(programs, x, *shared)` for them."""
    call, count = objective.call, len(x)
    width = int(np.clip(_ENTRIES_PER_CHUNK // (objective.size * x.shape[1]), 1, _MAX_LANES))
    width = min(width, 1 << (count - 1).bit_length())
    common = {n: each for n, each in enumerate(call.inputs) if n not in inputs}

    def mapped(constants: Any, common: Any, own: Any, x: Any, *shared: Any) -> Any:
        def lane(own: Any, x: Any) -> Any:
            merged = [(own | common)[n] for n in range(len(call.inputs))]
            programs: Programs = call.programs(constants, merged)
            return program(programs, x, *shared)

        return jax.vmap(lane)(own, x)

    run = None
    for first in range(0, count, width):
        # The last chunk is filled up, so that one compiled shape serves all.
        lanes = np.minimum(np.arange(first, first + width), count - 1)
        with jax.enable_x64(objective.x64):
            common = jax.device_put(common) if run is None else common
            arguments = (
                common,
                pick(inputs, lanes),
                x[lanes].astype(call.buffer.dtype),
                *shared,
            )
            run = run or objective.compile((kind, tuple(inputs)), mapped, *arguments)
            results = run(*arguments)
            used = min(width, count - first)
            results = [
                a[:used]
                if jnp.issubdtype(a.dtype, jax.dtypes.extended)
                else np.asarray(a)[:used]
                for a in results
            ]
        yield lanes[:used], results


def over_lanes(
    objective: Objective, name: str, inputs: dict[int, Any], x: np.ndarray
) -> list[Any]:
    """Give the arrays of one of the `Programs` for all lanes."""
    chunks = [
        arrays
        for _, arrays in in_chunks(
            objective, name, lambda each, x: getattr(each, name)(x), inputs, x
        )
    ]
    return [
        (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)
        for parts in zip(*chunks, strict=True)
    ]


def derivatives(
    objective: Objective, inputs: dict[int, Any], x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give each lane's value and derivative, as `Objective.both` would."""
    try:
        arrays = over_lanes(objective, objective.modes[0], inputs, x)
    except UNSUPPORTED:
        arrays = over_lanes(objective, objective.modes[1], inputs, x)
    values, slopes = (np.asarray(each, float) for each in arrays)
    # Only a single lane can mend the NaN of a chain rule that met 0 times infinity.
    is_mendable = np.isfinite(values).all(axis=1) & ~np.isfinite(slopes.sum(axis=(1, 2)))
    for lane in np.flatnonzero(is_mendable & np.isfinite(x).all(axis=1)).tolist():
        slopes[lane] = one_lane(objective, inputs, lane).derivative(x[lane])
    return values, slopes
