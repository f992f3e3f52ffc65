"""Reverse-mode differentiation of one call."""

from typing import Any

from mxshim import _fastcall
from mxshim.host.operands import to_gradient
from mxshim.host.plan import Plan
from mxshim.tensor import Array, describe


class Pullback:
    """Maps one gradient for each output to a tuple with one gradient for each input."""

    __slots__ = ("_backward", "_forward", "_saved", "_state")

    def __init__(
        self, forward: Plan, backward: Plan, state: _fastcall.Owner | None, saved: list[Array]
    ) -> None:
        self._forward = forward
        self._backward = backward
        self._state = state
        self._saved = saved

    def __call__(self, *gradients: Any) -> tuple[Array, ...]:
        name, outputs = self._forward.name, self._forward.outputs
        if len(gradients) != len(outputs):
            raise TypeError(
                f"{name}: the pullback takes one gradient for each output "
                f"({describe(outputs)}), but got {len(gradients)}"
            )
        arrays = [to_gradient(name, i, value, outputs[i]) for i, value in enumerate(gradients)]
        result = self._backward.run(self._state, *arrays, *self._saved)
        return result if type(result) is tuple else (result,)

    def __repr__(self) -> str:
        return f"<mxshim pullback of {self._forward.name}({describe(self._forward.inputs)})>"


def record(
    forward: Plan, backward: Plan, state: _fastcall.Owner | None, inputs: list[Array]
) -> tuple[Any, Pullback]:
    """Run `forward`, and keep what `backward` needs.

    Nothing says when a NumPy array is written to, so the kernels see arrays that the caller
    cannot reach, and reusing a buffer before the pullback runs leaves the gradient right.
    """
    mutated = forward.written(inputs) if 1 in forward.mutated else ()
    saved = [forward.copy(array) for array in inputs]
    result = forward.run(state, *saved)
    for index in mutated:
        inputs[index][...] = saved[index]
    if type(result) is tuple:
        saved += result
        result = tuple([forward.copy(array) for array in result])
    else:
        saved.append(result)
        result = forward.copy(result)
    return result, Pullback(forward, backward, state, saved)
