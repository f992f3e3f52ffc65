"""Descriptions of tensors, without their data."""

import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mxshim.abi import lib
from mxshim.dtype import DType

MAX_NDIM: int = lib.MXSHIM_MAX_NDIM
MAX_DIMENSION = 2**32 - 1  # Inference holds dimensions as `unsigned`.

Array = NDArray[Any]
Shape = tuple[int, ...]
# A bare TensorSpec, which is quicker to make and compares equal to one.
Spec = tuple[Shape, DType]


class _Fields(NamedTuple):
    shape: Shape
    dtype: DType


class TensorSpec(_Fields):
    """The shape and dtype of a tensor, such as `TensorSpec((4, 3), "float32")`."""

    __slots__ = ()

    def __new__(
        cls, shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike = "float32"
    ) -> "TensorSpec":
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        if any(size < 0 for size in sizes):
            raise ValueError(f"a shape cannot have a negative dimension: {sizes}")
        return super().__new__(cls, sizes, np.dtype(dtype).newbyteorder("="))

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.dtype.name!r})"


def size_in_bytes(spec: Spec) -> int:
    return math.prod(spec[0]) * spec[1].itemsize


def is_masked(value: object) -> bool:
    # No masked array exists until numpy.ma, which is slow to import, has been imported.
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def describe(specs: Iterable[Spec]) -> str:
    """Spell specs for a message, as in `float32[4, 3], int32[]`."""
    return ", ".join(f"{dtype.name}{list(shape)}" for shape, dtype in specs)


def as_result(outputs: Sequence[Any]) -> Any:
    """One output comes back bare, and any other number as a tuple."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if type(result) is tuple else (result,)
