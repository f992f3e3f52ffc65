"""Sparse tensors: RowSparse, and reading it or SciPy's CSR in the form that kernels expect."""

import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mxshim._fastcall import check_sparse
from mxshim.abi import lib
from mxshim.dtype import DType
from mxshim.tensor import Array, Shape, TensorSpec

DENSE, ROW_SPARSE, CSR = 0, 1, 2  # MXNet's codes
STORAGE_NAMES = {DENSE: "dense", ROW_SPARSE: "row-sparse", CSR: "CSR"}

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
            _checked(self.data, self.indices, None, self.shape)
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


def read(value: Any) -> Parts:
    """Return its parts, with int64 indices that are in range, in order and distinct.

    `value` is never changed. An error's text goes on from the tensor's role.
    """
    return _read_rows(value) if isinstance(value, RowSparse) else _read_csr(value)


def write_indices(value: Any, parts: Parts) -> None:
    """Give `value` the indices that a kernel left in `parts`, or raise and leave its own alone."""
    data, indices, indptr = parts
    if not data.size:  # It may then have been converted, and it has no elements to move.
        return
    pairs = [(value.indices, indices)] + ([] if indptr is None else [(value.indptr, indptr)])
    changed = [(old, new) for old, new in pairs if not np.array_equal(old[: len(new)], new)]
    if not changed:
        return
    try:
        _, is_ordered = _checked(*parts, value.shape)
    except ValueError as error:
        raise ValueError(f"is changed in place, and then {error}") from None
    for old, new in changed:
        if not isinstance(old, np.ndarray) or not old.flags.writeable:
            raise ValueError("is changed in place, but has read-only indices; pass a copy")
        if not np.array_equal(new.astype(old.dtype), new):
            raise ValueError(
                f"is changed in place, but its indices of {old.dtype} cannot hold the new values; "
                "make them int64"
            )
    for old, new in changed:
        old[: len(new)] = new
    if indptr is not None:  # SciPy remembers these.
        value.has_sorted_indices = value.has_canonical_format = is_ordered


def index_problem(status: int, got: int, storage: int, shape: Shape) -> str:
    """Word MXSHIM_BAD_INDPTR or MXSHIM_INDEX_OUT_OF_RANGE, going on from the tensor's role."""
    if status == lib.MXSHIM_BAD_INDPTR:
        return f"has an indptr that is not {shape[0] + 1} offsets from 0 to {got}"
    bound = f"{shape[1]} columns" if storage == CSR else f"{shape[0]} rows"
    return f"has the index {got}, which is out of range for {bound}"


def _checked(data: Array, indices: Array, indptr: Array | None, shape: Shape) -> tuple[Parts, bool]:
    """Return the parts with int64 indices and no spare room, and whether they are in order."""
    status, got, parts = check_sparse(data, indices, indptr, shape)
    match status:
        case lib.MXSHIM_OK | lib.MXSHIM_UNORDERED:
            return parts, status == lib.MXSHIM_OK
        case lib.MXSHIM_NOT_INDICES:
            given = _describe(indptr if got else indices)
            raise TypeError(f"has indices of {given}, not integers on one axis")
        case lib.MXSHIM_UNFIT_DATA if not isinstance(data, np.ndarray):
            raise TypeError(f"has data of {_describe(data)}, not a NumPy array")
        case lib.MXSHIM_UNFIT_DATA:
            wanted = f"{len(indices)} row(s) of {shape}" if indptr is None else "on one axis"
            raise ValueError(f"has data of shape {data.shape}, which is not {wanted}")
    raise ValueError(index_problem(status, got, ROW_SPARSE if indptr is None else CSR, shape))


def _describe(part: object) -> str:
    if isinstance(part, np.ndarray):
        return f"{part.dtype}{list(part.shape)}"
    return f"type {type(part).__name__}"


def _read_rows(value: RowSparse) -> Parts:
    (data, indices, _), is_ordered = _checked(value.data, value.indices, None, value.shape)
    if is_ordered:
        return data, indices, None
    indices, places = np.unique(indices, return_inverse=True)
    summed = np.zeros((len(indices), *data.shape[1:]), data.dtype)
    np.add.at(summed, places, data)
    return summed, indices, None


def _read_csr(value: Any) -> Parts:
    if len(value.shape) != 2:
        raise ValueError(f"has shape {value.shape}, and CSR has two dimensions")
    value = value.tocsr()
    parts, is_ordered = _checked(value.data, value.indices, np.asarray(value.indptr), value.shape)
    if is_ordered:
        return parts
    tidy = type(value)(parts, shape=value.shape, copy=True)
    tidy.sum_duplicates()
    return _checked(tidy.data, tidy.indices, tidy.indptr, tidy.shape)[0]
