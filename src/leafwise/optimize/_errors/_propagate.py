"""Carry the errors of the parameters over to any function of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_inexact, is_key, is_numeric
from leafwise.optimize._coordinates._embedding import Embedding, Template
from leafwise.optimize._errors._covariance import Deferred, Dense, Sparse
from leafwise.optimize._modes import solver_modes, standard_promotion, unjitted
from leafwise.optimize._tracing._call import Arguments, Call, Subject
from leafwise.optimize._tracing._data import check_plain
from leafwise.optimize._tracing._lanes import Lanes, derivatives
from leafwise.optimize._tracing._objective import Objective
from leafwise.optimize._tracing._precision import trace_precisely


@dataclasses.dataclass(frozen=True)
class Spread:
    """The varying leaves of a solution and their errors, without any of the user's functions.

    Attributes:
        indices: The positions of those leaves in the tree.
        names: A name for each of their entries.
        sources: For each entry, the entry of `x` that it is, or -1 if it is tied.
        values: The entries, as doubles.
        slopes: Their derivatives by `x`, if some are tied.
        is_absolute: Whether the size of the noise was given, and not estimated.
    """

    indices: tuple[int, ...]
    names: list[str]
    sources: np.ndarray
    values: np.ndarray
    slopes: np.ndarray | None
    covariance: Deferred | None
    is_double: bool
    is_absolute: bool

    def errors(self, slopes: np.ndarray | None = None) -> np.ndarray:
        """Give the errors of the entries, or of quantities with these `slopes` by the entries."""
        if self.covariance is None:
            return np.full(self.values.shape, np.nan)
        if self.slopes is not None:
            slopes = self.slopes if slopes is None else slopes @ self.slopes
        with np.errstate(all="ignore"):
            return self.covariance.value.errors(slopes)

    def of_x(self) -> np.ndarray:
        """Give the errors of `x` itself."""
        return dataclasses.replace(self, slopes=None).errors()

    def as_plain(self) -> dict[str, Any]:
        """Give plain data, so that a stored result names no private class."""
        covariance = self.covariance and vars(self.covariance.value)
        return {**vars(self), "covariance": covariance}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Spread":
        """Undo `as_plain`."""
        if fields := plain["covariance"]:
            covariance = (Sparse if "jacobian" in fields else Dense)(**fields)
            plain = {**plain, "covariance": Deferred(lambda: covariance)}
        return cls(**plain)


@solver_modes()
def propagated(
    spread: Spread, params: Any, function: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[Any, Any]:
    """Give the value of `function(params, *args)`, and its standard error to first order."""
    if not callable(function):
        raise TypeError(
            f"propagate takes a function of the parameters first; got {function!r}."
        )
    batch = spread.values.shape[:-1]
    lanes = Lanes([params], [0], ["params"]) if batch else None
    template = Template(lanes.first[0] if lanes else params)
    embedding = Embedding(template.leaves, spread.indices)
    results: list[tuple[Template, dict[int, Any]]] = []
    objectives: list[Objective] = []

    def numbers(params: Any, function: Any, args: Any, *_: None) -> list[Any]:
        result = Template(function(params, *args))
        arrays = {
            index: jnp.asarray(leaf)
            for index, leaf in enumerate(result.leaves)
            if is_numeric(leaf) and not is_key(leaf)
        }
        result.leaves = [
            np.zeros(arrays[i].shape, arrays[i].dtype) if i in arrays else leaf
            for i, leaf in enumerate(result.leaves)
        ]
        results.append((result, dict.fromkeys(arrays)))
        with standard_promotion():
            return [each if is_inexact(each) else each * 1.0 for each in arrays.values()]

    def trace(widens: bool) -> list[Objective]:
        subject = Subject(template, embedding, None, widens)
        call = Call(
            numbers,
            subject,
            Arguments(unjitted(function), args),
            has_aux=False,
            scalar=False,
        )
        objectives[:] = [Objective(call)]
        return objectives

    first = spread.values[(0,) * len(batch)]
    widens = trace_precisely(trace, first, double=spread.is_double, insist=False)
    [objective], (result, indices) = objectives, results[-1]
    if lanes:
        inputs = lanes.inputs(objective, widens)
        values, slopes = derivatives(objective, inputs, spread.values)
    else:
        slopes, values = objective.derivative(first), objective.value(first)
    given = Template(args)
    check_plain(given.leaves, functools.partial(given.name, "args"))
    outputs = Embedding(result.leaves, list(indices))

    def tree(vector: np.ndarray) -> Any:
        arrays = zip(outputs.arrays(np.asarray(vector, float)), indices, strict=True)
        return result.tree(
            indices,
            [
                (a if is_inexact(result.leaves[i]) else a.astype(result.leaves[i].dtype))[
                    ()
                ]
                for a, i in arrays
            ],
        )

    return tree(values), tree(spread.errors(np.asarray(slopes, float)))
