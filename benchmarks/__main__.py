"""Run the benchmark. A whole run rewrites the figures in the docs."""

import argparse
import pathlib
import sys

import jax

from benchmarks import harness, report, workloads
from benchmarks.cases import CASES, GROUPS
from benchmarks.libraries import jarp

DOCS = pathlib.Path(__file__).parents[1] / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, help="print these groups")
    parser.add_argument(
        "--targets", action="store_true", help="print the sizes with a target"
    )
    parser.add_argument("--limit", type=float, default=60, help="seconds for a first call")
    options = parser.parse_args()
    groups = options.only or GROUPS
    if not jarp:
        print("liblaf-jarp needs Python 3.12, so its rows are left out.", file=sys.stderr)

    results: report.Results = {}
    for case in CASES:
        sizes = (
            sorted({target.size for target in case.targets})
            if options.targets
            else case.sizes
        )
        if case.group in groups and sizes:
            print(case.title, file=sys.stderr)
            results[case] = {
                size: harness.measure(case.setups(), size, options.limit) for size in sizes
            }
    growth = None
    if "memory" in groups and not options.targets:
        growth = harness.in_new_process(workloads.growth_over_many_calls)

    text = report.markdown(results, growth)
    print(text)
    if not (options.only or options.targets):
        # The docs hold one run with every peer, and one on the oldest Python.
        (DOCS / "figures").mkdir(exist_ok=True)
        (DOCS / "figures" / f"{'newest' if jarp else 'oldest'}.md").write_text(text)
        if jarp:
            report.plot(results).savefig(DOCS / "assets" / "benchmark.png", dpi=100)
        print(f"Wrote the figures for JAX {jax.__version__} into docs/.", file=sys.stderr)


if __name__ == "__main__":
    main()
