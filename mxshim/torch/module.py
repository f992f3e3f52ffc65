"""`OpModule`: an nn.Module that owns one state."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mxshim.errors import OpError
from mxshim.host.attrs import Attrs, unpack
from mxshim.host.op import Op
from mxshim.host.state import State
from mxshim.torch.autograd import Eager, are_real
from mxshim.torch.function import refuse_tangents

_creating = threading.RLock()


class OpModule(torch.nn.Module):
    """A stateful operator as a module. Its first call creates the state, on its inputs' device.

    The state is destroyed with the module, by `reset()`, or, if a backward is still to come, after
    that. It refuses other shapes than the first call's unless `any_shape` is true.
    """

    def __init__(self, op: Op, /, *, any_shape: bool = False, **attributes: Any) -> None:
        super().__init__()
        if not isinstance(op, Op) or not op.is_stateful:
            raise TypeError(f"OpModule takes a stateful operator, not {op!r}; see wrap()")
        self.op, self.any_shape = op, any_shape
        self.attrs = unpack(op._pack("OpModule", attributes))
        self._eager: _OnState | None = None

    @property
    def state(self) -> State | None:
        """None until the first call."""
        return self._eager.state if self._eager else None

    def reset(self) -> None:
        """Let go of the state, so that the next call creates a new one."""
        self._eager = None

    def forward(self, *inputs: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # A compiler may repeat, merge or drop calls, and each one advances the state.
            return torch.compiler.disable(OpModule.forward)(self, *inputs)
        if forward_ad._current_level >= 0:
            refuse_tangents(self.op.name, inputs)
        return (self._eager or self._create(inputs))(*inputs)

    def extra_repr(self) -> str:
        return self.op.name

    def __getstate__(self) -> dict[str, Any]:
        if self._eager:
            raise TypeError(
                f"this OpModule has a live state of {self.op.name}, which lives in C and cannot be "
                "copied or pickled; do that before its first call, or after reset()"
            )
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state

    def _create(self, inputs: tuple[Tensor, ...]) -> "_OnState":
        if not are_real(self.op.name, inputs):
            raise _untraceable(self.op.name)
        with _creating:
            if self._eager is None:
                state = self.op.create_state(*inputs, any_shape=self.any_shape, attrs=self.attrs)
                self._eager = _OnState(state)
            return self._eager


class _OnState(Eager):
    __slots__ = ("state",)
    state: State

    def __new__(cls, state: State) -> Any:
        self = super().__new__(cls, state._op, state._attrs, state._state, state._creator)
        self.state = state
        return self

    def trace(self, attrs: Attrs, inputs: tuple[Any, ...], are_real: bool) -> Any:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if not are_real or tracing or get_proxy_mode():
            raise _untraceable(self._op.name)
        return NotImplemented


def _untraceable(name: str) -> OpError:
    return OpError(
        f"{name}: an OpModule's state cannot be traced or transformed; it needs real tensors"
    )
