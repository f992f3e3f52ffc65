"""What the C side owns: counting it, and destroying what is left at exit."""

import atexit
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


@atexit.register
def _shut_down() -> None:
    # Destructors must run while the libraries' statics, and Python itself, are still whole.
    for prepare in before_states:
        prepare()
    lib.mxshim_close_all()
    for close in after_states:
        close()
    lib.mxshim_gate_shut()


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
