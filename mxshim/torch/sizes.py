"""The outputs that a graph expects of a call, when its inputs' sizes may be symbols.

Inference takes only numbers, so a formula for a size can only be guessed. The graph works out what
it expects and passes that to the call, which refuses to return anything else. That list has, for
each output, its dtype's code, its rank and its sizes. An empty one expects nothing.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    has_static_value,
    optimization_hint,
    statically_known_true,
)

from mxshim.arrays.torch import torch_adapter
from mxshim.dtype import CODE_OF_DTYPE, DTYPE_OF_CODE
from mxshim.errors import OpError
from mxshim.host.messages import with_role
from mxshim.host.shapes import Formula, guess_outputs
from mxshim.tensor import Spec, describe
from mxshim.torch import targets
from mxshim.torch.targets import Target

_UNKNOWN = -(2**40)  # a size that the graph learns only from the call
_FAR = 1_000_003
_CODES = {theirs: CODE_OF_DTYPE[ours] for ours, theirs in torch_adapter().dtypes.items()}
# An input's dtype and sizes, with ~k in place of symbol k.
_Layout = tuple[torch.dtype, tuple[int, ...]]


def expected(op_text: str, attrs_text: str, inputs: Sequence[Tensor], may_guard: bool) -> list[Any]:
    """Return that list. Dynamo traces this, and it adds no guard while every size has a formula."""
    symbols: list[Any] = []
    layouts = tuple([(x.dtype, tuple([_place(n, symbols) for n in x.shape])) for x in inputs])
    hints = tuple([_hint(each) for each in symbols])
    guesses = _guess(op_text, attrs_text, layouts, hints)
    if not symbols:  # Each run would check every function that Dynamo traces below.
        return [each[0] if each else _UNKNOWN for each in guesses]
    if may_guard and None in guesses and None not in hints:
        # The graph will serve only today's value of these, and others compile anew.
        fixed, guesses = _guess_with_some_fixed(op_text, attrs_text, layouts, hints)
        for index in fixed:
            guard_or_false(symbols[index] == hints[index])
    return [_UNKNOWN if each is None else Formula(*each)(symbols) for each in guesses]


def check(name: str, sizes: list[int], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    dtype_of = torch_adapter().dtype_of
    found = [n for y in outputs for n in (_CODES[y.dtype], y.ndim, *y.shape)]
    if found == sizes or (
        len(found) == len(sizes)
        and all(wanted in (got, _UNKNOWN) for got, wanted in zip(found, sizes, strict=True))
    ):
        return
    given, gave = (describe([(x.shape, dtype_of(x)) for x in each]) for each in (inputs, outputs))
    wanted = describe(_specs(sizes)).replace(str(_UNKNOWN), "?")
    raise OpError(
        f"{name}({given}) gives {gave}, but the graph was traced to expect {wanted}. Unless the "
        "operator has changed since, its sizes follow no formula that probing could find: trace "
        "those axes as static, as torch.compile(dynamic=False) does"
    )


def fake_outputs(target: Target, sizes: list[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    name, adapter, dtypes = target.op.name, torch_adapter(), []
    for index, tensor in enumerate(inputs):
        if tensor.device != inputs[0].device:
            raise ValueError(
                f"{name}: input 0 is on {inputs[0].device} and input {index} is on "
                f"{tensor.device}; nothing is copied between devices, so move one yourself"
            )
        try:
            dtypes.append(adapter.dtype_of(tensor))
        except TypeError as error:
            raise with_role(name, f"input {index}", error) from None
    if sizes:
        specs = [([_known(n) for n in shape], dtype) for shape, dtype in _specs(sizes)]
    else:  # Nothing will check a guess, so int() makes the graph serve these sizes alone.
        shapes = [tuple(map(int, x.shape)) for x in inputs]
        specs = list(_infer(target, list(zip(shapes, dtypes, strict=True))))  # type: ignore[arg-type]
    device = inputs[0].device if inputs else "cpu"
    return [torch.empty(shape, dtype=adapter.dtypes[each], device=device) for shape, each in specs]


def _place(size: Any, symbols: list[Any]) -> int:
    if has_static_value(size):
        return optimization_hint(size)
    for index, symbol in enumerate(symbols):
        if statically_known_true(size == symbol):
            return ~index
    symbols.append(size)
    return -len(symbols)


def _hint(symbol: Any) -> int | None:
    """Return None for a size that depends on data, such as that of `x[mask]`."""
    hint = optimization_hint(symbol, 2)
    return hint if hint == optimization_hint(symbol, _FAR) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _guess(
    op_text: str, attrs_text: str, layouts: Sequence[_Layout], hints: Sequence[int | None]
) -> tuple[tuple[Any, ...] | None, ...]:
    """Return the fields of a formula for each item of the list, or None where none fits."""
    target = targets.find(op_text, attrs_text)

    def infer(values: Sequence[int]) -> Sequence[Spec]:
        specs = [(_filled(shape, values), DTYPE_OF_CODE[_CODES[dtype]]) for dtype, shape in layouts]
        return _infer(target, specs)

    try:
        outputs = guess_outputs(infer, hints)
    except Exception:
        if None in hints and all(dtype in _CODES for dtype, _ in layouts):
            raise
        return ()  # `fake_outputs` will raise it, as PyTorch's own operators do.
    formulas: list[Formula | None] = []
    for axes, dtype in outputs:
        formulas += [Formula(CODE_OF_DTYPE[dtype]), Formula(len(axes)), *axes]
    # A cap may lie beyond the usual probes. Sizes that do not fit 31 bits may have wrapped.
    for moved in dict.fromkeys([*((k,) for k in range(len(hints))), tuple(range(len(hints)))]):
        values = [_FAR if k in moved else hint or 48 for k, hint in enumerate(hints)]
        with contextlib.suppress(Exception):
            far = [n for s, dtype in infer(values) for n in (CODE_OF_DTYPE[dtype], len(s), *s)]
            formulas = [
                each if each and (each(values) == size or each(values) >= 2**31) else None
                for each, size in zip(formulas, far, strict=True)
            ]
    return tuple(each and tuple(each) for each in formulas)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _guess_with_some_fixed(
    op_text: str, attrs_text: str, layouts: Sequence[_Layout], hints: Sequence[Any]
) -> tuple[tuple[int, ...], Any]:
    """Return the symbols that must keep their values, and the formulas that then hold."""

    def guess(free: list[int]) -> Any:
        values = [~k if k in free else hint for k, hint in enumerate(hints)]
        filled = [(dtype, _filled(shape, values)) for dtype, shape in layouts]
        return _guess(op_text, attrs_text, filled, hints)

    free: list[int] = []
    for index in range(len(hints)):
        if None not in guess([*free, index]):
            free.append(index)
    return tuple(k for k in range(len(hints)) if k not in free), guess(free)


def _filled(shape: Sequence[int], values: Sequence[int]) -> tuple[int, ...]:
    return tuple(n if n >= 0 else values[~n] for n in shape)


def _infer(target: Target, specs: Sequence[Spec]) -> Sequence[Spec]:
    return target.op.plan_for_specs(target.attrs, specs, target.op.some_device).outputs


def _specs(sizes: list[Any]) -> list[Spec]:
    specs, at = [], 0
    while at < len(sizes):
        start, end = at + 2, at + 2 + int(sizes[at + 1])
        specs.append((tuple(sizes[start:end]), DTYPE_OF_CODE[int(sizes[at])]))
        at = end
    return specs


def _known(size: Any) -> Any:
    is_unknown = statically_known_true(size == _UNKNOWN)
    return torch.library.get_ctx().new_dynamic_size() if is_unknown else size
