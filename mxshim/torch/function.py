"""`wrap`: an operator as a function of tensors."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxshim._fastcall import use_vectorcall
from mxshim.host.attrs import Attrs, unpack
from mxshim.host.op import Op
from mxshim.torch import autocast, tracing
from mxshim.torch.autograd import Eager
from mxshim.torch.targets import Target


def wrap(op: Op, /, *, cast_inputs: autocast.Cast = torch.float32, **attributes: Any) -> "Wrapped":
    """Return `op` as a function of tensors, which autograd and `torch.compile` can follow.

    A call may give more attributes by keyword. A stateful operator gets a new state for each call,
    kept until its backward; `OpModule` keeps one from call to call. Under autocast, inputs are
    cast to `cast_inputs`, unless that is None.
    """
    if not isinstance(op, Op):
        raise TypeError(f"wrap() takes an operator, such as lib.scale, not {type(op).__name__}")
    return Wrapped(op, op._pack("wrap", attributes), autocast.checked(cast_inputs))


class Wrapped(Eager):
    """What `wrap` returns. Call it as `f(*tensors, **attributes)`."""

    op: Op
    name: str
    _key: str

    def __new__(cls, op: Op, attrs: Attrs, cast: autocast.Cast) -> "Wrapped":
        self: Wrapped = super().__new__(cls, op._op, attrs, cast)
        self.op, self.name, self._key = op, op.name, tracing.key_of(Target(op._op, attrs, cast))
        return self

    def __call__(self, /, *inputs: Tensor, **attributes: Any) -> Any:
        # Dynamo reads this method, and the interpreter goes straight to C.
        if is_dynamo_compiling():
            return tracing.under_dynamo(self._key, self.cast, inputs, attributes)
        return super().__call__(*inputs, **attributes)

    def _detour(self, inputs: tuple[Any, ...], keywords: dict[str, Any], are_plain: bool) -> Any:
        # Dynamo starts from here when it has given up on the caller's frame.
        if is_dynamo_compiling():
            return tracing.under_dynamo(self._key, self.cast, inputs, keywords)
        return Eager._detour(self, inputs, keywords, are_plain)

    def trace(self, attrs: Attrs, inputs: tuple[Any, ...], are_real: bool) -> Any:
        return tracing.under_tracer(Target(self._op, attrs, self.cast), inputs)

    @property
    def torch_op(self) -> Any:
        """This call as one torch.library operator, as `torch.library.opcheck` takes."""
        return tracing.operator_for(Target(self._op, self._attrs, self.cast))

    def __reduce__(self) -> tuple[Any, ...]:
        # In public terms, so that stored pickles depend on nothing else here.
        keywords: dict[str, Any] = {"attrs": unpack(self._attrs)}
        if self.cast != torch.float32:
            keywords["cast_inputs"] = self.cast
        return functools.partial(wrap, **keywords), (self.op,)

    def __repr__(self) -> str:
        return f"<mxshim.torch.Wrapped {self.name}>"


use_vectorcall(Wrapped)
