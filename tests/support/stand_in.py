"""A recording stand-in for mxshim.cuda.driver, and just enough CuPy to call operators through it.

Kernels compute at once, but count as running until the test, or a wait, finishes them. Whatever
real CUDA would punish goes into `faults`.
"""

import contextlib
import ctypes
import dataclasses
import inspect
import itertools
import sys
import threading
import types
import weakref

import numpy as np

import mxshim
from mxshim.cuda import driver as real_driver
from mxshim.errors import CudaError

DEVICES = 2


@dataclasses.dataclass(eq=False)
class Work:
    """One item in a stream. It can finish only after those in `after`."""

    after: list
    uses: tuple = ()
    finished: bool = False

    def finish(self):
        for each in self.history():
            each.finished = True

    def history(self):
        seen, pending = set(), [self]
        while pending:
            if (work := pending.pop()) not in seen and not work.finished:
                seen.add(work)
                pending += work.after
        return seen


@dataclasses.dataclass(eq=False)
class Graph:
    handle: int
    uses: set = dataclasses.field(default_factory=set)


class Driver:
    def __init__(self):
        self.log, self.faults = [], []
        self.events, self.states, self.uploads = {}, {}, {}
        self.capturing, self.graphs = {}, []  # the graphs by stream, and all that still exist
        self.broken = self.creators_queue_work = self.kernels_use_default_stream = False
        self._default_used = None  # It is a bool while the default streams are watched.
        self._tails, self._ids, self._launches = {}, {}, []
        self._handles = itertools.count(1000)
        self._thread = threading.local()
        self.refused = None  # the name of the method below that a test wants to fail
        methods = (self._push, self._pop, self._is_capturing, self._get_id, self._memset)
        methods += (self._record, self._wait)
        self._for_c = [self._callback(each) for each in methods]

    # Tests call these. Stream n belongs to device n // 10, except that every device has a stream 0.
    # Those from 100 up are blocking ones, whose hundreds do not count.

    @property
    def entered(self):
        return self._thread.__dict__.setdefault("devices", [])

    def require(self, condition, fault):
        if not condition:
            self.faults.append(fault)

    def on(self, device):
        self.require(self.entered[-1:] == [device], "wrong device")

    def submit(self, stream, uses=(), after=()):
        self.on(stream % 100 // 10 if stream else self.entered[-1])
        device = self.entered[-1]
        if stream in self.capturing:
            self.capturing[stream].uses.update(uses or ())
            return Work([], finished=True)
        if stream == 0 and self._default_used is not None:
            self._default_used = True
            return Work([], finished=True)
        blocking = [other for where, other in self._tails if where == device and other >= 100]
        awaited = [stream, *(blocking if stream == 0 else [0] * (stream >= 100))]
        earlier = filter(None, (self._tails.get((device, each)) for each in awaited))
        work = self._tails[device, stream] = Work([*after, *earlier], uses)
        return work

    def launch(self, stream, device, uses=()):
        self.entered.append(device)
        work = self.submit(stream, uses)
        self.entered.pop()
        for other in self.running(*(each for each in uses if each in self.states)):
            self.require(other in work.history(), "a state is used by two kernels at once")
        self._launches.append(work)
        self.log.append(("launch", stream))
        return work

    def running(self, *addresses):
        return [w for w in self._launches if not w.finished and set(addresses) & set(w.uses)]

    def finish(self, stream, device=0):
        self._tails[device, stream].finish()

    def destroy_stream(self, stream):
        """As in CUDA, the stream's work goes on, and a new stream may reuse its handle."""
        self._tails[0, -self._ids.pop(stream)] = self._tails.pop((0, stream))

    @contextlib.contextmanager
    def capture(self, stream):
        """Give a graph, which lasts until it is removed from `graphs`."""
        self.graphs.append(graph := Graph(next(self._handles)))
        self.capturing[stream] = graph
        yield graph
        del self.capturing[stream]

    def waits(self):
        return [entry for entry in self.log if entry[0].startswith("synchronize")]

    def _event(self, handle):
        self.require(handle in self.events, "use after destroy")
        event = self.events.get(handle) or types.SimpleNamespace(device=None, work=None)
        self.on(event.device)
        return event

    def _may_ask(self):
        self.require(not self.capturing, "a query during capture")
        if self.broken:
            raise CudaError("the device has failed")

    # These replace the functions of mxshim.cuda.driver.

    def device_count(self):
        return DEVICES

    def enter(self, device):
        if not 0 <= device < DEVICES:
            raise CudaError(f"there is no cuda:{device}")
        self.entered.append(device)

    def leave(self):
        self.entered.pop()

    def synchronize(self):
        self.log.append(("synchronize", self.entered[-1]))
        for (device, _), work in self._tails.items():
            if device == self.entered[-1]:
                work.finish()

    def table(self, device):
        return (device, *(ctypes.cast(each, ctypes.c_void_p).value for each in self._for_c))

    def error(self, what, code):
        return CudaError(f"{what} failed: pretended error {code}")

    def create_event(self, timing):
        handle = next(self._handles)
        self.events[handle] = types.SimpleNamespace(
            device=self.entered[-1], work=None, timing=timing
        )
        return handle

    def record_event(self, event, stream):
        self.log.append(("record", event, stream))
        self._event(event).work = self.submit(stream, None)

    def query_event(self, event):
        self._may_ask()
        work = self._event(event).work
        return not work or not any(each.uses is not None for each in work.history())

    def synchronize_event(self, event):
        if not self.query_event(event):
            self.log.append(("synchronize_event", event))
            self._event(event).work.finish()

    def wait_for_event(self, stream, event):
        self.log.append(("wait", stream, event))
        self.submit(stream, None, filter(None, [self._event(event).work]))

    def elapsed_time(self, start, end):
        self.require(self._event(start).timing and self._event(end).timing, "no timing")
        return 1.5

    def destroy_event(self, event):
        self.require(self.broken or self.query_event(event), "an event is destroyed too early")
        self.events.pop(event, None)

    def create_blocking_stream(self):
        return 100 * next(self._handles) + 10 * self.entered[-1]

    def capture_of(self, stream):
        return (self.capturing[stream].handle,) * 2

    def follow_graph(self, graph):
        return lambda: all(each.handle != graph for each in self.graphs)

    def watch_default_streams(self):
        self._default_used = False
        return True

    def default_streams_were_used(self):
        used, self._default_used = self._default_used, None
        return used

    def download(self, address, size, stream):
        self.log.append(("synchronize_stream", stream))
        return self.uploads[address][1].tobytes()[:size]

    def upload(self, data, address):
        address = address or next(self._handles)
        self.uploads[address] = (self.entered[-1], data)
        return address

    # C calls these, through `table`.

    def _push(self, device):
        self.enter(device)

    def _pop(self, _):
        self.leave()

    def _is_capturing(self, stream, status):
        ctypes.c_int.from_address(status).value = stream in self.capturing

    def _get_id(self, stream, number):
        self.require(stream not in self.capturing, "a query during capture")
        # From 3.14 Python reuses ints below 2**30, and starve.py could not refuse memory for one.
        new_id = 2**40 + next(self._handles)
        ctypes.c_uint64.from_address(number).value = self._ids.setdefault(stream, new_id)

    def _memset(self, address, value, size, stream):
        self.log.append(("zero", stream))
        self.submit(stream)
        ctypes.memset(address, value, size)

    def _record(self, event, stream):
        self.record_event(event, stream)

    def _wait(self, stream, event, _):
        self.wait_for_event(stream, event)

    def _callback(self, method):
        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * (method.__code__.co_argcount - 1))
        def call(*arguments):
            return 7 if method.__name__ == self.refused else method(*arguments) or 0

        return call

    def install(self, assign=setattr):
        for name, value in vars(real_driver).items():
            if inspect.isroutine(value) and not name.startswith("_"):
                assign(real_driver, name, getattr(self, name))
        return self

    def attach(self, path):
        """Have the kernels of ops/pretend_gpu.cc report to this driver."""
        pointer, number = ctypes.c_void_p, ctypes.c_int

        @ctypes.CFUNCTYPE(None, pointer, number, ctypes.POINTER(pointer), number)
        def on_launch(stream, device, uses, count):
            self.on(device)
            for each in (stream or 0, *[0] * self.kernels_use_default_stream):
                self.launch(each, device, tuple(filter(None, uses[:count])))

        @ctypes.CFUNCTYPE(None, pointer, number, number)
        def on_state(state, device, created):
            self.on(device)
            self.require(self.broken or not self.running(state), "a state is destroyed too early")
            self.states.update({state: device}) if created else self.states.pop(state)
            if created and self.creators_queue_work:
                self.launch(0, device, (state,))

        self._hooks = {"on_launch": on_launch, "on_state": on_state}
        for name, hook in self._hooks.items():
            pointer.in_dll(ctypes.CDLL(str(path)), name).value = ctypes.cast(hook, pointer).value


def for_whole_process(path):
    """Return an installed driver, its CuPy, and the operators of pretend_gpu.cc at `path`."""
    driver, ops = Driver().install(), mxshim.load(path)
    cupy = sys.modules["cupy"] = pretend_cupy(driver)
    driver.attach(ops.path)
    return driver, cupy, ops


def pretend_cupy(driver):
    cupy = types.ModuleType("cupy")
    cupy.stream, cupy.blocks, cupy.limit, cupy.__version__ = 0, [], 2**28, "13.0.0"
    cupy.memory = object()  # What each array's `data.mem` is tells which allocator made it.

    class MemoryAsync:
        pass

    class Device(int):
        def __enter__(self):
            driver.enter(self)

        def __exit__(self, *exception):
            driver.leave()

    class ndarray:
        __module__ = "cupy"

        def __init__(self, host, device=0):
            self.host, self.device = host, Device(device)
            self.data = types.SimpleNamespace(
                ptr=host.ctypes.data, device_id=device, mem=cupy.memory
            )

        def __dlpack_device__(self):
            return 2, int(self.device)

        def __getattr__(self, name):
            if name in ("view", "reshape"):
                return lambda how: ndarray(getattr(self.host, name)(how), self.device)
            if name in ("shape", "dtype", "strides", "flags", "nbytes"):
                return getattr(self.host, name)
            raise AttributeError(name)

        def astype(self, dtype):
            driver.on(self.device)
            return ndarray(self.host.astype(dtype), self.device)

        def __getitem__(self, index):
            return ndarray(self.host[index], self.device)

        def __setitem__(self, index, other):
            driver.on(self.device)
            self.host[index] = other.host

    def freed(address, earlier):
        cupy.blocks.remove(address)
        users = set(driver.running(address)) - earlier  # those used another array at this address
        driver.require(not users, "a block is freed too early")

    def returned_to_pool(address):
        in_use = any(address in graph.uses for graph in driver.graphs)
        driver.require(not in_use, "a graph's memory is freed too early")

    def empty(shape, dtype):
        if (size := int(np.prod(shape)) * np.dtype(dtype).itemsize) > cupy.limit:
            raise MemoryError("Out of memory allocating")
        memory = np.full(size + 256, 0x7F, np.uint8)
        host = np.ndarray(shape, dtype, memory, -memory.ctypes.data % 256)
        if not isinstance(cupy.memory, MemoryAsync):  # CUDA gives a graph such memory of its own.
            weakref.finalize(memory, returned_to_pool, host.ctypes.data)
        if dtype == np.uint8:  # only mxshim's own blocks have this dtype
            cupy.blocks.append(host.ctypes.data)
            weakref.finalize(memory, freed, host.ctypes.data, set(driver.running(host.ctypes.data)))
        return ndarray(host, current_device())

    def current_device():
        return driver.entered[-1] if driver.entered else 0

    def get_current_stream(device):
        return types.SimpleNamespace(ptr=cupy.stream)

    cupy.ndarray, cupy.empty, cupy.asarray = ndarray, empty, None
    cupy.cuda = types.SimpleNamespace(get_current_stream=get_current_stream, Device=Device)
    cupy.cuda.MemoryAsync = MemoryAsync
    cupy.cuda.runtime = types.SimpleNamespace(getDevice=current_device)
    return cupy
