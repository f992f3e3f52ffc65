"""Run mixed calls and states on many threads, and exit with 1 unless all stays right and flat."""

import argparse
import contextlib
import resource
import sys
import tempfile
import time
import timeit
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import mxshim
from mxshim import packed, packet

OPS = Path(__file__).parents[1] / "tests" / "support" / "ops"
ROUNDS, THREADS, FAILURES = 10, 8, 10_000
MOST_GROWTH_MIB, MOST_SLOWDOWN = 8, 1.2


@mxshim.register(name="soak_total")
class Total(mxshim.StatefulOp):
    def __init__(self, start: float = 0):
        self.total = start

    def forward(self, inputs, outputs):
        outputs[0][...] = self.total = self.total + inputs[0]


@mxshim.register(name="soak_times")
def times(x, *, by: float):
    return (by or 1 / by) * x


@packed.extension_type(code=127)
class Parcel:
    pass


@packet.kernel
def line(x, slope):
    return slope * x + x


def work(lib, thread, steps):
    """Each step is ten calls, two of them on a new state. Return the counts of what happened."""
    x, out = np.full(8, thread + 1, np.float32), np.empty(8, np.float32)
    strided, identity = np.repeat(x, 2)[::2], packed.Function(lambda value: value)
    multiples = [(k * x).tobytes() for k in range(10)]
    counts = Counter()

    def check(right):
        counts["calls"] += 1
        counts["wrong"] += not right

    def gives(k, result):
        check(result.tobytes() == multiples[k])

    for step in range(steps):
        k = step % 7 + 1
        gives(2, lib.add(x, x))
        gives(k, lib.scale(x, factor=k, out=out))
        gives(1, lib.reverse(strided))
        gives(k, times(x, by=k))
        gives(k + 1, line(x, k))
        check(identity(parcel := Parcel()) is parcel)
        check(identity(lambda step=step: step)() == step)
        state = (lib.accumulate if step % 2 else Total).create_state(x)
        gives(1, state(x))
        gives(2, state(x))
        if step % 3:
            state.close()  # the others end with their last reference
        counts["states"] += 1
        if step % 10:
            # Now and then a new signature, so that the caches fill and start again.
            gives(1, lib.same(x, tag=step if step % 10 == 1 else None))
            continue
        try:
            lib.scale(x) if step % 20 else times(x, by=0)
            check(False)
        except (mxshim.OpError, ZeroDivisionError):
            check(True)
    return counts


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def soak(lib, steps):
    """Return the counts of what happened, and the resident memory after each round."""
    counts, memory = Counter(), []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(ROUNDS):
            share = -(-steps // (ROUNDS * THREADS))
            for done in [pool.submit(work, lib, thread, share) for thread in range(THREADS)]:
                counts.update(done.result())
            memory.append(resident_mib())
    return counts, memory


def slowdown_after_failures(faulty, control):
    """Time a good call before and after, against another library's to cancel any drift."""
    x = np.ones(8, np.float32)

    def relative_time():
        calls = [lambda: faulty.stateless(x), lambda: control.nothing(x)]
        rounds = [[timeit.timeit(call, number=5000) for call in calls] for _ in range(50)]
        ours, theirs = np.min(rounds, axis=0)
        return ours / theirs

    before = relative_time()
    for _ in range(FAILURES):
        with contextlib.suppress(mxshim.OpError):
            faulty.stateless(x, at="forward", how="fail", say="a message that the library keeps")
            sys.exit("a call that should have failed did not")
    return relative_time() / before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=10**6, help="each comes with ten calls")
    steps = parser.parse_args().states
    with tempfile.TemporaryDirectory() as folder:
        lib, faulty = (
            mxshim.load(mxshim.build([OPS / f"{name}.cc"], Path(folder, f"lib{name}.so")))
            for name in ("sound", "faulty")
        )
    start = time.perf_counter()
    counts, memory = soak(lib, steps)
    print(f"{counts['calls']:,} calls and {counts['states']:,} states on {THREADS} threads", end="")
    print(f" in {time.perf_counter() - start:.0f} s")
    print("Resident MiB after each round:", *(f"{each:.1f}" for each in memory))
    created, destroyed = lib.counters()[:2]
    figures = {
        "Wrong results": (counts["wrong"], 0),
        "Live objects": (sum(mxshim.live_objects().values()) + created - destroyed, 0),
        # The first rounds fill the caches, and the pool of random states.
        "MiB gained after round 2": (max(memory[2:]) - memory[1], MOST_GROWTH_MIB),
        f"Time of a good call after {FAILURES:,} failures, over that before": (
            slowdown_after_failures(faulty, lib),
            MOST_SLOWDOWN,
        ),
    }
    for name, (figure, most) in figures.items():
        print(f"{name}: {figure:.3g} (at most {most}){', MISSED' * int(figure > most)}")
    return int(any(figure > most for figure, most in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
