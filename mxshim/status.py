"""The one place where a status from C becomes an exception."""

from mxshim._fastcall import take_exception
from mxshim.abi import ffi, lib
from mxshim.errors import OpError, WorkspaceError

_CAUSES: dict[int, tuple[type[Exception], str]] = {
    lib.MXSHIM_FAILED: (OpError, "{}"),
    lib.MXSHIM_THREW: (OpError, "the library threw {}"),
    lib.MXSHIM_NO_MEMORY: (MemoryError, "out of memory"),
    lib.MXSHIM_NO_WORKSPACE: (WorkspaceError, "no memory for a workspace of {} bytes"),
    lib.MXSHIM_NEGATIVE_WORKSPACE: (
        OpError,
        "it asked for a workspace of {} bytes; sizes of 2 GiB or more overflow MXNet's int",
    ),
    lib.MXSHIM_NOT_OFFERED: (OpError, "it called {}, which a dense CPU call does not offer"),
    lib.MXSHIM_BAD_SHAPE: (
        OpError,
        f"it gave a shape that is missing or has more than {lib.MXSHIM_MAX_NDIM} dimensions",
    ),
    lib.MXSHIM_NULL_STATE: (OpError, "it reported success but gave no state"),
    lib.MXSHIM_CLOSED: (ValueError, "the state is closed"),
    lib.MXSHIM_TORN: (
        OpError,
        "another thread was in a call on this state when the process forked, so this copy of it "
        "is half-written; create a new state",
    ),
    lib.MXSHIM_DEADLOCK: (
        OpError,
        "it would wait forever, for a call that is itself waiting for this one",
    ),
    lib.MXSHIM_GAVE_UP: (OpError, "the interpreter is exiting, and another thread is in a call"),
    lib.MXSHIM_SHUT: (OpError, "the interpreter is exiting, so Python operators no longer run"),
    lib.MXSHIM_RAISED: (OpError, "Python code raised an exception"),
}


def take_cause(status: int) -> tuple[type[Exception], str]:
    """Return the kind of error and its cause, and clear this thread's failure."""
    detail = ffi.string(lib.mxshim_failure_detail()).decode(errors="replace")
    lib.mxshim_failure_clear()
    kind, cause = _CAUSES[status]
    lines = filter(None, detail.splitlines())
    return kind, cause.format("\n".join(lines) or "the library gave no message")


def take_error(status: int, context: str) -> BaseException:
    """Return the exception for this thread's failure; `context` says what was being done."""
    if status == lib.MXSHIM_RAISED and (raised := take_exception()) is not None:
        return raised
    kind, cause = take_cause(status)
    return kind(f"{context}: {cause}")
