"""Print mxshim's speed beside its peers', as ratios from one run. Needs the `bench` extra."""

import argparse
import importlib
import tempfile
from pathlib import Path

import report
from publish import publish

SUITES = (
    "libraries",
    "awkward_calls",
    "sparse_calls",
    "python_ops",
    "customop_calls",
    "torch_calls",
    "jax_calls",
    "packed_calls",
    "kernels",
    "startup",
    "scaling",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*SUITES, "gpu_calls", "threads"]
    parser.add_argument("suite", nargs="?", choices=choices, help="default: all but the last two")
    parser.add_argument("--only", metavar="TEXT", help="time just the rows that have this in them")
    parser.add_argument("--publish", action="store_true", help="rewrite docs/performance.md")
    arguments = parser.parse_args()
    if arguments.publish and (arguments.only or arguments.suite in SUITES):
        parser.error("--publish takes a whole run")
    report.only = arguments.only
    print(report.HEADER)
    with tempfile.TemporaryDirectory() as folder:
        for suite in [arguments.suite] if arguments.suite else SUITES:
            importlib.import_module(suite).run(Path(folder))
    worst = sorted([row for row in report.rows if row.peer], key=report.Row.ratio)[:15]
    print("\nThe worst ratios:", *worst, sep="\n")
    if arguments.publish:
        publish(importlib.import_module(arguments.suite).SECTION if arguments.suite else "table")
