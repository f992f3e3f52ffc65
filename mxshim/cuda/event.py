"""A CUDA event with one owner, as MXNet's CUDAEvent has."""

import ctypes
import operator
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from mxshim.cuda import driver

_Result = TypeVar("_Result")
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def on_device(device: int, action: Callable[..., _Result], *arguments: Any) -> _Result:
    """Run `action` with `device` current, and then restore the caller's."""
    driver.enter(device)
    try:
        return action(*arguments)
    finally:
        driver.leave()


def stream_handle(stream: Any) -> int:
    if stream is None:
        return 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, int) and handle >= 0:
        return handle
    raise TypeError(f"a stream is one of PyTorch's or CuPy's, a handle or None, not {stream!r}")


class _Native:
    """The event itself. Calls hold a reference, so it is never destroyed under one."""

    __slots__ = ("__weakref__", "device", "handle", "owned", "process", "reference")

    def __init__(self, device: int, timing: bool) -> None:
        self.process = None
        # The collector would destroy this, and clear its weak reference, while a finalizer in the
        # same cycle could still use them. It sees neither now, and this can be in no cycle.
        _untrack(self)
        self.reference = weakref.ref(self)
        self.handle = on_device(device, driver.create_event, timing)
        self.device, self.owned, self.process = device, True, os.getpid()

    def __del__(self, getpid: Any = os.getpid, is_finalizing: Any = sys.is_finalizing) -> None:
        # A forked child cannot use CUDA, and at exit the driver frees everything.
        if self.process == getpid() and not is_finalizing():
            on_device(self.device, self._destroy)

    def _destroy(self) -> None:
        try:
            if self.owned:  # or else close() has waited
                driver.synchronize_event(self.handle)
        finally:
            driver.destroy_event(self.handle)


class Event:
    """A marker in a CUDA stream, made for one device. Timing is off unless asked for.

    It is closed once: by `close()`, at the end of a `with` block, or with its last reference.
    A `stream` is PyTorch's, CuPy's, any with `__cuda_stream__`, a handle, or None for the default.
    """

    __slots__ = ("__weakref__", "_device", "_held")

    def __init__(self, device: int = 0, *, timing: bool = False) -> None:
        self._device = operator.index(device)
        self._held = [_Native(self._device, bool(timing))]  # a list, as pop() is atomic

    @property
    def device(self) -> int:
        return self._device

    @property
    def closed(self) -> bool:
        """True too once it has been moved from."""
        return not self._held

    def record(self, stream: Any = None) -> None:
        """Mark the work that `stream` has been given so far."""
        native = self._native()
        on_device(native.device, driver.record_event, native.handle, stream_handle(stream))

    def query(self) -> bool:
        """Return whether the marked work has finished. With none marked, it has."""
        native = self._native()
        return on_device(native.device, driver.query_event, native.handle)

    def synchronize(self) -> None:
        """Wait for the marked work, with the GIL released."""
        native = self._native()
        on_device(native.device, driver.synchronize_event, native.handle)

    def wait(self, stream: Any = None) -> None:
        """Make what `stream` is given from now on wait for the marked work. The host goes on."""
        native = self._native()
        on_device(native.device, driver.wait_for_event, stream_handle(stream), native.handle)

    def elapsed_time(self, end: "Event") -> float:
        """Return the milliseconds to `end`. Both need `timing=True`, and must have finished."""
        first, last = self._native(), end._native()
        return on_device(first.device, driver.elapsed_time, first.handle, last.handle)

    def get_event(self) -> "WeakEvent":
        """Return a handle that does not keep the event alive."""
        return WeakEvent(self._native())

    def move(self) -> "Event":
        """Return a new owner, and leave this one closed. Weak handles stay good."""
        moved = Event.__new__(Event)
        try:
            moved._device, moved._held = self._device, [self._held.pop()]
        except IndexError:
            raise _closed() from None
        return moved

    def close(self) -> None:
        """Wait for the marked work, and destroy the event. Safe to repeat."""
        try:
            native = self._held.pop()
        except IndexError:
            return
        try:
            on_device(native.device, driver.synchronize_event, native.handle)
        finally:
            native.owned = False
            del native  # so that a traceback does not keep it

    def __enter__(self) -> "Event":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Event has one owner, and cannot be copied or pickled; see move()")

    def __repr__(self) -> str:
        return f"<mxshim.cuda.Event on cuda:{self._device}, {'closed' if self.closed else 'open'}>"

    def _native(self) -> _Native:
        try:
            return self._held[0]
        except IndexError:
            raise _closed() from None


class WeakEvent:
    """What `Event.get_event()` gives. It expires when the event is closed."""

    __slots__ = ("_reference",)

    def __init__(self, native: _Native) -> None:
        self._reference = native.reference

    @property
    def expired(self) -> bool:
        return self._native() is None

    @property
    def handle(self) -> int:
        """The `cudaEvent_t`, for other libraries. Keep its Event open while they use it."""
        if native := self._native():
            return native.handle
        raise ValueError("the event has been closed, so this handle has expired")

    def _native(self) -> _Native | None:
        native = self._reference()
        return native if native and native.owned else None


def _closed() -> ValueError:
    return ValueError("the event is closed, or has been moved")
