"""What goes with NumPy's arrays: lists and other array-likes, sparse tensors, and bare specs."""

from typing import Any, NoReturn

import numpy as np

from mxshim import sparse
from mxshim.abi import lib
from mxshim.arrays.adapter import ON_CPU, Adapter, Reading
from mxshim.dtype import DType
from mxshim.tensor import Array, is_masked

PYTHON_DATA = (list, tuple, range, int, float)


def to_array(value: Any, default: Any = np.float32) -> Array:
    """Return `value` as a plain array, without a copy if it is any kind of array.

    Python's numbers and lists have no dtype, and take `default`, as in `mx.nd.array`.
    """
    if is_masked(value):
        raise TypeError(
            "is a masked array, and an operator would ignore the mask; use its .filled() or .data"
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"is not an array: {error}") from None
    if isinstance(value, np.ndarray | np.generic):
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"({type(value).__name__}) is not an array of numbers")
    return array.astype(default) if isinstance(value, PYTHON_DATA) else array


class _ArrayLikes(Adapter):
    def read(self, value: Any) -> Reading:
        array = to_array(value)
        return Reading(array, array, ON_CPU, not isinstance(value, np.ndarray))

    def refuse_write(self, op_name: str, role: str, value: Any) -> Exception:
        return TypeError(
            f"{op_name} changes {role} in place, so that must be a NumPy array or a tensor, not "
            + type(value).__name__
        )


class _Sparse(Adapter):
    """The operand's memory is the tensor's stored values."""

    def __init__(self) -> None:
        self.is_sparse = True

    def read(self, value: Any) -> Reading:
        if isinstance(value, Reading):  # A pullback has kept it.
            return value
        data, indices, indptr = sparse.read(value)
        stored = getattr(value, "data", None)  # Some of SciPy's formats have no such array.
        is_copy = data is not stored and not _is_part_of(data, stored)
        shape, storage = np.array(value.shape, np.int64), sparse.storage_of(value)
        return Reading(data, data, ON_CPU, is_copy, shape, storage, indices, indptr)

    def with_own_indices(self, fields: tuple[Any, ...]) -> Reading:
        """Copy a mutated input's indices, which may be read-only or shared with another input."""
        *others, indices, indptr = fields
        return Reading._make((*others, indices.copy(), None if indptr is None else indptr.copy()))

    def write_indices(self, value: Any, reading: Reading) -> None:
        assert reading.indices is not None
        sparse.write_indices(value, (reading.layout, reading.indices, reading.indptr))

    def kept(self, fields: tuple[Any, ...], data: Array) -> Reading:
        """Return what a pullback keeps of an input, whose kernel saw `data` as its values."""
        return Reading._make(fields)._replace(owner=data, layout=data)

    def describe(self, value: Any) -> Reading:
        dense = Reading.of_spec(value.shape, value.dtype, ON_CPU)
        return dense._replace(storage=sparse.storage_of(value))

    def converted(self, value: Any, dtype: DType) -> Any:
        return value.astype(dtype)

    def refuse_write(self, op_name: str, role: str, value: Any) -> Exception:
        return ValueError(
            f"{op_name}: {role} is changed in place, so it needs to be CSR or RowSparse already, "
            "with sorted and distinct indices"
        )


class _Specs(Adapter):
    def read(self, value: Any) -> NoReturn:
        raise TypeError("is a TensorSpec, which has no data")

    def describe(self, value: Any) -> Reading:
        return Reading.of_spec(value.shape, value.dtype, lib.MXSHIM_ANY_DEVICE)


def _is_part_of(data: Array, whole: Any) -> bool:
    return not data.size or (isinstance(whole, np.ndarray) and np.may_share_memory(data, whole))


ARRAY_LIKES, SPARSE, SPECS = _ArrayLikes(), _Sparse(), _Specs()
