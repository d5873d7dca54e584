"""The summary of a fit, as a table that can be pasted into a report."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special

from leafwise._core.leaves import describe
from leafwise._text import Table, table
from leafwise.optimize._errors._covariance import inverse
from leafwise.optimize._errors._spread import Spread

_LISTED_ELEMENTS = 16
_STRONG_CORRELATION = 0.5
_LISTED_CORRELATIONS = 10


@np.errstate(all="ignore")
def report(fit: Any, spread: Spread | None) -> Table:
    """Give the table. A result that release 0.1 stored has no `spread`."""
    spread = spread or Spread((), fit.names, np.arange(fit.x.size), fit.x)
    errors = spread.errors()
    if "cov" in fit and not spread.covariance:
        errors = np.sqrt(fit.cov.diagonal())
    if errors.ndim > 1:
        return _of_batch(fit, spread, errors)
    rows, notes = [["name", "value", "error", "note"]], _notes(fit, spread, errors)
    if not fit.success:  # Errors and correlations hold at a minimum only.
        errors = np.nan * errors
    columns = spread.names, spread.values, errors, notes
    for name, value, error, note in zip(*columns, strict=True):
        shown = "" if np.isnan(error) or note == "fixed" else f"{error:.2g}"
        rows.append([name or "params", _rounded(value, error), shown, note])
    outcome = "converged" if fit.success else "NOT converged"
    lines = [
        *_goodness(fit, spread),
        *(_correlations(fit, spread, errors, notes) if "cov" in fit else ()),
        *(f"{path} is at the edge of its domain" for path in spread.edges),
        f"{outcome}: {' '.join(str(fit.message).split())}",
    ]
    footer = "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)
    return table([*rows, *_fixed_rows(fit.fixed)], right={1, 2}, footer=footer)


def _rounded(value: float, error: float) -> str:
    """Give the digits that reach the error's second one: at least 6, and at most 15."""
    is_known = value and np.isfinite(value) and 0 < error < np.inf
    digits = int(np.clip(np.log10(abs(value) / error) + 3, 6, 15)) if is_known else 6
    return f"{value:.{digits}g}"


def _notes(fit: Any, spread: Spread, errors: np.ndarray) -> list[str]:
    # The appended bound is for a value that is no entry of x, whose source is -1.
    low = np.append(fit.bounds[0], -np.inf)[spread.sources]
    high = np.append(fit.bounds[1], np.inf)[spread.sources]
    reach = np.where(np.isfinite(errors), 1e-4 * np.minimum(errors, high - low), 0)
    cases = {
        "tied": (spread.sources < 0) & spread.is_tied,
        "fixed": (low == high) | spread.is_held,
        "at bound": np.isnan(errors) & bool(spread.covariance),
        "at lower bound": spread.values - low <= reach,
        "at upper bound": high - spread.values <= reach,
        "not determined": errors == np.inf,
    }
    return np.select(list(cases.values()), list(cases), "").tolist()


def _fixed_rows(fixed: dict[str, Any]) -> Iterator[list[str]]:
    for path, leaf in fixed.items():
        if np.size(leaf) > _LISTED_ELEMENTS:
            yield [path, describe(leaf), "", "fixed"]
            continue
        for at, value in np.ndenumerate(np.asarray(leaf)):
            index = f"[{','.join(map(str, at))}]" if at else ""
            yield [path + index, f"{value.item():.6g}", "", "fixed"]


def _goodness(fit: Any, spread: Spread) -> Iterator[str]:
    if spread.covariance and "dof" in fit:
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


def _correlations(fit: Any, spread: Spread, errors: Any, notes: Any) -> Iterator[str]:
    """List the strong correlations of the values that have finite errors and are not tied."""
    covariance = np.nan_to_num(fit.cov, posinf=0)
    if spread.slopes is not None:
        covariance = spread.slopes @ covariance @ spread.slopes.T
    weights = inverse(errors) * np.not_equal(notes, "tied")
    matrix = covariance * weights * weights[:, None]
    rows, columns = np.nonzero(np.triu(np.abs(matrix) >= _STRONG_CORRELATION, 1))
    order = np.argsort(-np.abs(matrix[rows, columns]), kind="stable")
    for n in order[:_LISTED_CORRELATIONS]:
        pair = ", ".join(spread.names[at[n]] for at in (rows, columns))
        yield f"correlation({pair}) = {matrix[rows[n], columns[n]]:+.3f}"
    if order.size > _LISTED_CORRELATIONS:
        yield f"and {order.size - _LISTED_CORRELATIONS} more strong correlations"


def _of_batch(fit: Any, spread: Spread, errors: np.ndarray) -> Table:
    good, rows = fit.success, [["name", "median", "scatter", "median error"]]
    lines = [f"{good.sum()} of {good.size} fits converged"]
    if good.any():
        # Half the central 68% is the standard deviation, without the pull of a few wild fits.
        low, middle, high = np.quantile(spread.values[good], [0.1587, 0.5, 0.8413], 0)
        columns = spread.names, middle, (high - low) / 2, np.median(errors[good], axis=0)
        for name, value, scatter, error in zip(*columns, strict=True):
            cells = _rounded(value, error), f"{scatter:.2g}", f"{error:.2g}"
            rows.append([name or "params", *cells])
        reduced = fit.chi2[good] / np.maximum(fit.dof[good], 1)
        lines.append(f"median chi2/dof = {np.median(reduced):.3g}")
    if not good[lane := np.argmin(good)]:
        lines.append(f"lane {lane} NOT converged: {fit.message[lane]}")
    return table(rows, right={1, 2, 3}, footer="\n".join(lines))
