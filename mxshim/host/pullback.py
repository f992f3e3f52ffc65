"""Reverse-mode differentiation of one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mxshim import sparse
from mxshim._fastcall import Binding, Plan, adapter_for, fingerprint
from mxshim.abi import lib
from mxshim.arrays.adapter import Adapter, Reading
from mxshim.arrays.plain import PYTHON_DATA, to_array
from mxshim.host.messages import with_role
from mxshim.tensor import Array, Spec, TensorSpec, as_tuple, describe

_KEEP: int = lib.MXSHIM_KEEP_FOR_PULLBACK


class Pullback:
    """Maps one gradient for each output to a tuple with one gradient for each input.

    On the CPU it holds the call's inputs and outputs without copying them, and refuses to run once
    they have changed. On a GPU, where it could not tell without waiting, it holds copies.
    """

    __slots__ = ("_adapter", "_fingerprint", "_kept", "_plan", "_state", "_watched")
    _plan: Plan
    _state: Any
    _adapter: Adapter | None  # that of the forward call's arrays, unless they were NumPy's
    _kept: list[Any]
    _watched: Sequence[Array]
    _fingerprint: int

    def __call__(self, *gradients: Any) -> tuple[Any, ...]:
        plan = self._plan
        name, outputs = plan.registration.name, plan.outputs
        if len(gradients) != len(outputs):
            raise TypeError(
                f"{name}: the pullback takes one gradient for each output ({describe(outputs)}), "
                f"but got {len(gradients)}"
            )
        kept, watched = self._kept, self._watched
        if self._adapter and not plan.launcher:
            kept = watched = _views(self._adapter, kept)
        tensors = [*gradients, *kept]
        for index, value in enumerate(gradients):
            if type(value) is not np.ndarray or (value.shape, value.dtype) != outputs[index]:
                tensors[index] = _to_gradient(name, index, value, outputs[index])
        if fingerprint(*watched) != self._fingerprint:
            raise ValueError(
                f"{name}: an input or output was changed in place after vjp(), and the "
                "gradient needs its old values; change a copy instead"
            )
        results = as_tuple(plan.run_backward(self._state, *tensors))
        if plan.launcher:
            plan.launcher.keep(plan, tensors)
        elif self._adapter:
            return tuple(map(self._adapter.as_own, results))
        return results

    def __repr__(self) -> str:
        plan = self._plan
        return f"<mxshim pullback of {plan.registration.name}({describe(plan.inputs)})>"


def record(
    binding: Binding, inputs: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Any, Pullback]:
    """Make a call, and keep what its backward will need."""
    pullback = Pullback()
    result, plan, pullback._state, kept, adapter = binding._run(_KEEP, *inputs, **keywords)
    watched = kept
    if plan.launcher:
        plan.launcher.keep(plan, kept)
        watched = []
    elif adapter:
        kept = [each if type(each) is np.ndarray else adapter.alias(each) for each in kept]
        watched = _views(adapter, kept)
    elif plan.is_sparse:
        watched = [part for each in kept for part in _parts(each) if part is not None]
    pullback._plan, pullback._adapter = plan, adapter
    # An adapter's views are taken again for each use, as their memory may have moved.
    pullback._kept, pullback._watched = kept, () if adapter else watched
    pullback._fingerprint = fingerprint(*watched)
    return result, pullback


def _views(adapter: Adapter, kept: list[Any]) -> list[Any]:
    return [each if type(each) is np.ndarray else adapter.view(each) for each in kept]


def _parts(tensor: Any) -> Sequence[Array | None]:
    if isinstance(tensor, Reading):
        return tensor.layout, tensor.indices, tensor.indptr
    return sparse.read(tensor) if sparse.storage_of(tensor) else [tensor]


def _to_gradient(op_name: str, index: int, value: Any, output: Spec) -> Any:
    """Return `value` with the dtype of its output, whose shape it must have."""
    role, (shape, dtype) = f"gradient {index}", output
    try:
        if isinstance(value, PYTHON_DATA) and not isinstance(value, TensorSpec):
            value = to_array(value, dtype)
        adapter = adapter_for(value)
        given_shape, given_dtype = adapter.describe(value).spec
        if given_shape != shape:
            raise ValueError(f"has shape {given_shape}, but output {index} has shape {shape}")
        if not np.can_cast(given_dtype, dtype, "same_kind"):
            raise TypeError(f"is {given_dtype}, but output {index} is {dtype}")
        return value if given_dtype == dtype else adapter.converted(value, dtype)
    except (TypeError, ValueError) as error:
        raise with_role(op_name, role, error) from None
