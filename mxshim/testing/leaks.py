"""The stage that watches memory over many calls, and over many states."""

import contextlib
import ctypes
import functools
import gc
import sys
import sysconfig
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

from mxshim._fastcall import Owner
from mxshim.testing.guard import PAGE
from mxshim.testing.harness import BACKWARD, FORWARD, Harness, Results, Trial, refill

# Rounds double in length, so that a growing vector reallocates in each. A leak is growth in each of
# the last three. They pass _ENOUGH calls only while memory grows, in case a cache is filling.
_ROUNDS, _ENOUGH, _MOST = 3, 64, 2048
_SECONDS, _BYTES = 3.0, 2**28  # reaching either limit ends the rounds early
# Growth counts from these many bytes (a call, a round): in tracemalloc's count, then in malloc's,
# then in resident memory.
_THRESHOLDS = ((8, 128), (8, 128), (PAGE // 4, 16 * PAGE))

# These make malloc's count include Python's objects, and no freed blocks. A free-threaded Python
# cannot put its objects there, so tracemalloc counts them.
_TRACES = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
ENVIRONMENT = {
    "PYTHONMALLOC": "default" if _TRACES else "malloc",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
}

_libc = ctypes.CDLL(None)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def leaks(harness: Harness, trial: Trial, plain: Results) -> None:
    inputs = harness.holding("input", trial.inputs)
    outputs = harness.zeros("output", harness.forward.outputs)
    buffers = {FORWARD: inputs + outputs}
    if harness.backward:
        given = harness.holding("output gradient", trial.gradients) + inputs + outputs
        buffers[BACKWARD] = given + harness.zeros("gradient", harness.backward.outputs)

    def calls(state: Owner | None, phases: list[str]) -> None:
        refill(inputs, trial.inputs)
        for phase, plan in zip(phases, (harness.forward, harness.backward), strict=False):
            assert plan
            for buffer in buffers[phase][len(plan.mutated) :]:
                buffer.array.fill(0)
            harness.call(phase, plan, state, buffers[phase])
            harness.inspect(phase, buffers[phase])

    def life() -> None:
        with harness.state() as state:
            calls(state, list(buffers))

    for last, phase in enumerate(buffers, 1):
        with harness.state() as state:
            found = _growth(functools.partial(calls, state, list(buffers)[:last]))
        if found:
            return harness.find("leak", phase, f"memory grows by {found} calls")
    if harness.stateful and not harness.destroys_states:
        harness.note("its ABI cannot destroy a state, so each one leaks")
    elif harness.stateful and (found := _growth(life)):
        harness.find("leak", "destructor", f"memory grows by {found} states")


@contextlib.contextmanager
def _counting_objects() -> Iterator[None]:
    if _TRACES:
        tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


@_counting_objects()
def _growth(action: Callable[[], None]) -> str | None:
    """Say how fast memory grows as `action` is repeated, if it keeps growing."""
    deadline = time.monotonic() + _SECONDS
    action()
    first = before = _usage()
    streaks, count = [0] * len(first), 1
    while True:
        for _ in range(count):
            action()
        after = _usage()
        gains = [new - old for new, old in zip(after, before, strict=True)]
        for gauge, (each_call, each_round) in enumerate(_THRESHOLDS):
            grew = gains[gauge] >= max(each_call * count, each_round)
            streaks[gauge] = streaks[gauge] + 1 if grew else 0
        spent = time.monotonic() > deadline or max(after) - max(first) > _BYTES
        if count >= (_MOST if any(streaks) else _ENOUGH) or (spent and count >= 2**_ROUNDS):
            break
        before, count = after, 2 * count
    for gain, streak in zip(gains, streaks, strict=True):
        if streak >= _ROUNDS:
            return f"about {round(gain / count):,} bytes each time, over {2 * count:,}"
    return None


def _usage() -> tuple[int, int, int]:
    gc.collect()
    # Python's method cache keeps the name of each workspace request, until it is full.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    allocated = 0
    if hasattr(_libc, "mallinfo2"):  # since glibc 2.33
        _libc.mallinfo2.restype = _MallocInfo
        counts = _libc.mallinfo2().counts
        allocated = counts[4] + counts[7]  # in blocks that it mapped, and on its heaps
    resident = int(Path("/proc/self/statm").read_bytes().split()[1]) * PAGE
    return tracemalloc.get_traced_memory()[0], allocated, resident
