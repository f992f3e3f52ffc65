"""Events that are used again and again, as in MXNet's CUDAEventPool."""

import operator
import threading
from typing import Any, NoReturn

from mxshim.cuda import driver
from mxshim.cuda.event import Event, WeakEvent, on_device, stream_handle


class Ticket:
    """The work that one `EventPool.record` marked. `counter` rises with each."""

    __slots__ = ("_event", "_finished", "counter")

    def __init__(self, event: WeakEvent, counter: int) -> None:
        self._event, self.counter, self._finished = event, counter, False

    def get_event(self) -> WeakEvent:
        """Return its event. The pool may reuse that for later work once this has finished."""
        return self._event

    def query(self) -> bool:
        if native := self._pending():
            self._finished |= on_device(native.device, driver.query_event, native.handle)
        return self._finished or not native

    def synchronize(self) -> None:
        if native := self._pending():
            on_device(native.device, driver.synchronize_event, native.handle)
            self._finished = True

    def wait(self, stream: Any = None) -> None:
        if native := self._pending():
            on_device(native.device, driver.wait_for_event, stream_handle(stream), native.handle)

    def _pending(self) -> Any:
        # An event expires only after a wait for it.
        return None if self._finished else self._event._native()


class EventPool:
    """Hands out `size` events in turn, each made on first use.

    If an event is due for reuse while its work is unfinished, its ticket keeps it and a new one
    takes its place. So reuse waits for nothing, and never makes unfinished work look finished.
    """

    def __init__(self, device: int = 0, size: int = 64) -> None:
        self.device, self.size = operator.index(device), operator.index(size)
        if self.size < 1:
            raise ValueError(f"a pool needs at least one event, not {size}")
        on_device(self.device, int)  # a bad device fails here
        self.counter = 0
        self._slots: dict[int, tuple[Event, Ticket]] = {}
        self._displaced: list[tuple[Event, Ticket]] = []
        self._closed = False
        self._lock = threading.RLock()

    def record(self, stream: Any = None) -> Ticket:
        """Mark the work that `stream` has been given so far, with the next event."""
        with self._lock:
            if self._closed:
                raise ValueError("the pool is closed")
            index = self.counter % self.size
            if index == 0 and self._displaced:
                self._displaced = [each for each in self._displaced if not each[1].query()]
            slot = self._slots.get(index)
            reusable = slot and slot[1].query()
            event = slot[0] if slot and reusable else Event(self.device)
            event.record(stream)
            if slot and not reusable:
                self._displaced.append(slot)
            self.counter += 1
            ticket = Ticket(event.get_event(), self.counter)
            self._slots[index] = event, ticket
            return ticket

    def close(self) -> None:
        """Wait for all marked work, and destroy the events. Safe to repeat."""
        with self._lock:
            held = [*self._displaced, *self._slots.values()]
            self._displaced, self._slots, self._closed = [], {}, True
        for event, _ in held:
            event.close()

    def __enter__(self) -> "EventPool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an EventPool owns its events, and cannot be copied or pickled")
