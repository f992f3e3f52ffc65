"""The only module that calls CUDA. Handles and addresses are ints.

All but `device_count`, `table` and `enter` need the device that they concern to have been entered.
"""

import functools
from typing import Any

import numpy as np

from mxshim.errors import CudaError
from mxshim.tensor import Array

_NOT_READY = 600
# They are asked for as CUDA 12.0 declares them, and with stream 0 meaning what PyTorch's does.
_FOR_C = (
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuStreamIsCapturing",
    "cuStreamGetId",
    "cuMemsetD8Async",
)
_ABI_VERSION, _LEGACY_STREAM = 12000, 1
_cuda: Any = None  # cuda.bindings.driver, once it has started


def error(what: str, code: int) -> CudaError:
    status = _cuda.CUresult(code)
    text = _cuda.cuGetErrorString(status)[1] or b"unknown error"
    return CudaError(f"{what} failed: {text.decode()} ({status.name})")


def _result(name: str, status: Any, value: Any = None, *_: Any) -> Any:
    if status:
        raise error(name, status)
    return value


def _call(name: str, *arguments: Any) -> Any:
    return _result(name, *getattr(_cuda, name)(*arguments))


@functools.cache
def device_count() -> int:
    global _cuda
    try:
        from cuda.bindings import driver as _cuda
    except ImportError as cause:
        raise CudaError('CUDA needs the `cuda` extra: pip install ".[cuda]"') from cause
    try:
        _call("cuInit", 0)
    except RuntimeError as cause:  # which is also what a missing libcuda raises
        raise CudaError(f"there is no working CUDA driver or GPU: {cause}") from cause
    return int(_call("cuDeviceGetCount"))


@functools.cache
def _context(device: int) -> Any:
    """The primary context, which the runtime, PyTorch and CuPy share. It is never released."""
    if not 0 <= device < device_count():
        raise CudaError(f"there is no cuda:{device}; this process sees {device_count()} GPU(s)")
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device))


@functools.cache
def table(device: int) -> tuple[int, ...]:
    """Return the device's context and the functions that launch.c calls, as addresses."""
    words = [int(_context(device))]
    for name in _FOR_C:
        address = _call("cuGetProcAddress", name.encode(), _ABI_VERSION, _LEGACY_STREAM)
        if not address:
            raise CudaError(f"this CUDA driver has no {name}; one for CUDA 12 or newer is needed")
        words.append(int(address))
    return tuple(words)


def enter(device: int) -> None:
    """Make `device` this thread's current one, until the matching `leave`."""
    context = _context(device)
    if status := _cuda.cuCtxPushCurrent(context)[0]:
        raise error("cuCtxPushCurrent", status)


def leave() -> None:
    _cuda.cuCtxPopCurrent()


def synchronize() -> None:
    _call("cuCtxSynchronize")


def create_event(timing: bool) -> int:
    flags = _cuda.CUevent_flags
    return int(
        _call("cuEventCreate", flags.CU_EVENT_DEFAULT if timing else flags.CU_EVENT_DISABLE_TIMING)
    )


def record_event(event: int, stream: int) -> None:
    if status := _cuda.cuEventRecord(event, stream)[0]:
        raise error("cuEventRecord", status)


def query_event(event: int) -> bool:
    (status,) = _cuda.cuEventQuery(event)
    return status != _NOT_READY and bool(_result("cuEventQuery", status, True))


def synchronize_event(event: int) -> None:
    _call("cuEventSynchronize", event)


def wait_for_event(stream: int, event: int) -> None:
    _call("cuStreamWaitEvent", stream, event, 0)


def elapsed_time(start: int, end: int) -> float:
    return float(_call("cuEventElapsedTime", start, end))


def destroy_event(event: int) -> None:
    _call("cuEventDestroy", event)


def download(address: int, size: int, stream: int) -> bytes:
    """Return device memory as it is after the stream's work so far, which it waits for."""
    data = np.empty(size, np.uint8)
    _call("cuMemcpyDtoHAsync", data.ctypes.data, address, size, stream)
    _call("cuStreamSynchronize", stream)
    return data.tobytes()


def upload(data: Array, address: int | None) -> int:
    """Copy `data` to `address`, or to new memory that is never freed, and return where it is.

    It waits for the copy alone, on a stream of its own, and is allowed while a graph is captured.
    """
    relaxed = _cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        target = address or int(_call("cuMemAlloc", data.nbytes))
        stream = _call("cuStreamCreate", _cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        try:
            _call("cuMemcpyHtoDAsync", target, data.ctypes.data, data.nbytes, stream)
            _call("cuStreamSynchronize", stream)
        finally:
            _call("cuStreamDestroy", stream)
        return target
    finally:
        _call("cuThreadExchangeStreamCaptureMode", mode)
