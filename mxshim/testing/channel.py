"""A child process's end of the pipe to its parent.

MXNet's interpreter imports this too, so it must not need mxshim or a recent Python.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import pickle
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any

_PR_SET_PDEATHSIG = 1


def receive() -> Any:
    """Return the job. The parent wrote it, so it is safe to unpickle."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # dies with the parent
    return pickle.load(sys.stdin.buffer)


@functools.lru_cache(1)  # an operator's module may change sys.argv
def _line() -> int:
    return int(sys.argv[-1])


def send(**facts: Any) -> None:
    os.write(_line(), json.dumps(facts).encode() + b"\n")


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Mark where the library's code runs: the parent times it, and blames a death on it."""
    send(phase=name)
    try:
        yield
    finally:
        send(phase=None)


def finish() -> None:
    send(finished=True, phase="exit")  # static destructors are still to run


def explain(error: BaseException) -> str:
    ours = type(error) in (TypeError, ValueError) or type(error).__module__ == "mxshim.errors"
    return str(error) if ours else f"{type(error).__name__}: {error}"
