"""The result of a fit."""

import numpy as np
import scipy.optimize

from leafwise._core import describe, is_key, is_numeric, path_text
from leafwise._text import pretty, table
from leafwise.optimize._objective import Objective

_LISTED_ELEMENTS = 16


class FitResult(scipy.optimize.OptimizeResult):  # type: ignore[misc]
    """SciPy's `OptimizeResult`, with the solution as a tree.

    Attributes:
        params: The solution, as a tree like the start.
        names: A name for each entry of `x`.
        bounds: The low and the high bound of each entry of `x`.
        fixed: The numeric leaves that were not optimized, by path.
        aux: With `has_aux`, the auxiliary result at the solution.
        cov: From `least_squares`, the covariance of `x`.
        stderr: From `least_squares`, the standard errors, as a tree like `params`.
    """

    def summary(self) -> str:
        """Give a table of each parameter's name, value and error, and whether it is held."""
        low, high = self.bounds
        errors = np.sqrt(np.diag(self["cov"])) if "cov" in self else None
        # Interior methods end near a bound, not on it.
        reach = 1e-6 * np.minimum(np.maximum(np.abs(self.x), 1e-3), high - low)
        rows = [["name", "value", "error", "note"]]
        for n, (name, value) in enumerate(zip(self.names, self.x, strict=True)):
            note = "at lower bound" if value - low[n] <= reach[n] else ""
            note = "at upper bound" if high[n] - value <= reach[n] else note
            error = "" if errors is None else f"{errors[n]:.2g}"
            text = f"{value:.{6 if errors is None else _digits(value, errors[n])}g}"
            rows.append(
                [name or "params", text, error, "fixed" if low[n] == high[n] else note]
            )
        for path, leaf in self.fixed.items():
            if np.size(leaf) > _LISTED_ELEMENTS:
                rows.append([path, describe(leaf), "", "fixed"])
                continue
            for at, value in np.ndenumerate(np.asarray(leaf)):
                index = f"[{','.join(map(str, at))}]" if at else ""
                rows.append([path + index, f"{value.item():.6g}", "", "fixed"])
        outcome = "converged" if self.success else "NOT converged"
        return table(
            rows, right={1, 2}, footer=f"{outcome}: {' '.join(str(self.message).split())}"
        )

    def __repr__(self) -> str:
        # SciPy's printer would take the trees apart, and fails on JAX arrays.
        trees = {k: pretty(v) for k, v in self.items() if k in ("params", "stderr", "aux")}
        shown = {k: v for k, v in self.items() if k not in ("names", "bounds", "fixed")}
        return repr(scipy.optimize.OptimizeResult(shown | trees))


def _digits(value: float, error: float) -> int:
    """Give the number of digits that reach the error's second one, from 6 to 15."""
    if not (value and 0 < error < np.inf):
        return 6
    return int(np.clip(np.log10(abs(value) / error) + 3, 6, 15))


def fit_result(found: scipy.optimize.OptimizeResult, objective: Objective) -> FitResult:
    """Add the tree, and what `summary` needs, to SciPy's result."""
    space = objective.space
    result = FitResult(found)
    result.x = np.atleast_1d(found.x)
    free = set(space.plan.free)
    result.update(
        params=space.tree(result.x),
        names=space.names,
        bounds=(space.low, space.high),
        fixed={
            path_text(space.plan.settings[index].path): leaf
            for index, leaf in enumerate(space.original)
            if index not in free and is_numeric(leaf) and not is_key(leaf)
        },
    )
    if objective.has_aux:
        result.aux = objective.outputs(result.x)[1]
    return result
