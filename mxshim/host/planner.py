"""Making the plans of one operator, and caching them within a bound."""

import itertools
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

from mxshim import _fastcall
from mxshim.abi import ffi, lib
from mxshim.dtype import CODE_OF_DTYPE
from mxshim.errors import OpError
from mxshim.host.attrs import Attrs
from mxshim.host.inference import Inference
from mxshim.host.operands import native_dtype, to_inputs
from mxshim.host.plan import Plan
from mxshim.host.registry import NativeLibrary, Registration
from mxshim.tensor import Array, Spec

# An operator's cache is emptied when its estimated size passes this.
CACHE_BYTES = 2**21
_BYTES_PER_ENTRY, _BYTES_PER_TENSOR = 512, 128

_scopes = itertools.count(1)


class Planner:
    """One operator under one set of load options."""

    def __init__(self, library: NativeLibrary, host: Any, registration: Registration) -> None:
        self.library = library
        self.registration = registration
        self.name = registration.name
        self.stateful = bool(registration.create)
        # As in MXNet, an operator that registers both kinds of kernel is stateful.
        self.kernels = registration.create or registration.forward
        # Holds plans under C's signatures, and what the methods below derive, under tuples.
        self.cache: dict[Hashable, Any] = {}
        self._cache_bytes = 0
        self.host = host
        self._unusable = self._why_unusable()

    def remember(self, key: Hashable, value: Any, attrs: Attrs, num_tensors: int) -> None:
        size = _BYTES_PER_ENTRY + _BYTES_PER_TENSOR * num_tensors + 2 * len(attrs[0])
        if self._cache_bytes + size > CACHE_BYTES and self.cache:
            self.cache.clear()
            self._cache_bytes = 0
        self._cache_bytes += size
        self.cache[key] = value

    def prepare(self, values: Sequence[Any], attrs: Attrs) -> tuple[Plan, list[Array]]:
        """Return the plan for a forward call on `values`, and those as arrays."""
        arrays = to_inputs(self.name, values)
        plan = self.forward(attrs, tuple([(array.shape, array.dtype) for array in arrays]))
        if 1 in plan.mutated:
            plan.check_mutable(values)
        return plan, arrays

    def call(
        self,
        key: bytes | None,
        plan: Plan,
        state: _fastcall.Owner | None,
        inputs: list[Array],
        out: Any,
    ) -> Any:
        """Run `plan`, and let C find it from now on under the call's signature, `key`."""
        arrays = plan.with_outputs(inputs, out)
        if key is not None:
            self.remember(key, plan, plan.attrs, len(arrays))
        return plan.run(state, *arrays)

    def forward(self, attrs: Attrs, inputs: tuple[Spec, ...]) -> Plan:
        plan: Plan | None = self.cache.get((attrs, inputs))
        if plan is not None:
            return plan
        self.require_usable()
        inference = Inference(self.host, self.registration, attrs, inputs)
        if (arity := self.cache.get(attrs)) is None:
            self.remember(attrs, arity := inference.arity(), attrs, 0)
        outputs = inference.outputs(arity)
        mode = lib.MXSHIM_STATE_FORWARD if self.stateful else lib.MXSHIM_STATELESS
        flat = (inference.flat_shapes, inference.codes)
        plan = self._plan(mode, self.kernels["cpu"], attrs, flat, arity.mutated, outputs)
        plan.phase, plan.inputs = "forward", inputs
        self.remember((attrs, inputs), plan, attrs, len(inference.codes))
        return plan

    def backward(self, forward: Plan) -> Plan:
        """Return the plan that takes output gradients, inputs and outputs, in that order."""
        plan: Plan | None = self.cache.get(forward)
        if plan is not None:
            return plan
        if self.stateful:
            mode, token = lib.MXSHIM_STATE_BACKWARD, ffi.NULL
        elif "cpu" in self.registration.backward:
            mode, token = lib.MXSHIM_STATELESS, self.registration.backward["cpu"]
        else:
            raise OpError(f"{self.name} is forward-only: it has no backward kernel for the CPU")
        gradients = tuple((shape, native_dtype(dtype)) for shape, dtype in forward.inputs)
        tensors = (*forward.outputs, *gradients, *forward.outputs, *gradients)
        flat = (
            [number for shape, _ in tensors for number in (len(shape), *shape)],
            [CODE_OF_DTYPE[dtype] for _, dtype in tensors],
        )
        unchanged = bytes(len(tensors) - len(gradients))
        plan = self._plan(mode, token, forward.attrs, flat, unchanged, gradients)
        plan.phase, plan.inputs = "backward", forward.inputs
        self.remember(forward, plan, forward.attrs, len(tensors))
        return plan

    def creator(self, attrs: Attrs, inputs: tuple[Spec, ...]) -> Plan:
        """Return a plan that can create a state for `inputs`, which some creators need not see."""
        self.require_usable()
        if not self.stateful:
            raise TypeError(f"{self.name} has no state: call it directly")
        if inputs or self.library.abi.creator_sees_inputs:
            return self.forward(attrs, inputs)
        plan: Plan | None = self.cache.get(("creator", attrs))
        if plan is None:
            Inference(self.host, self.registration, attrs, ()).arity()
            mode, token = lib.MXSHIM_STATE_FORWARD, self.kernels["cpu"]
            plan = self._plan(mode, token, attrs, ([], []), b"", ())
            plan.phase, plan.inputs = "forward", ()
            self.remember(("creator", attrs), plan, attrs, 0)
        return plan

    def scope(self, creator: Plan, any_shape: bool) -> int:
        """Return a number shared by states that accept the same calls, and so the same plans."""
        scope: int | None = self.cache.get((creator, any_shape))
        if scope is None:
            self.remember((creator, any_shape), scope := next(_scopes), creator.attrs, 0)
        return scope

    def warn_if_states_leak(self) -> None:
        library = self.library
        if self.stateful and not library.warned_of_leak and not library.abi.destroys_states:
            library.warned_of_leak = True
            warnings.warn(
                f"{self.name}: {library.label} has ABI {library.abi.number}, which cannot "
                "destroy a state, so each one leaks; reuse one from create_state(), or rebuild "
                "the library for ABI 11",
                ResourceWarning,
                stacklevel=3,
            )

    def require_usable(self) -> None:
        if self._unusable:
            raise OpError(f"{self.name} {self._unusable}")

    def _why_unusable(self) -> str:
        op = self.registration.functions
        if op.is_subgraph:
            return (
                "is a subgraph operator: it needs an MXNet graph, and mxshim runs single operators"
            )
        if "cpu" not in self.kernels:
            devices = ", ".join(self.kernels) or "no device"
            return f"has no CPU kernel, and mxshim runs only those; it is registered for {devices}"
        if not (op.parse_attrs and op.infer_type and op.infer_shape):
            return "lacks one of parseAttrs, inferType and inferShape, which every operator needs"
        return ""

    def _plan(
        self,
        mode: int,
        token: Any,
        attrs: Attrs,
        flat: tuple[list[int], list[int]],
        mutated: bytes,
        outputs: tuple[Spec, ...],
    ) -> Plan:
        dtypes = tuple([dtype for _, dtype in outputs])
        plan = Plan(
            lib.mxshim_plan_new(self.host, mode, token, *attrs, *flat, len(mutated), len(outputs)),
            dtypes,
            mutated,
        )
        plan.name, plan.attrs, plan.mutated, plan.outputs = self.name, attrs, mutated, outputs
        plan.zeroes = self.host.zero_outputs
        return plan
