"""What the C side owns: counting it, and destroying what is left at exit."""

import atexit

from mxshim.abi import lib

_KINDS = {"state": lib.MXSHIM_KIND_STATE}

# Destructors must run while the libraries' statics, and Python itself, are still whole.
atexit.register(lib.mxshim_close_all)


def live_objects() -> dict[str, int]:
    """Return how many objects of each kind the C side owns now."""
    return {name: lib.mxshim_live_count(kind) for name, kind in _KINDS.items()}
