# mypy: allow-untyped-calls
"""The table that holds each state between a forward call and its backward.

A compiled program can pass only arrays, so it passes the state's ID in one. JAX never says when it
drops an array, so a sweeper thread destroys the states whose IDs no array holds.
"""

import atexit
import contextlib
import itertools
import os
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from mxshim._fastcall import Owner
from mxshim.jax.internals import executing
from mxshim.tensor import Array

ID_DTYPE = np.dtype("uint32")
NO_ID = 0
_PAUSE, _LONGEST_PAUSE = 0.05, 2.0  # seconds


class SavedState(NamedTuple):
    state: Owner
    arrays: list[Array]  # the forward's inputs and outputs, which the state may point into


saved: dict[int, SavedState] = {}
# IDs start at an unusual number, as any uint32 array that holds one keeps its state alive.
_numbers = itertools.count(0x9E3779B9)
_watched: set[int] = set()  # the IDs whose states the sweeper must release
_lock = threading.RLock()  # reentrant, as a finalizer may run on the thread that holds it
_exiting = threading.Event()
_sweeper: threading.Thread | None = None


def save(entry: SavedState) -> int:
    saved[state_id := next(_numbers) % (2**32 - 1) + 1] = entry
    return state_id


def watch(state_ids: Iterable[int]) -> None:
    """Have the sweeper release each of these states once no array holds its ID."""
    global _sweeper
    with _lock:
        _watched.update(state_ids)
        if _sweeper is None:
            _sweeper = threading.Thread(
                target=_sweep_until_empty, name="mxshim-states", daemon=True
            )
            _sweeper.start()


def release(state_ids: Iterable[int]) -> None:
    for state_id in state_ids:
        _watched.discard(state_id)
        if entry := saved.pop(state_id, None):
            entry.state.close()


def _sweep_until_empty() -> None:
    global _sweeper
    pause = _PAUSE
    while True:
        with _lock:
            _watched.intersection_update(saved.copy())
            suspects = _watched.copy()
            if not suspects or _exiting.is_set():
                _sweeper = None
                return
        # An ID may be in no array until the program that saved its state has returned.
        running = executing()
        while not _exiting.wait(pause) and running & executing():
            pass
        del running
        lost = suspects & _watched
        if lost:
            lost -= _held_by_arrays(lost)
        release(lost)
        pause = _PAUSE if lost else min(2 * pause, _LONGEST_PAUSE)


def _held_by_arrays(state_ids: set[int]) -> set[int]:
    wanted, held = np.array(list(state_ids), ID_DTYPE), set()
    # A program that is still queued or running may hold IDs too, so its results are waited for.
    for array in [
        each for each in jax.live_arrays("cpu") if each.dtype == ID_DTYPE or _pending(each)
    ]:
        while _pending(array):
            if _exiting.wait(_PAUSE):
                return state_ids
        if array.dtype == ID_DTYPE:
            with contextlib.suppress(RuntimeError):  # it was deleted, or its program failed
                held.update(wanted[np.isin(wanted, array)].tolist())
    return held


def _pending(array: Any) -> bool:
    with contextlib.suppress(RuntimeError):
        return not array.is_deleted() and not array.is_ready()
    return False


@atexit.register
def _stop_sweeping(process: int = os.getpid()) -> None:
    """A thread that is inside jaxlib when the interpreter ends would abort the process."""
    if os.getpid() == process:
        _exiting.set()
        if sweeper := _sweeper:
            sweeper.join()
