"""What a call needs of an array library: to read its arrays, and to make results of its kind.

An error's text goes on from the array's role, as in "input 0 " + "is not a dense tensor".
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mxshim import _fastcall
from mxshim.abi import ffi, lib
from mxshim.dtype import DType
from mxshim.tensor import Array, Spec

ON_CPU: int = lib.MXSHIM_ON_CPU

_ALL_MEMORY = ffi.buffer(ffi.cast("char *", 1), sys.maxsize // 2)


class Reading(NamedTuple):
    """What C makes an operand of. It takes these fields by position."""

    owner: Any  # keeps the memory alive
    layout: Array  # gives its address, dtype, strides and whether it may be written
    gpu: int = ON_CPU
    is_copy: bool = False  # writing to it would not change what the caller gave
    shape: Array | None = None  # in int64, if it is not the layout's
    storage: int = 0
    indices: Array | None = None
    indptr: Array | None = None

    @classmethod
    def of_spec(cls, shape: Sequence[int], dtype: DType, gpu: int) -> "Reading":
        sizes = np.array([min(size, sys.maxsize) for size in shape], np.int64)
        return cls(None, np.empty(0, dtype), gpu, shape=sizes)

    @property
    def spec(self) -> Spec:
        shape = self.layout.shape if self.shape is None else tuple(self.shape.tolist())
        return shape, self.layout.dtype


class Adapter(_fastcall.Adapter):
    """The base class reads nothing. C also uses these attributes, each of which is optional:

    adopt(array): makes a result of NumPy's the library's own. Without it, results stay NumPy's.
    alignment: the least at which `adopt` makes no copy.
    check_result(dtype): raises, before the kernel runs, if `adopt` could not keep that dtype.
    wrote(array): tells the library that it was changed in place.
    is_lazy(array), is_tracked(array), is_tracking(): after `use_exchange_table`, C reads an array
        by itself unless the first is true, or both of the others are.
    reads_all: an observer, as a binding has. While it is true, a plain call leaves all to `read`.
    is_casting(): while it is true, a wrapper leaves a call with a float16 array to Python.
    is_sparse: C reads CSR and RowSparse by itself, unless they need sorting or have a fault.
    """

    name = "NumPy"

    def read(self, value: Any) -> Reading:
        raise NotImplementedError

    def describe(self, value: Any) -> Reading:
        """The same for a caller that needs only the shape, the dtype and the device."""
        return self.read(value)

    def view(self, value: Any) -> Array:
        """Return a NumPy array that shares its memory, on the CPU, and keeps that alive."""
        return self.read(value).layout

    def alias(self, value: Any) -> Any:
        """Return what `view` takes, and which stays on this memory whatever becomes of `value`."""
        return self.view(value)

    def converted(self, value: Any, dtype: DType) -> Any:
        return self.view(value).astype(dtype)

    def as_own(self, array: Any) -> Any:
        """Adopt `array` if it is still NumPy's."""
        if type(array) is not np.ndarray:
            return array
        if self.check_result:
            self.check_result(array.dtype)
        return self.adopt(array)

    def refuse_write(self, op_name: str, role: str, value: Any) -> Exception:
        """Return the error for a write to `value`, which was read as a copy."""
        return TypeError(f"{op_name}: {role} is worked out on demand, and so cannot be written to")


class GpuAdapter(Adapter):
    """A library whose arrays may be on a CUDA device."""

    stream: Callable[[int], int]  # the handle of a device's current stream
    address: Callable[[Any], int]
    # These are in the library's own terms, as PyTorch's current device is not always CUDA's.
    current_device: Callable[[], int]
    device_scope: Callable[[int], Any]
    # If its allocator follows streams, this tells it that the current one is using some arrays.
    record_stream: Callable[[Sequence[Any], int], None] | None = None

    def graph_owns(self, array: Any) -> bool:
        """Whether memory that was allocated and freed in a capture is still safe to replay on."""
        return True

    def empty(self, spec: Spec) -> Callable[[], Any]:
        """Return what allocates on the current device and its current stream."""
        raise NotImplementedError

    def allocator(self, spec: Spec, gpu: int) -> Callable[[], Any]:
        empty, current_device, scope = self.empty(spec), self.current_device, self.device_scope

        def allocate() -> Any:
            if current_device() == gpu:
                return empty()
            with scope(gpu):
                return empty()

        return allocate

    def block(self, size: int, gpu: int) -> Any:
        """Return bytes that can be written to in any later call."""
        return self.allocator(((size,), np.dtype(np.uint8)), gpu)()


class Window(np.ndarray[Any, Any]):
    """The layout of memory that it does not own, and which may be a GPU's."""

    def __repr__(self) -> str:
        return f"<window on {self.dtype}{list(self.shape)}>"

    __str__ = __repr__


def window(address: int, shape: Sequence[int], dtype: DType, strides: Sequence[int]) -> Window:
    # An empty array may have no address, and the buffer starts at address 1.
    return Window(shape, dtype, _ALL_MEMORY, (address or 4096) - 1, strides)
