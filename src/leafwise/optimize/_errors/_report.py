"""The summary of a fit, as a table that can be pasted into a report."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special

from leafwise._core.leaves import describe
from leafwise._text import Table, table
from leafwise.optimize._errors._spread import Spread

_LISTED_ELEMENTS = 16
_STRONG_CORRELATION = 0.5
_LISTED_CORRELATIONS = 10


def report(fit: Any, spread: Spread | None) -> Table:
    """Give the table. A result that release 0.1 stored has no `spread`."""
    has_spread = spread is not None
    if spread is None:
        spread = Spread((), fit.names, np.arange(fit.x.size), fit.x, None, None, True, True)
    errors = (
        spread.errors() if has_spread or "cov" not in fit else np.sqrt(np.diag(fit.cov))
    )
    names = [name or "params" for name in spread.names]
    if errors.ndim > 1:
        return _of_batch(fit, names, spread.values, errors)
    is_tied = (spread.sources < 0) & spread.is_tied
    is_held = np.broadcast_to(spread.is_held, errors.shape)
    rows = [["name", "value", "error", "note"]]
    for n, (value, error) in enumerate(zip(spread.values, errors, strict=True)):
        note = (
            "tied"
            if is_tied[n]
            else "fixed"
            if is_held[n]
            else _note(fit, spread, n, error)
        )
        shown = "" if np.isnan(error) or note == "fixed" else f"{error:.2g}"
        rows.append([names[n], _rounded(value, error), shown, note])
    rows += _fixed_rows(fit.fixed)
    outcome = "converged" if fit.success else "NOT converged"
    lines = [
        *_goodness(fit, spread if has_spread else None),
        *_correlations(fit, spread, np.where(is_tied, np.nan, errors)),
        *(f"{_printable(path)} is at the edge of its domain" for path in spread.edges),
        f"{outcome}: {' '.join(str(fit.message).split())}",
    ]
    return table(rows, right={1, 2}, footer="\n".join(lines))


def _rounded(value: float, error: float) -> str:
    """Give the digits that reach the error's second one: at least 6, and at most 15."""
    is_known = value and np.isfinite(value) and 0 < error < np.inf
    digits = int(np.clip(np.log10(abs(value) / error) + 3, 6, 15)) if is_known else 6
    return f"{value:.{digits}g}"


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)[1:-1]


def _note(fit: Any, spread: Spread, entry: int, error: float) -> str:
    value, source = spread.values[entry], spread.sources[entry]
    low, high = (side[source] for side in fit.bounds) if source >= 0 else (-np.inf, np.inf)
    if low == high:
        return "fixed"
    reach = 1e-4 * min(error, high - low) if np.isfinite(error) else 0.0
    if min(value - low, high - value) <= reach:
        return f"at {'lower' if value - low < high - value else 'upper'} bound"
    if np.isnan(error) and spread.covariance:
        return "at bound"
    return "not determined" if error == np.inf else ""


def _fixed_rows(fixed: dict[str, Any]) -> Iterator[list[str]]:
    for path, leaf in fixed.items():
        if np.size(leaf) > _LISTED_ELEMENTS:
            yield [path, describe(leaf), "", "fixed"]
            continue
        for at, value in np.ndenumerate(np.asarray(leaf)):
            index = f"[{','.join(map(str, at))}]" if at else ""
            yield [path + index, f"{value.item():.6g}", "", "fixed"]


def _goodness(fit: Any, spread: Spread | None) -> Iterator[str]:
    if spread and "dof" in fit:
        line = f"chi2 = {fit.chi2:.6g} for {fit.dof} degrees of freedom"
        if fit.dof > 0:
            line += f", chi2/dof = {fit.chi2 / fit.dof:.3g}"
            # With outliers, chi2 does not follow its distribution.
            if spread.is_absolute and not spread.is_robust:
                line += f", p = {scipy.special.chdtrc(fit.dof, fit.chi2):.2g}"
        yield line
        if spread.is_robust:
            yield "errors are by Huber's formula for a robust loss"
        elif not spread.is_absolute:
            yield "errors are scaled to the scatter of the residuals"
    elif not np.ndim(fit.get("fun", ())):
        yield f"loss = {fit.fun:.10g}"
    if criteria := [f"{key} = {fit[key]:.6g}" for key in ("aic", "bic") if key in fit]:
        yield ", ".join(criteria)


def _correlations(fit: Any, spread: Spread, errors: np.ndarray) -> Iterator[str]:
    """List the strong correlations of the values that have finite `errors`."""
    if "cov" not in fit:
        return
    covariance = np.nan_to_num(fit.cov, posinf=0)
    if spread.slopes is not None:
        covariance = spread.slopes @ covariance @ spread.slopes.T
    with np.errstate(all="ignore"):
        matrix = np.nan_to_num(covariance / errors / errors[:, None], posinf=0, neginf=0)
    rows, columns = np.nonzero(np.triu(np.abs(matrix) >= _STRONG_CORRELATION, 1))
    order = np.argsort(-np.abs(matrix[rows, columns]), kind="stable")
    for n in order[:_LISTED_CORRELATIONS]:
        pair = ", ".join(_printable(spread.names[at[n]]) for at in (rows, columns))
        yield f"correlation({pair}) = {matrix[rows[n], columns[n]]:+.3f}"
    if order.size > _LISTED_CORRELATIONS:
        yield f"and {order.size - _LISTED_CORRELATIONS} more strong correlations"


def _of_batch(fit: Any, names: list[str], values: np.ndarray, errors: np.ndarray) -> Table:
    good, rows = fit.success, [["name", "median", "scatter", "median error"]]
    lines = [f"{good.sum()} of {good.size} fits converged"]
    if good.any():
        # Half the central 68% is the standard deviation, without the pull of a few wild fits.
        low, middle, high = np.quantile(values[good], [0.1587, 0.5, 0.8413], axis=0)
        columns = names, middle, (high - low) / 2, np.median(errors[good], axis=0)
        for name, value, scatter, error in zip(*columns, strict=True):
            rows.append([name, _rounded(value, error), f"{scatter:.2g}", f"{error:.2g}"])
        reduced = fit.chi2[good] / np.maximum(fit.dof[good], 1)
        lines.append(f"median chi2/dof = {np.median(reduced):.3g}")
    if not good.all():
        lines.append(
            f"lane {np.argmin(good)} NOT converged: {fit.message[np.argmin(good)]}"
        )
    return table(rows, right={1, 2, 3}, footer="\n".join(lines))
