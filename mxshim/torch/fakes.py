"""The outputs of a call on fake tensors, whose sizes may be symbols."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxshim.arrays.torch import torch_adapter
from mxshim.errors import OpError
from mxshim.host.attrs import Attrs
from mxshim.host.binding import LoadedOp
from mxshim.host.messages import with_role
from mxshim.tensor import Spec

# Other sizes to try in place of the k-th distinct symbol: start + step * k. Odd, far apart, and
# unrelated, so that rounding or a cap in a shape function shows.
_PROBES = ((3, 4), (1_000_003, 1_014))


def outputs(op: LoadedOp, attrs: Attrs, inputs: Sequence[Tensor]) -> list[Tensor]:
    adapter, dtypes = torch_adapter(), []
    for index, tensor in enumerate(inputs):
        try:
            dtypes.append(adapter.dtype_of(tensor))
        except TypeError as error:
            raise with_role(op.name, f"input {index}", error) from None

    def infer(size_of: Any) -> tuple[Spec, ...]:
        shapes = [tuple(map(size_of, each.shape)) for each in inputs]
        return op.plan_for_specs(attrs, zip(shapes, dtypes, strict=True), op.some_device).outputs

    specs = _in_symbols(infer, inputs) or infer(int)  # int() makes the graph serve one size only
    device = inputs[0].device if inputs else "cpu"
    return [
        torch.empty(shape, dtype=adapter.dtypes[dtype], device=device) for shape, dtype in specs
    ]


def _in_symbols(infer: Any, inputs: Sequence[Tensor]) -> list[tuple[Any, Any]] | None:
    """Inference takes only numbers. See whether each output size is a constant or an input's."""
    symbols: list[Any] = []
    for size in [size for tensor in inputs for size in tensor.shape if not isinstance(size, int)]:
        if not any(size == each for each in symbols):  # each comparison becomes a guard
            symbols.append(size)
    if not symbols:
        return None
    trials = [[each.node.hint for each in symbols]]
    trials += [[start + step * k for k in range(len(symbols))] for start, step in _PROBES]

    def infer_with(sizes: list[int]) -> Any:
        def size_of(size: Any) -> int:
            if isinstance(size, int):
                return size
            return next(n for n, symbol in zip(sizes, symbols, strict=True) if size == symbol)

        return infer(size_of)

    meanings = {tuple(sizes): each for *sizes, each in zip(*trials, symbols, strict=True)}
    specs = []
    try:
        for answers in zip(*map(infer_with, trials), strict=True):
            axes = zip(*(shape for shape, _ in answers), strict=True)
            shape = [axis[0] if len(set(axis)) == 1 else meanings[axis] for axis in axes]
            specs.append((shape, answers[0][1]))
    except (KeyError, ValueError, OpError):
        return None
    return specs
