"""What the C side owns: counting it, and destroying what is left at exit."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

from mxshim.abi import lib

_KINDS = {
    name: getattr(lib, f"MXSHIM_KIND_{name.upper()}")
    for name in ("state", "python_state", "function", "array", "extension", "handle")
}

# Run at exit while every state is still open.
before_states: list[Callable[[], None]] = []
# Run at exit once no state is left that might still need what they close.
after_states: list[Callable[[], None]] = []


def _close_all() -> None:
    # Destructors must run while the libraries' statics, and Python itself, are still whole.
    for prepare in before_states:
        prepare()
    try:
        lib.mxshim_close_all()
    finally:  # A signal that came during a destroy() is raised here.
        for close in after_states:
            close()


@atexit.register
def _shut_down() -> None:
    try:
        _close_all()
        lib.mxshim_close_late_instances()
    finally:
        lib.mxshim_gate_shut()


def _close_in_worker() -> None:
    if any(live_objects().values()):
        # As at any other exit, threads finish first. multiprocessing would wait only afterwards.
        threading._shutdown()  # type: ignore[attr-defined]
        _close_all()


def _prepare_worker(_: object = None) -> None:
    """A forked worker of multiprocessing's runs no atexit handler of ours, only its finalizers."""
    util = sys.modules["multiprocessing.util"]
    # It comes before the finalizer of any Queue, which a destroy() may still use.
    util.Finalize(None, _close_in_worker, exitpriority=1000)


def _watch_for_worker() -> None:
    """A process that is becoming a worker drops its finalizers, and then runs these hooks."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_prepare_worker, _prepare_worker)


os.register_at_fork(after_in_child=_watch_for_worker)
if "--multiprocessing-fork" not in sys.orig_argv:  # A spawned worker exits as any program does.
    _watch_for_worker()
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process():
        _prepare_worker()


def live_objects() -> dict[str, int]:
    """Return how many objects of each kind the C side owns now.

    "state" counts the states that mxshim holds as a host. "python_state" counts the instances of
    Python operators that any host holds, MXNet included. The rest belong to packed calls:
    "function", "extension" and "array" (those made by C) count values that have a reference, and
    "handle" counts the references to C's values and to libmxnet's that Python holds, and
    any owner from `mxshim_owner_new`.
    """
    counts = {name: lib.mxshim_live_count(kind) for name, kind in _KINDS.items()}
    counts["state"] += lib.mxshim_live_count(lib.MXSHIM_KIND_GPU_STATE)
    return counts
