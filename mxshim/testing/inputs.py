"""The inputs of a trial: arrays as they are given, and seeded data for each TensorSpec."""

import math
import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mxshim.arrays.plain import to_array
from mxshim.dtype import native_dtype
from mxshim.host.messages import with_role
from mxshim.sparse import storage_of
from mxshim.tensor import Array, Spec, TensorSpec, describe

_COPIES = 16  # how many a check makes of each tensor, with its gradient and float64 differences
_FOR_INPUTS, _FOR_GRADIENTS = range(2)


def require_room(specs: Iterable[Spec]) -> None:
    """Refuse tensors that this machine could not examine, before any is made."""
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _COPIES
    total = 0
    for shape, dtype in specs:
        total += math.prod(filter(None, shape)) * dtype.itemsize
        if total > room:
            raise ValueError(
                f"{describe([(shape, dtype)]):.80} is too large: several copies are needed, so "
                f"the tensors may take {room >> 20} MiB in all, 1/{_COPIES} of the memory here"
            )


def require_seed(seed: int) -> int:
    if not -(2**31) <= operator.index(seed) < 2**31:
        raise ValueError(f"the seed must fit a 32-bit int, as in MXNet, and {seed} does not")
    return int(seed)


def to_given(op_name: str, values: Sequence[Any]) -> list[Any]:
    """Return each as a TensorSpec, a sparse tensor, or a plain array in the kernel's layout."""
    given = list(values)
    for index, value in enumerate(values):
        try:
            if not (isinstance(value, TensorSpec) or storage_of(value)):
                given[index] = to_array(value)
        except (TypeError, ValueError) as error:
            raise with_role(op_name, f"input {index}", error) from None
    require_room((each.shape, each.dtype) for each in given if not storage_of(each))
    return [
        each.astype(native_dtype(each.dtype), order="C", copy=False)
        if isinstance(each, np.ndarray)
        else each
        for each in given
    ]


def make_inputs(given: Sequence[Any], seed: int) -> list[Any]:
    generator = np.random.default_rng([seed % 2**32, _FOR_INPUTS])
    return [_draw(generator, each) if isinstance(each, TensorSpec) else each for each in given]


def make_gradients(outputs: Iterable[Spec], seed: int) -> list[Array]:
    generator = np.random.default_rng([seed % 2**32, _FOR_GRADIENTS])
    return [_draw(generator, spec) for spec in outputs]


def _draw(generator: np.random.Generator, spec: Spec) -> Array:
    shape, dtype = spec
    if dtype.kind == "f":
        return generator.standard_normal(shape).astype(dtype, copy=False)
    return generator.integers(0, 4, shape, np.int8).astype(dtype)  # they may be indices
