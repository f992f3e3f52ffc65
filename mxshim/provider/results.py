"""Checking and converting the results that a Python operator returns, or binds in its lists."""

from typing import Any

import numpy as np

from mxshim.dtype import DType
from mxshim.tensor import Array, Spec, is_masked


def collect(
    op_name: str,
    role: str,
    mutated: bytes,
    result: Any,
    given: list[Any],
    inputs: list[Any] | None,
    outputs: list[Any] | None,
    specs: list[Spec],
) -> list[Array | None]:
    """Return an array for each spec, or None for zeros, and store any input that was bound anew.

    `given` has the arrays that the operator got, with None for outputs that it did not. `inputs`
    and `outputs` are its lists as it left them, if it had those.
    """
    count = len(specs)
    targets = given[len(given) - count :]
    if result is not None and not any(result is each for each in (outputs, *targets)):
        outputs = list(result) if _is_several(result, count) else [result]
    if outputs is None and count:
        raise TypeError(
            f"{op_name} returned None; return its result, or name its first two parameters "
            "`inputs, outputs` and write into the outputs"
            if role == "output"
            else f"{op_name}: its backward returned None, not the gradients"
        )
    if len(outputs := outputs or []) != count:
        raise ValueError(f"{op_name} gave {len(outputs)} {role}(s), but must give {count}")
    rebound = [i for i, flag in enumerate(mutated) if flag and inputs and inputs[i] is not given[i]]

    def checked(role: str, index: int, value: Any, spec: Spec) -> Array:
        array = _conforming(op_name, f"{role} {index}", value, spec)
        # One value may be a view of where another is about to be stored.
        return array.copy() if rebound or (count > 1 and not array.flags.owndata) else array

    values = [
        target
        if value is target or (value is None and role == "gradient")
        else checked(role, index, value, spec)
        for index, (value, target, spec) in enumerate(zip(outputs, targets, specs, strict=True))
    ]
    if inputs and rebound:
        news = [checked("input", i, inputs[i], (given[i].shape, given[i].dtype)) for i in rebound]
        for index, new in zip(rebound, news, strict=True):
            given[index][...] = new
    if role == "output" and any(value is None for value in values):
        raise TypeError(f"{op_name} gave None for an output")
    return values


def _is_several(result: Any, count: int) -> bool:
    """A tuple holds the results, and so does a list, unless it is the numbers of the only one."""
    if isinstance(result, list):
        return count != 1 or any(isinstance(item, np.ndarray) for item in result)
    return isinstance(result, tuple)


def _conforming(op_name: str, role: str, value: Any, spec: Spec) -> Array:
    if is_masked(value) and np.ma.is_masked(value):
        raise TypeError(
            f"{op_name} gave a masked array for {role}, which cannot hold a mask; use its .filled()"
        )
    array, (shape, dtype) = np.asarray(value), spec
    if (converted := array if array.dtype == dtype else _converted(array, dtype)) is None:
        raise TypeError(
            f"{op_name} gave {array.dtype} for {role}, which is {dtype} and cannot hold its "
            "values; convert it, or say otherwise in infer_type"
        )
    if array.shape != shape:
        raise ValueError(
            f"{op_name} gave shape {array.shape} for {role}, whose shape is "
            f"{shape}; reshape it, or say otherwise in infer_shape"
        )
    return converted


def _converted(array: Array, dtype: DType) -> Array | None:
    """Floats may be rounded to a narrower type but not overflow it. Integers must stay exact."""
    kind = array.dtype.kind
    if kind not in ("biuf" if dtype.kind == "f" else "biu"):
        return None
    try:
        with np.errstate(all="ignore", over="raise", invalid="ignore" if kind == "f" else "raise"):
            converted = array.astype(dtype, order="C")
            if kind == "f":  # Before NumPy 1.24, a cast reports no overflow.
                is_whole = not (np.isinf(converted) & np.isfinite(array)).any()
            else:  # A comparison would round a large integer, and a wrapped one can wrap back.
                same = (converted.astype(array.dtype) == array).all()
                is_whole = bool(same and ((converted < 0) == (array < 0)).all())
    except FloatingPointError:
        return None
    return converted if is_whole else None
