"""Turn measurements into tables and a plot."""

import importlib.metadata
import os
import pathlib
import platform
import re
import statistics

import jax
from matplotlib.figure import Figure

from benchmarks.cases import Case, Table
from benchmarks.harness import Sample
from benchmarks.libraries import OURS, jarp

Results = dict[Case, dict[str, Sample]]

_CAPTIONS = {
    Table.JOBS: (
        "Each cell gives the time of leafwise over that of the peer, and then both times. "
        "Below 1, leafwise is faster. The first call includes compiling; a warm call is "
        "any later one."
    ),
    Table.CLASSICS: (
        "`minimize` beside SciPy's, with the same jitted functions and exact gradients. Each "
        "cell gives the time of leafwise over that of SciPy."
    ),
    Table.MEMORY: "The memory is the peak during the first call.",
    Table.GROWTH: "How the cost grows with the depth of the residual network.",
    Table.SMALL: "The residual network with only two layers. The cells are as for whole jobs.",
    Table.CALLS: (
        "Warm calls; below a ratio of 1, leafwise is faster. A round trip flattens a tree "
        "and rebuilds it. Each object has 7 arrays and 3 strings."
    ),
    Table.RULES: "Warm calls, each beside its plainest form or a tenth of its size.",
    Table.SAVING: (
        "Beside the plain library on a dict of the same arrays. The memory is what the first "
        "call adds at its peak; for a load, that includes the result."
    ),
}


def _seconds(value: float | None) -> str:
    if value is None:
        return ""
    unit, scale = next(
        ((u, s) for u, s in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if value >= s),
        ("ns", 1e-9),
    )
    return f"{float(f'{value / scale:.3g}'):g} {unit}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]
    )


def environment() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    packages = ["jax", "numpy", "scipy", "attrs", "lmfit", "optax", "equinox", "flax"]
    packages += ["liblaf-jarp"] if jarp else []
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"{next(iter(models), platform.machine())}, {os.cpu_count()} cores, "
        f"{platform.system()}, with JAX on the {jax.default_backend().upper()} "
        "and OpenBLAS on one thread. "
        f"Python {platform.python_version()}, {versions}."
    )


def _megabytes(value: float | None) -> str:
    return "" if value is None else f"{value / 1e6:,.0f} MB"


def _ratio(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:,.0f}"


def _ratios(ours: Sample, theirs: Sample) -> tuple[float, float]:
    """Give our time over the peer's, for the first call and for a warm one."""
    # Neighbouring rounds share the machine's load, so they are compared in pairs.
    pairs = zip(ours.rounds, theirs.rounds, strict=True)
    return ours.first / theirs.first, statistics.median(a / b for a, b in pairs)


def _pairs(results: Results) -> list[tuple[Case, str, Sample, Sample]]:
    return [
        (case, peer, samples[OURS], sample)
        for case, samples in results.items()
        for peer, sample in samples.items()
        if peer != OURS
    ]


def _comparison(results: Results) -> str:
    rows = []
    for case, peer, ours, theirs in _pairs(results):
        first, warm = map(_ratio, _ratios(ours, theirs))
        first += f" ({_seconds(ours.first)} / {_seconds(theirs.first)})"
        warm += f" ({_seconds(ours.warm)} / {_seconds(theirs.warm)})"
        rows.append([case.name, peer, first, warm])
    return _table(["job", "peer", "first call", "warm call"], rows)


def _spread(results: Results) -> str:
    ratios = [_ratios(ours, theirs) for *_, ours, theirs in _pairs(results)]
    rows = [
        [name, *(_ratio(pick(column)) for column in zip(*ratios, strict=True))]
        for name, pick in (("median", statistics.median), ("least", min), ("greatest", max))
    ]
    return _table([f"of {len(ratios)} problems", "first call", "warm call"], rows)


def _warm_comparison(results: Results) -> str:
    rows = [
        [
            case.name,
            peer,
            _ratio(_ratios(ours, theirs)[1]),
            _seconds(ours.warm),
            _seconds(theirs.warm),
        ]
        for case, peer, ours, theirs in _pairs(results)
    ]
    return _table(["call", "peer", "ratio", f"time of {OURS}", "time of the peer"], rows)


def _saving(results: Results) -> str:
    rows = []
    for case, peer, ours, theirs in _pairs(results):
        warm = _ratio(_ratios(ours, theirs)[1])
        warm += f" ({_seconds(ours.warm)} / {_seconds(theirs.warm)})"
        memory = f"{_megabytes(ours.added)} / {_megabytes(theirs.added)}"
        rows.append([case.name, peer, warm, memory])
    return _table(["job", "peer", "warm call", "memory added"], rows)


def _memory(results: Results) -> str:
    rows = [
        [
            case.name,
            name,
            *map(_seconds, (s.first, s.warm)),
            *map(_megabytes, (s.added, s.peak)),
        ]
        for case, samples in results.items()
        for name, s in samples.items()
    ]
    header = ["job", "by", "first call", "warm call", "memory added", "whole process"]
    return _table(header, rows)


def _growth(results: Results) -> str:
    rows, smallest = [], {}
    for case, samples in results.items():
        ours = samples[OURS]
        base = smallest.setdefault(case.title, ours)
        rows.append([case.name])
        for field, spell in (
            ("first", _seconds),
            ("warm", _seconds),
            ("added", _megabytes),
        ):
            value, before = getattr(ours, field), getattr(base, field)
            factor = f" ({value / before:.1f} times)" if before and ours is not base else ""
            rows[-1].append(spell(value) + factor)
    return _table(["job", "first call", "warm call", "memory added"], rows)


def _of(results: Results, table: Table) -> Results:
    return {case: samples for case, samples in results.items() if case.table is table}


def markdown(results: Results) -> str:
    writers = {Table.MEMORY: _memory, Table.GROWTH: _growth, Table.SAVING: _saving}
    writers |= dict.fromkeys((Table.CALLS, Table.RULES), _warm_comparison)
    writers[Table.CLASSICS] = _spread
    parts = []
    for table in Table:
        if rows := _of(results, table):
            write = writers.get(table, _comparison)
            parts += [f"**{table.value}.** {_CAPTIONS[table]}", write(rows)]
    parts.append(f"Measured on: {environment()}")
    return "\n\n".join(parts) + "\n"


def plot(results: Results) -> Figure:
    pairs = _pairs(_of(results, Table.JOBS))
    labels = [f"{case.name}\nbeside {peer}".replace("`", "") for case, peer, *_ in pairs]
    ratios = zip(*(_ratios(ours, theirs) for *_, ours, theirs in pairs), strict=True)
    figure = Figure(figsize=(11, 1.2 + 0.45 * len(pairs)), layout="constrained")
    figure.supxlabel(f"time of leafwise over that of the peer, JAX {jax.__version__}")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title, values in zip(
        panels, ("first call", "warm call"), ratios, strict=True
    ):
        colors = ["C0" if value <= 1 else "C1" for value in values]
        bars = axes.barh(labels, [value - 1 for value in values], left=1, color=colors)
        axes.bar_label(bars, list(map(_ratio, values)), padding=3)
        limits = min(*values, 1) / 4, max(*values, 1) * 4
        axes.set(title=title, xscale="log", xlim=limits, ylim=(len(pairs) - 0.4, -0.6))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.axvline(1, color="black", linewidth=0.8)
    return figure
