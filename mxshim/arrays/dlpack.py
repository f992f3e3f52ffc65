"""The arrays of any library that speaks DLPack, JAX's among them, on the CPU."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mxshim.arrays.adapter import Adapter, Reading
from mxshim.dtype import DType
from mxshim.tensor import Array

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLPack's device types


class DLPack(Adapter):
    def __init__(self, name: str, from_dlpack: Callable[[Array], Any]) -> None:
        self.name, self.adopt = name, from_dlpack

    def read(self, value: Any) -> Reading:
        device, number = value.__dlpack_device__()
        if device not in (_CPU, _PINNED):
            where = f"cuda:{number}" if device in (_CUDA, _MANAGED) else f"device type {device:d}"
            raise TypeError(
                f"is a {self.name} array on {where}; off the CPU, operators take the CUDA arrays "
                "of PyTorch and CuPy"
            )
        try:
            view = np.from_dlpack(value)
        except (BufferError, RuntimeError) as error:
            dtype = getattr(value, "dtype", "its dtype")
            raise TypeError(f"cannot be read through DLPack as {dtype}: {error}") from None
        return Reading(view, view)


class Jax(DLPack):
    def __init__(self) -> None:
        super().__init__("JAX", sys.modules["jax"].numpy.from_dlpack)
        self.alignment, self.check_result = 64, refuse_narrowing

    def read(self, value: Any) -> Reading:
        if value.is_deleted():
            raise ValueError("has been deleted, or donated to a compiled function")
        reading = super().read(value)
        reading.layout.flags.writeable = False
        return reading


def refuse_narrowing(dtype: DType) -> None:
    if sys.modules["jax"].dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(
            f"is {dtype}, which JAX would narrow to 32 bits; allow it with "
            'jax.config.update("jax_enable_x64", True)'
        )
