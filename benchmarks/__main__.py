"""Run the benchmark. A whole run rewrites the figures in the docs."""

import argparse
import pathlib
import sys
import time

import jax

from benchmarks import report
from benchmarks.cases import CASES, Case
from benchmarks.libraries import NNX, jarp, nnx

DOCS = pathlib.Path(__file__).parents[1] / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="TEXT",
        help="print just the rows whose table or name holds one of these texts",
    )
    parser.add_argument("--list", action="store_true", help="name the rows, and run none")
    parser.add_argument("--smoke", action="store_true", help="try the rows at tiny sizes")
    options = parser.parse_args()
    texts = [text.lower() for text in options.only or [""]]
    cases = [case for case in CASES if any(text in case.label.lower() for text in texts)]
    if not cases:
        parser.error("No row has such a name. --list shows them all.")
    if options.list:
        print("\n".join(case.label for case in cases))
        return
    if not jarp:
        print("liblaf-jarp needs Python 3.12, so its rows are left out.", file=sys.stderr)
    if not nnx:
        print("Flax's NNX can't be imported, so its row is left out.", file=sys.stderr)
        cases = [case for case in cases if NNX not in case.peers]

    results: report.Results = {}
    failures, start = [], time.perf_counter()
    for case in map(Case.shrunk, cases) if options.smoke else cases:
        print(f"{time.perf_counter() - start:4.0f} s  {case.label}", file=sys.stderr)
        try:
            results[case] = case.measure()
        except RuntimeError as error:
            failures.append(f"{case.label} failed. {error}")

    text = report.markdown(results)
    print(text)
    if failures:
        sys.exit("\n".join(failures))
    if jarp and not (options.only or options.smoke):
        (DOCS / "figures" / "newest.md").write_text(text)
        report.plot(results).savefig(DOCS / "assets" / "benchmark.png", dpi=100)
        print(f"Wrote the figures for JAX {jax.__version__} into docs/.", file=sys.stderr)


if __name__ == "__main__":
    main()
