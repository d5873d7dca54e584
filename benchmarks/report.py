"""Turn measurements into tables and a plot."""

import importlib.metadata
import itertools
import os
import pathlib
import platform
import re
import statistics

import jax
from matplotlib.figure import Figure

from benchmarks.cases import Case
from benchmarks.harness import Sample
from benchmarks.libraries import OURS, jarp

Results = dict[Case, dict[int, dict[str, Sample]]]


def _seconds(value: float | None) -> str:
    if value is None:
        return "over the limit"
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
    packages = [
        "jax",
        "numpy",
        "attrs",
        "equinox",
        "flax",
        *(["liblaf-jarp"] if jarp else []),
    ]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"{next(iter(models), platform.machine())}, {os.cpu_count()} cores, "
        f"{platform.system()}, on {jax.devices()[0].device_kind}. "
        f"Python {platform.python_version()}, {versions}."
    )


def targets(results: Results) -> str:
    rows = []
    for case, sizes in results.items():
        for target in case.targets:
            samples = sizes.get(target.size, {})
            if target.peer not in samples:
                continue
            ours, theirs = samples[OURS], samples[target.peer]
            if ours.first is None or theirs.first is None:
                ratio, verdict = "over the limit", "unknown"
            else:
                # Neighbouring rounds share the machine's mood, so they are compared in pairs.
                warm = statistics.median(
                    a / b for a, b in zip(ours.rounds, theirs.rounds, strict=True)
                )
                value = warm if target.call == "warm" else ours.first / theirs.first
                ratio, verdict = (
                    f"{value:.2f}",
                    "met" if value <= target.limit else "**missed**",
                )
            work = case.title + (f", {target.size:,} leaves" if target.size else "")
            work += ", first call" if target.call == "first" else ""
            rows.append([work, target.peer, ratio, f"{target.limit:g}", verdict])
    return _table(["work", "beside", "ratio", "target", ""], rows)


def scaling(results: Results) -> str:
    rows = []
    for case, sizes in results.items():
        for small, large in itertools.pairwise(sizes):
            before, after = sizes[small][OURS], sizes[large][OURS]
            if (
                case.group in ("scale", "walks")
                and small >= 1000
                and before.first
                and after.first
            ):
                growth = [
                    f"{after.first / before.first:.1f}",
                    f"{after.warm / before.warm:.1f}",
                ]
                rows.append([case.title, f"{small:,} to {large:,}", *growth])
    return _table(["work", "leaves", "first call grows by", "warm call grows by"], rows)


def details(case: Case, sizes: dict[int, dict[str, Sample]]) -> str:
    def cell(sample: Sample) -> str:
        if sample.first is None:
            return _seconds(None)
        peak = "" if sample.peak is None else f", {sample.peak / 1e6:.0f} MB"
        return f"{_seconds(sample.warm)} ({_seconds(sample.first)}{peak})"

    names = list(next(iter(sizes.values())))
    rows = [
        [f"{size:,}" if size else "", *map(cell, samples.values())]
        for size, samples in sizes.items()
    ]
    return f"**{case.title}**\n\n{_table(['size', *names], rows)}"


def markdown(results: Results, growth: float | None) -> str:
    parts = [environment(), targets(results), scaling(results)]
    if growth is not None:
        parts.append(
            f"Memory changes by {growth / 1e6:+.1f} MB over 100,000 calls with fresh statics."
        )
    every = "\n\n".join(details(case, sizes) for case, sizes in results.items())
    indented = "\n".join(f"    {line}".rstrip() for line in every.splitlines())
    parts.append(
        f'??? note "Every measurement: warm time (first call, peak memory)"\n\n{indented}'
    )
    return "\n\n".join(parts) + "\n"


def plot(results: Results) -> Figure:
    shown = {case: sizes for case, sizes in results.items() if len(sizes) > 2}
    figure = Figure(figsize=(11, 10), layout="constrained")
    figure.suptitle(f"Warm calls (solid) and first calls (dotted), JAX {jax.__version__}")
    colors: dict[str, str] = {}
    for axes, (case, sizes) in zip(figure.subplots(3, 3).flat, shown.items(), strict=False):
        for name in next(iter(sizes.values())):
            color = colors.setdefault(name, f"C{len(colors)}")
            done = {size: each[name] for size, each in sizes.items() if each[name].first}
            width = 2.5 if name == OURS else 1.2
            axes.loglog(
                done.keys(),
                [s.warm for s in done.values()],
                "o-",
                c=color,
                lw=width,
                ms=3,
                label=name,
            )
            if case.group != "core":
                axes.loglog(
                    done.keys(), [s.first for s in done.values()], ":", c=color, lw=width
                )
        axes.set(title=case.title, xlabel="leaves", ylabel="seconds")
        axes.legend(fontsize=7, framealpha=0.6)
    return figure
