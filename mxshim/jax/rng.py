# mypy: allow-untyped-calls
"""Making `mxshim.seed` reach kernels that XLA calls back on threads of its choosing."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from mxshim.abi import lib
from mxshim.errors import OpError
from mxshim.faults import take_fault
from mxshim.host import random
from mxshim.jax.internals import finish_ordered_calls


class SeededThread:
    """RNG states belong to a thread, so a seeded caller's kernels get a thread of their own."""

    def __init__(self) -> None:
        self.next_seed: int | None = None
        self._thread = ThreadPoolExecutor(1, "mxshim-seeded")

    def serving(self, callback: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: self._thread.submit(self._run, callback, arguments).result()

    def _run(self, callback: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if self.next_seed is not None and (lib.mxshim_seed(self.next_seed)):
            raise take_fault().error("cannot seed the random states")
        self.next_seed = None
        try:
            callback(*arguments)
        except Exception as error:
            raise OpError(
                f"{type(error).__name__}: {error}\nJAX may repeat this error for the thread's "
                "later calls, until it calls mxshim.seed again"
            ) from error


# This holds the caller's SeededThread, or None. It is part of jit's cache key, so that no thread
# runs a program that was traced with another's RNG states.
current: Any = jax.make_user_context()


def _seed(value: int) -> None:
    if current.value is None:
        current(SeededThread()).__enter__()  # for the rest of the thread's life
    finish_ordered_calls()
    current.value.next_seed = value


def _stop_listening() -> None:
    """JAX does not work in a forked child, where waiting for it could last for ever."""
    if _seed in random.listeners:
        random.listeners.remove(_seed)


random.listeners.append(_seed)
os.register_at_fork(after_in_child=_stop_listening)
if hasattr(random.this_thread, "seed"):
    _seed(random.this_thread.seed)
