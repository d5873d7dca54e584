"""Every map between the tree and the solver's vector."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from leafwise._core.leaves import is_array, is_jax_array, is_key, is_numeric, path_text
from leafwise._core.traversal import steps_of
from leafwise._select import covering, free_steps, settings_of
from leafwise._vectors import Chart, Flattened, plan_for
from leafwise.optimize._coordinates import _bounds
from leafwise.optimize._coordinates._checks import check_leaves, check_nodes
from leafwise.optimize._coordinates._embedding import Embedding, Template
from leafwise.optimize._coordinates._ties import tied_leaves
from leafwise.optimize._modes import refuse_transforms

MAX_DENSE = 200
"""Up to this many parameters, a fit works in double precision and may form a Hessian."""
_Leaves = Mapping[int, Any] | None


class Coordinates:
    """The start as a vector `x` in a box, and the way back to the tree.

    Bounds, domains and held entries are one mechanism: each free leaf has a chart, which
    maps a box to that leaf. The *values* are all entries of the leaves that vary.

    Attributes:
        free: The coordinates of the leaves that the solver moves. They make up `x`.
        varying: The free leaves, and those that `tie` computes. They make up the values.
        charts: The chart of each free leaf that has a domain or held entries.
    """

    def __init__(
        self, params: Any, free: Any, bounds: Any, tie: Any, x64: Any, traces: bool = True
    ) -> None:
        refuse_transforms()
        self.template, self.tie, self.x64 = Template(params), tie, x64
        leaves, selected = self.template.leaves, free_steps(params, free)
        self._plan = plan_for(Flattened.of(params), selected, inexact_only=True)
        settings = settings_of(self.template.form, selected)
        self.paths = [setting.path for setting in settings]
        self.tied, computed = tied_leaves(tie, self.template, traces) if tie else ([], [])
        indices = [index for index in self._plan.free if index not in computed]
        named = dict(selected or ())
        check_leaves(self.template, settings, indices, named)
        if self.template.form.classes or any(self.paths[index][1:] for index in indices):
            check_nodes(params, [self.paths[index] for index in indices], named)
        self.varying = Embedding(leaves, sorted({*indices, *self.tied}))
        self.charts: dict[int, Chart] = {
            index: self._plan.chart(index)
            for index in indices
            if settings[index].domain is not None or settings[index].entries is not None
        }
        exact = self.template.exact(leaves)
        starts = {i: self._coordinates(i, exact[i]) for i in indices}
        self.free = Embedding(starts, indices) if self.charts or tie else self.varying
        self.start = self.free.vector(list(starts.values()))
        self.low, self.high = np.full((2, self.start.size), [[-np.inf], [np.inf]])
        self._pairs: dict[Any, Any] = {}
        if bounds is not None or self.charts or any(settings[i].bounds for i in indices):
            self._read_bounds(params, bounds)

    @classmethod
    def of_leaves(cls, params: Any, indices: Any, values: Any, *, is_double: bool) -> Self:
        """Give coordinates that are the `values` of some leaves, to evaluate a function there."""
        refuse_transforms()
        self = cls.__new__(cls)
        self.template, self.tie, self.charts, self.tied = Template(params), None, {}, []
        self.free = self.varying = Embedding(self.template.leaves, indices)
        self.start = np.nan_to_num(np.atleast_2d(values)[0])
        self.low, self.high = np.full((2, self.start.size), [[-np.inf], [np.inf]])
        self.x64, self.prefers_double = None, is_double
        return self

    def _coordinates(self, index: int, leaf: Any) -> Any:
        return self.charts[index].coordinates(leaf) if index in self.charts else leaf

    def _read_bounds(self, params: Any, bounds: Any) -> None:
        try:
            self._pairs = _bounds.pairs_by_place(params, bounds)
            # Bounds on a leaf with a domain are no box in `x`, so `outside` tests them.
            boxes = {i: self._pair(i) for i in self.free.indices if not self._has_domain(i)}
            charts = [self._plan.chart(i, boxes.get(i)) for i in self.free.indices]
        except (TypeError, ValueError) as error:
            error.args = (str(error) + _bounds.scipy_forms(bounds),)
            raise
        self.low = self.free.per_entry(chart.low for chart in charts)
        self.high = self.free.per_entry(chart.high for chart in charts)
        if isinstance(bounds, scipy.optimize.Bounds):
            limits = _bounds.vector_bounds(bounds, self.start.size)
            self.low, self.high = np.clip(limits, self.low, self.high)
            # `x` sorts the keys of a dict. If the start also keeps to the bounds in the order in
            # which the caller wrote it, they may be meant for that order.
            start = self.start[order := self._given_order]
            if np.all((limits[0] <= start) & (start <= limits[1])):
                differs = np.any(limits != limits[:, order], axis=0)
                self._refuse_order("Bounds", differs, "a dict of (low, high) pairs")

    def _has_domain(self, index: int) -> bool:
        return index in self.charts and self.charts[index].domain is not None

    def _pair(self, index: int) -> Any:
        return covering(self._pairs, steps_of(self.paths[index]))

    @functools.cached_property
    def _given_order(self) -> np.ndarray:
        """The entries of `x` in the order in which the caller wrote the dicts."""
        entries, spans = np.arange(self.start.size), self.free.spans
        order = self.template.given_order()
        return np.concatenate([entries[spans[index]] for index in order if index in spans])

    def check_columns(self, matrix: Any, name: str) -> None:
        """Refuse a sparse `matrix` on `x` that may be written for the caller's order."""
        if (columns := matrix.shape[1]) != self.start.size:
            repair = f"Give it {self.start.size}, one per free parameter."
            raise ValueError(f"The matrix of {name} has {columns} columns. {repair}")
        differs = abs(matrix - matrix[:, self._given_order]).sum(axis=0) > 0
        self._refuse_order(f"The matrix of {name}", differs, "a function of the tree")

    def _refuse_order(self, what: str, differs: np.ndarray, other: str) -> None:
        if differs.any():
            at = int(np.argmax(differs))
            raise ValueError(
                f"{what} acts on the vector x, in which the keys of a dict are sorted. So "
                f"entry {at} is for {self.names[at]}, but you wrote the start with "
                f"{self.names[self._given_order[at]]} there. Give {other} instead, or write "
                "the start with sorted keys."
            )

    def check_pairs(self, bounds: Any) -> None:
        """Refuse `bounds` that SciPy's `least_squares` would read in another way."""
        _bounds.refuse_two_readings(bounds, self.start, np.array([self.low, self.high]))

    def starts(self, mapped: Mapping[int, Any], count: int) -> np.ndarray:
        """Give the start of each of `count` fits, whose `mapped` leaves have a batch axis."""
        starts = np.tile(self.start, (count, 1))
        for index in mapped.keys() & self.free.spans.keys():
            own = np.asarray(self._coordinates(index, mapped[index]))
            starts[:, self.free.spans[index]] = Embedding(own, [0]).vector([own], (count,))
        return starts

    def checked_start(self, start: np.ndarray) -> np.ndarray:
        """Give `start`, unless it is not finite or outside the bounds."""
        if not np.isfinite(start).all():
            name = self.first_name(~np.isfinite(start))
            raise ValueError(f"{name} is not finite at the start. Give it a value.")
        # A start that was written as its bound may have been rounded past it.
        inside = np.clip(start, self.low, self.high)
        outside = np.abs(inside - start) > np.finfo(np.float32).eps * np.abs(start)
        if outside.any():
            at = np.argmax(outside)
            raise ValueError(
                f"{self.first_name(outside)} starts at {start[at]:g}, outside its bounds "
                f"[{self.low[at]:g}, {self.high[at]:g}]. Move the start, or widen them."
            )
        return inside

    @functools.cached_property
    def prefers_double(self) -> bool:
        """Whether to work in double precision, if the function can be traced so."""
        if self.x64 is not None:
            return bool(self.x64)
        leaves = (self.template.leaves[index] for index in self.free.indices)
        return self.start.size <= MAX_DENSE or any(
            not is_array(leaf) or jnp.finfo(leaf.dtype).bits > 32 for leaf in leaves
        )

    @functools.cached_property
    def bounded_name(self) -> str | None:
        """The name of an entry that has a bound, if there is one."""
        bounded = np.isfinite(self.low) | np.isfinite(self.high)
        return self.first_name(bounded) if bounded.any() else None

    @functools.cached_property
    def names(self) -> list[str]:
        """A name for each entry of `x`."""
        return self.free.entry_names(
            self.charts[index].names if index in self.charts else self._plan.names(index)
            for index in self.free.indices
        )

    def first_name(self, where: np.ndarray) -> str:
        """Name the first entry of `x` at which `where` holds."""
        return self.names[int(np.argmax(where))] or "the parameter"

    def some_names(self, where: np.ndarray) -> str:
        """Name up to three of the entries of `x` at which `where` holds."""
        entries = np.flatnonzero(where)
        names = ", ".join(self.names[entry] or "the parameter" for entry in entries[:3])
        return names + (f" and {entries.size - 3} more" if entries.size > 3 else "")

    def equivalents(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """Yield other points of the box that give the same tree, as on a domain's edge."""
        for index, chart in self.charts.items():
            span = self.free.spans[index]
            for other in chart.equivalents(x[span]):
                yield np.concatenate([x[: span.start], other, x[span.stop :]])

    def params(self, pieces: Iterable[Any], leaves: list[Any]) -> Any:
        """Give the tree that a function sees, from the coordinates and the other `leaves`."""
        for index, piece in zip(self.free.indices, pieces, strict=True):
            chart = self.charts.get(index)
            leaves[index] = chart.value(piece, leaves[index]) if chart else piece
        tree = self.template.unflatten(leaves)
        return self.tie(tree) if self.tie else tree

    @functools.cached_property
    def varying_names(self) -> list[str]:
        """A name for each value."""
        if self.free is self.varying:
            return self.names
        return self.varying.entry_names(map(self._plan.names, self.varying.indices))

    @functools.cached_property
    def varying_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of the values. The solver knows only those that are entries of `x`."""
        limits = [self._plan.bounds(i, self._pair(i)) for i in self.varying.indices]
        low, high = (self.varying.per_entry(each) for each in zip(*limits, strict=True))
        own = self.sources >= 0
        low[own], high[own] = self.low[self.sources[own]], self.high[self.sources[own]]
        return low, high

    def outside(self, values: np.ndarray) -> np.ndarray:
        """Tell which values break their bounds, beyond rounding."""
        excess = np.abs(np.clip(values, *self.varying_bounds) - values)
        return (excess > 1e-6 * np.abs(values) + 1e-12) & ~self.is_held

    @functools.cached_property
    def is_held(self) -> np.ndarray:
        """Which values `free=` holds."""
        held = {i: ~chart.free for i, chart in self.charts.items() if i not in self.tied}
        return self.varying.per_entry(held.get(i, False) for i in self.varying.indices)

    @functools.cached_property
    def is_tied(self) -> np.ndarray:
        """Which values `tie` computes."""
        return self.varying.per_entry(index in self.tied for index in self.varying.indices)

    def at_edge(self, x: np.ndarray) -> list[str]:
        """Give the paths of the leaves that lie on the edge of their domain."""
        parts = {i: x[self.free.spans[i]] for i in filter(self._has_domain, self.charts)}
        edges = [i for i, part in parts.items() if self.charts[i].is_on_edge(part)]
        return [path_text(self.paths[index]) for index in edges]

    @functools.cached_property
    def sources(self) -> np.ndarray:
        """For each value, the entry of `x` that it is, or else -1."""
        sources = np.full(self.varying.offsets[-1], -1)
        for index, span in self.free.spans.items():
            if index not in self.tied and not self._has_domain(index):
                own = self.varying.spans[index]
                sources[own][~self.is_held[own]] = np.arange(span.start, span.stop)
        return sources

    def _fixed(self, others: _Leaves) -> dict[int, Any]:
        return {
            index: (others or {}).get(index, leaf)
            for index, leaf in enumerate(self.template.leaves)
            if index not in self.varying.spans and is_numeric(leaf) and not is_key(leaf)
        }

    def fixed(self, others: _Leaves = None) -> dict[str, Any]:
        """Give the numeric leaves that don't vary, by path."""
        return {path_text(self.paths[i]): leaf for i, leaf in self._fixed(others).items()}

    def tree(self, values: np.ndarray, others: _Leaves = None) -> Any:
        """Give the tree whose varying leaves hold `values`, and which has these `others`."""
        pairs = zip(self.varying.indices, self.varying.arrays(values), strict=True)
        leaves = {i: self._like(self.template.leaves[i], array) for i, array in pairs}
        leaves.update(others or {})
        return self.template.tree(leaves, leaves.values())

    def error_tree(self, errors: np.ndarray, others: _Leaves = None) -> Any:
        """Give the tree whose varying leaves hold `errors`, and whose other numbers are 0."""
        zeros = {
            index: np.zeros(leaf.shape, leaf.dtype)[()] if is_array(leaf) else type(leaf)()
            for index, leaf in self._fixed(others).items()
        }
        return self.tree(errors, {**(others or {}), **zeros})

    def _like(self, start: Any, array: np.ndarray) -> Any:
        """Give an `array` of doubles the kind, the precision and the place of its `start`."""
        if is_array(start) and not self.x64:
            array = array.astype(start.dtype)
        # Outside its x64 mode, JAX would narrow a double at the first operation.
        is_narrowed = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
        if is_narrowed or not is_jax_array(start):
            return array[()]
        sharding = start.sharding if start.committed else None
        if isinstance(sharding, jax.NamedSharding):
            batch = [None] * (array.ndim - start.ndim)
            sharding = sharding.update(spec=jax.P(*batch, *sharding.spec))
        return jax.device_put(array, sharding)
