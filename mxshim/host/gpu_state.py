"""States whose kernels may still be running after their calls have returned."""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from mxshim import lifetime
from mxshim._fastcall import Owner
from mxshim.cuda import driver
from mxshim.cuda.event import Event, on_device
from mxshim.cuda.pool import Ticket
from mxshim.cuda.streams import Lane

_open: weakref.WeakValueDictionary[int, "GpuState | PassingState"] = weakref.WeakValueDictionary()
_serials = itertools.count()


class GpuState:
    """Stands in for an Owner, and destroys it only after its last launch, on its own device.

    All but `close` expect that device to be current.
    """

    __slots__ = (
        "__weakref__",
        "_event",
        "_handle",
        "_lane",
        "_lock",
        "_owner",
        "_process",
        "_weak",
        "lasting",
    )

    def __init__(self, create: Callable[[], Owner], gpu: int) -> None:
        self._process = None
        self._event = Event(gpu)
        self._weak = self._event.get_event()
        self._handle = self._weak.handle
        self._owner = create()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._lane: Lane | None = None  # of its last launch
        # Whether a user holds it. If not, its stream does, so that nobody has to wait for it.
        self.lasting = False
        _open[next(_serials)] = self
        # A creator is given no stream, so what it queued is on the default one, which the
        # frameworks' other streams do not wait for.
        driver.record_event(self._handle, 0)

    @property
    def closed(self) -> bool:
        return self._owner.closed

    def begin(self, lane: Lane) -> Owner:
        """Put a launch on `lane` after the last one. No other can begin until `end`."""
        self._lock.acquire()
        try:
            if lane is not self._lane and not self._event.closed:
                driver.wait_for_event(lane.stream, self._handle)
        except BaseException:
            self._lock.release()
            raise
        return self._owner

    def end(self, lane: Lane) -> None:
        try:
            if not self._event.closed:
                driver.record_event(self._handle, lane.stream)
                self._lane = lane
        finally:
            self._lock.release()
        if not self.lasting:
            lane.keep(self, Ticket(self._weak, 0))

    def close(self, patience: float = -1) -> None:
        if self._process == os.getpid() and self._lock.acquire(timeout=patience):
            try:
                if not self._event.closed:
                    on_device(self._event.device, self._destroy)
            finally:
                self._lock.release()

    def _destroy(self) -> None:
        try:
            self._event.close()
        finally:  # if the wait failed then so has the device, and nothing runs on it
            self._owner.close()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()


class PassingState:
    """The same for a plain call. With one launch and no user, it needs no event or lock."""

    __slots__ = ("__weakref__", "_gpu", "_owner", "_ticket")

    def __init__(self, create: Callable[[], Owner], gpu: int) -> None:
        self._gpu = gpu
        self._ticket: Ticket | None = None
        self._owner: Owner | None = None
        self._owner = create()

    def begin(self, lane: Lane) -> Owner | None:
        if lane.stream:  # after its creator's work
            lane.pool.record().wait(lane.stream)
        return self._owner

    def end(self, lane: Lane) -> None:
        self._ticket = lane.pool.record(lane.stream)
        _open[next(_serials)] = self  # only now, as there is no lock to keep exit from its call
        lane.keep(self, self._ticket)

    def close(self, patience: float = -1) -> None:
        if self._owner:
            on_device(self._gpu, self._destroy, self._owner)

    def _destroy(self, owner: Owner) -> None:
        try:
            if self._ticket:
                self._ticket.synchronize()
            else:  # its call failed before it could mark what was queued
                driver.synchronize()
        finally:
            self._owner = None
            owner.close()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():  # a forked child keeps its parent's lanes, and so these
            self.close()


def _close_all() -> None:
    for reference in reversed(_open.valuerefs()):  # in one step, as other threads may add more
        try:
            if state := reference():
                state.close(patience=1)
        except RuntimeError as error:  # the others must still close
            print(f"mxshim: at exit: {error}", file=sys.stderr)


lifetime.before_states.append(_close_all)
os.register_at_fork(after_in_child=_open.clear)  # a child cannot use its parent's CUDA
