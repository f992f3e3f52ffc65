"""Gradients of the torch.library operators, for autograd and for `torch.func`'s transforms.

`torch.library.register_autograd` serves no transform, and would give every node the same name.
"""

import dataclasses
import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.func import debug_unwrap

from mxshim.arrays.torch_private import (
    DUAL_LEVEL,
    below_autograd,
    count_modes,
    forward_ad_variables,
)
from mxshim.torch import library, targets
from mxshim.torch.autograd import (
    are_real,
    named,
    refuse_second_derivative,
    refuse_tangents,
)


@dataclasses.dataclass  # A transform would take a tuple apart.
class _Call:
    name: str
    overload: Any
    texts: tuple[str, str]
    rest: tuple[Any, ...] = ()
    num_outputs: int = 0
    mutated: bytes = b""


def call(overload: Any, tensors: list[Tensor], op_text: str, attrs_text: str, *rest: Any) -> Any:
    """Call one of those operators. A transform can follow this, but not the operator itself."""
    if not (torch.is_grad_enabled() and any(map(_is_differentiated, tensors))):
        return library.invoke(overload, tensors, op_text, attrs_text, *rest)
    return _record(overload, tensors, op_text, attrs_text, *rest)


def _is_differentiated(tensor: Tensor) -> bool:
    """Whether a transform such as `grad` follows it, perhaps under a `vmap`."""
    inner = debug_unwrap(tensor, recurse=False)
    return inner is not tensor and (tensor.requires_grad or _is_differentiated(inner))


def _kernel(overload: Any, tensors: list[Tensor], *rest: Any, device: str) -> Any:
    if forward_ad_variables[DUAL_LEVEL] >= 0:
        refuse_tangents(targets.find(*rest[:2]).op.name, tensors)
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return _record(overload, tensors, *rest)
    # With nothing below autograd to see the call, a second trip through the dispatcher is waste.
    is_direct = not count_modes() and are_real("", tuple(tensors))
    with below_autograd():
        return (library.KERNELS[overload] if is_direct else overload)(tensors, *rest, device=device)


def _record(overload: Any, tensors: list[Tensor], op_text: str, attrs_text: str, *rest: Any) -> Any:
    target = targets.find(op_text, attrs_text)
    op, texts = target.op, (op_text, attrs_text)
    if overload in library.BACKWARDS:
        function = named(_Backward, f"{op.name}Backward")
        return list(function.apply(_Call(op.name, overload, texts), *tensors))
    texts = (op_text, targets.spell_attrs(op.recording(target.attrs)))
    # A Python operator must last until its backward, though nothing else may hold it.
    keeps = op.registration.stateful or op.registration.definition
    inner = library.keeping_forward if keeps else overload
    facts = _Call(op.name, inner, texts, rest, *target.arity)
    results = list(named(_Forward, op.name).apply(facts, *tensors))
    return results if inner is overload else results[:-1]


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(facts: _Call, *tensors: Tensor) -> Any:
        return tuple(library.invoke(facts.overload, list(tensors), *facts.texts, *facts.rest))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.facts = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse_second_derivative(ctx.facts.name)


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(_Backward.forward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        facts, *saved = inputs
        ctx.facts, extra = facts, list(output[facts.num_outputs :])
        ctx.mark_non_differentiable(*extra)
        saved = [extra.pop(0) if flag else x for x, flag in zip(saved, facts.mutated, strict=True)]
        ctx.save_for_backward(*saved, *output[: facts.num_outputs], *extra)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        facts = ctx.facts
        refuse_tangents(facts.name, gradients)
        keeps = facts.overload is library.keeping_forward
        overload = library.keeping_backward if keeps else library.backward
        found = call(overload, [*gradients[: facts.num_outputs], *ctx.saved_tensors], *facts.texts)
        return (None, *(each if each.is_floating_point() else None for each in found))


for _overload in (*library.FORWARDS, *library.BACKWARDS):
    library.library.impl(_overload, functools.partial(_kernel, _overload), "Autograd")
