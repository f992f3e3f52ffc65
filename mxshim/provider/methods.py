"""The methods of a Python operator that C calls, and the copying of the results that they give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mxshim.dtype import DType
from mxshim.tensor import Array


class Methods(NamedTuple):
    """csrc/python/ops/serve.c reads these fields by position."""

    forward: Callable[..., Any]
    backward: Callable[..., Any] | None
    destroy: Callable[[], Any]
    mutated: bytes  # a flag for each input
    collect: Callable[..., None]


def collect(
    op_name: str,
    mutated: bytes,
    num_outputs: int,
    result: Any,
    arrays: tuple[Array, ...],
    inputs: list[Any] | None,
    outputs: list[Any],
) -> None:
    """Copy into `arrays` what an operator returned, or bound in its lists, instead of writing.

    `inputs` is None after a backward, whose `outputs` are the inputs' gradients.
    """
    role, count = ("gradient", len(mutated)) if inputs is None else ("output", num_outputs)
    targets = arrays[len(arrays) - count :]
    if count == 1 and type(result) is np.ndarray and 1 not in mutated:  # the usual case, quickly
        return _store(op_name, role, 0, result, targets[0])
    if result is not None and not any(result is each for each in (outputs, *targets)):
        outputs = list(result) if _is_several(result, count) else [result]
    if len(outputs) != count:
        raise ValueError(f"{op_name} gave {len(outputs)} {role}(s), but must give {count}")
    moves = [(role, i, value, targets[i]) for i, value in enumerate(outputs)]
    if inputs is not None and 1 in mutated:
        moves += [("input", i, inputs[i], arrays[i]) for i, flag in enumerate(mutated) if flag]
    # One value may be a view of another's target, so several are copied before any is stored.
    read = np.array if len(moves) > 1 else np.asarray
    for move in [
        (role, index, read(value), target)
        for role, index, value, target in moves
        if value is not target and not (value is None and role == "gradient")
    ]:
        _store(op_name, *move)


def _is_several(result: Any, count: int) -> bool:
    """A tuple holds the results, and so does a list, unless it is the numbers of the only one."""
    if isinstance(result, list):
        return count != 1 or any(isinstance(item, np.ndarray) for item in result)
    return isinstance(result, tuple)


def _store(op_name: str, role: str, index: int, value: Array, target: Array) -> None:
    if value.dtype != target.dtype and not _converts(value, target.dtype):
        raise TypeError(
            f"{op_name} gave {value.dtype} for {role} {index}, which is {target.dtype}; "
            "convert it, or say otherwise in infer_type"
        )
    if value.shape != target.shape:
        raise ValueError(
            f"{op_name} gave shape {value.shape} for {role} {index}, whose shape is "
            f"{target.shape}; reshape it, or say otherwise in infer_shape"
        )
    target[...] = value


def _converts(value: Array, dtype: DType) -> bool:
    """Floats may be rounded to a narrower type, but integers must not wrap."""
    if dtype.kind == "f":
        return value.dtype.kind in "biuf"
    return value.dtype.kind in "biu" and np.array_equal(value.astype(dtype), value)
