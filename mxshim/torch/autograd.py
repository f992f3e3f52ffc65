"""Eager calls that autograd follows."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from mxshim import _fastcall
from mxshim.errors import OpError
from mxshim.host import routes
from mxshim.host.plan import Plan
from mxshim.host.planner import Planner
from mxshim.host.runner import as_tuple
from mxshim.torch.checkpoints import in_backward, repeatable

# True while a tracer or a mode is watching PyTorch's calls.
_TRACERS = (torch._C._len_torch_dispatch_stack, torch._C._is_tracing)
# While any is true, a Shortcut leaves its calls to a Call.
OBSERVERS = (*_TRACERS, in_backward)


class Call:
    """What runs a forward route on tensors, and then its backward."""

    __slots__ = ("_keeps_copies", "_quick", "_when_observed", "planner", "route")

    def __init__(self, planner: Planner, route: Any, when_observed: Callable[..., Any]) -> None:
        self.planner, self.route, self._when_observed = planner, route, when_observed
        self._quick: Any = None
        self._keeps_copies = planner.stateful or 1 in route.plan.mutated

    def __call__(self, state: Any, *inputs: Tensor) -> Any:
        for observed in _TRACERS:
            if observed() and (result := self._when_observed(inputs)) is not NotImplemented:
                return result
        if in_backward():
            with repeatable(self.planner, self.route, state):
                return self._run(state, inputs)
        return self._run(state, inputs)

    def _run(self, state: Any, inputs: Sequence[Tensor]) -> Any:
        if torch.is_grad_enabled():
            for tensor in inputs:
                if tensor.requires_grad:
                    if self._keeps_copies:
                        refuse_tracked_writes(self.planner.name, self.route.plan.mutated, inputs)
                    return _Function.apply(self, state, *inputs)  # type: ignore[no-untyped-call]
        return self.route.run(state, *inputs)

    def forward(self, state: Any, inputs: Sequence[Tensor]) -> tuple[Any, Any, Sequence[Tensor]]:
        """Return the result, the state that its backward needs, and the inputs to save."""
        route = self.route
        if not self._keeps_copies:
            self._quick = self._quick or route.entry(route.run)
            return self._quick(state, *inputs), state, inputs
        if state is None and self.planner.stateful:
            state = route.create_state()
        inputs = route.readable(inputs)
        result, kept = route.run_keeping(state, inputs, route.unfit(*inputs))
        return result, state, kept


def backward(planner: Planner, forward: Plan, state: Any, tensors: Sequence[Tensor]) -> Any:
    """Run the gradient of `forward` on output gradients, inputs and outputs."""
    # Looked up by the tensors themselves: `.data = ...` can change a saved one unnoticed.
    key = (forward, _fastcall.signature(0, *tensors))
    run = planner.cache.get(key)
    if run is None:
        route: Any = routes.backward(planner, forward, tensors)[0]
        run = route.entry(route.run)
        if key[1] is not None:
            planner.remember(key, run, forward.attrs, len(tensors))
    return run(state, *tensors)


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
    def forward(ctx: Any, call: Call, state: Any, *inputs: Tensor) -> Any:
        result, ctx.state, kept = call.forward(state, inputs)
        ctx.call = call
        ctx.save_for_backward(*kept, *as_tuple(result))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call
        tensors = (*map(Tensor.contiguous, gradients), *ctx.saved_tensors)
        arguments = (call.planner, call.route.plan, ctx.state)
        if torch.is_grad_enabled():
            result = _Backward.apply(arguments, *tensors)  # type: ignore[no-untyped-call]
        else:
            result = backward(*arguments, tensors)
        # Autograd drops those of the inputs that need none, such as integers.
        return (None, None, *result) if type(result) is tuple else (None, None, result)


class _Backward(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that no second derivative is silently zero."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Planner, Plan, Any], *tensors: Tensor) -> Any:
        ctx.op_name = arguments[0].name
        return backward(*arguments, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse_second_derivative(ctx.op_name)
