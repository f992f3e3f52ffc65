"""Small calls on two threads, beside the same number on one. It needs a free-threaded Python."""

import sys

import peers
from report import measure
from timing import Bench

import mxshim

SECTION = "threads"  # of docs/performance.md
SETUP = """
import os
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import mxshim
from mxshim import packed, packet

@mxshim.register
def function(a, b):
    return a + b

@mxshim.register
class stateful(mxshim.StatefulOp):
    num_inputs = 2

    def forward(self, inputs, outputs):
        np.add(inputs[0], inputs[1], out=outputs[0])

kernel, closure = packet.kernel(lambda a, b: a + b), packed.Function(lambda value: value)
# A round is so short that the scheduler might otherwise leave both threads on one CPU.
pools = [
    ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {cpu}))
    for cpu in sorted(os.sched_getaffinity(0))[:2]
]

def on_threads(count, work, times):
    for each in [pool.submit(work, times // count) for pool in pools[:count]]:
        each.result()
"""
# Each thread has its own arrays and states, and all share the operators.
WORK = """
def work(times):
    a, b = np.ones({size}, "f4"), np.ones({size}, "f4")
    own = {own}
    for _ in range(times):
        {statement}
"""
# A title, a size, a statement, and what each thread makes for itself beforehand.
ROWS = [
    ("add, `thread_safe=True`", 16, "add(a, b)", None),
    ("add, `thread_safe=True`", 777, "add(a, b)", None),
    ("two attributes, `thread_safe=True`", 16, "axpby(a, b, alpha=2.0, beta=3.0)", None),
    ("call on a state, `thread_safe=True`", 16, "own(a, b)", "stateful_add.create_state(a, b)"),
    ("Python operator, plain function", 16, "function(a, b)", None),
    ("Python operator, on a live state", 16, "own(a, b)", "stateful.create_state()"),
    ("Python operator, a new state for each call", 16, "stateful(a, b)", None),
    ("kernel", 16, "kernel(a, b)", None),
    ("packed call", None, "closure(1)", None),
    ("NumPy's own add, for comparison", 16, "a + b", None),
]


def run(folder):
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        sys.exit("This suite needs a free-threaded Python.")
    ops = mxshim.load(peers.library(folder), thread_safe=True).ops
    bench = Bench(SETUP, **{name.removeprefix("my_"): op for name, op in ops.items()})
    row = {"mxshim": "on_threads(2, work, times)", "one thread": "on_threads(1, work, times)"}
    for title, size, statement, own in ROWS:
        bench.run(WORK.format(size=size or 0, own=own, statement=statement))
        measure("Two threads", title, size, row, bench)
