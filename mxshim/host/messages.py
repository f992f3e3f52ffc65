"""Wording the fault of a call. C found it, and gives the call as it stood then."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from mxshim._fastcall import Plan
from mxshim.abi import lib
from mxshim.dtype import DTYPE_OF_CODE, SUPPORTED, DType
from mxshim.errors import LoadError, OpError
from mxshim.faults import Fault, take_fault
from mxshim.host.absent import AbsentLibrary
from mxshim.host.attrs import AS_DTYPE, AS_STR, Attrs, unpack
from mxshim.loader.registry import Registration
from mxshim.sparse import STORAGE_NAMES, index_problem
from mxshim.tensor import MAX_DIMENSION, MAX_NDIM, Shape, Spec, describe


class Operand(NamedTuple):
    shape: Shape
    dtype: DType
    gpu: int
    adapter: Any
    value: Any


class FailedCall(NamedTuple):
    op: Registration
    attrs: Attrs
    operands: list[Operand]  # as many as were read or made: the inputs, then the outputs
    num_inputs: int
    has_out: bool
    is_backward: bool
    plan: Plan | None
    creator: Plan | None  # the plan that created its state

    def role(self, index: int) -> str:
        if index >= self.num_inputs:
            return f"{'out= array' if self.has_out else 'output'} {index - self.num_inputs}"
        if not self.is_backward:
            return f"input {index}"
        assert self.plan
        return f"gradient {index}" if index < _num_gradients(self.plan) else "the forward call"

    def specs(self, start: int = 0, end: int | None = None) -> list[Spec]:
        return [(each.shape, each.dtype) for each in self.operands[start:end]]


def describe_call(op_name: str, attrs: Attrs, inputs: Sequence[Spec]) -> str:
    """Spell a call, as in `scale(float32[4], factor=2.0)`."""
    pairs = [f"{name}={text.lstrip(AS_STR + AS_DTYPE):.60}" for name, text in unpack(attrs).items()]
    return f"{op_name}({', '.join(filter(None, [describe(inputs), *pairs]))})"


def context(plan: Plan, phase: str = "") -> str:
    """Say which call failed. A backward is known by the inputs of its forward."""
    inputs = plan.outputs if plan.phase == "backward" else plan.inputs
    call = describe_call(plan.registration.name, plan.attrs, inputs)
    return f"{call} failed in {phase or plan.phase}"


def sparse_result_error(plan: Plan) -> OpError:
    return OpError(
        f"{plan.registration.name} gives sparse tensors in {plan.phase}, so it must be called "
        "directly, on NumPy's or SciPy's arrays"
    )


def with_role(op_name: str, role: str, error: BaseException) -> BaseException:
    """Complete an adapter's error, whose text goes on from the array's role."""
    if type(error) not in (TypeError, ValueError):
        return error
    return type(error)(f"{op_name}: {role} {error}")


def explain(op: Registration, attrs: Attrs, operands: Any, *facts: Any) -> NoReturn:
    fault = take_fault()
    call = FailedCall(op, attrs, list(map(Operand._make, operands)), *facts)
    try:
        raise _error(fault, call)
    finally:  # The traceback holds this frame, and a cycle would keep the operands alive.
        del fault


def _error(fault: Fault, call: FailedCall) -> BaseException:
    for word in (_of_operands, _of_writes, _of_inputs, _of_answers, _of_sparse, _of_operator):
        if (error := word(fault, call, call.op.name)) is not None:
            return error
    if call.plan:
        return fault.error(context(call.plan, fault.phase))
    described = describe_call(call.op.name, call.attrs, call.specs(0, max(call.num_inputs, 0)))
    if fault.status == lib.MXSHIM_FAILED and fault.wanted:
        fault = fault._replace(detail=f"{fault.cause}, but {_dtypes_taken(fault, call)}")
    return fault.error(f"{described} failed in {fault.phase}")


def _dtypes_taken(fault: Fault, call: FailedCall) -> str:
    names = [dtype.name for code, dtype in DTYPE_OF_CODE.items() if fault.wanted >> code & 1]
    alike = f"the inputs that are {call.operands[fault.position].dtype.name}"
    place = (f"input {fault.position}", alike, "all the inputs")[fault.got]
    return f"it would take {' or '.join(names)} for {place}"


def _of_operands(fault: Fault, call: FailedCall, name: str) -> BaseException | None:
    at, operands, plan = fault.position, call.operands, call.plan
    match fault.status:
        case lib.MXSHIM_UNREADABLE | lib.MXSHIM_UNFIT_RESULT:
            assert fault.exception is not None
            return with_role(name, call.role(at), fault.exception)
        case lib.MXSHIM_TWO_LIBRARIES:
            return TypeError(
                f"{name}: {call.role(at)} is {operands[at].adapter.name}'s, and an earlier one is "
                f"{_library_of(call)}'s, so the result would have no one kind"
            )
        case lib.MXSHIM_TWO_DEVICES:
            return ValueError(
                f"{name}: {call.role(fault.got)} is on {_device(operands[fault.got].gpu)} and "
                f"{call.role(at)} is on {_device(operands[at].gpu)}; nothing is copied between "
                "devices, so move one yourself"
            )
        case lib.MXSHIM_SPARSE_WITH_FOREIGN:
            library = _library_of(call)
            return TypeError(f"{name}: sparse tensors go with NumPy's arrays, not {library}'s")
        case lib.MXSHIM_SPARSE_RESULT_FOR_FOREIGN if plan:
            return sparse_result_error(plan)
        case lib.MXSHIM_STATE_DEVICE if plan and call.creator:
            return ValueError(
                f"{name}: this state lives on {_device(call.creator.gpu)}, "
                f"and this call is on {_device(plan.gpu)}"
            )
        case lib.MXSHIM_STATE_DTYPE | lib.MXSHIM_STATE_SHAPE if plan and call.creator:
            created, given = describe(call.creator.inputs), describe(plan.inputs)
            mismatch = f"{name}: this state was created for ({created}), not ({given})"
            if fault.status == lib.MXSHIM_STATE_DTYPE:
                return TypeError(mismatch)
            return ValueError(
                f"{mismatch}; if it copes with any shape, create it with any_shape=True"
            )
        case lib.MXSHIM_STATE_MOVED_ON:
            where = "in its class" if call.op.definition else "to create_state() or OpModule"
            return OpError(
                f"{name}: this state has run another forward since the one that is being "
                "differentiated, and what it saved for the backward may be gone; run each backward "
                "before the next forward, use a state for each call, or, if its backward is right "
                f"in any order, {'set' if call.op.definition else 'pass'} any_order=True {where}"
            )
        case lib.MXSHIM_UNLIKE_PLAN if plan and not (call.has_out and at >= call.num_inputs):
            return ValueError(
                f"{name}: its {plan.phase} needs ({describe(plan.inputs)}) on the device of the "
                f"forward call, but got ({describe(call.specs())})"
            )
    return None


def _of_writes(fault: Fault, call: FailedCall, name: str) -> BaseException | None:
    at, outputs = fault.position, call.plan.outputs if call.plan else ()
    match fault.status:
        case lib.MXSHIM_SPARSE_OUT:
            return TypeError(f"{name} has a sparse output, which it allocates; it takes no out=")
        case lib.MXSHIM_OUT_COUNT:
            return ValueError(
                f"{name}: out= has {len(call.operands) - call.num_inputs} array(s) for "
                f"{len(outputs)} output(s): {describe(outputs)}"
            )
        case lib.MXSHIM_UNLIKE_PLAN:
            given, wanted = call.specs()[at], outputs[at - call.num_inputs]
            return (ValueError if given[0] != wanted[0] else TypeError)(
                f"{name}: out= has {describe([given])} for output {at - call.num_inputs}, "
                f"which is {describe([wanted])}"
            )
        case lib.MXSHIM_WRITES_COPY:
            _, _, _, adapter, value = call.operands[at]
            if at >= call.num_inputs and not adapter.adopt:
                return TypeError(f"{name}: out= takes dense arrays, not {type(value).__name__}")
            error: Exception = adapter.refuse_write(name, call.role(at), value)
            return error
        case lib.MXSHIM_WRITES_READ_ONLY:
            return ValueError(f"{name} writes to {call.role(at)}, which is read-only")
        case lib.MXSHIM_WRITES_EXPANDED:
            return ValueError(
                f"{name} writes to {call.role(at)}, which is expanded from fewer elements"
            )
        case lib.MXSHIM_WRITES_SHARED:
            return ValueError(
                f"{name} writes to {call.role(fault.got)} and {call.role(at)}, which share memory"
            )
    return None


def _of_inputs(fault: Fault, call: FailedCall, name: str) -> BaseException | None:
    if fault.status == lib.MXSHIM_WRONG_COUNT:
        return TypeError(
            f"{name} takes {fault.wanted} input(s), but got {fault.got}; attributes go by keyword"
        )
    if fault.position >= min(call.num_inputs, len(call.operands)):
        return None
    subject = f"{name}: {call.role(fault.position)}"
    shape, dtype, *_ = call.operands[fault.position]
    match fault.status:
        case lib.MXSHIM_UNSUPPORTED_DTYPE:
            return TypeError(f"{subject} has dtype {dtype}; operators take {SUPPORTED}")
        case lib.MXSHIM_UNSUPPORTED_SHAPE:
            return ValueError(
                f"{subject} has shape {shape}; operators take up to {MAX_NDIM} dimensions, each up "
                f"to {MAX_DIMENSION}"
            )
        case lib.MXSHIM_WRONG_DTYPE:
            wanted = DTYPE_OF_CODE.get(fault.wanted, f"dtype {fault.wanted}")
            return TypeError(f"{subject} is {dtype.name}, but the operator needs {wanted}")
        case lib.MXSHIM_UNVOUCHED_DTYPE:
            return TypeError(
                f"{subject} is {dtype.name}, but the operator accepts every dtype there, and such "
                "kernels often read float32 whatever they get; convert it to float32, or use "
                f"load(..., any_dtype=True) if the kernel handles {dtype.name}, as it may for "
                "indices; `mxshim check` tells which"
            )
        case lib.MXSHIM_WRONG_SHAPE:
            return ValueError(f"{subject} has shape {shape}, but the operator needs {fault.shape}")
        case lib.MXSHIM_WRONG_STORAGE:
            return TypeError(
                f"{subject} is {STORAGE_NAMES[fault.got]}, but the operator needs it "
                + STORAGE_NAMES[fault.wanted]
                + ("" if fault.wanted else "; use its .toarray()")
            )
        case lib.MXSHIM_NOT_SPARSE_SHAPE:
            return ValueError(f"{subject} {_not_sparse_shape(fault)}")
    return None


def _of_answers(fault: Fault, call: FailedCall, name: str) -> BaseException | None:
    gave = f"{name}: its {fault.phase} gave"
    role = call._replace(has_out=False).role(fault.position)
    match fault.status:
        case lib.MXSHIM_BAD_COUNT if fault.phase == "mutateInputs":
            return OpError(f"{gave} a list of {fault.got} inputs")
        case lib.MXSHIM_BAD_COUNT:
            return OpError(f"{gave} {fault.got} {fault.detail}; each must be 0 to {fault.wanted}")
        case lib.MXSHIM_BAD_MUTATED:
            return OpError(
                f"{gave} index {fault.got}, which is out of range for {fault.wanted} input(s)"
            )
        case lib.MXSHIM_BAD_DTYPE:
            dtype = "no dtype" if fault.got == -1 else f"unknown dtype {fault.got}"
            return OpError(f"{gave} {role} {dtype}")
        case lib.MXSHIM_HUGE_SHAPE:
            return OpError(f"{gave} {role} the shape {fault.shape}")
        case lib.MXSHIM_BAD_STORAGE:
            return OpError(f"{gave} {role} unknown storage {fault.got}")
        case lib.MXSHIM_NOT_SPARSE_SHAPE:
            return OpError(f"{name}: {role} {_not_sparse_shape(fault)}")
    return None


def _of_sparse(fault: Fault, call: FailedCall, name: str) -> BaseException | None:
    if not (plan := call.plan):
        return None
    output = fault.position - call.num_inputs
    match fault.status:
        case lib.MXSHIM_NOT_SPARSE_OUTPUT:
            cause = f"it called alloc_sparse for output {fault.got}, which is not sparse"
        case lib.MXSHIM_BAD_SPARSE_REQUEST:
            cause = (
                f"it asked for {fault.got} indices and an indptr of {fault.wanted} for output "
                f"{output}, which is {STORAGE_NAMES[plan.output_storage(output)]} of shape "
                f"{plan.outputs[output][0]}"
            )
        case lib.MXSHIM_BAD_INDPTR | lib.MXSHIM_INDEX_OUT_OF_RANGE:
            storage, shape = plan.output_storage(output), plan.outputs[output][0]
            cause = f"output {output} {index_problem(fault.status, fault.got, storage, shape)}"
        case _:
            return None
    return OpError(f"{context(plan)}: {cause}")


def _of_operator(fault: Fault, call: FailedCall, name: str) -> BaseException | None:
    match fault.status:
        case lib.MXSHIM_NEEDS_GRAPH:
            return OpError(
                f"{name} is a subgraph operator: it needs an MXNet graph, and mxshim runs single "
                "operators"
            )
        case lib.MXSHIM_NO_INFERENCE if isinstance(call.op.library, AbsentLibrary):
            return LoadError(call.op.library.cause)
        case lib.MXSHIM_NO_INFERENCE:
            return OpError(
                f"{name} lacks one of parseAttrs, inferType and inferShape, which every operator "
                "needs"
            )
        case lib.MXSHIM_NO_KERNEL:
            return OpError(
                f"{name} has no {'CPU' if fault.got < 0 else 'GPU'} kernel, and this call is on "
                f"{_device(fault.got)}; it is registered for "
                + (", ".join(call.op.devices) or "no device")
            )
        case lib.MXSHIM_NO_BACKWARD:
            where = "the CPU" if fault.got < 0 else "a GPU"
            return OpError(f"{name} is forward-only: it has no backward kernel for {where}")
        case lib.MXSHIM_STATELESS:
            return TypeError(f"{name} has no state: call it directly")
    return None


def _not_sparse_shape(fault: Fault) -> str:
    return f"has shape {fault.shape}, so it cannot be {STORAGE_NAMES[fault.got]}"


def _num_gradients(plan: Plan) -> int:
    if plan.phase == "forward":
        return plan.num_outputs
    return (len(plan.mutated) - plan.num_outputs) // 2


def _library_of(call: FailedCall) -> str:
    return str(next(x.adapter.name for x in call.operands if x.adapter and x.adapter.adopt))


def _device(gpu: int | None) -> str:
    return "the CPU" if gpu is None or gpu < 0 else f"cuda:{gpu}"
