"""Timing rows of contestants, and printing them as Markdown tables."""

import resource
from pathlib import Path

from timing import race


def duration(seconds):
    for scale, unit in [(1e9, "ns"), (1e6, "µs"), (1e3, "ms")]:
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(title, *columns):
    print()
    print_row(title, *columns)
    print("|---|" + "--:|" * len(columns))


def best_times(row, bench_of):
    """Time `{contestant: statement, or a list of them}`. A contestant's fastest one counts."""
    entries = [
        (name, statement)
        for name, statements in row.items()
        for statement in ([statements] if isinstance(statements, str) else statements)
    ]
    times = race([(bench_of(name), statement) for name, statement in entries])
    best = {}
    for (name, _), time in zip(entries, times, strict=True):
        best[name] = min(time, best.get(name, time))
    return best


def cells(best, columns):
    """Our time, then each column's, with how many times faster than it we are."""
    ours = best["mxshim"]
    yield duration(ours)
    for name in columns:
        if name not in best:
            yield ""
        elif name == "Floor":
            yield duration(best[name])
        else:
            yield f"{duration(best[name])} (**{best[name] / ours:.3g}x**)"


def _resident_kib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 1024


def print_growth(bench, title, statement, times):
    bench.seconds(statement, 10_000)
    before = _resident_kib()
    bench.seconds(statement, times)
    print_row(f"resident memory after {times:,} {title}", f"{_resident_kib() - before:+} KiB")
