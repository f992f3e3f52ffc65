"""Seeding the random states that kernels draw from."""

import operator
import os
import threading
from collections.abc import Callable

from mxshim.abi import lib
from mxshim.faults import take_fault

# For the GPUs' states, which belong to the process, and whose code is imported on first use.
latest: int | None = None
listeners: list[Callable[[int], None]] = []
# Its `seed` is this thread's latest, for mxshim.jax, which may be imported after the call.
this_thread = threading.local()


def seed(value: int) -> None:
    """Give the calling thread the streams that MXNet has after `mx.random.seed(value)`.

    Other threads, and children forked later, draw from unpredictable streams until they call
    `seed` themselves. The states on GPUs are seeded for all threads, after a wait for each device
    that operators have used.
    """
    global latest
    latest = number = operator.index(value) % 2**32
    if lib.mxshim_seed(number):
        raise take_fault().error("cannot seed the random states")
    this_thread.seed = number
    for listener in listeners:
        listener(number)


def _forget_in_child() -> None:
    global latest
    latest = None
    vars(this_thread).clear()


os.register_at_fork(after_in_child=_forget_in_child)
