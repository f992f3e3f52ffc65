"""CuPy's arrays, which are read through their attributes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from mxshim.arrays.adapter import GpuAdapter, Reading, window
from mxshim.dtype import DType
from mxshim.tensor import Spec


class CuPy(GpuAdapter):
    name = "CuPy"

    def __init__(self, cupy: Any) -> None:
        self._cupy, self.adopt = cupy, cupy.asarray
        self.stream = lambda gpu: cupy.cuda.get_current_stream(gpu).ptr
        self.address = operator.attrgetter("data.ptr")
        self.current_device, self.device_scope = cupy.cuda.runtime.getDevice, cupy.cuda.Device

    def read(self, value: Any) -> Reading:
        memory, dtype = value.data, value.dtype
        if not dtype.isnative:
            raise TypeError("is byte-swapped")
        layout = window(memory.ptr, value.shape, dtype, value.strides)
        return Reading(value, layout, memory.device_id)

    def converted(self, value: Any, dtype: DType) -> Any:
        with value.device:
            return value.astype(dtype)

    def empty(self, spec: Spec) -> Callable[[], Any]:
        return functools.partial(self._cupy.empty, *spec)
