"""Reverse-mode differentiation of one call."""

from typing import Any

import numpy as np

from mxshim._fastcall import Owner, fingerprint
from mxshim.host.operands import to_gradient
from mxshim.host.plan import Plan
from mxshim.tensor import Array, describe


class Pullback:
    """Maps one gradient for each output to a tuple with one gradient for each input.

    It holds the call's inputs and outputs without copying them, and refuses to run once they have
    changed.
    """

    __slots__ = ("_backward", "_fingerprint", "_forward", "_saved", "_state")

    _forward: Plan
    _backward: Plan
    _state: Owner | None
    _saved: list[Array]
    _fingerprint: int

    def __call__(self, *gradients: Any) -> tuple[Array, ...]:
        name, outputs = self._forward.name, self._forward.outputs
        if len(gradients) != len(outputs):
            raise TypeError(
                f"{name}: the pullback takes one gradient for each output "
                f"({describe(outputs)}), but got {len(gradients)}"
            )
        arrays = list(gradients)
        for index, value in enumerate(gradients):
            if type(value) is not np.ndarray or (value.shape, value.dtype) != outputs[index]:
                arrays[index] = to_gradient(name, index, value, outputs[index])
        if fingerprint(*self._saved) != self._fingerprint:
            raise ValueError(
                f"{name}: an input or output was changed in place after vjp(), and the gradient "
                "needs its old values; change a copy instead"
            )
        result = self._backward.run(self._state, *arrays, *self._saved)
        return result if type(result) is tuple else (result,)

    def __repr__(self) -> str:
        return f"<mxshim pullback of {self._forward.name}({describe(self._forward.inputs)})>"


def record(
    forward: Plan, backward: Plan, state: Owner | None, inputs: list[Array]
) -> tuple[Any, Pullback]:
    """Run `forward`, and keep the very buffers that it saw: a state may point into them."""
    saved = forward.with_copies(inputs, forward.unfit(*inputs))
    # Later calls are expected to change these again, so the pullback gets its own.
    mutated = forward.written(inputs) if 1 in forward.mutated else ()
    for index in mutated:
        if saved[index] is inputs[index]:
            saved[index] = forward.copy(inputs[index])
    result = forward.run(state, *saved)
    for index in mutated:
        inputs[index][...] = saved[index]
    saved += result if type(result) is tuple else (result,)
    pullback = Pullback()
    pullback._forward, pullback._backward, pullback._state = forward, backward, state
    pullback._saved, pullback._fingerprint = saved, fingerprint(*saved)
    return result, pullback
