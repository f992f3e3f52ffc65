"""The arrays that C does not convert by itself."""

from typing import Any

import numpy as np

from mxshim.abi import address_of, ffi, lib
from mxshim.device import Device
from mxshim.dtype import DataType
from mxshim.packed.function import RUNTIME
from mxshim.packed.handles import own
from mxshim.tensor import Array, is_masked

_RELEASE = ffi.addressof(lib, "mxshim_release_shared")


def dl_types() -> bytes:
    """Return a DLDataType for each of NumPy's type numbers, zeroed where DLPack has no match."""
    dtypes = [np.dtype(letter) for letter in np.typecodes["All"]]
    table = ffi.new("DLDataType[]", 1 + max(dtype.num for dtype in dtypes))
    for dtype in dtypes:
        try:
            fields = vars(DataType(dtype))
        except TypeError:
            continue
        table[dtype.num] = fields
    return bytes(ffi.buffer(table))


def plain(array: Array, role: str) -> Array:
    """Return `array` as the plain array that C can lend, or say why it cannot be lent."""
    if is_masked(array):
        raise TypeError(f"{role} is a masked array, and C would ignore the mask; use .filled()")
    if type(array) is not np.ndarray:
        return np.asarray(array)
    try:
        DataType(array.dtype)
    except TypeError as error:
        raise TypeError(f"{role}: {error}") from None
    raise ValueError(
        f"{role} is byte-swapped or misaligned, which a DLTensor cannot say, and a copy would not "
        "show what C writes; pass x.astype(x.dtype.newbyteorder('='))"
    )


class _Memory:
    """Memory that C owns. NumPy keeps this as the base of the array, and so of every view."""

    def __init__(self, pointer: Any, interface: dict[str, Any]) -> None:
        RUNTIME.retain(pointer, lib.MXSHIM_ARRAY)
        self._reference = own(address_of(pointer), _RELEASE)
        self.__array_interface__ = interface


def view(address: int, role: str) -> Array:
    """Return an array on the memory of an MXShimArray that C made."""
    array = ffi.cast("MXShimArray *", address)
    tensor = array.tensor
    device = Device(tensor.device.device_type, tensor.device.device_id)
    if device.device_type != Device("cpu").device_type:
        raise TypeError(f"{role} is an array on {device}, which NumPy cannot reach")
    try:
        dtype = DataType(tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes).dtype
    except TypeError as error:
        raise TypeError(f"{role}: {error}") from None
    axes = range(tensor.ndim)
    shape = tuple(tensor.shape[axis] for axis in axes)
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = tuple(tensor.strides[i] * dtype.itemsize for i in axes) if tensor.strides else None
    data = (address_of(tensor.data) + tensor.byte_offset, bool(array.read_only))
    interface = {"version": 3, "typestr": dtype.str, "shape": shape, "strides": strides}
    return np.asarray(_Memory(array, {**interface, "data": data}))
