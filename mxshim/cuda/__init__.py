"""CUDA events. Operators need nothing from here: call them on PyTorch's or CuPy's CUDA arrays."""

from mxshim.cuda import driver
from mxshim.cuda.event import Event, WeakEvent
from mxshim.cuda.pool import EventPool, Ticket
from mxshim.cuda.streams import synchronize
from mxshim.errors import CudaError

__all__ = ["CudaError", "Event", "EventPool", "Ticket", "WeakEvent", "is_available", "synchronize"]


def is_available() -> bool:
    """Return whether the `cuda` extra, a driver and a GPU are all here."""
    try:
        return driver.device_count() > 0
    except CudaError:
        return False
