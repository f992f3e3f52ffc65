"""Buffers between guard pages, which notice an access beyond either end.

    fence | guard | slack, data, slack | guard | fence

The slack is what alignment leaves of the data's pages. It holds a pattern, which shows a write. A
guard faults; the handler records that, and opens it so that the kernel can finish. A fence is
fatal.
"""

import ctypes
import mmap
import signal
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from mxshim._fastcall import data_address
from mxshim.tensor import Spec, size_in_bytes

PAGE = mmap.PAGESIZE
GUARD = 2**16
QUIET, LOUD = 0xA5, 0x7B  # as floats, one is near zero and the other huge
BEFORE, PAST = "before the start", "past the end"

_PROT_NONE, _PROT_ANY = 0, mmap.PROT_READ | mmap.PROT_WRITE
_SA_SIGINFO = 4

_libc = ctypes.PyDLL(None)
_opening = threading.RLock()  # A kernel's threads open a guard one at a time.
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_live: "weakref.WeakSet[Buffer]" = weakref.WeakSet()


class Buffer:
    """A zeroed `array` whose address is a multiple of `alignment` and, below PAGE, of no more.

    With an alignment of 0 it ends right at the guard, wherever that makes it start.
    """

    def __init__(self, name: str, spec: Spec, alignment: int, pattern: int) -> None:
        shape, dtype = spec
        size = size_in_bytes(spec)
        room = _whole_pages(size + 2 * (alignment % PAGE))
        offset = room - size
        if alignment:
            offset = 0 if alignment == PAGE else offset - (offset - alignment) % (2 * alignment)
        # The fence is at least as wide as the data, to catch a wrong stride. It takes no memory.
        margin = GUARD + max(room, 2**20)
        self.name = name
        self._pattern = pattern
        self._bytes = np.frombuffer(mmap.mmap(-1, room + 2 * margin, mmap.MAP_PRIVATE), np.uint8)
        self._base = data_address(self._bytes)
        self._start, self._end = margin + offset, margin + offset + size
        self._slack = {BEFORE: slice(margin, self._start), PAST: slice(self._end, margin + room)}
        self._guards = {
            BEFORE: slice(margin - GUARD, margin),
            PAST: slice(margin + room, margin + room + GUARD),
        }
        self._opened: set[str] = set()
        self.address = self._base + self._start
        # An empty slice would lose this address, which an empty tensor needs too.
        self.array = np.ndarray(shape, dtype, self._bytes, self._start)
        for slack in self._slack.values():
            self._bytes[slack] = pattern
        self._protect(slice(0, margin), _PROT_NONE)
        self._protect(slice(margin + room, len(self._bytes)), _PROT_NONE)
        _live.add(self)

    def trespasses(self) -> Iterator[tuple[str, int]]:
        """Yield each side accessed since the last call, and how far a write reached, in bytes."""
        for side, span in self._slack.items():
            guard, faulted = self._guards[side], side in self._opened
            if faulted:
                span = slice(min(span.start, guard.start), max(span.stop, guard.stop))
            outwards = self._bytes[span].tobytes()[:: 1 if side == PAST else -1]
            if (written := len(outwards.rstrip(bytes([self._pattern])))) or faulted:
                self._bytes[span] = self._pattern
                self._protect(guard, _PROT_NONE)
                self._opened.discard(side)
                yield side, written

    def side_of(self, address: int) -> str | None:
        if not 0 <= address - self._base < len(self._bytes):
            return None
        return BEFORE if address < self.address else PAST

    def open_guard(self, side: str, address: int) -> bool:
        guard = self._guards[side]
        if not guard.start <= address - self._base < guard.stop:
            return False
        with _opening:
            if side not in self._opened:
                self._opened.add(side)
                self._protect(guard, _PROT_ANY)
                _libc.memset(ctypes.c_void_p(self._base + guard.start), self._pattern, GUARD)
        return True

    def _protect(self, span: slice, protection: int) -> None:
        if _libc.mprotect(self._base + span.start, span.stop - span.start, protection):
            raise MemoryError(f"the system refused guard pages for {self.name}")


def _whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


class _SignalInfo(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_int * 3), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class Watch:
    """Handles SIGSEGV while entered. Before a fatal one, `on_fence` gets the buffer and the side.

    Python's own handlers run too late and get no address. This one may run Python because a guard
    is hit by a kernel's plain load or store, where a callback would be as safe.
    """

    def __init__(self, on_fence: Callable[[str, str], None]) -> None:
        self._on_fence = on_fence
        self._action = _SignalAction(handler=_Handler(self._handle), flags=_SA_SIGINFO)

    def __enter__(self) -> None:
        _libc.sigaction(signal.SIGSEGV, ctypes.byref(self._action), None)

    def __exit__(self, *exception: object) -> None:
        _libc.signal(signal.SIGSEGV, None)

    def _handle(self, number: int, info: "ctypes._Pointer[_SignalInfo]", context: int) -> None:
        address = info.contents.address
        for buffer in list(_live):
            if side := buffer.side_of(address):
                if buffer.open_guard(side, address):
                    return
                self._on_fence(buffer.name, side)
        self.__exit__()
        signal.raise_signal(number)
