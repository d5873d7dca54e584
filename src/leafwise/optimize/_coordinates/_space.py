"""Every map between the tree and the solver's vector: leaves, names, bounds and ties."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from leafwise._core.leaves import is_array, is_inexact, is_key, is_numeric, path_text
from leafwise._core.support import warn
from leafwise._core.traversal import steps_of
from leafwise._select import free_steps
from leafwise._vectors import Flattened, Plan, plan_for
from leafwise.optimize._coordinates._bounds import bounds_of, start_within
from leafwise.optimize._coordinates._doubles import fitted, in_double, remember
from leafwise.optimize._coordinates._embedding import Embedding, Template
from leafwise.optimize._coordinates._slips import check_parameters
from leafwise.optimize._coordinates._ties import tied_leaves
from leafwise.optimize._modes import unjitted, x64_is_on


class Coordinates:
    """A start and its bounds as vectors, and the way back to the tree.

    Attributes:
        free: The leaves that the solver moves. They make up `x`.
        varying: The free leaves, and those that `tie` computes from them.
        prefers_double: Whether to try double precision.
    """

    def __init__(
        self,
        params: Any,
        free: Any,
        bounds: Any,
        tie: Callable[[Any], Any] | None,
        x64: bool | None,
    ) -> None:
        self.template, self.tie, self.x64 = Template(params), unjitted(tie), x64
        flattened, selected = Flattened.of(params), free_steps(params, free)
        self.plan = self._varying_plan = plan_for(flattened, selected, inexact_only=True)
        leaves = self.template.leaves
        self.tied: list[int] = []
        if self.tie is not None:
            self.tied, computed = tied_leaves(self.tie, self.template)
            chosen = set(self.plan.free)
            self._varying_plan = self._plan_of(flattened, chosen | set(self.tied))
            self.plan = self._plan_of(flattened, chosen - set(computed))
        check_parameters(params, self.template, self.plan, selected)
        self.free = Embedding(leaves, self.plan.free)
        self.varying = Embedding(leaves, self._varying_plan.free) if tie else self.free
        starts = [fitted(leaves[index]) for index in self.free.indices]
        self.prefers_double = any(map(_is_double, starts)) if x64 is None else bool(x64)
        self.low, self.high = bounds_of(params, bounds, self.plan, self.free)
        self._given_bounds = params, bounds
        self.start = self.free.vector(
            list(map(in_double, starts)) if self.prefers_double else starts
        )
        if isinstance(bounds, scipy.optimize.Bounds):
            self._check_order_of_bounds()

    def _given_order(self) -> np.ndarray:
        """Give the entries of `x` in the order in which the caller wrote the dicts."""
        entries, spans = np.arange(self.start.size), self.free.spans
        order = self.template.given_order() or spans
        return np.concatenate([entries[spans[index]] for index in order if index in spans])

    def _check_order_of_bounds(self) -> None:
        order, limits = self._given_order(), np.array([self.low, self.high])
        start = self.start[order]
        if np.all((self.low <= start) & (start <= self.high)):
            differs = np.any(limits != limits[:, order], axis=0)
            self._warn_of_order("Bounds", differs, "a dict of (low, high) pairs")

    def check_order_of_columns(self, matrix: Any, name: str) -> None:
        """Warn if a sparse `matrix` on `x` may have been written for the caller's order."""
        differs = abs(matrix - matrix[:, self._given_order()]).sum(axis=0) > 0
        self._warn_of_order(f"The matrix of {name}", differs, "a function of the tree")

    def _warn_of_order(self, what: str, differs: np.ndarray, other: str) -> None:
        if differs.any():
            at = int(np.argmax(differs))
            warn(
                f"{what} acts on the vector x, in which the keys of a dict are sorted. So "
                f"entry {at} is for {self.names[at]}, and not for "
                f"{self.names[self._given_order()[at]]}, as you wrote the start. Give "
                f"{other} instead, or write the start with sorted keys."
            )

    def _plan_of(self, flattened: Flattened, indices: set[int]) -> Plan:
        steps = frozenset(steps_of(self.plan.settings[index].path) for index in indices)
        return plan_for(flattened, steps, inexact_only=True)

    def checked_start(self, start: np.ndarray) -> np.ndarray:
        """Refuse a start that is not finite, or outside the bounds."""
        eps = max(float(jnp.finfo(dtype).eps) for dtype in set(self.plan.buffer.dtypes))
        return start_within(start, self.low, self.high, eps, self.first_name)

    @functools.cached_property
    def bounded_name(self) -> str | None:
        """The name of an entry that has a bound, if there is one."""
        bounded = np.isfinite(self.low) | np.isfinite(self.high)
        return self.first_name(bounded) if bounded.any() else None

    @functools.cached_property
    def names(self) -> list[str]:
        """A name for each entry of `x`."""
        return _names(self.plan, self.free)

    @functools.cached_property
    def varying_names(self) -> list[str]:
        """A name for each entry of the varying leaves."""
        return _names(self._varying_plan, self.varying) if self.tied else self.names

    @functools.cached_property
    def varying_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of the varying leaves. The solver knows only those of the free ones."""
        params, bounds = self._given_bounds
        return bounds_of(params, bounds, self._varying_plan, self.varying, by_vector=False)

    def outside(self, values: np.ndarray) -> np.ndarray:
        """Tell which entries of the varying leaves break their bounds, beyond rounding."""
        return (
            np.abs(np.clip(values, *self.varying_bounds) - values)
            > 1e-6 * np.abs(values) + 1e-12
        )

    def first_name(self, where: np.ndarray) -> str:
        """Name the first entry of `x` at which `where` holds."""
        return self.names[int(np.argmax(where))] or "the parameter"

    @functools.cached_property
    def sources(self) -> np.ndarray:
        """For each varying entry, the entry of `x` that it is, or -1 if it is tied."""
        sources = np.full(self.varying.offsets[-1], -1)
        for index in self.free.spans.keys() - set(self.tied):
            span = self.free.spans[index]
            sources[self.varying.spans[index]] = np.arange(span.start, span.stop)
        return sources

    def fixed(self, replaced: dict[int, Any]) -> dict[str, Any]:
        """Give the numeric leaves that don't vary, by path."""
        return {
            path_text(self.plan.settings[index].path): replaced.get(
                index, self.template.leaves[index]
            )
            for index in self._fixed_indices()
        }

    def _fixed_indices(self) -> list[int]:
        return [
            index
            for index, leaf in enumerate(self.template.leaves)
            if index not in self.varying.spans and is_numeric(leaf) and not is_key(leaf)
        ]

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """Give `x` as the tree will hold it."""
        dtypes = self.plan.buffer.dtypes
        if self.x64:
            return x
        if len(set(dtypes)) == 1:
            return x.astype(jnp.finfo(dtypes[0]).dtype).astype(float)
        arrays = zip(self.free.arrays(x), dtypes, strict=True)
        return self.free.vector([a.astype(dtype) for a, dtype in arrays], x.shape[:-1])

    def tree(
        self,
        values: np.ndarray,
        others: dict[int, Any] | None = None,
        *,
        is_double: bool = False,
    ) -> Any:
        """Give the tree whose varying leaves hold `values`. The rest are the user's own."""
        others = others or {}
        typed = self._typed(values)
        if is_double and not self.x64:
            remember(typed, self.varying.arrays(values))
        leaves = [*typed, *others.values()]
        return self.template.tree((*self.varying.indices, *others), leaves)

    def error_tree(self, errors: np.ndarray, held: dict[int, Any]) -> Any:
        """Give the tree whose varying leaves hold `errors`, and whose other numbers are 0."""
        batch, leaves = errors.shape[:-1], self.template.leaves
        zeros = {
            index: np.zeros(
                batch + np.shape(leaves[index]),
                getattr(leaves[index], "dtype", type(leaves[index])),
            )
            if index in held or is_array(leaves[index])
            else type(leaves[index])()
            for index in self._fixed_indices()
        }
        return self.tree(errors, held | zeros)

    def _typed(self, values: np.ndarray) -> Sequence[Any]:
        plan, batch = self._varying_plan, values.shape[:-1]
        if self.x64:
            arrays = self.varying.arrays(values)
            # Outside x64, JAX would narrow its own arrays at the first operation.
            return (
                plan.placed(jax.device_put(arrays), len(batch)) if x64_is_on() else arrays
            )
        if any(self.varying.is_complex):
            parts = [each.reshape(*batch, -1) for each in self.varying.arrays(values)]
            values = np.concatenate(parts, axis=-1)
        return plan.placed(plan.buffer.split(values.astype(plan.buffer.dtype)), len(batch))


def _is_double(leaf: Any) -> bool:
    return not is_array(leaf) or (is_inexact(leaf) and jnp.finfo(leaf.dtype).bits > 32)


def _names(plan: Plan, embedding: Embedding) -> list[str]:
    return [
        name + part
        for index, both in zip(embedding.indices, embedding.is_complex, strict=True)
        for name in plan.names(index)
        for part in ((".real", ".imag") if both else ("",))
    ]
