"""Making the plans of one operator, and caching them within a bound."""

import itertools
import warnings
from collections.abc import Hashable
from typing import Any

from mxshim.abi import ffi, lib
from mxshim.dtype import CODE_OF_DTYPE, DType
from mxshim.errors import OpError
from mxshim.host.attrs import Attrs
from mxshim.host.inference import Arity, Inference
from mxshim.host.operands import device_name, native_dtype
from mxshim.host.plan import Plan
from mxshim.loader.registry import NativeLibrary, Registration
from mxshim.sparse import DENSE
from mxshim.status import take_error
from mxshim.tensor import Spec

# An operator's cache is emptied when its estimated size passes this.
CACHE_BYTES = 2**21
_BYTES_PER_ENTRY, _BYTES_PER_TENSOR = 512, 128

_ADDRESS = ffi.typeof("uintptr_t *")
_scopes = itertools.count(1)


class Planner:
    """One operator under one set of load options."""

    def __init__(self, library: NativeLibrary, host: Any, registration: Registration) -> None:
        self.serial = next(_scopes)
        self.library = library
        self.registration = registration
        self.name = registration.name
        self.stateful = bool(registration.create)
        self.infers_storage = bool(registration.functions.infer_storage)
        # As in MXNet, an operator that registers both kinds of kernel is stateful.
        self.kernels = registration.create or registration.forward
        # Holds plans under C's signatures, and what the methods below derive, under tuples.
        self.cache: dict[Hashable, Any] = {}
        self._cache_bytes = 0
        self.host = host
        self._mode = lib.MXSHIM_STATE_FORWARD if self.stateful else lib.MXSHIM_STATELESS
        self._options = host.zero_outputs, host.alignment
        self._unusable = self._why_unusable()

    def remember(self, key: Hashable, value: Any, attrs: Attrs, num_tensors: int) -> None:
        size = _BYTES_PER_ENTRY + _BYTES_PER_TENSOR * num_tensors + 2 * len(attrs[0])
        if self._cache_bytes + size > CACHE_BYTES and self.cache:
            self.cache.clear()
            self._cache_bytes = 0
        self._cache_bytes += size
        self.cache[key] = value

    def forward(self, attrs: Attrs, inputs: tuple[Spec, ...]) -> Plan:
        """Return a plan that runs dense NumPy arrays by itself."""
        return self.require_dense(self.any_forward(attrs, inputs))

    def backward(self, forward: Plan) -> Plan:
        """The same for the call that takes output gradients, inputs and outputs, in that order."""
        return self.require_dense(self.any_backward(forward))

    def any_forward(
        self,
        attrs: Attrs,
        inputs: tuple[Spec, ...],
        gpu: int | None = None,
        storage: tuple[int, ...] = (),
    ) -> Plan:
        key = (attrs, inputs, gpu, storage)
        plan: Plan | None = self.cache.get(key)
        if plan is None:
            # An attribute such as a learning rate changes on every call, and changes no answer.
            comparable = attrs[1] and not storage and not self.infers_storage
            model = self.cache.get((inputs, gpu)) if comparable else None
            plan = model and self._again(model, attrs)
            if plan is None:
                plan = self._infer_forward(*key)
                if comparable:
                    self.cache[inputs, gpu] = plan
            self.remember(key, plan, attrs, len(inputs) + len(plan.outputs))
        return plan

    def any_backward(self, forward: Plan, storage: tuple[int, ...] = ()) -> Plan:
        key = (forward, storage) if storage else forward
        plan: Plan | None = self.cache.get(key)
        if plan is not None:
            return plan
        token = self.require_backward(forward.gpu)
        mode = lib.MXSHIM_STATE_BACKWARD if self.stateful else lib.MXSHIM_STATELESS
        gradients = tuple((shape, native_dtype(dtype)) for shape, dtype in forward.inputs)
        given = (*forward.outputs, *gradients, *forward.outputs)
        if storage or self.infers_storage:  # MXNet asks the one function about both directions
            inference = Inference(self.host, self.registration, forward.attrs, forward.inputs)
            storage = inference.storage(storage, given, gradients)
        tensors = (*given, *gradients)
        shapes = [number for shape, _ in tensors for number in (len(shape), *shape)]
        codes = [CODE_OF_DTYPE[dtype] for _, dtype in tensors]
        attrs, dtypes = forward.attrs, tuple(dtype for _, dtype in gradients)
        address = lib.mxshim_plan_new(
            self.host, mode, token, *attrs, shapes, codes, len(given), len(gradients)
        )
        plan = self._plan(
            address,
            dtypes,
            bytes(len(given)),
            attrs,
            forward.inputs,
            gradients,
            forward.gpu,
            storage,
        )
        plan.phase = "backward"
        self.remember(key, plan, forward.attrs, len(tensors))
        return plan

    def arity(self, attrs: Attrs, inputs: tuple[Spec, ...] = ()) -> Arity:
        arity: Arity | None = self.cache.get(attrs)
        if arity is None:
            self.require_usable()
            arity = Inference(self.host, self.registration, attrs, inputs).arity()
            self.remember(attrs, arity, attrs, 0)
        return arity

    def infer(
        self, attrs: Attrs, inputs: tuple[Spec, ...], storage: tuple[int, ...] = ()
    ) -> tuple[Spec, ...]:
        """Return the outputs' specs, which are the same on every device."""
        return self.any_forward(
            attrs, inputs, None if "cpu" in self.kernels else 0, storage
        ).outputs

    def creator(
        self, attrs: Attrs, inputs: tuple[Spec, ...], gpu: int | None, storage: tuple[int, ...]
    ) -> Plan:
        """Return a plan that can create a state for `inputs`, which some creators need not see."""
        self.require_usable()
        if not self.stateful:
            raise TypeError(f"{self.name} has no state: call it directly")
        if inputs or self.library.abi.creator_sees_inputs:
            return self.any_forward(attrs, inputs, gpu, storage)
        plan: Plan | None = self.cache.get(("creator", attrs))
        if plan is None:
            self.arity(attrs)
            address = lib.mxshim_plan_new(
                self.host, self._mode, self._kernel(None), *attrs, [], [], 0, 0
            )
            plan = self._plan(address, (), b"", attrs, (), (), None)
            self.remember(("creator", attrs), plan, attrs, 0)
        return plan

    def scope(self, attrs: Attrs, *traits: Hashable) -> int:
        """Return a number shared by dispatchers that treat calls alike, and so share plans."""
        key = ("scope", attrs, *traits)
        scope: int | None = self.cache.get(key)
        if scope is None:
            self.remember(key, scope := next(_scopes), attrs, 0)
        return scope

    def require_backward(self, gpu: int | None) -> Any:
        """Return the backward kernel's token. A state has its own, and tells only when called."""
        if self.stateful:
            return ffi.NULL
        if token := self.registration.backward.get("cpu" if gpu is None else "gpu"):
            return token
        where = "the CPU" if gpu is None else "a GPU"
        raise OpError(f"{self.name} is forward-only: it has no backward kernel for {where}")

    def require_dense(self, plan: Plan) -> Plan:
        if plan.storage:
            raise OpError(
                f"{self.name} gives sparse tensors in {plan.phase}, so it must be called "
                "directly, on NumPy's or SciPy's arrays"
            )
        return plan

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

    def _kernel(self, gpu: int | None) -> Any:
        self.require_usable()
        if token := self.kernels.get("cpu" if gpu is None else "gpu"):
            return token
        raise OpError(
            f"{self.name} has no {'CPU' if gpu is None else 'GPU'} kernel, and this call is on "
            f"{device_name(gpu)}; it is registered for {', '.join(self.kernels) or 'no device'}"
        )

    def _why_unusable(self) -> str:
        op = self.registration.functions
        if op.is_subgraph:
            return (
                "is a subgraph operator: it needs an MXNet graph, and mxshim runs single operators"
            )
        if not (op.parse_attrs and op.infer_type and op.infer_shape):
            return "lacks one of parseAttrs, inferType and inferShape, which every operator needs"
        return ""

    def _infer_forward(
        self, attrs: Attrs, inputs: tuple[Spec, ...], gpu: int | None, storage: tuple[int, ...]
    ) -> Plan:
        token = self._kernel(gpu)
        inference = Inference(self.host, self.registration, attrs, inputs)
        arity = self.arity(attrs, inputs)
        given = inference.flatten(arity)
        if (typed := self.cache.get((attrs, given))) is None:
            self.remember((attrs, given), typed := inference.dtypes(given, arity), attrs, 0)
        codes, dtypes = typed
        outputs = tuple(zip(inference.shapes(arity), dtypes, strict=True))
        if storage or self.infers_storage:
            storage = inference.storage(storage, inputs, outputs)
        address = lib.mxshim_plan_new(
            self.host,
            self._mode,
            token,
            *attrs,
            inference.flat_shapes,
            codes,
            len(inputs),
            len(dtypes),
        )
        return self._plan(address, dtypes, arity.mutated, attrs, inputs, outputs, gpu, storage)

    def _again(self, model: Plan, attrs: Attrs) -> Plan | None:
        address = ffi.new(_ADDRESS)
        op = self.registration.functions
        if status := lib.mxshim_plan_again(model.address, op, model.mutated, *attrs, address):
            # Any other failure comes again, and is worded, when each question is put in turn.
            if status in (lib.MXSHIM_RAISED, lib.MXSHIM_NO_MEMORY):
                raise take_error(status, self.name)
            lib.mxshim_failure_clear()
        if not address[0]:
            return None
        return self._plan(
            address[0], model.dtypes, model.mutated, attrs, model.inputs, model.outputs, model.gpu
        )

    def _plan(
        self,
        address: int,
        dtypes: tuple[DType, ...],
        mutated: bytes,
        attrs: Attrs,
        inputs: tuple[Spec, ...],
        outputs: tuple[Spec, ...],
        gpu: int | None,
        storage: tuple[int, ...] = (),
    ) -> Plan:
        plan = Plan(address, dtypes, mutated)
        if storage or gpu is not None:
            codes = storage or [DENSE] * (len(mutated) + len(outputs))
            lib.mxshim_plan_place(address, -1 if gpu is None else gpu, codes)
        plan.address = address
        plan.name, plan.phase, plan.attrs = self.name, "forward", attrs
        plan.inputs, plan.outputs, plan.dtypes = inputs, outputs, dtypes
        plan.mutated, plan.gpu, plan.storage = mutated, gpu, storage
        plan.zeroes, plan.alignment = self._options
        return plan
