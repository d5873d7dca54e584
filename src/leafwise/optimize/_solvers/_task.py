"""One fit's coordinates and traced functions, all in one precision."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_enum
from leafwise._core.traversal import flatten
from leafwise.optimize._coordinates._space import Coordinates
from leafwise.optimize._modes import x64_is_on
from leafwise.optimize._tracing._call import Call, Subject
from leafwise.optimize._tracing._objective import UNSUPPORTED, Objective
from leafwise.optimize._tracing._precision import trace_precisely
from leafwise.optimize._verdict._constraints import Constraints, rule_of
from leafwise.optimize._verdict._judge import Verdict


class Task:
    """Traces the user's functions afresh: in double precision if it should and can."""

    def __init__(
        self,
        function: Any,
        coordinates: Coordinates,
        args: Any,
        *,
        scalar: bool,
        has_aux: bool = False,
        constraints: Sequence[Any] = (),
    ) -> None:
        self.coordinates = space = coordinates

        def trace(widens: bool) -> list[Objective]:
            subject = Subject(space.template, space.free, space.tie, widens)

            def traced(function: Any, args: Any) -> Objective:
                return Objective(Call(function, subject, args, has_aux=False, scalar=False))

            call = Call(function, subject, args, has_aux=has_aux, scalar=scalar)
            self.objective = Objective(call)
            rules = [
                rule_of(c, n, space.start.size, traced) for n, c in enumerate(constraints)
            ]
            self.constraints = Constraints(rules) if rules else None
            self.ties = traced(_varying_leaves(space), ()) if space.tied else None
            sources = [rule.source for rule in rules if isinstance(rule.source, Objective)]
            self.objectives = [self.objective, *sources]
            return self.objectives

        self.widens = trace_precisely(
            trace, space.start, double=space.prefers_double, insist=bool(space.x64)
        )
        self._narrows = self.widens and not (space.x64 or x64_is_on())
        for objective in self.objectives:
            objective.check_data()
        for n, rule in enumerate(self.constraints.rules if self.constraints else ()):
            if not isinstance(rule.source, Objective):
                space.check_order_of_columns(rule.source, f"constraints[{n}]")

    def check_start(self, start: np.ndarray, *, needs_slope: bool) -> None:
        """Refuse a start at which a function is not finite.

        A function that JAX can't differentiate gets finite differences, unless the method
        `needs_slope`.
        """
        space = self.coordinates
        for objective in self.objectives:
            slope = None
            try:
                if (
                    objective.call.scalar
                    or start.size * objective.size <= 1e6
                    or needs_slope
                ):
                    slope = objective.derivative(start)
                else:
                    objective.along(start, start[None])
            except UNSUPPORTED:
                if needs_slope:
                    raise
                objective.differences = objective.eps ** (1 / 3) * np.where(
                    start, np.abs(start), 1
                )
            objective.check_start(start, slope if needs_slope else None, space.first_name)
            objective.trouble = []

    def checked_ties(self, verdict: Verdict) -> Verdict:
        """Fail a solution at which `tie` puts a leaf outside its bounds."""
        if self.ties is None or verdict.reason:
            return verdict
        outside = self.coordinates.outside(self.values(verdict.x))
        if not outside.any():
            return verdict
        name = self.coordinates.varying_names[np.argmax(outside)]
        reason = f"tie= puts {name} outside its bounds. Bound what it is computed from."
        return verdict._replace(reason=reason)

    def values(self, x: np.ndarray) -> np.ndarray:
        """Give the entries of the varying leaves at `x`, which may have leading axes."""
        if self.ties is None:
            return x
        return np.apply_along_axis(self.ties.value, -1, x)

    def tree(self, x: np.ndarray) -> Any:
        """Give the user's tree at `x`."""
        return self.coordinates.tree(self.values(x))

    def aux(self, arrays: Sequence[Any]) -> Any:
        """Give the auxiliary result, in the precision that JAX's global mode has."""
        if self._narrows:
            arrays = [
                jax.device_put(np.asarray(a)) if a.dtype.name.endswith(("64", "128")) else a
                for a in arrays
            ]
        return self.objective.call.aux_tree(arrays)


def _varying_leaves(space: Coordinates) -> Callable[[Any], list[Any]]:
    def leaves_of(tree: Any) -> list[Any]:
        leaves = flatten(tree, is_enum)[0]
        pairs = zip(space.varying.indices, space.varying.is_complex, strict=True)
        return [
            jax.lax.complex(leaves[i], 0 * leaves[i])
            if both and not np.iscomplexobj(leaves[i])
            else leaves[i]
            for i, both in pairs
        ]

    return leaves_of
