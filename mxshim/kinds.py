"""Other libraries' arrays: reading them where they lie, and making results of the same kind.

Nothing here imports a framework. One of its arrays in hand means that it has been imported.
A TypeError's text goes on from the array's role, as in "input 0 " + "is sparse".
"""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mxshim import _fastcall
from mxshim.abi import ffi
from mxshim.dtype import DTYPE_OF_CODE, SUPPORTED, DType
from mxshim.tensor import Array, Spec

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLPack's device types
_ALL_MEMORY = ffi.buffer(ffi.cast("char *", 1), sys.maxsize // 2)


class Window(np.ndarray[Any, Any]):
    """The layout of memory that it does not own, and which may be a GPU's."""

    def __repr__(self) -> str:
        return f"<window on {self.dtype}{list(self.shape)}>"

    __str__ = __repr__


class Kind:
    """The arrays of any library that speaks DLPack, on the CPU."""

    alignment = 1  # below which `adopt` would copy
    hooks: tuple[Callable[..., object] | None, ...] = ()  # a Shortcut's, if C can read its arrays

    def __init__(self, name: str, from_dlpack: Callable[[Array], Any]) -> None:
        self.name = name
        self.adopt = from_dlpack

    def describe(self, value: Any) -> tuple[Spec, int | None]:
        """Return its spec, and its GPU's number if it is on one."""
        device, number = value.__dlpack_device__()
        if device not in (_CPU, _PINNED):
            where = f"cuda:{number}" if device in (_CUDA, _MANAGED) else f"device type {device:d}"
            raise TypeError(
                f"is a {self.name} array on {where}; off the CPU, operators take the CUDA arrays "
                "of PyTorch and CuPy"
            )
        try:
            view = self.view(value)
        except (BufferError, RuntimeError) as error:
            dtype = getattr(value, "dtype", "its dtype")
            raise TypeError(f"cannot be read through DLPack as {dtype}: {error}") from None
        return (view.shape, view.dtype), None

    def readable(self, value: Any) -> Any:
        """Return `value`, or a copy if its memory does not hold what it shows."""
        return value

    def view(self, value: Any) -> Array:
        """Return a NumPy array that shares its memory and keeps that alive."""
        return np.from_dlpack(value)

    def window(self, value: Any) -> Array:
        """The same, or something cheaper that is good only while `value` is held."""
        return self.view(value)

    def converted(self, value: Any, dtype: DType) -> Any:
        return self.view(value).astype(dtype)

    def check_result(self, dtype: DType) -> None:
        """Raise if `adopt` could not keep this dtype."""

    def wrote(self, value: Any) -> None:
        """Tell its library that it was changed in place."""


class Jax(Kind):
    alignment = 64

    def __init__(self) -> None:
        super().__init__("JAX", self._from_dlpack)

    def _from_dlpack(self, array: Array) -> Any:
        try:
            self.check_result(array.dtype)  # again, as a route outlasts `with jax.enable_x64()`
        except TypeError as error:
            raise TypeError(f"a result {error}") from None
        return sys.modules["jax"].numpy.from_dlpack(array)

    def view(self, value: Any) -> Array:
        view = super().view(value)
        view.flags.writeable = False
        return view

    def check_result(self, dtype: DType) -> None:
        if sys.modules["jax"].dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"is {dtype}, which JAX would narrow unless jax_enable_x64 is set")


class GpuKind(Kind):
    """Arrays that may be on a CUDA device."""

    array_type: type
    stream: Callable[[int], int]  # the handle of a device's current stream
    address: Callable[[Any], int]
    # In the framework's own terms: PyTorch's current device is not always CUDA's.
    current_device: Callable[[], int]
    device_scope: Callable[[int], Any]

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


class CuPy(GpuKind):
    def __init__(self) -> None:
        self._cupy = cupy = sys.modules["cupy"]
        super().__init__("CuPy", cupy.from_dlpack)
        self.array_type = cupy.ndarray
        self.stream = lambda gpu: cupy.cuda.get_current_stream(gpu).ptr
        self.address = operator.attrgetter("data.ptr")
        self.current_device, self.device_scope = cupy.cuda.runtime.getDevice, cupy.cuda.Device
        facts = ("data.ptr", "data.device_id", "dtype", "shape", "flags.c_contiguous")
        _fastcall.exchange(cupy.ndarray, operator.attrgetter(*facts))
        self.hooks = (None,) * 4

    def describe(self, value: Any) -> tuple[Spec, int | None]:
        if not value.dtype.isnative:
            raise TypeError("is byte-swapped")
        return (value.shape, value.dtype), value.data.device_id

    def window(self, value: Any) -> Array:
        address = value.data.ptr or 4096  # an empty array has none
        return Window(value.shape, value.dtype, _ALL_MEMORY, address - 1, value.strides)

    def converted(self, value: Any, dtype: DType) -> Any:
        with value.device:
            return value.astype(dtype)

    def empty(self, spec: Spec) -> Callable[[], Any]:
        return functools.partial(self._cupy.empty, *spec)


class Torch(GpuKind):
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        super().__init__("PyTorch", torch.from_numpy)
        self.dtypes = {dtype: getattr(torch, dtype.name) for dtype in DTYPE_OF_CODE.values()}
        self._numpy_dtypes = {theirs: ours for ours, theirs in self.dtypes.items()}
        self.array_type = torch.Tensor
        # Only CUDA builds have these two.
        self.stream = getattr(torch._C, "_cuda_getCurrentRawStream", int)
        self.current_device = getattr(torch._C, "_cuda_getDevice", int)
        self.device_scope = torch.cuda.device
        self.address = torch.Tensor.data_ptr
        self.plain_types = (torch.Tensor, torch.nn.Parameter)
        self._has_table = all(map(_fastcall.exchange, self.plain_types))  # from PyTorch 2.11
        self._wrote = torch._C._increment_version
        # The first three tell the tensors that `readable` would pass as they are.
        requires_grad = operator.attrgetter("requires_grad")
        self.hooks = (torch.Tensor.is_neg, requires_grad, torch.is_grad_enabled, self._wrote)

    def dtype_of(self, value: Any) -> DType:
        if value.layout is not self._torch.strided or value.is_nested:
            raise TypeError("is not a dense tensor; give sparse data as SciPy's CSR")
        if (dtype := self._numpy_dtypes.get(value.dtype)) is None:
            name = str(value.dtype).removeprefix("torch.")
            raise TypeError(f"has dtype {name}; operators take {SUPPORTED}")
        return dtype

    def describe(self, value: Any) -> tuple[Spec, int | None]:
        dtype = self.dtype_of(value)
        if value.is_cpu:
            return (tuple(value.shape), dtype), None
        if not value.is_cuda or self._torch.version.hip:
            raise TypeError(f"is on {value.device}; operators run on the CPU and on CUDA")
        return (tuple(value.shape), dtype), value.get_device()

    def readable(self, value: Any) -> Any:
        if value.requires_grad and self._torch.is_grad_enabled():
            raise TypeError(
                "requires grad, and a plain call would cut it off; call the operator through "
                "mxshim.torch.wrap, or .detach() the tensor"
            )
        try:
            if type(value) not in self.plain_types and value._python_dispatch:
                raise RuntimeError(f"it is a {type(value).__name__}")
            if value.is_neg() or (not value.data_ptr() and value.numel()):
                # Negated views and all-zero gradients are worked out on demand.
                if not (value.is_neg() or value._is_zerotensor()):
                    raise RuntimeError("it has none")
                return value.clone()
        except RuntimeError as error:
            raise TypeError(f"has no memory that a kernel could use: {error}") from None
        return value

    def view(self, value: Any) -> Array:
        # This fixes the storage's size for good, which only a lasting view is worth.
        view: Array = value.numpy()
        return view

    def window(self, value: Any) -> Array:
        if not self._has_table:
            return self.view(value)
        return _fastcall.window(Window, self._numpy_dtypes[value.dtype], value)

    def converted(self, value: Any, dtype: DType) -> Any:
        return value.to(self.dtypes[dtype])

    def wrote(self, value: Any) -> None:
        self._wrote((value,))

    def empty(self, spec: Spec) -> Callable[[], Any]:
        shape, dtype = spec
        strides = tuple(math.prod(n or 1 for n in shape[axis + 1 :]) for axis in range(len(shape)))
        # What inductor's code calls. It skips the dispatcher, which is most of torch.empty's time.
        empty = self._torch._C._dynamo.guards._empty_strided_cuda
        return functools.partial(empty, shape, strides, self.dtypes[dtype])

    def block(self, size: int, gpu: int) -> Any:
        if not self._torch.is_inference_mode_enabled():
            return super().block(size, gpu)
        with self._torch.inference_mode(False):
            return super().block(size, gpu)


torch_kind, _jax_kind = functools.cache(Torch), functools.cache(Jax)
_KNOWN: dict[str, Callable[[], Kind]] = {
    "torch": torch_kind,
    "cupy": CuPy,
    "jax": _jax_kind,
    "jaxlib": _jax_kind,
}
_kinds: dict[type, Kind | None] = {}


def kind_of(value: Any) -> Kind | None:
    """Return None for NumPy's arrays, and for whatever does not speak DLPack."""
    try:
        return _kinds[type(value)]
    except KeyError:
        return _kinds.setdefault(type(value), _recognise(value))


def _recognise(value: Any) -> Kind | None:
    if isinstance(value, np.ndarray) or not hasattr(type(value), "__dlpack_device__"):
        return None
    packages = [each.__module__.partition(".")[0] for each in type(value).__mro__]
    if known := next(filter(None, map(_KNOWN.get, packages)), None):
        return known()
    ask = getattr(value, "__array_namespace__", None)
    namespace = ask() if ask else sys.modules.get(packages[0])
    return Kind(packages[0], getattr(namespace, "from_dlpack", np.asarray))
