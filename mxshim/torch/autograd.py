"""Eager calls that autograd follows."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.func import debug_unwrap

from mxshim._fastcall import Binding, Plan
from mxshim.abi import lib
from mxshim.arrays.torch import torch_adapter
from mxshim.arrays.torch_private import (
    DUAL_LEVEL,
    IS_PROFILING,
    count_modes,
    forward_ad_variables,
    has_python_dispatch,
    in_autocast,
    in_backward,
    in_jit_trace,
    in_transform,
    profiler_variables,
    retains_graph,
)
from mxshim.errors import OpError
from mxshim.host.attrs import Attrs
from mxshim.host.binding import LoadedOp
from mxshim.tensor import as_tuple
from mxshim.torch import autocast, vmap_draws
from mxshim.torch.checkpoints import repeatable

# Each is true while a tracer or a mode is watching PyTorch's calls.
_TRACERS = (count_modes, in_jit_trace)
_KEEP_NOTHING, _KEEP_OPERANDS = lib.MXSHIM_KEEP_NOTHING, lib.MXSHIM_KEEP_OPERANDS


class Eager(Binding):
    """A binding for tensors. C runs a call that nothing tracks or watches, and Python the rest."""

    __slots__ = ("_apply", "cast")
    _apply: Any
    cast: autocast.Cast

    def __new__(
        cls, op: LoadedOp, attrs: Attrs, cast: autocast.Cast, state: Any = None, creator: Any = None
    ) -> Any:
        adapter = torch_adapter()
        observers: tuple[Any, ...] = (count_modes, in_backward, adapter.in_trace_or_transform)
        observers += (adapter.reads_all, (profiler_variables, IS_PROFILING, False))
        # C already leaves half-precision inputs to Python under autocast, but not float32 ones.
        if cast not in (None, torch.float32):
            observers += (in_autocast,)
        self = super().__new__(cls, op, attrs, state, creator, adapter, observers)
        self._apply, self.cast = named(_Function, op.name).apply, cast
        return self

    def trace(self, attrs: Attrs, inputs: tuple[Any, ...], are_real: bool) -> Any:
        """Make a call that a tracer or a mode can see, or else return NotImplemented."""
        raise NotImplementedError

    def _detour(self, inputs: tuple[Any, ...], keywords: dict[str, Any], are_plain: bool) -> Any:
        if are_plain:
            return self._track(inputs, keywords)
        refuse_tangents(self._op.name, inputs)
        if not profiler_variables[IS_PROFILING]:
            return self._observed(inputs, keywords)
        with profiled(self._op.name):
            return self._observed(inputs, keywords)

    def _observed(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        real = are_real(self._op.name, inputs)
        if not in_transform() or any(tracing() for tracing in _TRACERS):
            return self._route(inputs, keywords, real)
        with vmap_draws.as_asked(self._op, inputs):
            return self._route(inputs, keywords, real)

    def _route(self, inputs: tuple[Any, ...], keywords: dict[str, Any], real: bool) -> Any:
        attrs = with_keywords(self._op, self._attrs, keywords)
        if in_autocast():
            inputs = autocast.for_call(self._op, attrs, inputs, self.cast)
        # A transform refuses `_Function`, even for inputs that it does not follow.
        watched = not real or any(tracing() for tracing in _TRACERS)
        watched = watched or (in_transform() and any(x.requires_grad for x in inputs))
        if watched and (result := self.trace(attrs, inputs, real)) is not NotImplemented:
            return result
        if not in_backward():
            return self._track(inputs, keywords)
        with repeatable(self._op, attrs, inputs, self._state):
            return self._track(inputs, keywords)

    def _track(self, inputs: tuple[Tensor, ...], keywords: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            for tensor in inputs:
                if tensor.requires_grad:
                    if (op := self._op).registration.native.mutate_inputs:
                        plan = op.plan(op.pack(keywords, self._attrs), inputs)
                        refuse_tracked_writes(op.name, plan.mutated, inputs)
                    return self._apply(self, keywords, *inputs)
        return self._run(_KEEP_NOTHING, *inputs, **keywords)


def with_keywords(op: LoadedOp, attrs: Attrs, keywords: dict[str, Any]) -> Attrs:
    if "out" in keywords:
        raise TypeError(f"{op.name}: a wrapped call takes no out=; attrs= can carry that name")
    return op.pack(keywords, attrs) if keywords else attrs


def are_real(name: str, inputs: tuple[Any, ...]) -> bool:
    """Whether they are tensors with memory, and not a tracer's or a transform's stand-ins."""
    real = True
    for index, value in enumerate(inputs):
        if isinstance(value, Tensor):
            if value.is_nested:
                raise TypeError(f"{name}: input {index} is a nested tensor; give it a dense one")
            real = real and not (has_python_dispatch(value) or value.is_meta)
            real = real and debug_unwrap(value, recurse=False) is value
        elif isinstance(value, torch.fx.Proxy):
            real = False
        else:
            raise TypeError(
                f"{name}: input {index} must be a tensor, not {type(value).__name__}; "
                "attributes go by keyword"
            )
    return real


@functools.lru_cache(1024)
def named(function: type, name: str) -> Any:
    """Autograd names a node, in errors and profiles too, after its Function's class."""
    return type(name, (function,), {})


def profiled(name: str) -> Any:
    return torch.profiler.record_function(f"mxshim::{name}")


def refuse_tangents(name: str, inputs: Sequence[Any]) -> None:
    for value in inputs if forward_ad_variables[DUAL_LEVEL] >= 0 else ():
        if isinstance(value, Tensor) and torch_adapter().has_tangent(value):
            raise OpError(f"{name} has no forward-mode derivative: MXNet operators give none")


def refuse_tracked_writes(name: str, mutated: Sequence[int], inputs: Sequence[Tensor]) -> None:
    for index, flag in enumerate(mutated):
        if flag and inputs[index].requires_grad:
            raise ValueError(
                f"{name} changes input {index} in place, which autograd cannot follow; make that "
                "a tensor that does not require grad, or call it under torch.no_grad()"
            )


def refuse_second_derivative(name: str) -> NoReturn:
    raise OpError(f"{name} has no double backward: an MXNet operator gives first derivatives only")


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, binding: Eager, keywords: dict[str, Any], *inputs: Tensor) -> Any:
        result, plan, state, kept, adapter = binding._run(_KEEP_OPERANDS, *inputs, **keywords)
        # Without a state or a mutation, a copy that the kernel saw is not worth its memory.
        if state is not None or 1 in plan.mutated:
            inputs = tuple(map(adapter.as_own, kept[: len(inputs)]))
        ctx.plan, ctx.state = plan, state
        ctx.save_for_backward(*inputs, *as_tuple(result))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensors = (*map(Tensor.contiguous, gradients), *ctx.saved_tensors)
        plan, state = ctx.plan, ctx.state
        if forward_ad_variables[DUAL_LEVEL] >= 0:
            refuse_tangents(plan.registration.name, gradients)
        if torch.is_grad_enabled():
            result = named(_Backward, f"{plan.registration.name}Backward").apply(
                plan, state, *tensors
            )
        else:
            result = plan.run_backward(state, *tensors)
        # The node lasts as long as any result does, but the state goes with the saved tensors.
        if state is not None and not retains_graph():
            ctx.state = None
        # Autograd drops those of the inputs that need none, such as integers.
        return (None, None, *result) if type(result) is tuple else (None, None, result)


class _Backward(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that no second derivative is silently zero."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, state: Any, *tensors: Tensor) -> Any:
        ctx.op_name = plan.registration.name
        return plan.run_backward(state, *tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse_second_derivative(ctx.op_name)
