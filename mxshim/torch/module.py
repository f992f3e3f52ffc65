"""`OpModule`: an operator as an nn.Module, which owns its state if it has one."""

import threading
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mxshim.arrays.torch_private import in_jit_trace, in_transform
from mxshim.errors import OpError
from mxshim.host.attrs import Attrs, Text, unpack
from mxshim.host.binding import LoadedOp
from mxshim.host.op import Op
from mxshim.host.state import State
from mxshim.torch import autocast, saved_states
from mxshim.torch.autograd import Eager, are_real
from mxshim.torch.function import Wrapped

_KEY = "state"
_FIXED = ("op", "attrs", "cast_inputs")
_creating = threading.RLock()


class OpModule(torch.nn.Module):
    """An operator as a module. If it is stateful, the first call creates its state.

    The state is destroyed with the module, by `reset()`, or, if a backward is still to come, after
    that. `any_shape` and `any_order` are as for `create_state`. A `persistent` state is part of
    `state_dict()`, which raises if it cannot be saved. The operator's `training` is the module's.
    `cast_inputs` is as for `wrap`.
    """

    _version = 2  # From this one on, a persistent module's state_dict has an entry.

    def __init__(
        self,
        op: Op,
        /,
        *,
        any_shape: bool = False,
        any_order: bool = False,
        persistent: bool = True,
        cast_inputs: autocast.Cast = torch.float32,
        **attributes: Any,
    ) -> None:
        super().__init__()
        if not isinstance(op, Op):
            raise TypeError(
                f"OpModule takes an operator, such as lib.scale, not {type(op).__name__}"
            )
        self.op, self.any_shape, self.any_order = op, any_shape, any_order
        self.persistent = persistent and op.is_stateful
        self.cast_inputs = autocast.checked(cast_inputs)
        self.attrs = MappingProxyType(unpack(op._pack("OpModule", attributes)))
        self._eager: _OnState | None = None
        self._wrap_if_stateless()

    @property
    def state(self) -> State | None:
        """None until the first call."""
        return self._eager.state if self._eager else None

    def reset(self) -> None:
        """Let go of the state, so that the next call creates a new one."""
        self._eager = None

    def forward(self, *inputs: Tensor, training: bool | None = None) -> Any:
        if (function := self._function) is not None:
            if training is None and not self._follows_mode:
                return function(*inputs)
            return function(*inputs, training=self.training if training is None else training)
        if is_dynamo_compiling():
            # A compiler may repeat, merge or drop calls, and each one advances the state.
            return torch.compiler.disable(OpModule.forward)(self, *inputs, training=training)
        eager = self._eager or self._create(inputs)
        if training is None and eager.follows_mode:
            training = self.training
        return eager(*inputs) if training is None else eager(*inputs, training=training)

    def extra_repr(self) -> str:
        return self.op.name

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and name in vars(self):
            raise AttributeError(f"an OpModule's {name} cannot be changed; make a new module")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        if self._eager and not self.op._op.registration.definition:
            raise TypeError(
                f"this OpModule has a live state of {self.op.name}, which lives in C and cannot be "
                "copied or pickled; do that before its first call, or after reset()"
            )
        fields = {**super().__getstate__(), "_eager": self.state}  # type: ignore[no-untyped-call]
        del fields["_function"], fields["_follows_mode"]
        return {**fields, "attrs": dict(self.attrs)}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Format 1 lacks three options, and has its texts as plain strings.
        defaults = {"any_order": False, "persistent": True, "cast_inputs": torch.float32}
        attrs = MappingProxyType({name: Text(text) for name, text in fields["attrs"].items()})
        super().__setstate__({**defaults, **fields, "attrs": attrs})  # type: ignore[no-untyped-call]
        self._eager = fields["_eager"] and _OnState(fields["_eager"], self.cast_inputs)
        self._wrap_if_stateless()

    def _wrap_if_stateless(self) -> None:
        op, attrs = self.op, self.op._op.pack({"attrs": self.attrs})
        self._function = None if op.is_stateful else Wrapped(op, attrs, self.cast_inputs)
        self._follows_mode = _follows_mode(op._op, attrs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.persistent:
            try:
                destination[prefix + _KEY] = saved_states.to_tensor(self.state)
            except TypeError as error:
                raise TypeError(
                    f"{error}. To leave it out of state_dict(), make the OpModule with "
                    "persistent=False"
                ) from None

    def _load_from_state_dict(
        self, saved: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *lists: Any
    ) -> None:
        if self.persistent and (key := prefix + _KEY) in saved:
            state = saved_states.from_tensor(saved[key], self.op, dict(self.attrs), self.any_order)
            self._eager = _OnState(state, self.cast_inputs) if state else None
            saved = {name: value for name, value in saved.items() if name != key}
        elif self.persistent and metadata.get("version", 1) >= 2:
            missing.append(key)
        super()._load_from_state_dict(saved, prefix, metadata, strict, missing, *lists)

    def _create(self, inputs: tuple[Tensor, ...]) -> "_OnState":
        if not are_real(self.op.name, inputs):
            raise _untraceable(self.op.name)
        attrs = self.op._op.pack({"attrs": self.attrs})
        inputs = autocast.for_call(self.op._op, attrs, inputs, self.cast_inputs)
        with _creating:
            if self._eager is None:
                options = {"any_shape": self.any_shape, "any_order": self.any_order}
                state = self.op.create_state(*inputs, attrs=self.attrs, **options)
                self._eager = _OnState(state, self.cast_inputs)
            return self._eager


class _OnState(Eager):
    __slots__ = ("follows_mode", "state")
    state: State
    follows_mode: bool

    def __new__(cls, state: State, cast: autocast.Cast) -> Any:
        self = super().__new__(cls, state._op, state._attrs, cast, state._state, state._creator)
        self.state, self._any_order = state, state._any_order
        self.follows_mode = _follows_mode(state._op, state._attrs)
        return self

    def trace(self, attrs: Attrs, inputs: tuple[Any, ...], are_real: bool) -> Any:
        if not are_real or in_jit_trace() or get_proxy_mode() or in_transform():
            raise _untraceable(self._op.name)
        return NotImplemented


def _follows_mode(op: LoadedOp, attrs: Attrs) -> bool:
    """Whether it takes `training`, and no attribute has settled that."""
    return op.recording(attrs) != attrs


def _untraceable(name: str) -> OpError:
    return OpError(
        f"{name}: an OpModule's state cannot be traced or transformed; it needs real tensors"
    )
