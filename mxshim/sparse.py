"""Sparse tensors: RowSparse, and reading it or SciPy's CSR in the form that kernels expect."""

import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mxshim._fastcall import index_faults, new_array
from mxshim.dtype import DType
from mxshim.tensor import Array, Shape, TensorSpec

DENSE, ROW_SPARSE, CSR = 0, 1, 2  # MXNet's codes
STORAGE_NAMES = {DENSE: "dense", ROW_SPARSE: "row-sparse", CSR: "CSR"}
UNORDERED, OUT_OF_RANGE, BAD_INDPTR = 1, 2, 4  # the flags of `index_faults`

INT64 = np.dtype(np.int64)

# Its data, indices and indptr. Only CSR has the last.
Parts = tuple[Array, Array, Array | None]


class RowSparse:
    """A tensor whose row `indices[i]` is `data[i]`, and whose other rows are zero.

    The indices may come in any order, and rows with the same index add up. Nothing is copied.
    """

    __slots__ = ("data", "indices", "shape")
    data: Array
    indices: Array
    shape: Shape

    def __init__(self, data: ArrayLike, indices: ArrayLike, shape: Iterable[SupportsIndex]) -> None:
        self.data = np.asarray(data, None if hasattr(data, "dtype") else np.float32)
        self.indices = np.asarray(indices)
        self.shape = TensorSpec(shape).shape
        if not self.data.size and not self.indices.size:  # such as [], which has no useful shape
            self.data = self.data.reshape(0, *self.shape[1:])
            self.indices = self.indices.astype(np.int64)
        try:
            _read_rows(self)
        except (TypeError, ValueError) as error:
            raise type(error)(f"this RowSparse {error}") from None

    @classmethod
    def from_dense(cls, array: ArrayLike) -> "RowSparse":
        """Keep the rows of `array` that are not all zero."""
        array = np.asarray(array, None if hasattr(array, "dtype") else np.float32)
        indices = np.flatnonzero(array.any(axis=tuple(range(1, array.ndim))))
        return cls(array[indices], indices, array.shape)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def astype(self, dtype: DTypeLike) -> "RowSparse":
        return RowSparse(self.data.astype(dtype), self.indices, self.shape)

    def toarray(self) -> Array:
        dense = np.zeros(self.shape, self.dtype)
        np.add.at(dense, self.indices, self.data)
        return dense

    def __repr__(self) -> str:
        return f"<mxshim.RowSparse {self.dtype}{list(self.shape)} with {len(self.indices)} row(s)>"


def storage_of(value: object) -> int:
    """Return MXNet's code. Every format of SciPy's counts as CSR, to which it converts."""
    if isinstance(value, RowSparse):
        return ROW_SPARSE
    scipy = sys.modules.get("scipy.sparse")
    return CSR if scipy and scipy.issparse(value) else DENSE


def is_scipy_matrix(value: object) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return bool(scipy and isinstance(value, scipy.spmatrix))


def read(value: Any) -> Parts:
    """Return its parts, with int64 indices that are in range, in order and distinct.

    `value` is never changed. An error's text goes on from the tensor's role.
    """
    return _read_rows(value) if isinstance(value, RowSparse) else _read_csr(value)


def check_indices(indices: Array, indptr: Array | None, shape: Shape) -> bool:
    """Raise ValueError unless they make sense, and return whether they are strictly rising."""
    bound = shape[0] if indptr is None else shape[1]
    faults = index_faults(indices, indptr, bound)
    if faults & BAD_INDPTR or (indptr is not None and len(indptr) != shape[0] + 1):
        raise ValueError(
            f"has an indptr that is not {shape[0] + 1} offsets from 0 to {len(indices)}"
        )
    if faults & OUT_OF_RANGE:
        index = indices[(indices < 0) | (indices >= bound)][0]
        axis = "rows" if indptr is None else "columns"
        raise ValueError(f"has the index {index}, which is out of range for {bound} {axis}")
    return not faults & UNORDERED


def without_spare_room(data: Array, indices: Array, indptr: Array) -> tuple[Array, Array, Array]:
    """CSR's arrays may go on past the last row."""
    used = min(indptr.item(-1), len(data)) if len(indptr) else 0
    if len(data) == len(indices) == used:
        return data, indices, indptr
    return data[:used], indices[:used], indptr


def _int64(indices: Array) -> Array:
    flags = indices.flags
    if indices.dtype == INT64 and indices.ndim == 1 and flags.c_contiguous and flags.aligned:
        return indices
    if indices.dtype.kind not in "iu" or indices.ndim != 1:
        raise TypeError(
            f"has indices of {indices.dtype}{list(indices.shape)}, not integers on one axis"
        )
    wide = new_array(indices.shape, INT64, INT64.itemsize, False)
    wide[...] = indices
    return wide


def _read_rows(value: RowSparse) -> Parts:
    data, indices = value.data, _int64(value.indices)
    if not value.shape or data.shape != (len(indices), *value.shape[1:]):
        raise ValueError(
            f"has data of shape {data.shape}, which is not {len(indices)} row(s) of {value.shape}"
        )
    if check_indices(indices, None, value.shape):
        return data, indices, None
    indices, places = np.unique(indices, return_inverse=True)
    summed = np.zeros((len(indices), *data.shape[1:]), data.dtype)
    np.add.at(summed, places, data)
    return summed, indices, None


def _read_csr(value: Any) -> Parts:
    if len(value.shape) != 2:
        raise ValueError(f"has shape {value.shape}, and CSR has two dimensions")
    value = value.tocsr()
    data, indices, indptr = parts = without_spare_room(
        value.data, _int64(value.indices), _int64(value.indptr)
    )
    if check_indices(indices, indptr, value.shape):
        return parts
    tidy = type(value)((data, indices, indptr), shape=value.shape, copy=True)
    tidy.sum_duplicates()
    return tidy.data, _int64(tidy.indices), _int64(tidy.indptr)
