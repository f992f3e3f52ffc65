"""PyTorch's tensors. C reads the ordinary ones by itself, and this file the rest."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from mxshim._fastcall import use_libtorch
from mxshim.arrays.adapter import ON_CPU, GpuAdapter, Reading, window
from mxshim.dtype import DTYPE_OF_CODE, SUPPORTED, DType
from mxshim.once import once
from mxshim.tensor import Array, Spec


class Torch(GpuAdapter):
    name = "PyTorch"
    in_trace_or_transform: Callable[[], bool]

    def __init__(self) -> None:
        from mxshim.arrays import torch_private as private  # Importing mxshim has no need of it.

        self._torch = torch = sys.modules["torch"]
        self.dtypes = {dtype: getattr(torch, dtype.name) for dtype in DTYPE_OF_CODE.values()}
        self._numpy_dtypes = {theirs: ours for ours, theirs in self.dtypes.items()}
        self._plain_types = (torch.Tensor, torch.nn.Parameter)
        self.use_exchange_table(self._plain_types)
        self.adopt, self.is_tracking = torch.from_numpy, torch.is_grad_enabled
        in_jit_trace, in_transform = private.in_jit_trace, private.in_transform
        self.is_lazy, self.is_tracked, self.wrote, self.in_trace_or_transform = use_libtorch(
            self, private.libtorch_functions(), private.impl_of, private.transform_key
        ) or (
            torch.Tensor.is_neg,
            operator.attrgetter("requires_grad"),
            torch.autograd.graph.increment_version,
            lambda: in_jit_trace() or in_transform(),
        )
        self.is_casting = private.in_autocast
        self.reads_all = (private.forward_ad_variables, private.DUAL_LEVEL, -1)
        self._is_zero, self._has_dispatch = private.is_zero_tensor, private.has_python_dispatch
        self._empty = private.empty_on_gpu
        has_cuda = torch.backends.cuda.is_built()
        self.stream = private.current_stream if has_cuda else int
        self.current_device = private.current_device if has_cuda else int
        self.device_scope, self.address = torch.cuda.device, torch.Tensor.data_ptr

    def dtype_of(self, value: Any) -> DType:
        if value.layout is not self._torch.strided or value.is_nested:
            raise TypeError("is not a dense tensor; give sparse data as SciPy's CSR")
        if (dtype := self._numpy_dtypes.get(value.dtype)) is None:
            name = str(value.dtype).removeprefix("torch.")
            raise TypeError(f"has dtype {name}; operators take {SUPPORTED}")
        return dtype

    def gpu_of(self, value: Any) -> int:
        if value.is_cpu:
            return ON_CPU
        if not value.is_cuda or self._torch.version.hip:
            raise TypeError(f"is on {value.device}; operators run on the CPU and on CUDA")
        return int(value.get_device())

    def describe(self, value: Any) -> Reading:
        dtype = self.dtype_of(value)
        return Reading.of_spec(value.shape, dtype, self.gpu_of(value))

    def read(self, value: Any) -> Reading:
        dtype, gpu, tensor = self.dtype_of(value), self.gpu_of(value), self._with_memory(value)
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        layout = window(tensor.data_ptr(), tensor.shape, dtype, strides)
        return Reading(tensor, layout, gpu, tensor is not value)

    def _with_memory(self, value: Any) -> Any:
        """Return `value`, or a copy if its memory does not hold what it shows."""
        if value.requires_grad and self._torch.is_grad_enabled():
            raise TypeError(
                "requires grad, and a plain call would cut it off; call the operator through "
                "mxshim.torch.wrap, or .detach() the tensor"
            )
        if self.has_tangent(value):
            raise TypeError(
                "has a forward-mode tangent, which MXNet operators cannot carry; pass its primal"
            )
        try:
            if type(value) not in self._plain_types and self._has_dispatch(value):
                raise RuntimeError(f"it is a {type(value).__name__}")
            if value.is_neg() or (not value.data_ptr() and value.numel()):
                # Negated views and all-zero gradients are worked out on demand.
                if not (value.is_neg() or self._is_zero(value)):
                    raise RuntimeError("it has none")
                return value.clone()
        except RuntimeError as error:
            raise TypeError(f"has no memory that a kernel could use: {error}") from None
        return value

    def has_tangent(self, value: Any) -> bool:
        variables, level, off = self.reads_all
        unpack = self._torch.autograd.forward_ad.unpack_dual
        return bool(variables[level] != off) and unpack(value).tangent is not None

    def view(self, value: Any) -> Array:
        # PyTorch never again resizes a storage that NumPy has seen, so `read` does not use this.
        view: Array = value.numpy()
        return view

    def alias(self, value: Any) -> Any:
        # A view would be left dangling by `share_memory_`, which moves the storage.
        return value.detach()

    def converted(self, value: Any, dtype: DType) -> Any:
        return value.to(self.dtypes[dtype])

    def empty(self, spec: Spec) -> Callable[[], Any]:
        shape, dtype = spec
        strides = tuple(math.prod(n or 1 for n in shape[axis + 1 :]) for axis in range(len(shape)))
        # Inductor's code calls this too. It skips the dispatcher, most of torch.empty's time.
        return functools.partial(self._empty, shape, strides, self.dtypes[dtype])

    def record_stream(self, arrays: Sequence[Any], gpu: int) -> None:
        stream = self._torch.cuda.current_stream(gpu)
        for array in arrays:
            # The kernel had copies of these. A zero tensor would refuse, and a negated view
            # corrupts PyTorch 2.16's heap, at least on the GPU simulator.
            if not (self._is_zero(array) or array.is_neg()):
                array.record_stream(stream)

    def block(self, size: int, gpu: int) -> Any:
        if not self._torch.is_inference_mode_enabled():
            return super().block(size, gpu)
        with self._torch.inference_mode(False):
            return super().block(size, gpu)


torch_adapter = once(Torch)
