"""The summary of a fit, as a table that can be pasted into a report."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special

from leafwise._core.leaves import describe
from leafwise._text import Table, table
from leafwise.optimize._errors._propagate import Spread

_LISTED_ELEMENTS = 16
_STRONG_CORRELATION = 0.5
_LISTED_CORRELATIONS = 10


def report(fit: Any, spread: Spread | None) -> Table:
    """Give the table. A result that release 0.1 stored has no `spread`."""
    if spread is None:
        names, values, sources = fit.names, fit.x, np.arange(fit.x.size)
        errors = (
            np.sqrt(np.diag(fit["cov"])) if "cov" in fit else np.full(fit.x.size, np.nan)
        )
    else:
        names, values, sources, errors = (
            spread.names,
            spread.values,
            spread.sources,
            spread.errors(),
        )
    names = [name or "params" for name in names]
    if values.ndim > 1:
        return _of_batch(fit, names, values, errors)
    rows = [["name", "value", "error", "note"]]
    for name, value, error, source in zip(names, values, errors, sources, strict=True):
        note = (
            "tied"
            if source < 0
            else _bound_note(value, error, *(side[source] for side in fit.bounds))
        )
        rows.append(
            [
                name,
                f"{value:.{_digits(value, error)}g}",
                "" if np.isnan(error) else f"{error:.2g}",
                note,
            ]
        )
    rows += _fixed_rows(fit.fixed)
    outcome = "converged" if fit.success else "NOT converged"
    lines = [
        *_goodness(fit, spread),
        *_correlations(fit),
        f"{outcome}: {' '.join(str(fit.message).split())}",
    ]
    return table(rows, right={1, 2}, footer="\n".join(lines))


def _digits(value: float, error: float) -> int:
    """Give the number of digits that reach the error's second one, from 6 to 15."""
    if not (value and np.isfinite(value) and 0 < error < np.inf):
        return 6
    return int(np.clip(np.log10(abs(value) / error) + 3, 6, 15))


def _bound_note(value: float, error: float, low: float, high: float) -> str:
    if low == high:
        return "fixed"
    reach = 1e-4 * min(error, high - low) if np.isfinite(error) else 0.0
    if min(value - low, high - value) <= reach:
        return f"at {'lower' if value - low < high - value else 'upper'} bound"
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
    if spread is None or "dof" not in fit:
        if not np.ndim(fit.get("fun", ())):
            yield f"loss = {fit.fun:.10g}"
        return
    line = f"chi2 = {fit.chi2:.6g} for {fit.dof} degrees of freedom"
    if fit.dof > 0:
        line += f", chi2/dof = {fit.chi2 / fit.dof:.3g}"
        if spread.is_absolute:
            line += f", p = {scipy.special.chdtrc(fit.dof, fit.chi2):.2g}"
    yield line
    if not spread.is_absolute:
        yield "errors are scaled to the scatter of the residuals"


def _correlations(fit: Any) -> Iterator[str]:
    if "corr" not in fit:
        return
    rows, columns = np.nonzero(np.triu(np.abs(fit.corr) >= _STRONG_CORRELATION, 1))
    order = np.argsort(-np.abs(fit.corr[rows, columns]), kind="stable")
    for n in order[:_LISTED_CORRELATIONS]:
        pair = ", ".join(
            name if name.isprintable() else repr(name)[1:-1]
            for name in (fit.names[rows[n]], fit.names[columns[n]])
        )
        yield f"correlation({pair}) = {fit.corr[rows[n], columns[n]]:+.3f}"
    if order.size > _LISTED_CORRELATIONS:
        yield f"corr has {order.size - _LISTED_CORRELATIONS} more strong correlations"


def _of_batch(fit: Any, names: list[str], values: np.ndarray, errors: np.ndarray) -> Table:
    good, rows = fit.success, [["name", "median", "scatter", "median error"]]
    lines = [f"{good.sum()} of {good.size} fits converged"]
    if good.any():
        low, middle, high = np.quantile(values[good], [0.1587, 0.5, 0.8413], axis=0)
        typical = np.median(errors[good], axis=0)
        for name, value, scatter, error in zip(
            names, middle, (high - low) / 2, typical, strict=True
        ):
            rows.append(
                [
                    name,
                    f"{value:.{_digits(value, error)}g}",
                    f"{scatter:.2g}",
                    f"{error:.2g}",
                ]
            )
        lines.append(
            f"median chi2/dof = {np.median(fit.chi2[good] / np.maximum(fit.dof[good], 1)):.3g}"
        )
    if not good.all():
        lines.append(
            f"lane {np.argmin(good)} NOT converged: {fit.message[np.argmin(good)]}"
        )
    return table(rows, right={1, 2, 3}, footer="\n".join(lines))
