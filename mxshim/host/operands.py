"""Turning what a caller passes into arrays, and refusing what cannot be one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mxshim.dtype import CODE_OF_DTYPE, DTYPE_OF_CODE
from mxshim.tensor import Array, Spec, TensorSpec, describe, is_masked

_PYTHON_DATA = (list, tuple, range, int, float)


def to_array(op_name: str, role: str, value: Any, default: Any = np.float32) -> Array:
    """Return `value` as a plain array, without a copy if it is any kind of array.

    Python's numbers and lists have no dtype, and take `default`, as in `mx.nd.array`.
    """
    _refuse_mask(op_name, role, value)
    if isinstance(value, TensorSpec):
        raise TypeError(f"{op_name}: {role} is a TensorSpec, which has no data")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{op_name}: {role} is not an array: {error}") from None
    if isinstance(value, np.ndarray | np.generic):
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{op_name}: {role} ({type(value).__name__}) is not an array of numbers")
    return array.astype(default) if isinstance(value, _PYTHON_DATA) else array


def to_inputs(op_name: str, values: Sequence[Any]) -> list[Array]:
    arrays = list(values)
    for index, value in enumerate(values):
        if type(value) is not np.ndarray:
            arrays[index] = to_array(op_name, f"input {index}", value)
    return arrays


def to_specs(op_name: str, values: Sequence[Any]) -> tuple[Spec, ...]:
    """Return the specs of values that are TensorSpecs or could be inputs."""
    specs = []
    for index, value in enumerate(values):
        if type(value) is not np.ndarray and not isinstance(value, TensorSpec):
            value = to_array(op_name, f"input {index}", value)
        specs.append((value.shape, value.dtype))
    return tuple(specs)


def to_outputs(op_name: str, out: Any, wanted: Sequence[Spec]) -> Sequence[Array]:
    """Return the arrays of an `out=` that matches `wanted`."""
    arrays = tuple(out) if isinstance(out, tuple | list) else (out,)
    for array in arrays:
        _refuse_mask(op_name, "out=", array)
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{op_name}: out= takes NumPy arrays, not {type(array).__name__}")
    if len(arrays) != len(wanted):
        raise ValueError(
            f"{op_name}: out= has {len(arrays)} array(s) for {len(wanted)} output(s): "
            + describe(wanted)
        )
    for index, (array, (shape, dtype)) in enumerate(zip(arrays, wanted, strict=True)):
        if array.shape != shape or native_dtype(array.dtype) != dtype:
            raise (ValueError if array.shape != shape else TypeError)(
                f"{op_name}: out= has {describe([(array.shape, array.dtype)])} "
                f"for output {index}, which is {describe([(shape, dtype)])}"
            )
    return arrays


def to_gradient(op_name: str, index: int, value: Any, output: Spec) -> Array:
    shape, dtype = output
    if type(value) is not np.ndarray:
        value = to_array(op_name, f"gradient {index}", value, dtype)
    if value.shape != shape:
        raise ValueError(
            f"{op_name}: gradient {index} has shape {value.shape}, "
            f"but output {index} has shape {shape}"
        )
    if value.dtype != dtype and not np.can_cast(value.dtype, dtype, "same_kind"):
        raise TypeError(
            f"{op_name}: gradient {index} is {value.dtype}, but output {index} is {dtype}"
        )
    gradient: Array = value.astype(dtype, copy=False)
    return gradient


def native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return DTYPE_OF_CODE[CODE_OF_DTYPE[dtype]] if dtype in CODE_OF_DTYPE else dtype


def _refuse_mask(op_name: str, role: str, value: Any) -> None:
    if is_masked(value):
        raise TypeError(
            f"{op_name}: {role} is a masked array, and an operator would ignore the mask; "
            "use its .filled() or .data"
        )
